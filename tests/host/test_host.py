"""Builds and runs the C++ programs in host/. They use no PyTorch, as nothing below csrc/torch does."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import cuda_tool, each

HOST = Path(__file__).parent
CSRC = Path(__file__).parents[2] / "csrc"
COMPILER = [os.environ.get("CXX", "c++"), "-std=c++20", f"-I{CSRC}"]


def build_and_run(name, folder, *flags, **environment):
    subprocess.run([*COMPILER, HOST / f"{name}.cpp", *flags, "-o", folder / name], check=True)
    run = subprocess.run(folder / name, cwd=CSRC, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def own_nvrtc():
    paths = map(Path, Path("/proc/self/maps").read_text().split())
    return next(path for path in paths if path.name.startswith("libnvrtc.so"))


def cuda_headers():
    return [f"-I{folder}" for folder in own_nvrtc().parents[2].glob("*/include")]


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """Of the library, less csrc/torch, by their sources."""
    folder = tmp_path_factory.mktemp("library")
    sources = [path for path in CSRC.rglob("*.cpp") if path.parent.name != "torch"]
    targets = {source: folder / f"{i}.o" for i, source in enumerate(sources)}
    for source, target in targets.items():
        subprocess.run([*COMPILER, *cuda_headers(), "-c", source, "-o", target], check=True)
    return targets


@pytest.fixture
def library(objects):
    """The flags that link those against one NVRTC."""
    # A RUNPATH, as CMake gives a program, does not serve the libraries that NVRTC itself opens.
    return lambda nvrtc: [*objects.values(), *cuda_headers(), nvrtc, f"-Wl,--enable-new-dtags,-rpath,{nvrtc.parent}"]


@pytest.fixture
def mock_driver(tmp_path):
    driver = [HOST / "mock_driver.cpp", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run([*COMPILER, *cuda_headers(), *driver], check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path)}


@each("name", ["staging_banks", "schedule"])
def test_index_arithmetic(name, tmp_path):
    build_and_run(name, tmp_path, "-O1")


def test_only_csrc_torch_has_pytorch_s_headers():
    below = [path for path in CSRC.rglob("*.*") if path.parent.name != "torch"]
    assert len(below) > 50
    assert not [path for path in below if any(word in path.read_text() for word in ("<ATen", "<c10", "torch/csrc"))]


@pytest.mark.exhaustive
@each("name", ["stages", "passes"])
def test_every_multistage_kernel_s_stages_and_every_pass(name, library, tmp_path):
    build_and_run(name, tmp_path, "-O1", *library(own_nvrtc()))


@pytest.mark.exhaustive
def test_cuda_12_compiles_cleanly_without_a_toolkit(library, tmp_path):
    build_and_run("cuda_12", tmp_path, *library(cuda_tool("libnvrtc.so.12")), LD_LIBRARY_PATH="")


@pytest.mark.exhaustive
@each("version", ["own", "12.8"])
def test_weights_groups_programs_and_thin_products_compile_cleanly_for_every_gpu(version, library, tmp_path):
    nvrtc = own_nvrtc() if version == "own" else cuda_tool("libnvrtc.so.12")
    build_and_run("every_gpu", tmp_path, *library(nvrtc), LD_LIBRARY_PATH="")


@pytest.mark.exhaustive
def test_the_runtime_on_an_old_driver_and_in_a_small_context(library, mock_driver, tmp_path):
    build_and_run("runtime", tmp_path, *library(own_nvrtc()), **mock_driver)


@pytest.mark.exhaustive
def test_the_thin_kernel_s_source_on_the_cpu(objects, mock_driver, tmp_path):
    emulation = HOST / "emulation"
    # The kernels' threads have stacks of their own, which AddressSanitizer cannot follow.
    checks = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0"]
    kernels = [COMPILER[0], f"-I{emulation}", *COMPILER[1:], "-include", "builtins.h", "-shared", "-fPIC", *checks]
    linked = [target for source, target in objects.items() if source.parent.name != "jit" or "source" in source.name]
    flags = ["-O1", *checks, "-rdynamic", *emulation.glob("*.cpp"), *linked, *cuda_headers()]
    settings = {"EMULATION_COMPILER": shlex.join(kernels), "EMULATION_FOLDER": str(tmp_path)}
    build_and_run("thin", tmp_path, *flags, **mock_driver, **settings, ASAN_OPTIONS="detect_leaks=0")
