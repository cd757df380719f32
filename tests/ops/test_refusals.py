"""A bad call gets one message on every device."""

import pytest
import torch

import torch_gemm
from tests.support import BF16, F16, F32, F64, I8, I32, U8, each, needs_gpu

ops = torch.ops.tgemm


def t(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def floats(**arguments):
    return ops.gemm(**({"a": t(4, 256), "b": t(256, 6)} | arguments))


def integers(**arguments):
    return floats(**({"a": t(4, 256, dtype=I8), "b": t(256, 6, dtype=I8)} | arguments))


def packed(**arguments):
    return floats(a=t(4, 8, dtype=U8), b=t(8, 6, dtype=U8), **arguments)


BAD_CALLS = {
    "a is int32": lambda: floats(a=t(4, 256, dtype=I32)),
    "a is bfloat16 and b is float16": lambda: floats(b=t(256, 6, dtype=F16)),
    "a has shape [], expected": lambda: floats(a=t()),
    "with the same K": lambda: floats(b=t(255, 6)),
    "batch dimensions that broadcast": lambda: floats(a=t(2, 4, 256), b=t(3, 256, 6)),
    "M is 2147483648": lambda: floats(a=t(1, 256).expand(2**31, 256)),
    "c has shape [2, 4, 6]": lambda: floats(c=t(2, 4, 6)),
    "c is int64": lambda: floats(c=t(4, 6, dtype=torch.int64)),
    "bias has shape [4, 6]": lambda: floats(bias=t(4, 6)),
    "bias is int8": lambda: floats(bias=t(6, dtype=I8)),
    "scale_a has shape [6]": lambda: floats(scale_a=t(6)),
    "scale_a is float64": lambda: floats(scale_a=t(4, dtype=F64)),
    "scale_a has shape [4, 2]": lambda: integers(scale_a=t(4, 2)),
    "pass scale_b.t()": lambda: floats(scale_b=t(6, 1)),
    "scale_block is 64": lambda: integers(scale_block=64),
    "expected 8-bit operands": lambda: floats(scale_a=t(4, 2), scale_block=128),
    "zero_a is given with floating-point": lambda: floats(zero_a=t(1, dtype=I32)),
    "zero_a is given with block scales": lambda: integers(zero_a=t(1, dtype=I32), scale_a=t(4, 2), scale_block=128),
    "zero_a is int8": lambda: integers(zero_a=t(1, dtype=I8)),
    "b_sums has shape [4]": lambda: integers(zero_a=t(1, dtype=I32), b_sums=t(4, dtype=I32)),
    "out_scale is given without out_dtype": lambda: floats(out_scale=t(1)),
    "out_scale has shape [6]": lambda: floats(out_scale=t(6), activation="swiglu", out_dtype=I8),
    "out_zero is given with a bfloat16": lambda: floats(out_zero=t(1, dtype=I32)),
    "out_zero has shape [6]": lambda: floats(out_zero=t(6, dtype=I32), out_dtype=I8),
    "out_dtype is None": lambda: integers(alpha=0.5),
    "out_dtype is int64": lambda: floats(out_dtype=torch.int64),
    "out_dtype is int8, expected uint8": lambda: floats(out_dtype=I8, out_format="int4"),
    "out_format is 'int3'": lambda: floats(out_format="int3"),
    "alpha is complex": lambda: floats(alpha=1j),
    "activation is 'swish'": lambda: floats(activation="swish"),
    "activation is 'none'": lambda: floats(activation="none"),
    "expected an even N": lambda: floats(b=t(256, 7), activation="geglu"),
    "only a_format": lambda: packed(a_format="int4"),
    "interleave is 16": lambda: integers(interleave=16),
    "split_k is 0": lambda: floats(split_k=0),
    "split_k is 257": lambda: floats(split_k=257),
    "split_k_mode is 'atomic'": lambda: floats(split_k_mode="atomic"),
    "split_k is 9": lambda: floats(split_k=9, split_k_mode="cluster"),
    "plan is 'sm91'": lambda: floats(plan="sm91"),
    "plan is 'sm90:tile=0x8'": lambda: floats(plan="sm90:tile=0x8"),
    "plan is 'sm90:#include'": lambda: floats(plan="sm90:#include"),
    "family dp4a": lambda: floats(plan="dp4a"),
    "out has shape [6, 4]": lambda: ops.gemm_out(t(6, 4), t(4, 8), t(8, 6)),
    "out is int64": lambda: ops.gemm_out(t(4, 6, dtype=torch.int64), t(4, 8), t(8, 6)),
    "out_dtype is torch.float32": lambda: torch_gemm.gemm(t(4, 8), t(8, 6), out=t(4, 6), out_dtype=F32),
    "out_dtype is bfloat16, expected int8": lambda: ops.gemm_quant(t(4, 8), t(8, 6), out_dtype=BF16),
    "b has shape [8], expected [..., K, N]": lambda: ops.gemm_quant(t(4, 8), t(8)),
    "partials is bfloat16": lambda: ops.reduce(t(2, 4, 6)),
    "partials has shape [4, 6]": lambda: ops.reduce(t(4, 6, dtype=F32)),
    "x is int8": lambda: ops.quantize(t(4, dtype=I8), I8),
    "dtype is uint8": lambda: ops.quantize(t(4), U8),
    "granularity is 'column'": lambda: ops.quantize(t(4), I8, "column"),
}


def refusal(call):
    with pytest.raises(RuntimeError, match="tgemm: ") as raised:
        call()
    return raised.type, str(raised.value)


@each("words", BAD_CALLS)
def test_bad_calls(device, words):
    kind, message = refusal(BAD_CALLS[words])
    assert kind is RuntimeError
    assert words in message
    assert "expected" in message
    with torch.device("meta"):
        assert refusal(BAD_CALLS[words]) == (kind, message)


@needs_gpu
@each("arguments", [{"dtype": F32}, {"dtype": F64}, {"dtype": BF16, "plan": "sm80"}])
def test_cuda_never_falls_back(arguments):
    a = t(8, 8, dtype=arguments["dtype"])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ops.gemm(a, a, plan=arguments.get("plan"))
    kernels = [event.name for event in profile.events() if event.device_type == torch.profiler.DeviceType.CUDA]
    assert kernels
    assert all(name.startswith("tgemm_") for name in kernels)


@needs_gpu
@each("name", ["b", "c", "bias", "scale_a"])
def test_tensors_on_another_device(name):
    shape = {"b": (256, 6), "scale_a": (4,)}.get(name, (6,))
    assert f"{name} is on cpu" in refusal(lambda: floats(**{name: t(*shape).cpu()}))[1]
