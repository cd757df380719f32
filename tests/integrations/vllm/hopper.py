"""Builds vLLM's models as it would on an H100, but on the CPU. Import it before anything else of vLLM's."""

import contextlib
import ctypes
import importlib.util
import os
import tempfile
from pathlib import Path

import pytest
import torch

if importlib.util.find_spec("vllm") is None or torch.cuda.device_count():
    pytest.skip("needs vLLM, and a machine without a GPU", allow_module_level=True)

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_DISABLE_SHARED_EXPERTS_STREAM="1", VLLM_DISABLE_COMPILE_CACHE="1")

# vLLM's kernels link to the driver, though none of them runs here.
ctypes.CDLL(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64/stubs/libcuda.so"))

import vllm  # noqa: E402
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


class Hopper(NonNvmlCudaPlatform):
    device_type = "cpu"
    dist_backend = "gloo"
    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100 80GB HBM3")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
    device_count = classmethod(lambda cls: 2)
    num_compute_units = classmethod(lambda cls, device_id=0: 132)
    is_pin_memory_available = classmethod(lambda cls: False)
    use_custom_op_collectives = classmethod(lambda cls: False)

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"


vllm.platforms._current_platform = Hopper()

from vllm import EngineArgs, distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.model_executor.model_loader.utils import initialize_model  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402

# These ask the driver, and only vLLM's own kernels would need them.
vllm.utils.import_utils.has_humming = lambda: False
registry._run_in_subprocess = lambda function: function()  # a new process would have no platform


def config_of(folder, quantization="tgemm", **options):
    settings = {"skip_tokenizer_init": True, "max_model_len": 64, "use_tqdm_on_load": False, "dtype": "bfloat16"}
    settings |= {"compilation_config": {"custom_ops": ["none", "-quant_fp8"], "cudagraph_mode": "NONE"}} | options
    return EngineArgs(str(folder), quantization=quantization, **settings).create_engine_config()


@contextlib.contextmanager
def loaded(config, rank=0, store=None, weights=True):
    ranks = config.parallel_config.tensor_parallel_size
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(ranks, rank, f"file://{store or Path(folder, 'store')}", rank, "gloo")
        distributed.ensure_model_parallel_initialized(ranks, 1)
        try:
            with set_default_torch_dtype(torch.get_default_dtype() if weights else config.model_config.dtype):
                yield get_model(vllm_config=config) if weights else initialize_model(config)
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()
