"""A low-bit call that is wrong gets an error that says what is right."""

import pytest
import torch

from tests.support import (
    BF16,
    E4M3,
    E5M2,
    F32,
    F64,
    I8,
    I32,
    U8,
    each,
    gemm,
    needs_gpu,
)
from tests.support.low_bit_inputs import E8M0


def t(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def int4_call(**changes):
    """M is 3, N is 200 and K is 400, in 7 groups."""
    arguments = {
        "a": t(3, 400),
        "b": t(200, 200, dtype=U8),
        "b_format": "int4",
        "scale_b": t(7, 200),
        "scale_block": 64,
    }
    return gemm(**arguments | changes)


def dense_call(dtype, **arguments):
    return gemm(t(3, 400, dtype=dtype), t(400, 200, dtype=dtype), **arguments)


NO_SCALES = {"scale_b": None, "scale_block": 0}

# What the message holds, and the call
BAD_CALLS = {
    ("scale_b has shape [6, 200]", "7, 200]"): lambda: int4_call(scale_b=t(6, 200)),
    ("scale_b has shape [200, 7]", "7, 200]"): lambda: int4_call(scale_b=t(200, 7)),
    ("scale_b has shape [7, 2]", "7, 200]"): lambda: int4_call(scale_b=t(7, 2)),
    ("scale_b has shape [7, 200]", "1, 200]"): lambda: int4_call(scale_block=0),
    ("scale_b has shape [2, 7, 200]",): lambda: int4_call(scale_b=t(2, 7, 200)),
    ("scale_b has shape [200, 1]", ".t()"): lambda: int4_call(scale_b=t(200, 1), scale_block=0),
    ("scale_b is uint8", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu"): lambda: int4_call(scale_b=t(7, 200, dtype=U8)),
    ("scale_b is float8_e5m2",): lambda: int4_call(scale_b=t(7, 200, dtype=E5M2)),
    ("scale_b is float8_e8m0fnu",): lambda: dense_call(BF16, scale_b=t(200, dtype=E8M0)),
    ("scale_b2 has shape [7, 200]", "1, 200]"): lambda: int4_call(scale_b2=t(7, 200)),
    ("scale_b2 is float64", "float32"): lambda: int4_call(scale_b2=t(1, dtype=F64)),
    ("scale_b2", "weight"): lambda: dense_call(BF16, scale_b2=t(1)),
    ("scale_a has shape [3, 7]",): lambda: int4_call(scale_a=t(3, 7)),
    ("zero_b has shape [7, 100]", "7, 200]"): lambda: int4_call(zero_b=t(7, 100, dtype=U8)),
    ("zero_b has shape [200]", "7, 200]"): lambda: int4_call(zero_b=t(200, dtype=U8)),
    ("zero_b is int32", "uint8"): lambda: int4_call(zero_b=t(7, 200, dtype=I32)),
    ("zero_b is bfloat16", "uint8"): lambda: int4_call(zero_b=t(1)),
    ("zero_b", "fp4"): lambda: int4_call(b_format="fp4", zero_b=t(1, dtype=U8)),
    ("zero_b", "integer"): lambda: int4_call(b=t(400, 200, dtype=E4M3), b_format=None, zero_b=t(1, dtype=U8)),
    ("zero_b", "weight"): lambda: dense_call(I8, zero_b=t(1, dtype=I8)),
    ("zero_a",): lambda: int4_call(zero_a=t(1, dtype=I32)),
    ("scale_block is 8", "16"): lambda: int4_call(scale_block=8),
    ("scale_block is 48", "16"): lambda: int4_call(scale_block=48),
    ("scale_block is 192", "128"): lambda: int4_call(scale_block=192),
    ("scale_block is -128",): lambda: int4_call(scale_block=-128),
    ("scale_block is 64", "128"): lambda: int4_call(a=t(3, 400, dtype=E4M3)),
    ("scale_block is 256", "128"): lambda: int4_call(a=t(3, 400, dtype=E4M3), scale_b=t(2, 200), scale_block=256),
    ("a is float32", "bfloat16"): lambda: int4_call(a=t(3, 400, dtype=F32)),
    ("a is float8_e5m2",): lambda: int4_call(a=t(3, 400, dtype=E5M2), **NO_SCALES),
    ("a is float8_e4m3fn and b is int8",): lambda: gemm(t(3, 400, dtype=E4M3), t(400, 200, dtype=I8)),
    ("b is int32", "uint8"): lambda: int4_call(b=t(50, 200, dtype=I32)),
    ("b has shape [400, 200]", "K/2"): lambda: int4_call(b=t(400, 200, dtype=U8)),
    ("a has shape [3, 401]",): lambda: int4_call(a=t(3, 401)),
    ("b_format is 'nf4'", "fp4"): lambda: int4_call(b_format="nf4"),
    ("a_format is 'fp4'",): lambda: int4_call(a=t(3, 200, dtype=U8), a_format="fp4", b_format="fp4", **NO_SCALES),
    ("out_format is 'fp4'",): lambda: int4_call(out_format="fp4"),
    ("interleave",): lambda: int4_call(interleave=64),
    ("family dp4a",): lambda: int4_call(plan="dp4a"),
    ("family sm75", "bfloat16"): lambda: int4_call(plan="sm75"),
}


@each("words", BAD_CALLS)
def test_bad_calls(device, words):
    with pytest.raises(RuntimeError, match=r"tgemm: .*expected") as real:
        BAD_CALLS[words]()
    assert real.type is RuntimeError
    assert all(word in str(real.value) for word in words), real.value
    with torch.device("meta"), pytest.raises(RuntimeError) as fake:
        BAD_CALLS[words]()
    assert str(fake.value) == str(real.value)


@needs_gpu
@each("name", ["zero_b", "scale_b2"])
def test_tensors_on_another_device(name):
    with pytest.raises(RuntimeError, match=f"{name} is on cpu"):
        int4_call(**{name: t(1, dtype=U8 if name == "zero_b" else F32).cpu()})
