import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import torch_gemm
from tests import sanitize
from tests.support import finish, start_python


def test_the_import_starts_no_cuda_and_loads_nothing_slow():
    code = """
import sys, torch, torch_gemm
slow = {"torch.distributed.tensor", "torch._dynamo", "torch._inductor", "sympy", "triton", "transformers", "peft"}
print(torch.cuda.is_initialized(), *slow & sys.modules.keys())
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as flops:
    torch_gemm.gemm(torch.ones(2, 3), torch.ones(3, 5))
print(flops.get_total_flops(), torch_gemm.distributed.ColwiseParallel.__name__)
"""
    assert finish(start_python(code))[0] == "False\n60 ColwiseParallel\n"


def test_a_library_built_for_another_pytorch_says_how_to_rebuild(tmp_path):
    package = shutil.copytree(Path(torch_gemm.__file__).parent, tmp_path / "torch_gemm")
    (package / "built_for.txt").write_text("1.0.0")
    _, errors = start_python("import torch_gemm", PYTHONPATH=str(tmp_path)).communicate()
    assert f"ImportError: torch_gemm was built for PyTorch 1.0.0, but this is {torch.__version__}" in errors
    assert "pip install --no-build-isolation" in errors


def test_the_schemas_are_the_published_ones():
    tensors = "Tensor a, Tensor b, Tensor? c=None, Tensor? bias=None, Tensor? scale_a=None, Tensor? scale_b=None, "
    tensors += "Tensor? zero_a=None, Tensor? b_sums=None, Tensor? out_scale=None, Tensor? out_zero=None, "
    tensors += "Tensor? zero_b=None, Tensor? scale_b2=None, Tensor[]? epilogue_args=None"
    options = "Scalar alpha=1, Scalar beta=1, str? activation=None, ScalarType? out_dtype=None, str? a_format=None, "
    options += "str? b_format=None, int scale_block=0, str? out_format=None, int interleave=0, int? split_k=None, "
    options += "str? split_k_mode=None, bool fast_accum=False, bool batch_invariant=False, str? plan=None"
    options += ", str? epilogue=None, float[]? epilogue_numbers=None"
    assert (
        str(torch.ops.tgemm.gemm.default._schema)
        == f"tgemm::gemm({tensors}, *, {options}, bool autocast=True) -> Tensor"
    )
    options = options.replace("ScalarType? out_dtype=None, ", "")
    expected = f"tgemm::gemm_out(Tensor(a!) out, {tensors}, *, {options}) -> ()"
    assert str(torch.ops.tgemm.gemm_out.default._schema) == expected


@pytest.fixture
def setup_script(monkeypatch):
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    return runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))


@pytest.mark.parametrize(("version", "words"), [("2.10.0", "2.11 or later"), ("2.11.0a0+nv26", "a CUDA build")])
def test_the_build_refuses_an_older_pytorch_but_not_a_container_s(setup_script, monkeypatch, version, words):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(SystemExit, match=words):
        setup_script["BuildLibrary"].build_extensions(None)


def test_the_build_finds_conda_s_cuda(setup_script, monkeypatch, tmp_path):
    header = tmp_path / "targets" / "x86_64-linux" / "include" / "nvrtc.h"
    header.parent.mkdir(parents=True)
    header.touch()
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert setup_script["find_cuda_file"]("nvrtc.h", "include") == header


@pytest.mark.parametrize("tool", ["memcheck", "initcheck"])
def test_the_sanitizers_calls_are_valid(tool):
    results = [op(**arguments) for op, arguments in sanitize.calls(tool)]
    assert all(each.float().isfinite().all() for result in results for each in torch.utils._pytree.tree_leaves(result))
