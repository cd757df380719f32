"""Dense weights as the instruction's first operand, so that the rows of a come in steps of 8."""

from itertools import product

import pytest
import torch

from tests.support import (
    BF16,
    E4M3,
    F16,
    F32,
    I8,
    LOWER_TILES,
    SPLIT_MODES,
    SWAPPED_DENSE_TILES,
    assert_clean,
    assert_same,
    check_out,
    each,
    explain,
    fits,
    gemm,
    has_tile,
    kernels_of,
    linear_gates,
    meta,
    needs_gpu,
    operands,
    powers_of_two,
    tf32,
    whole,
)

EVERY_TILE = SWAPPED_DENSE_TILES + LOWER_TILES


def tile_of(hint):
    return explain(1, 8, 8, plan=f"sm90:{hint}").tile[:2]


@each("hint", EVERY_TILE)
def test_a_hint_gets_its_tile(hint):
    assert has_tile(explain(1000, 1000, 1000, plan=f"sm90:{hint}"), hint)


def test_the_heights_of_a_tile_share_one_kernel():
    low, high = (explain(1000, 1024, 1024, plan=f"sm90:tile={rows}x128,swap=1,split_k=1") for rows in (152, 208))
    assert (low.tile[0], high.tile[0]) == (152, 208)
    assert low.compile().cubin == high.compile().cubin


def test_integers_take_heights_in_steps_of_16():
    hints = [f"sm90:{hint},split_k=1" for hint in LOWER_TILES if "x192" in hint]
    assert {explain(1000, 1024, 1024, I8, plan=hint).tile[0] for hint in hints} == set(range(112, 193, 16))


@needs_gpu
@each("hint", EVERY_TILE)
def test_every_tile_at_its_edges(hint):
    rows, columns = tile_of(hint)
    sizes = [(1, 8, 8), (rows - 1, columns + 8, 72), (rows + 1, 3 * columns - 8, 320), (3 * rows, 2 * columns, 1592)]
    for cluster, size in product(["1x1", "2x1", "1x2"], sizes):
        check_out(*operands(*size), plan=f"sm90:{hint},cluster={cluster},split_k=1")


@needs_gpu
@each("hint", EVERY_TILE)
@each("gated", [False, True])
def test_two_waves_and_a_split_one_with_broadcasts(hint, gated):
    rows, columns = tile_of(hint)
    m, n = 21 * rows - 3, 15 * columns - 16
    terms = linear_gates(n) if gated else {"bias": whole(n), "scale_a": powers_of_two(m, 1), "activation": "relu"}
    a, b = operands(m, n, 272, I8 if not gated and fits(f"sm90:{hint}", dtype=I8, out_dtype=BF16) else F16)
    check_out(a, b, **terms, out_dtype=BF16, plan=f"sm90:{hint},split_k=1,tail_split=2")


@needs_gpu
@each("hint", ["tile=136x128,swap=1", "tile=200x128,swap=1", "tile=120x192,swap=1"])
@each("mode", SPLIT_MODES)
def test_a_lower_tile_is_split_in_every_mode(hint, mode):
    m, n = 3 * tile_of(hint)[0] - 5, 392
    options = {"plan": f"sm90:{hint}", "split_k": 3, "split_k_mode": mode}
    check_out(*operands(m, n, 840), c=whole(m, n), scale_a=powers_of_two(m, 1), **options)


@needs_gpu
@each("hint", ["tile=152x128,swap=1", "tile=104x192,swap=1"])
def test_a_lower_tile_keeps_to_its_rows_in_a_batch_and_with_a_tile_input(hint):
    m, n = 2 * tile_of(hint)[0] + 9, 392
    a, b = whole(3, m, 200, dtype=BF16), whole(3, n, 200, dtype=BF16).mT
    for terms in ({}, {"c": whole(3, m, n)}, {"out_dtype": F32}):
        check_out(a, b, plan=f"sm90:{hint},split_k=1", **terms)


