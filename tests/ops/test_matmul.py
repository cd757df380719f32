"""gemm(a, b) is torch.matmul(a, b), for every shape and stride."""

import pytest
import torch

from tests.support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    LAYOUTS,
    assert_same,
    check,
    check_out,
    each,
    gemm,
    needs_gpu,
    operands,
    whole,
)


@each("dtype", [BF16, F16, E4M3, I8])
@each("layout", LAYOUTS)
@each("aligned", [True, False])
def test_layouts(device, dtype, layout, aligned):
    for m, n, k in [(1, 1, 1), (2, 2, 2), (65, 127, 129), (200, 264, 328)]:
        check(*operands(m, n, k, dtype, layout, aligned=aligned))
    check(*operands(70, 72, 40, dtype, layout, batch=(3,), aligned=aligned))


@each("dtype", [F32, F64])
def test_wide_operands(device, dtype):
    check(*operands(33, 17, 65, dtype), bias=whole(17, dtype=dtype), alpha=0.5)


@each(
    "shapes",
    [
        ((24,), (24,)),
        ((24,), (24, 9)),
        ((9, 24), (24,)),
        ((24,), (3, 24, 9)),
        ((2, 3, 9, 24), (24,)),
        ((3, 9, 24), (24, 16)),
        ((3, 1, 24), (24, 16)),
        ((9, 24), (3, 24, 16)),
        ((1, 9, 24), (3, 24, 16)),
        ((2, 1, 9, 24), (3, 24, 16)),
        ((2, 1, 3, 1, 2, 9, 24), (1, 3, 1, 2, 1, 24, 16)),
    ],
)
def test_shape_rules(device, shapes):
    a, b = (whole(*shape) for shape in shapes)
    assert check(a, b).shape == torch.matmul(a, b).shape
    check(a, b, c=whole(*torch.matmul(a, b).shape))


@each("shape", [(1, 24576, 496), (33, 255, 513), (16, 100, 200), (32, 3420, 1280), (7, 50257, 768)])
@each("dtype", [BF16, I8])
def test_shapes_from_models(device, shape, dtype):
    m, n, k = shape
    check(whole(m, k, dtype=dtype), whole(n, k, dtype=dtype).t())


@each("stride", [0, 1, 7])
def test_the_stride_of_a_single_row_or_column_does_not_matter(device, stride):
    check(whole(64).as_strided((1, 64), (stride, 1)), whole(64, 24))
    check(whole(24, 64), whole(64).as_strided((64, 1), (1, stride)))
    check(whole(24).as_strided((24, 1), (1, stride)), whole(16).as_strided((1, 16), (stride, 1)))


VIEWS = {
    "pitch_51": lambda rows, columns, dtype: whole(rows, 51, dtype=dtype)[:, :columns],
    "offset_1": lambda rows, columns, dtype: whole(rows * columns + 1, dtype=dtype)[1:].view(rows, columns),
    "expanded_rows": lambda rows, columns, dtype: whole(1, columns, dtype=dtype).expand(rows, columns),
    "expanded_columns": lambda rows, columns, dtype: whole(rows, 1, dtype=dtype).expand(rows, columns),
    "unfolded": lambda rows, columns, dtype: whole(16 * rows + columns, dtype=dtype).unfold(0, columns, 16)[:rows],
    "every_other_row": lambda rows, columns, dtype: whole(2 * rows, columns, dtype=dtype)[::2],
    "every_other_column": lambda rows, columns, dtype: whole(rows, 2 * columns, dtype=dtype)[:, ::2],
}


@each("view", VIEWS)
@each("dtype", [BF16, I8])
def test_odd_views(device, view, dtype):
    make = VIEWS[view]
    check(make(40, 48, dtype), make(48, 32, dtype), c=make(40, 32, dtype), bias=whole(33)[1:], out_dtype=F32)


def test_a_lazily_negated_view(device):
    check(torch._neg_view(whole(9, 16)), whole(16, 8))


def test_permuted_batches(device):
    queries, keys = whole(2, 40, 3, 16).transpose(1, 2), whole(2, 24, 3, 16).permute(0, 2, 3, 1)
    check(queries, keys)
    check(queries, whole(16, 24))


