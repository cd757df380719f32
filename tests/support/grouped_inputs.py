"""Grouped products whose results are exact."""

import torch

from tests.support import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, U8, low_bit_inputs, powers_of_two, surrounded, whole
from tests.support.low_bit_inputs import E8M0, in_poison

# Around each size of tile, with empty groups first, last and together.
SIZES = [0, 1, 7, 8, 9, 0, 0, 16, 33, 63, 64, 65, 127, 129, 200, 256, 257, 530, 0]
FORMS = ["bf16", "f16_nn", "f32", "f64", "fp8_row", "fp8_block", "int8", "int8_block"]
FORMS += ["int4", "int4_zeros", "mxfp4", "nvfp4", "int8_weight", "fp8_weight", "int4_fp8"]
HOPPER_TILES = [f"sm90:{hint}" for kind in ("sm90", "sm90_swapped") for hint in torch.ops.tgemm._menu(kind, True)]


def ends(sizes):
    return torch.tensor(sizes).cumsum(0).int()


def arguments_of(form, groups, rows, n, k):
    blocks = -(-k // 128)

    def dense(dtype, b_dtype=None, k_major=True):
        b = surrounded(whole(groups, k, n, dtype=b_dtype or dtype), k_major)[0]
        return {"a": surrounded(whole(rows, k, dtype=dtype))[0], "b": b}

    def low_bit(kind, group, scale=BF16, dtype=BF16):
        weight = low_bit_inputs.weight(kind, n, k, group, scale, (groups,))
        return {"a": surrounded(whole(rows, k, dtype=dtype))[0], **weight}

    def by_row():
        return {"scale_a": powers_of_two(rows, 1)}

    def by_block():
        scale_b = powers_of_two(groups, blocks, -(-n // 128))
        return {"scale_a": in_poison(powers_of_two(rows, blocks), False), "scale_b": scale_b, "scale_block": 128}

    return {
        "bf16": lambda: dense(BF16),
        "f16_nn": lambda: dense(F16, k_major=False),
        "f32": lambda: dense(F32),
        "f64": lambda: dense(F64),
        "fp8_row": lambda: dense(E4M3, E5M2) | by_row() | {"scale_b": powers_of_two(groups, n)},
        "fp8_block": lambda: dense(E4M3) | by_block(),
        "int8": lambda: dense(U8, I8, k_major=False) | by_row() | {"scale_b": powers_of_two(groups)},
        "int8_block": lambda: dense(I8) | by_block() | {"scale_b": powers_of_two(groups, 1, n)},
        "int4": lambda: low_bit("int4", 128),
        "int4_zeros": lambda: low_bit("uint4", 64, dtype=F16) | {"zero_b": whole(groups, -(-k // 64), n, dtype=U8)},
        "mxfp4": lambda: low_bit("fp4", 32, E8M0),
        "nvfp4": lambda: low_bit("fp4", 16, E4M3) | {"scale_b2": powers_of_two(groups)},
        "int8_weight": lambda: low_bit(I8, 0, F32),
        "fp8_weight": lambda: low_bit(E4M3, 128),
        "int4_fp8": lambda: low_bit("int4", 128, dtype=E4M3) | by_row(),
    }[form]()


def call_of(form, sizes=SIZES, n=272, k=400, gathers=False, spare=21):
    rows = sum(sizes) + spare
    arguments = arguments_of(form, len(sizes), 50 if gathers else rows, n, k) | {"offsets": ends(sizes)}
    if gathers:
        arguments["a_rows"] = torch.randint(-1, 51, (rows,), dtype=I32)
    return arguments