@needs_gpu
@each("hint", ["tile=136x128,swap=1", "tile=168x128,swap=1", "tile=120x192,swap=1"])
def test_a_lower_tile_runs_a_program(hint):
    m, n = 2 * tile_of(hint)[0] + 9, 392
    program = {"epilogue": lambda y, of_row: y.relu() - of_row, "epilogue_args": (whole(m, 1),)}
    check_out(*operands(m, n, 1592), **program, plan=f"sm90:{hint},split_k=1")


@needs_gpu
@each("dtype", [BF16, E4M3])
def test_swapping_leaves_the_bits_as_they_are(dtype):
    a, b = torch.randn(300, 2048).to(dtype), torch.randn(520, 2048).to(dtype).t()
    for fast in (False, True) if dtype == E4M3 else (False,):
        options = {"out_dtype": BF16, "fast_accum": fast, "batch_invariant": True}
        plain = gemm(a, b, plan="sm90:swap=0", **options)
        for hint in (SWAPPED_DENSE_TILES[0], SWAPPED_DENSE_TILES[-1], LOWER_TILES[-1]):
            assert_same(gemm(a, b, plan=f"sm90:{hint}", **options), plain)


@needs_gpu
@each("hint", [*SWAPPED_DENSE_TILES, LOWER_TILES[1], "tile=16x64,slices=4,swap=1"])
def test_an_n_major_float32_weight_is_read_where_it_lies(hint):
    rows, columns = tile_of(hint)
    with tf32():
        for m, n, k in [(1, 8, 3), (rows + 1, 3 * columns - 8, 200), (3 * rows, 50 * columns, 804)]:
            a, b = operands(m, n, k, F32, "nn")
            check_out(a, b, plan=f"sm90:{hint}")
            check_out(a, b, plan=f"sm90:{hint}", **linear_gates(n))
        a, b = torch.randn(rows, 512), torch.randn(512, 1024)
        options = {"plan": f"sm90:{hint},split_k=1"}
        assert len(kernels_of(lambda: gemm(a, b, **options))) == 1
        if "slices=1" in hint:
            assert_same(gemm(a, b, **options), gemm(a, b, plan="sm90:swap=0,split_k=1"))


def test_an_n_major_float32_weight_keeps_its_key_in_tuning_files():
    with tf32():
        assert "swap=1" in str(explain(16, 6400, 1600, F32, "nn"))
        key, _, _ = torch.ops.tgemm._candidates(meta(16, 1600, dtype=F32), meta(1600, 6400, dtype=F32), arch="sm_90")
    assert key == "1x16x6400x1600 sm90 f32/k f32/k f32"


def test_rows_that_fill_no_whole_instructions_are_swapped_unasked():
    assert explain(405, 12672, 5440).tile[:2] == (208, 192)
    assert explain(290, 16448, 17152).tile[:2] == (152, 128)
    for options in ({"plan": "sm90:swap=0"}, {"plan": "sm90:tile=208x192"}, {"layout": "nn"}, {"out_dtype": F32}):
        assert "swap" not in str(explain(405, 12672, 5440, **options))


@pytest.mark.exhaustive
@each("hint", SWAPPED_DENSE_TILES)
@each("dtype", [BF16, I8, E4M3, F32])
def test_every_tile_compiles_cleanly(hint, dtype):
    terms = {"bias": meta(4096), "scale_a": meta(4096, 1, dtype=F32), "scale_b": meta(4096, dtype=F32)}
    layout, out = ("nn", F32) if dtype == F32 else ("nt", BF16)
    for activation in (None, "gelu", "swiglu"):
        options = {"activation": activation, "out_dtype": out, "fast_accum": dtype == E4M3}
        with tf32():
            assert_clean(explain(4096, 4096, 4096, dtype, layout, plan=f"sm90:{hint},split_k=1", **terms, **options))


@pytest.mark.exhaustive
@each("hint", SWAPPED_DENSE_TILES)
def test_a_long_program_does_not_spill(hint):
    def program(y, of_column, of_row):
        return torch.nn.functional.gelu((y * of_column).sin() + y.log1p()) * of_row

    options = {"epilogue": program, "epilogue_args": [meta(4096, dtype=F32), meta(4096, 1, dtype=F32)]}
    assert_clean(explain(4096, 4096, 4096, plan=f"sm90:{hint},split_k=1", **options))
