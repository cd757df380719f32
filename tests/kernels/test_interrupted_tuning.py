"""Whatever happens during `tune`, the process can go on using CUDA. Each case has a process, in case it cannot."""

import pytest
import torch

from tests.support import finish, start_python
from torch_gemm.tuning.timing import Backlog

SET_UP = """
import functools, sys, threading, torch, torch_gemm, tests.support as support

torch.set_default_device("cuda")
tuning = sys.modules["torch_gemm.tuning.tune"]
tuning._MOST_CANDIDATES = 2
contenders_for = tuning.contenders_for
a, b = support.operands(16, 256, 4096)

def tune_with(disturbance):
    "It comes in the middle of a round of timing."
    calls = []
    def call(contender, *inputs):
        calls.append(None)
        if len(calls) == 12:
            disturbance()
        return contender(*inputs)
    tuning.contenders_for = lambda *arguments: {
        plan: functools.partial(call, contender) for plan, contender in contenders_for(*arguments).items()
    }
    try:
        print(len(torch_gemm.tune(a, b)))
    except (KeyboardInterrupt, torch.OutOfMemoryError) as error:
        print(type(error).__name__)
    assert len(calls) >= 12
    use_cuda()

def use_cuda():
    support.check(a, b)
    assert torch.randn(1 << 24).std().item() > 0.9
    torch.cuda.synchronize()

def interrupt():
    raise KeyboardInterrupt

def from_another_thread():
    done = []
    def work():
        with torch.device("cuda"):
            done.append(use_cuda())
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert done
"""


@pytest.mark.gpu
def test_ctrl_c_no_memory_and_another_thread(tmp_path):
    code = SET_UP + "for each in interrupt, lambda: torch.empty(1 << 40), from_another_thread: tune_with(each)"
    output, _ = finish(start_python(code, TGEMM_TUNING_FILE=str(tmp_path / "tuning.json")))
    assert output.split() == ["KeyboardInterrupt", "OutOfMemoryError", "1"]


@pytest.mark.gpu
def test_calls_that_wait_for_the_gpu_are_not_mistimed():
    with pytest.raises(RuntimeError, match=r"each waits for the GPU, as under .* an allocator that calls cudaFree"):
        Backlog(torch.cuda.synchronize, [()], 1).microseconds()
