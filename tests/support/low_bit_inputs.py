"""Calls with low-bit weights whose results are exact."""

import torch

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    I8,
    U8,
    linear_gates,
    poisoned,
    powers_of_two,
    reference,
    surrounded,
    whole,
)

E8M0 = torch.float8_e8m0fnu
FOUR_BITS = ["int4", "uint4", "fp4"]
WEIGHTS = [*FOUR_BITS, I8, U8, E4M3, E5M2]
SCALE_TYPES = [BF16, F32, E4M3, F16, E8M0]
GROUPS = [0, 16, 32, 64, 128, 256, 384]

# Each family with the 16-bit inputs that most tests give it, and then with all that it takes.
USUAL = {"sm90": BF16, "sm80": BF16, "sm75": F16, "simt": BF16}
ROUTES = [(family, dtype) for family in USUAL for dtype in (BF16, F16, E4M3) if (family, dtype) != ("sm75", BF16)]
ROUTES_OF_16_BITS = [(family, dtype) for family, dtype in ROUTES if dtype != E4M3]


def pinned(family, **more):
    return {"plan": f"{family}:tile=32x64", "split_k": 1, "out_dtype": F32} | more


def count(size, group):
    return -(-size // group) if group else 1


def in_poison(tensor, transposed=True, aligned=True):
    """By default with K contiguous, as checkpoints store a weight and its scales."""
    if tensor.dtype != E8M0:
        return surrounded(tensor, transposed, aligned)[0]
    view, buffer = surrounded(tensor.view(U8), transposed, aligned)
    buffer.masked_fill_(buffer == poisoned(1, dtype=U8), 255)  # NaN
    return view.view(E8M0)


def signed_powers(*shape, dtype):
    if dtype == E8M0:
        return torch.randint(125, 129, shape, dtype=U8).view(E8M0)
    return (powers_of_two(*shape) * (2 * torch.randint(2, shape) - 1)).to(dtype)


def random_bytes(*shape, dtype=U8):
    return torch.randint(256, shape, dtype=U8).view(dtype)


def weight(kind, n, k, group=128, scale=BF16, batch=()):
    """gemm's arguments for a weight of any codes, with a different scale for each group."""
    if kind in FOUR_BITS:
        arguments = {"b": random_bytes(*batch, k // 2, n), "b_format": kind}
    else:
        is_float = kind.is_floating_point
        arguments = {
            "b": whole(*batch, k, n, dtype=kind, limit=8) if is_float else random_bytes(*batch, k, n, dtype=kind)
        }
    scale_b = in_poison(signed_powers(*batch, count(k, group), n, dtype=scale))
    return arguments | {"b": in_poison(arguments["b"]), "scale_b": scale_b, "scale_block": group}


def layer(m, n, k, kind="int4", dtype=BF16, group=128, scale=BF16, batch=()):
    a, _ = surrounded(whole(*batch, m, k, dtype=dtype))
    return {"a": a} | weight(kind, n, k, group, scale, batch)


def with_zeros(arguments, dtype=U8, low=0, high=15, shape=None):
    zeros = torch.randint(low, high + 1, arguments["scale_b"].shape if shape is None else shape).to(dtype)
    return arguments | {"zero_b": in_poison(zeros) if zeros.dim() > 1 else zeros}


def n_major(arguments, names=("scale_b", "zero_b")):
    """With each group's columns contiguous, as GPTQ and AWQ store them."""
    return arguments | {name: in_poison(arguments[name], transposed=False) for name in names if name in arguments}


def values_of(arguments):
    return reference.dequantized(**{name: value for name, value in arguments.items() if name != "a"})


def mxfp4(m, n, k, dtype, batch=()):
    return layer(m, n, k, "fp4", dtype, 32, E8M0, batch)


def nvfp4(m, n, k, dtype, batch=()):
    return layer(m, n, k, "fp4", dtype, 16, E4M3, batch) | {"scale_b2": torch.tensor(0.5)}


def gptq(m, n, k, dtype, batch=()):
    return with_zeros(layer(m, n, k, "uint4", dtype, 128, F16, batch))


def plain_int4(m, n, k, dtype, batch=()):
    return layer(m, n, k, "int4", dtype, batch=batch)


def plain_int8(m, n, k, dtype, batch=()):
    return layer(m, n, k, I8, dtype, batch=batch)


def fp12(m, n, k, dtype, batch=()):
    """Each row spans more bits than any other low-bit weight has."""
    codes, scale = torch_gemm.pack_fp12(whole(*batch, n, k, dtype=F32, limit=100) * powers_of_two(*batch, n, 1))
    a, _ = surrounded(whole(*batch, m, k, dtype=dtype))
    return {"a": a, "b": in_poison(codes.mT), "scale_b": in_poison(scale.mT), "b_format": "fp12"}


FORMATS = {build.__name__: build for build in (plain_int4, plain_int8, gptq, mxfp4, nvfp4)}


def gates(n):
    return linear_gates(n, gate=8192)
