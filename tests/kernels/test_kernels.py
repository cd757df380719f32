"""Kernels that cover every tile, type, epilogue step and split mode compile cleanly. No GPU is needed."""

import re
from itertools import product

import pytest

from tests import support
from tests.support import (
    BF16,
    DTYPES,
    E4M3,
    E5M2,
    F16,
    F32,
    I8,
    I32,
    OUTPUTS,
    SPLIT_MODES,
    TILES,
    U8,
    as_output,
    each,
    explain,
    fits,
    has_tile,
    machine_code,
    meta,
    reference,
    tile_hint,
)

SIZE = 4096
ROWS, COLUMNS = meta(SIZE, 1, dtype=F32), meta(SIZE, dtype=F32)
SCALES = {"scale_a": ROWS, "scale_b": COLUMNS}
REQUANTISE = SCALES | {"bias": COLUMNS, "activation": "gelu_tanh", "out_scale": meta(dtype=F32), "out_dtype": I8}
EVERY_TERM = REQUANTISE | {"c": meta(SIZE, SIZE), "zero_a": meta(dtype=I32), "out_zero": meta(dtype=I32)}
BLOCK_SCALES = {"scale_a": meta(SIZE, 32, dtype=F32), "scale_b": meta(32, 32, dtype=F32), "scale_block": 128}
LAYERS = {
    "plain": {},
    "transposed": {"layout": "tn", "dtype": F16, "bias": COLUMNS},
    "scale_and_bias": {"dtype": I8, "scale_b": COLUMNS, "bias": COLUMNS},
    "promoted": {"dtype": E4M3, **SCALES},
    "fast": {"dtype": E5M2, "fast_accum": True, **SCALES},
    "block_scales": {"dtype": E4M3, **BLOCK_SCALES},
    "requantised": {"dtype": I8, **REQUANTISE},
    "every_term": {"dtype": U8, **EVERY_TERM},
}


def assert_clean(n=SIZE, k=SIZE, **arguments):
    plan = explain(SIZE, n, k, **arguments)
    assert "plan" not in arguments or has_tile(plan, arguments["plan"]), plan
    support.assert_clean(plan)


@pytest.mark.exhaustive
@each("case", [(tile, layer) for tile in TILES for layer in LAYERS if fits(tile_hint(tile), **LAYERS[layer])])
def test_every_tile(case):
    tile, layer = case
    assert_clean(plan=tile_hint(tile), split_k=1, **LAYERS[layer])


@each("layer", LAYERS)
def test_every_layer_on_the_planner_s_tile(layer):
    assert_clean(**LAYERS[layer])


@each("layer", ["promoted", "block_scales", "float32"])
def test_few_sums_take_all_their_operands_from_one_register_bank(layer, tmp_path):
    plan = explain(SIZE, SIZE, SIZE, **(LAYERS | {"float32": {"dtype": F32, "plan": "simt"}})[layer])
    instructions = re.findall(r"FFMA (.*);", machine_code(plan.compile(), tmp_path))
    registers = [[int(number) for number in re.findall(r"\bR(\d+)", text)] for text in instructions]
    banks = [{number % 2 for number in sources} for target, *sources in registers if target in sources]
    assert len(banks) >= 64
    assert sum(len(used) == 1 for used in banks) < len(banks) / 5


@pytest.mark.exhaustive
@each("mode", SPLIT_MODES)
@each("layer", LAYERS)
@each("tile", [(64, 64, "cooperative"), (128, 256, "cooperative")])
def test_every_split_mode(mode, layer, tile):
    assert_clean(plan=tile_hint(tile), split_k=4, split_k_mode=mode, **LAYERS[layer])


@pytest.mark.exhaustive
@each("activation", [*reference.ACTIVATIONS, *reference.GATES])
def test_every_activation(activation):
    assert_clean(activation=activation, bias=COLUMNS)


@pytest.mark.exhaustive
@each("out", OUTPUTS)
def test_every_output(out):
    assert_clean(dtype=I8, alpha=3, **as_output(out))


@pytest.mark.exhaustive
@each("dtype", DTYPES)
def test_every_type_of_c(dtype):
    assert_clean(c=meta(SIZE, SIZE, dtype=dtype), activation="swiglu")


@pytest.mark.exhaustive
@each("case", [*product(["64x48", "128x128", "128x192", "256x128"], [I8]), ("128x256", E4M3)])
def test_block_scales_by_column(case):
    tile, dtype = case
    scales = BLOCK_SCALES | {"scale_b": meta(32, SIZE, dtype=F32)}
    assert_clean(dtype=dtype, plan=f"sm90:tile={tile}", split_k=1, **scales)


@pytest.mark.exhaustive
@each("case", [("128x256", 2048 + 16), ("128x256", 2048 + 32), ("128x192", 2048 + 32), ("192x128", 2048 + 32)])
def test_block_scales_of_a_gated_weight_whose_halves_meet_inside_a_block(case):
    tile, half = case
    scales = BLOCK_SCALES | {"scale_b": meta(32, 33, dtype=F32)}
    assert_clean(n=2 * half, dtype=E4M3, activation="swiglu", plan=f"sm90:tile={tile}", split_k=1, **scales)


@pytest.mark.exhaustive
@each("case", [*product(["64x256", "128x256"], ["gelu", "swiglu"]), ("128x128", "gelu"), ("192x128", "gelu")])
@each("layer", ["plain", "block_scales"])
def test_gemm_quant(case, layer):
    tile, activation = case
    assert_clean(block_quantized=True, activation=activation, plan=f"sm90:tile={tile}", split_k=1, **LAYERS[layer])


@each("out", [BF16, I8])
def test_an_output_that_tma_cannot_address(out):
    assert_clean(n=50257, k=768, out_dtype=out)
