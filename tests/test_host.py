"""Builds and runs the C++ programs in host/."""

import os
import subprocess
from pathlib import Path

import torch
from support import cuda_tool, each

HOST = Path(__file__).parent / "host"
CSRC = Path(__file__).parents[1] / "csrc"


def build_and_run(name, folder, *flags):
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++20", f"-I{CSRC}", HOST / f"{name}.cpp", *flags, "-o", folder / name], check=True)
    run = subprocess.run(folder / name, cwd=CSRC, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def loaded(library):
    paths = map(Path, Path("/proc/self/maps").read_text().split())
    return next(path for path in paths if path.name.startswith(library))


def with_compiler(nvrtc):
    c10 = loaded("libc10.so")
    includes = [f"-I{Path(torch.__file__).parent / 'include'}", f"-I{nvrtc.parents[1] / 'include'}"]
    libraries = [c10, nvrtc, f"-Wl,-rpath,{c10.parent}:{nvrtc.parent}", "-Wl,--disable-new-dtags"]
    return *CSRC.glob("jit/*.cpp"), *includes, *libraries


@each("name", ["panel_banks", "schedule"])
def test_index_arithmetic(name, tmp_path):
    build_and_run(name, tmp_path, "-O1")


def test_the_stages_of_every_multistage_kernel(tmp_path):
    build_and_run("stages", tmp_path, "-O1", *CSRC.glob("core/*.cpp"), *CSRC.glob("kernels/*/menu.cpp"))


def test_the_memory_bound_kernels_compile_cleanly(tmp_path):
    build_and_run("passes", tmp_path, *with_compiler(loaded("libnvrtc.so")))


def test_gpus_before_turing_compile_with_cuda_12(tmp_path):
    build_and_run(
        "before_turing",
        tmp_path,
        *CSRC.glob("core/*.cpp"),
        *CSRC.glob("kernels/*/menu.cpp"),
        *with_compiler(cuda_tool("libnvrtc.so.12")),
    )
