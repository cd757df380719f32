"""Split-K in each mode, the op `reduce`, and batch invariance."""

import torch

import torch_gemm
from tests.support import (
    BF16,
    CLUSTERS,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    I32,
    OPERAND_PAIRS,
    OUTPUTS,
    SPLIT_MODES,
    TILES,
    U8,
    as_output,
    assert_same,
    check,
    check_out,
    check_tile,
    each,
    gemm,
    needs_gpu,
    operands,
    powers_of_two,
    reference,
    surrounded,
    tile_hint,
    whole,
)


@each("mode", SPLIT_MODES)
@each("dtypes", OPERAND_PAIRS)
def test_every_operand_type(device, mode, dtypes):
    for splits in (2, 3, 8):
        check_out(*operands(70, 139, 1100, dtypes, batch=(2,)), split_k=splits, split_k_mode=mode)


@each("mode", SPLIT_MODES)
@each("out", OUTPUTS)
def test_every_output_type_with_the_whole_epilogue(device, mode, out):
    for m, n in [(5, 160), (130, 77)]:
        terms = {"c": whole(m, n), "bias": whole(n), "scale_a": powers_of_two(m), "scale_b": powers_of_two(n)}
        terms |= {"zero_a": whole(m, dtype=I32), "out_scale": powers_of_two(n), "activation": "relu", "beta": 2}
        check_out(*operands(m, n, 400, (U8, I8)), split_k=3, split_k_mode=mode, **terms, **as_output(out))


@needs_gpu
@each("mode", SPLIT_MODES)
@each("tile", [tile for tile in TILES if tile[2] == "cooperative"])
def test_every_tile(mode, tile):
    rows, columns, _ = tile
    for cluster in CLUSTERS:
        a, b = operands(2 * rows + 1, 2 * columns + 3, 700)
        check_tile(a, b, tile_hint(tile, cluster), split_k=5, split_k_mode=mode)


@each("mode", [None, "serial", "batched"])
@each("k", [1, 200, 20000])
def test_256_splits_or_as_many_as_k_has(device, mode, k):
    check(*operands(9, 20, k, layout="tn"), split_k=256, split_k_mode=mode, out_dtype=F32)


@needs_gpu
@each("mode", SPLIT_MODES)
def test_far_more_ctas_than_run_at_once(mode):
    check(*operands(300, 300, 512, batch=(100,)), split_k=8, split_k_mode=mode)


@needs_gpu
@each("mode", ["serial", "batched"])
def test_the_workspace_is_bounded(mode):
    a, b = operands(4096, 4096, 1024)
    torch.cuda.reset_peak_memory_stats()
    result = gemm(a, b, split_k=16, split_k_mode=mode)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 257 << 20
    assert_same(result, reference.gemm(a, b))


@each("mode", SPLIT_MODES)
def test_partial_sums_are_not_rounded(device, mode):
    b = torch.zeros(1024, 1)
    b[:257], b[512:768] = 1, -1
    a, bias = torch.ones(1, 1024, dtype=BF16), torch.tensor([2.0])
    assert gemm(a, b.to(BF16), bias=bias, activation="relu", split_k=2, split_k_mode=mode).item() == 3


@needs_gpu
def test_all_modes_give_the_same_bits():
    a, b = torch.randn(100, 3000).to(BF16), torch.randn(200, 3000).to(BF16).t()
    first, *others = (gemm(a, b, split_k=6, split_k_mode=mode, out_dtype=F32) for mode in SPLIT_MODES)
    for other in others:
        assert_same(other, first)


@needs_gpu
@each("dtype", [BF16, F16, E4M3])
@each("shape", [(4096, 4096), (256, 16384), (1000, 777)])
@each("options", [{}, {"fast_accum": True, "activation": "gelu_tanh"}, {"split_k": 3}])
def test_batch_invariance(dtype, shape, options):
    n, k = shape
    a, b = torch.randn(4096, k).to(dtype), torch.randn(n, k).to(dtype).t()
    options = options | {"bias": torch.randn(n), "out_dtype": F32, "batch_invariant": True}
    everything = gemm(a, b, **options)
    for m in (1, 7, 64, 257):
        assert_same(gemm(a[m : 2 * m], b, **options), everything[m : 2 * m])
    assert_same(gemm(a[:48].view(3, 16, k), b.expand(3, k, n), **options).view(48, n), everything[:48])
    assert_same(gemm(a[:64].t().contiguous().t(), b, **options), everything[:64])


@each("dtype", [F32, I32, F64])
@each("out", [None, BF16, E4M3, I8, "int4"])
def test_reduce(device, dtype, out):
    for splits, m, n in [(1, 1, 1), (0, 3, 4), (3, 17, 64), (19, 5, 131)]:
        partials = whole(splits, 2, m, n, dtype=dtype, limit=9)
        terms = {"c": whole(m, n), "bias": whole(n), "scale_a": powers_of_two(m), "scale_b": powers_of_two(2, 1, n)}
        for view in (partials, surrounded(partials, transposed=True)[0], surrounded(partials, aligned=False)[0]):
            actual = torch_gemm.reduce(view, activation="relu", **terms, **as_output(out))
            assert_same(actual, reference.reduce(partials, activation="relu", **terms, **as_output(out)))


@each("dtype", [F32, I32, F64])
def test_reduce_adds_in_index_order(device, dtype):
    partials = (torch.randn(21, 8, 36, dtype=F64) * 1e8).to(dtype)
    assert_same(torch_gemm.reduce(partials), sum(partials.unbind()))


@each("activation", [*reference.ACTIVATIONS, *reference.GATES])
def test_reduce_in_float64(device, activation):
    partials = torch.randn(3, 9, 22, dtype=F64)
    expected = reference.reduce(partials, activation=activation)
    torch.testing.assert_close(torch_gemm.reduce(partials, activation=activation), expected, rtol=1e-12, atol=1e-12)


def test_float64_is_rounded_once(device):
    just_above_a_tie = torch.full((1, 1, 1), 257 + 2.0**-30, dtype=F64)
    assert torch_gemm.reduce(just_above_a_tie, out_dtype=BF16).item() == 258
