"""Builds and runs the C++ programs in host/."""

import os
import subprocess
from pathlib import Path

import torch
from support import each

HOST = Path(__file__).parent / "host"
CSRC = Path(__file__).parents[1] / "csrc"


def build_and_run(name, folder, *flags):
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++20", f"-I{CSRC}", HOST / f"{name}.cpp", *flags, "-o", folder / name], check=True)
    run = subprocess.run(folder / name, cwd=CSRC, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@each("name", ["panel_banks", "schedule"])
def test_index_arithmetic(name, tmp_path):
    build_and_run(name, tmp_path, "-O1")


def test_the_memory_bound_kernels_compile_cleanly(tmp_path):
    loaded = [Path(word) for word in Path("/proc/self/maps").read_text().split()]
    c10, nvrtc = (next(path for path in loaded if path.name.startswith(name)) for name in ("libc10.so", "libnvrtc.so"))
    includes = [f"-I{Path(torch.__file__).parent / 'include'}", f"-I{nvrtc.parents[1] / 'include'}"]
    libraries = [c10, nvrtc, f"-Wl,-rpath,{c10.parent}:{nvrtc.parent}", "-Wl,--disable-new-dtags"]
    build_and_run("passes", tmp_path, *CSRC.glob("jit/*.cpp"), *includes, *libraries)
