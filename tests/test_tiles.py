"""Every tile of the Hopper kernel, at sizes around its edges and its pipeline."""

from support import (
    BF16,
    E4M3,
    F32,
    I8,
    PATCHES,
    TILES,
    as_output,
    check,
    check_out,
    each,
    linear_gates,
    needs_gpu,
    operands,
    powers_of_two,
    tile_hint,
    whole,
)


@needs_gpu
@each("tile", TILES)
@each("kind", [(BF16, "nt"), (BF16, "tn"), (E4M3, "nt"), (I8, "nt")])
def test_edges(tile, kind):
    dtype, layout = kind
    rows, columns, _ = tile
    step = 128 // dtype.itemsize
    sizes = [(1, 8, 1), (2, columns, step), (rows - 1, columns + 8, step + 1), (rows + 1, 3 * columns - 8, 5 * step)]
    sizes.append((3 * rows, 2 * columns, 25 * step - 1))
    for patch in PATCHES:
        for m, n, k in sizes:
            check_out(*operands(m, n, k, dtype, layout), plan=tile_hint(tile, patch), split_k=1)


@needs_gpu
@each("tile", TILES)
def test_many_tiles_a_block_with_every_term(tile):
    m, n = 2100, 1552
    a, b = operands(m, n, 144, I8, batch=(3,))
    terms = {"scale_a": powers_of_two(3, m, 1), "scale_b": powers_of_two(3, 1, n), "bias": whole(n, dtype=F32)}
    for patch in PATCHES:
        check(a, b, c=whole(3, m, n), plan=tile_hint(tile, patch), split_k=1, **terms)


@needs_gpu
@each("tile", TILES)
@each("out", [F32, BF16, I8, "int4"])
def test_every_output_width(tile, out):
    rows, columns, _ = tile
    for n in (2 * columns + 32, columns + 1):
        check_out(*operands(rows + 17, n, 24), plan=tile_hint(tile), split_k=1, **as_output(out))


@needs_gpu
@each("tile", TILES)
@each("layout", ["nt", "nn"])
def test_gate_and_up_meet_in_every_tile(tile, layout):
    rows, columns, _ = tile
    n = 3 * columns + 16
    a, b = operands(2 * rows + 1, n, 72, layout=layout)
    for patch in PATCHES:
        check_out(a, b, **linear_gates(n), out_dtype=F32, plan=tile_hint(tile, patch), split_k=1)
