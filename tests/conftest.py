import os
import tempfile
from functools import cache

import pytest
import torch

os.environ["TGEMM_TUNING_FILE"] = os.path.join(os.devnull, "none")  # the developer's own plans stay out


@cache
def has_hopper():
    """Asking starts CUDA, after which the allocator cannot be changed."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def pytest_addoption(parser):
    parser.addoption("--pluggable-allocator", action="store_true", help="take GPU memory from cudaMallocAsync, as RMM")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: slow without a GPU, so left to `make exhaustive-test`")
    if config.getoption("pluggable_allocator"):
        from tests.support import pluggable_allocator  # it imports torch_gemm, which reads TGEMM_TUNING_FILE

        pluggable_allocator.install()
        config.pluginmanager.register(pluggable_allocator)
    # A run starts with an empty kernel cache, which its workers and child processes share.
    if "TGEMM_CACHE_DIR" not in os.environ:
        kernels = tempfile.TemporaryDirectory(prefix="tgemm-tests-")
        config.add_cleanup(kernels.cleanup)
        os.environ["TGEMM_CACHE_DIR"] = kernels.name
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"  # slow tests are neighbours, and would queue on one worker
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_hopper():
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs the test once on each device, as the default device."""
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def cuda():
    with torch.device("cuda"):
        yield


@pytest.fixture
def always_quantizing(monkeypatch):
    """Layers with 8-bit inputs treat few rows as they do many."""
    monkeypatch.setattr("torch_gemm.formats.inputs.FEW_ROWS", 0)
