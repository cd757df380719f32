"""The plugin behind `pytest --pluggable-allocator`."""

import os
import re
import subprocess
import tempfile
import traceback
from pathlib import Path

import pytest
import torch

REFUSAL = re.compile(r"(CUDAPluggableAllocator|pluggable) does not yet support \w+")


def install():
    runtime = re.search(r"/.*/libcudart[^/\n]*", Path("/proc/self/maps").read_text())[0]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), f"{folder}/allocator.so"
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, "-std=c++20", "-shared", "-fPIC", source, runtime, "-o", library], check=True)
        allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "allocate", "release")
    torch.cuda.memory.change_current_allocator(allocator)


def refusal_behind(error):
    """PyTorch's words for a call that no pluggable allocator serves. If tgemm made that call, the fault is ours."""
    while error is not None:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if any(module.partition(".")[0] == "torch_gemm" for module in modules):
            break
        if isinstance(error, RuntimeError) and (refusal := REFUSAL.search(str(error))):
            return refusal[0]
        error = error.__cause__
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if refusal := refusal_behind(error):
            pytest.skip(refusal)
        raise
