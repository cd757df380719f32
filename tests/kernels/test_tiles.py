"""Every tile of the Hopper kernel, at sizes around its edges and its pipeline."""

from itertools import product

from tests.support import (
    BF16,
    CLUSTERS,
    E4M3,
    F32,
    I8,
    TILES,
    as_output,
    check_tile,
    each,
    fits,
    linear_gates,
    meta,
    needs_gpu,
    operands,
    powers_of_two,
    tile_hint,
    whole,
)

KINDS = [(BF16, "nt"), (BF16, "tn"), (E4M3, "nt"), (I8, "nt")]
VECTOR = meta(4096, dtype=F32)
EVERY_BROADCAST = {"dtype": I8, "c": meta(4096), "bias": VECTOR, "scale_a": VECTOR, "scale_b": VECTOR}
GATED = {"activation": "swiglu", "bias": VECTOR, "out_dtype": F32}


@each("tile", TILES)
def test_no_tile_is_left_out_of_the_plainest_products(tile):
    assert all(fits(tile_hint(tile), dtype=dtype) for dtype in (BF16, I8))


@needs_gpu
@each("case", [(t, kind) for t, kind in product(TILES, KINDS) if fits(tile_hint(t), dtype=kind[0], layout=kind[1])])
def test_edges(case):
    tile, (dtype, layout) = case
    rows, columns, _ = tile
    k = 128 // dtype.itemsize
    sizes = [(1, 8, 1), (2, columns, k), (rows - 1, columns + 8, k + 1), (rows + 1, 3 * columns - 8, 5 * k)]
    sizes.append((3 * rows, 2 * columns, 25 * k - 1))
    for cluster in CLUSTERS:
        for size in sizes:
            check_tile(*operands(*size, dtype, layout), tile_hint(tile, cluster))


@needs_gpu
@each("tile", [tile for tile in TILES if fits(tile_hint(tile), **EVERY_BROADCAST)])
def test_many_tiles_a_cta_with_every_broadcast(tile):
    m, n = 2100, 1552
    a, b = operands(m, n, 144, I8, batch=(3,))
    terms = {"scale_a": powers_of_two(3, m, 1), "scale_b": powers_of_two(3, 1, n), "bias": whole(n, dtype=F32)}
    for cluster in CLUSTERS:
        check_tile(a, b, tile_hint(tile, cluster), c=whole(3, m, n), **terms)


@needs_gpu
@each("case", [(t, out) for t, out in product(TILES, [F32, BF16, I8, "int4"]) if fits(tile_hint(t), **as_output(out))])
def test_every_output_width(case):
    tile, out = case
    rows, columns, _ = tile
    for n in (2 * columns + 32, columns + 1):
        check_tile(*operands(rows + 17, n, 24), tile_hint(tile), **as_output(out))


@needs_gpu
@each("case", [(t, layout) for t, layout in product(TILES, ["nt", "nn"]) if fits(tile_hint(t), layout=layout, **GATED)])
def test_gate_and_up_meet_in_every_tile(case):
    tile, layout = case
    rows, columns, _ = tile
    n = 3 * columns + 16
    a, b = operands(2 * rows + 1, n, 72, layout=layout)
    for cluster in CLUSTERS:
        check_tile(a, b, tile_hint(tile, cluster), **linear_gates(n), out_dtype=F32)
