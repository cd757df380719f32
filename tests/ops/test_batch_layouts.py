"""Batches whose strides would mean many small products, or many launches, are copied first."""

import torch

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    F32,
    I8,
    assert_same,
    check,
    each,
    kernels_of,
    meta,
    needs_gpu,
    powers_of_two,
    whole,
)

VIEWS = {
    "sliced": lambda make: make(96, 9, 128)[:, :2],
    "transposed": lambda make: make(3, 64, 128).transpose(0, 1),
    "columns": lambda make: make(24, 128, 8).mT,
    "expanded": lambda make: make(1, 3, 128).expand(64, 3, 128),
    "two batches": lambda make: make(8, 9, 7, 128)[:, :6, :4],
}
BROADCASTS = [((3, 1, 4, 1, 2), (2, 1, 3, 1)), ((2, 3, 1, 4, 2, 1), (3, 2, 1, 2, 3))]


def problem_of(a, b, **arguments):
    return torch.ops.tgemm._candidates(a, b, arch="sm_90", **arguments)[0]


@each("view", VIEWS)
def test_short_matrices_against_one_weight_are_planned_as_one(view):
    a, b = VIEWS[view](meta), meta(512, 128).t()
    assert problem_of(a, b) == problem_of(a.contiguous(), b)


def test_no_copy_is_planned_where_it_would_not_pay():
    b = meta(512, 128).t()
    tall, short = meta(4, 1100, 128)[:, :1024], meta(96, 9, 128)[:, :2]
    assert problem_of(tall, b) != problem_of(tall.contiguous(), b)
    assert problem_of(short, b, c=meta(96, 9, 512)[:, :2]) != problem_of(short.contiguous(), b, c=meta(96, 2, 512))


@each("view", VIEWS)
@each("dtype", [BF16, E4M3, I8])
def test_joined_rows_keep_their_values_and_scales(device, view, dtype):
    a, b = VIEWS[view](lambda *shape: whole(*shape, dtype=dtype)), whole(512, 128, dtype=dtype).t()
    check(a, b, scale_a=powers_of_two(*a.shape[:-1], 1), bias=whole(512), out_dtype=F32)


@each("batches", BROADCASTS)
def test_many_broadcast_dimensions(device, batches):
    a, b = whole(*batches[0], 5, 32), whole(*batches[1], 32, 16)
    check(a, b)
    check(a, b, bias=whole(*batches[1], 1, 16))
    check(a[..., ::2, :], b[0, 0, 0, 0, ..., 0].flatten()[:32])


@needs_gpu
@each("batches", BROADCASTS)
def test_many_broadcast_dimensions_are_one_product(batches):
    a, b = whole(*batches[0], 5, 32), whole(*batches[1], 32, 16)
    assert sum("tgemm" in name for name in kernels_of(lambda: torch_gemm.gemm(a, b))) == 1
    assert_same(torch_gemm.gemm(a, b), (a.double() @ b.double()).to(a.dtype))
