import os
import tempfile

import pytest
import torch

os.environ["TGEMM_TUNING_FILE"] = os.path.join(os.devnull, "none")  # the developer's own plans stay out

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def pytest_configure(config):
    # A run starts with an empty kernel cache, which its workers and child processes share.
    if "TGEMM_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="tgemm-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["TGEMM_CACHE_DIR"] = cache.name
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"  # slow tests are neighbours, and would queue on one worker
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_HOPPER:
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
