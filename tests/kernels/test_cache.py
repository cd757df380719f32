"""The kernel cache. None of this needs a GPU."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

import torch_gemm
from tests.support import explain, finish, start_python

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


def test_a_kernel_is_compiled_once_into_a_folder_that_only_its_owner_can_write(cache):
    kernel, source = compile_counting()
    assert source == "compiled"
    assert compile_counting() == (kernel, "loaded")
    assert compile_counting(activation="relu")[1] == "compiled"
    assert torch_gemm.cache_info().directory == str(cache)
    assert not any(path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH) for path in (cache, *cache.iterdir()))


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-100], lambda b: b[:-1] + b"!"])
def test_a_damaged_entry_is_compiled_again(cache, damage):
    kernel, _ = compile_counting()
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    again, source = compile_counting()
    assert (again.cubin, source) == (kernel.cubin, "compiled")
    assert compile_counting()[1] == "loaded"


@pytest.mark.exhaustive
def test_a_changed_header_is_compiled_again(cache, tmp_path):
    compile_counting()
    package = shutil.copytree(Path(torch_gemm.__file__).parent, tmp_path / "torch_gemm")
    count = COMPILE + "print(torch_gemm.cache_info().compiled)"
    assert finish(start_python(count, PYTHONPATH=str(tmp_path)))[0].split()[-1] == "0"
    library = package / "_C.abi3.so"
    library.write_bytes(library.read_bytes().replace(b"// What an epilogue is", b"// WHAT an epilogue is"))
    assert finish(start_python(count, PYTHONPATH=str(tmp_path)))[0].split()[-1] == "1"


@pytest.mark.exhaustive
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


@pytest.mark.parametrize("name", ["TGEMM_CACHE_DIR", "XDG_CACHE_HOME"])
def test_a_tilde_is_the_home_folder(name, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("TGEMM_CACHE_DIR")
    monkeypatch.setenv(name, "~/kernels")
    assert torch_gemm.cache_info().directory.startswith(f"{tmp_path}/kernels")


AS_ROOT_AND_THEN_AS_A_SERVICE = f"""
import os
os.umask(0o022)
{COMPILE}
os.chmod(os.environ["TGEMM_CACHE_DIR"], int(os.environ["MODE"], 8) & os.stat(os.environ["TGEMM_CACHE_DIR"]).st_mode)
os.setuid(65534)
{COMPILE}
print(torch_gemm.cache_info().loaded)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to change its user")
@pytest.mark.parametrize(("mode", "loaded", "warning"), [("777", "1", None), ("700", "0", "cannot be read")])
@pytest.mark.exhaustive
def test_a_service_reads_the_cache_that_root_filled_or_is_told_why_not(mode, loaded, warning):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        process = start_python(AS_ROOT_AND_THEN_AS_A_SERVICE, TGEMM_CACHE_DIR=f"{folder}/a/cache", MODE=mode)
        output, errors = finish(process)
    assert output.split()[-1] == loaded
    assert warning in errors if warning else "kernel cache" not in errors
