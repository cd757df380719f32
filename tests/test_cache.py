"""The kernel cache. None of this needs a GPU."""

import shutil
import stat
from pathlib import Path

import pytest
from support import explain, finish, start_python

import torch_gemm

COMPILE = """
import hashlib, torch, torch_gemm
a = torch.empty(256, 256, dtype=torch.bfloat16, device="meta")
kernel = torch_gemm.explain(a, a.t(), arch="sm_90").compile()
assert kernel.cubin.startswith(b"\\x7fELF")
print(hashlib.sha1(kernel.cubin).hexdigest())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TGEMM_CACHE_DIR", str(tmp_path / "a" / "cache"))
    return tmp_path / "a" / "cache"


def compile_counting(**arguments):
    """A kernel, and whether it was "compiled" or "loaded"."""
    before = torch_gemm.cache_info()
    kernel = explain(256, 256, 256, **arguments).compile()
    after = torch_gemm.cache_info()
    return kernel, {(1, 0): "compiled", (0, 1): "loaded"}[
        after.compiled - before.compiled, after.loaded - before.loaded
    ]


def test_a_kernel_is_compiled_once_into_a_private_folder(cache):
    kernel, source = compile_counting()
    assert source == "compiled"
    assert compile_counting() == (kernel, "loaded")
    assert compile_counting(activation="relu")[1] == "compiled"
    assert torch_gemm.cache_info().directory == str(cache)
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-100], lambda b: b[:-1] + b"!"])
def test_a_damaged_entry_is_compiled_again(cache, damage):
    kernel, _ = compile_counting()
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    again, source = compile_counting()
    assert (again.cubin, source) == (kernel.cubin, "compiled")
    assert compile_counting()[1] == "loaded"


def test_a_changed_header_is_compiled_again(cache, tmp_path):
    compile_counting()
    package = shutil.copytree(Path(torch_gemm.__file__).parent, tmp_path / "torch_gemm")
    count = COMPILE + "print(torch_gemm.cache_info().compiled)"
    assert finish(start_python(count, PYTHONPATH=str(tmp_path)))[0].split()[-1] == "0"
    library = package / "_C.abi3.so"
    library.write_bytes(library.read_bytes().replace(b"// Activations.", b"// ACTIVATIONS."))
    assert finish(start_python(count, PYTHONPATH=str(tmp_path)))[0].split()[-1] == "1"


def test_eight_processes_at_once(cache):
    processes = [start_python(COMPILE) for _ in range(8)]
    assert len({finish(process)[0] for process in processes}) == 1
    assert len(list(cache.iterdir())) == 1
    assert compile_counting()[1] == "loaded"


def test_a_cache_that_cannot_be_written_warns_once():
    # Not even root can make a file in /proc.
    output, errors = finish(start_python(COMPILE + COMPILE, TGEMM_CACHE_DIR="/proc/self"))
    assert len(output.split()) == 2
    assert errors.count("cannot be written") == 1


@pytest.mark.filterwarnings("ignore:tgemm")
def test_a_folder_that_anyone_can_write_is_not_trusted(cache):
    compile_counting()
    cache.chmod(0o777)
    assert compile_counting()[1] == "compiled"
