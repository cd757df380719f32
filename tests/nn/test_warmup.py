import pytest
import torch

from tests.support import assert_same, each, finish, start_python
from tests.support.small_models import PRECISIONS, GatedMlp, each_precision, rows
from torch_gemm import calibrate, convert, warmup
from torch_gemm.nn import Experts
from torch_gemm.tuning.rehearsal import calls_of, prepare
from torch_gemm.tuning.warmup import runs_of

OPS = {
    None: ["gemm", "gemm"],
    "fp8": ["quantize", "gemm", "quantize", "gemm"],
    "int8": ["quantize", "gemm", "gemm"],
    "fp8_block": ["quantize", "gemm_quant", "gemm"],
}


@each_precision
def test_equal_layers_make_one_call_for_any_number_of_tokens(precision):
    model, x = convert(torch.nn.Sequential(GatedMlp(), GatedMlp()), precision), rows(8)
    if precision == "int8":
        calibrate(model, [x])
    expected = model(x)
    calls = calls_of(runs_of(model))
    assert [call.op.overloadpacket.__name__ for call in calls if not call.is_for_few_rows] == OPS[precision]
    assert [call.for_two["a"].dtype for call in calls if call.is_for_few_rows] == [x.dtype] * 2 * bool(precision)
    assert all(next(iter(call.arguments(300).values())).size(0) == 300 for call in calls)
    assert_same(model(x), expected)


WITHOUT_A_GPU = """
import torch, torch_gemm
from tests.support.small_models import GatedMlp
from torch_gemm.nn import Experts
from torch_gemm.tuning.rehearsal import calls_of, prepare
from torch_gemm.tuning.warmup import runs_of

torch.set_default_device("meta")
experts = Experts.from_float(*(torch.empty(64, rows, 256, dtype=torch.bfloat16) for rows in (512, 256)))
experts.top_k = 2
model = torch.nn.ModuleList([torch_gemm.convert(GatedMlp(), "int4_fp8"), experts])
torch_gemm.warmup(model, 20, "sm_90")
compiled = torch_gemm.cache_info().compiled
for call in calls_of(runs_of(model)):
    for tokens in range(1, 21) if "b" in call.for_two else ():
        torch_gemm.explain(**call.arguments(tokens), arch="sm_90").compile()
print(compiled, torch_gemm.cache_info().compiled)
"""


@pytest.mark.exhaustive
def test_with_an_arch_it_fills_the_cache_without_a_gpu(tmp_path):
    output, _ = finish(start_python(WITHOUT_A_GPU, TGEMM_CACHE_DIR=str(tmp_path), CUDA_VISIBLE_DEVICES=""))
    kernels = b"".join(path.read_bytes() for path in tmp_path.glob("*.kernel"))
    assert len(set(output.split())) == 1
    assert all(name in kernels for name in (b"tgemm_quantize", b"tgemm_order", b"tgemm_combine", b"grouped"))


def test_it_says_so_if_no_layer_is_on_a_gpu(caplog):
    warmup(Experts.from_float(torch.zeros(2, 64, 32), torch.zeros(2, 32, 32)), 8)
    assert "compiled nothing" in caplog.text


def test_a_rehearsal_of_experts_slices_a_long_input_as_the_call_does():
    layer = Experts.from_float(torch.zeros(4, 16, 8).bfloat16(), torch.zeros(4, 8, 8).bfloat16())
    layer.top_k = 4
    assert prepare(calls_of(runs_of(layer)), [70_001], "sm_90", shows_progress=False) >= 3


def test_a_wrong_arch_is_refused_and_leaves_meta_tensors_as_they_were():
    model = convert(GatedMlp())
    with pytest.raises(RuntimeError, match="arch is"):
        warmup(model, 8, "hopper")
    assert model.to("meta")(rows(3).to("meta")).is_meta


REQUESTS = """
import os, torch, torch_gemm
from tests.support.small_models import GatedMlp, rows

torch.set_default_device("cuda")
precision = os.environ["PRECISION"] or None
model = torch.nn.Sequential(GatedMlp(1024, 2752), torch.nn.Linear(1024, 1001, dtype=torch.bfloat16))
torch_gemm.convert(model, precision)
if precision == "int8":
    torch_gemm.calibrate(model, [rows(8, width=1024)])
torch_gemm.warmup(model, 600, "sm_90")
compiled = torch_gemm.cache_info().compiled
torch_gemm.warmup(model, 600)
assert torch_gemm.cache_info().compiled <= compiled + 1, "besides the one that counts clusters"
before = torch_gemm.cache_info()
for shape in [(1, length) for length in (1, 2, 3, 17, 64, 65, 129, 257, 333, 600)] + [(16, 1), (3, 100), (7, 77)]:
    model(rows(*shape, width=1024))
print(before.compiled + before.loaded > 0, torch_gemm.cache_info() == before)
"""


@pytest.mark.gpu
@each("precision", [*PRECISIONS, "int4_weight"])
def test_no_request_meets_a_compile(precision):
    output, errors = finish(start_python(REQUESTS, PRECISION=precision or ""))
    assert output == "True True\n"
    assert "Compiling: 100%" in errors


@each("max_tokens", [0, 2.5])
def test_max_tokens_is_a_count(max_tokens):
    with pytest.raises(ValueError, match=f"max_tokens is {max_tokens}"):
        warmup(convert(GatedMlp()), max_tokens)


def test_a_model_that_is_not_converted_is_refused():
    with pytest.raises(ValueError, match=r"expected one that went through convert\(\)"):
        warmup(GatedMlp(), 8)