@each("shapes", [((0, 8), (8, 4)), ((4, 8), (8, 0)), ((4, 0), (0, 8)), ((0, 4, 8), (8, 4)), ((0,), (0,))])
def test_empty(device, shapes):
    a, b = (whole(*shape) for shape in shapes)
    assert_same(gemm(a, b), torch.matmul(a, b))


def test_an_empty_k_leaves_the_epilogue(device):
    check(whole(3, 5, 0), whole(0, 7), c=whole(3, 5, 7), bias=whole(7), beta=2, activation="relu")


def test_scalars(device):
    ones = torch.ones(1024, 1024, dtype=BF16)
    assert (gemm(ones, ones, ones, alpha=2, beta=3, out_dtype=F32) == 2051).all()


@each("dtype", [BF16, F16])
@each("shape", [(300, 520, 1000), (8, 1024, 4096)])
def test_random_data_is_as_accurate_as_matmul(device, dtype, shape):
    m, n, k = shape
    a, b = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype).t()
    exact = a.double() @ b.double()
    assert (gemm(a, b) - exact).norm() <= 1.001 * (torch.matmul(a, b) - exact).norm()


def test_a_batch_of_70000(device):
    check(whole(70000, 2, 8), whole(70000, 8, 8))


@needs_gpu
@each("n", [32768, 32769])
def test_an_output_of_more_than_2_to_the_31_elements(n):
    a, b = whole(66000, 16, dtype=I8), whole(n, 16, dtype=I8).t()
    assert_same(gemm(a, b, out_dtype=I8)[-200:], (a[-200:].double() @ b.double()).to(I8))


@needs_gpu
@each("pitch", [2**24, 2**24 + 1])
def test_offsets_above_2_to_the_31(pitch):
    buffer = torch.empty(130 * pitch, dtype=I8)
    a, c = (buffer.as_strided((130, 48), (pitch, 1), offset) for offset in (0, 64))
    a.copy_(whole(130, 48, dtype=I8))
    c.copy_(whole(130, 48, dtype=I8))
    check(a, whole(48, 48, dtype=I8).t(), c=c)


@each("transposed", [False, True])
@each("aligned", [True, False])
def test_out_takes_any_strides(device, transposed, aligned):
    for m, n in [(1, 1), (65, 72), (130, 255)]:
        check_out(*operands(m, n, 40, batch=(2,)), transposed, aligned)


@each("dtype", [BF16, F32])
@each("split_k", [1, 3])
def test_out_may_be_c(device, dtype, split_k):
    a, b = operands(200, 136, 256)
    c = whole(200, 136, dtype=dtype)
    expected = gemm(a, b, c, beta=2, out_dtype=dtype)
    version = c._version
    torch.ops.tgemm.gemm_out(c, a, b, c, beta=2, split_k=split_k)
    assert_same(c, expected)
    assert c._version > version


def test_out_may_lie_between_the_rows_of_an_input(device):
    buffer, b = whole(20, 64), whole(32, 32)
    expected = gemm(buffer[:, :32], b)
    torch.ops.tgemm.gemm_out(buffer[:, 32:], buffer[:, :32], b)
    assert_same(buffer[:, 32:], expected)


OVERLAPS = {
    "overlaps a": lambda x: (x[:, :32], {"a": x[:, :32]}),
    "overlaps b": lambda x: (x[:, :32], {"b": x[:, 31:63]}),
    "overlaps c": lambda x: (x[:, :32], {"c": x[:, :32].t()}),
    "overlaps bias": lambda x: (x[:, :32], {"bias": x[31, :32]}),
    "do not overlap": lambda x: (x.as_strided((32, 32), (31, 1)), {}),
}


@each("message", OVERLAPS)
def test_any_other_overlap_is_refused_with_nothing_written(device, message):
    buffer = whole(32, 64)
    before = buffer.clone()
    out, inputs = OVERLAPS[message](buffer)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.tgemm.gemm_out(out, **({"a": whole(32, 32), "b": whole(32, 32)} | inputs))
    assert_same(buffer, before)
