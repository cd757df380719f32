import pytest
import torch

from tests.support import assert_same, each, finish, start_python
from tests.support.small_models import PRECISIONS, GatedMlp, each_precision, rows
from torch_gemm import calibrate, convert, warmup
from torch_gemm.tuning.warmup import calls_of, layer_calls

OPS = {
    None: ["gemm", "gemm"],
    "fp8": ["quantize", "gemm", "quantize", "gemm"],
    "int8": ["quantize", "gemm", "gemm"],
    "fp8_block": ["quantize", "gemm_quant", "gemm"],
}


@each_precision
def test_equal_layers_make_one_call_that_covers_every_plan(precision):
    model, x = convert(torch.nn.Sequential(GatedMlp(), GatedMlp()), precision), rows(8)
    if precision == "int8":
        calibrate(model, [x])
    expected = model(x)
    calls = calls_of(layer_calls(model), max_tokens=300)
    assert [call.op.overloadpacket.__name__ for call in calls] == OPS[precision]
    for call in calls:
        counts = list(call.token_counts("sm_90"))
        assert counts[:2] == [1, 2]
        call.run(counts[-1])
        if "a" in call.arguments:
            plans = {call.plan(tokens, "sm_90") for tokens in range(1, 301)}
            assert {call.plan(tokens, "sm_90") for tokens in counts} == plans
    assert_same(model(x), expected)


REQUESTS = """
import os, torch, torch_gemm
from tests.support.small_models import GatedMlp, rows

torch.set_default_device("cuda")
precision = os.environ["PRECISION"] or None
model = torch.nn.Sequential(GatedMlp(1024, 2752), torch.nn.Linear(1024, 1001, dtype=torch.bfloat16))
torch_gemm.convert(model, precision)
if precision == "int8":
    torch_gemm.calibrate(model, [rows(8, width=1024)])
torch_gemm.warmup(model, 600)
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
