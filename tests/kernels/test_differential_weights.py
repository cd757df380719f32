"""Seeded configurations of low-bit weights and of grouped products, each on random shapes, against float64."""

import random

import torch

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    F32,
    MULTISTAGE_TILES,
    SPLIT_MODES,
    assert_same,
    check_out,
    each,
    grouped_inputs,
    low_bit_inputs,
    powers_of_two,
    reference,
    whole,
)

SHAPES = {"cpu": 1, "cuda": 12}
SWAPPED_TILES = torch.ops.tgemm._menu("sm90_swapped")


def size(draw, largest, multiple=1, remainder=0):
    """Sizes of one remainder share a kernel."""
    return round((largest // multiple) ** draw.random()) * multiple + remainder


@each("seed", range(48))
def test_low_bit_weights(device, seed):
    draw = random.Random(seed)
    family, dtype = draw.choice(low_bit_inputs.ROUTES + [("sm90", BF16)] * 5 + [("sm90", E4M3)] * 2)
    builds = low_bit_inputs.FORMATS | {"fp12": low_bit_inputs.fp12}
    build = builds[draw.choice(["plain_int4", "gptq", "mxfp4"] if dtype == E4M3 else [*builds])]
    hint = draw.choice(SWAPPED_TILES) if family == "sm90" else f"tile={draw.choice(MULTISTAGE_TILES)}"
    mode = draw.choice([None, None, *SPLIT_MODES])
    options = {"plan": f"{family}:{hint}", "split_k_mode": mode, "out_dtype": draw.choice([F32, BF16])}
    options["activation"] = draw.choice([None, "relu"])
    batch, n_remainder, k_remainder = draw.choice([(), (2,)]), draw.choice([0, 0, 1]), draw.choice([0, 0, 32, 2])
    for _ in range(SHAPES[device]):
        m, n, k = size(draw, 300), size(draw, 416, 16, n_remainder), 256 + size(draw, 768, 256, k_remainder)
        terms = {"bias": whole(n), "scale_a": powers_of_two(m, 1), "c": whole(m, n)}
        drawn = {name: terms[name] for name in list(terms)[: seed % 4]}
        check_out(**build(m, n, k, dtype, batch), **drawn, **options, split_k=draw.randint(2, 4) if mode else 1)


@each("seed", range(32))
def test_grouped_products(device, seed):
    draw = random.Random(seed)
    form, gathers = grouped_inputs.FORMS[seed % len(grouped_inputs.FORMS)], draw.random() < 0.5
    hints = [*grouped_inputs.HOPPER_TILES, *(f"sm80:tile={tile}" for tile in MULTISTAGE_TILES)]
    plan = "simt:tile=64x64" if form in ("f32", "f64") else draw.choice(hints)
    options = {"plan": plan, "activation": draw.choice([None, "relu"]), "out_dtype": draw.choice([F32, BF16])}
    k_remainder = draw.choice([0, 0, 16])
    for _ in range(SHAPES[device]):
        rows = [draw.choice([0, size(draw, 300)]) for _ in range(1 + size(draw, 12))]
        n, k = 128 + size(draw, 288, 16), 128 + size(draw, 640, 128, k_remainder)
        call = grouped_inputs.call_of(form, rows, n, k, gathers, spare=draw.randint(2, 40))
        call |= options | {"bias": whole(len(rows), n)}
        assert_same(torch_gemm.grouped_gemm(**call), reference.grouped_gemm(**call))
