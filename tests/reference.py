"""The contract in float64, written apart from the implementations that it checks."""

import torch
import torch.nn.functional as F

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

ACTIVATIONS = {
    "relu": torch.relu,
    "gelu": lambda y: y * torch.special.ndtr(y),
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def activate(y, activation):
    if activation in GATES:
        gate, up = y.chunk(2, -1)
        return ACTIVATIONS[GATES[activation]](gate) * up
    return ACTIVATIONS[activation](y) if activation else y


def by_row(tensor):
    return tensor.double().reshape(-1, 1) if tensor.dim() < 2 else tensor.double()


def convert(y, dtype, out_format=None, zero=0):
    if out_format:
        lowest = -8 if out_format == "int4" else 0
        nibbles = (y.nan_to_num(0).round() + zero).clamp(lowest, lowest + 15).long() % 16
        nibbles = F.pad(nibbles, (0, y.shape[-1] % 2))
        return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)
    if not dtype.is_floating_point:
        return (y.nan_to_num(0).round() + zero).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)
    return (y.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max) if dtype in FP8 else y).to(dtype)


def epilogue(
    sums,
    default_dtype,
    *,
    c=None,
    bias=None,
    scale_a=None,
    scale_b=None,
    out_scale=None,
    out_zero=None,
    alpha=1,
    beta=1,
    activation=None,
    out_dtype=None,
    out_format=None,
):
    y = alpha * sums
    if scale_a is not None:
        y = y * by_row(scale_a)
    if scale_b is not None:
        y = y * scale_b.double()
    if c is not None and beta != 0:
        y = y + beta * c.double()
    if bias is not None:
        y = y + bias.double()
    y = activate(y, activation)
    if out_scale is not None:
        y = y / out_scale.double()
    if default_dtype == torch.int32 and (scale_a is not None or scale_b is not None):
        default_dtype = torch.bfloat16
    return convert(y, out_dtype or default_dtype, out_format, 0 if out_zero is None else out_zero.item())


def gemm(a, b, *, zero_a=None, **arguments):
    for without_effect in ("b_sums", "split_k", "split_k_mode", "fast_accum", "batch_invariant", "plan"):
        arguments.pop(without_effect, None)
    sums = (a.double() if zero_a is None else a.double() - by_row(zero_a)) @ b.double()
    if not a.dtype.is_floating_point:
        return epilogue(sums.long().int().double(), torch.int32, **arguments)
    return epilogue(sums, torch.bfloat16 if a.dtype in FP8 else a.dtype, **arguments)


def reduce(partials, **arguments):
    return epilogue(partials.double().sum(0), partials.dtype, **arguments)
