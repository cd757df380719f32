"""4-bit operands, and the interleaved layouts."""

import torch

from tests.support import (
    BF16,
    F32,
    I8,
    I32,
    LAYOUTS,
    SPLIT_MODES,
    U8,
    assert_same,
    check,
    check_out,
    each,
    gemm,
    powers_of_two,
    surrounded,
    whole,
)
from torch_gemm import deinterleave, interleave, pack_int4

FAMILIES = ["simt", "sm75", "sm80"]
INT4 = {"a_format": "int4", "b_format": "int4"}


def any_bytes(*shape, dtype=U8):
    return torch.randint(0, 256, shape, dtype=U8).view(dtype)


@each("family", FAMILIES)
@each("a_format", ["int4", "uint4"])
@each("b_format", ["int4", "uint4"])
def test_4_bit_operands(device, family, a_format, b_format):
    for m, n, k_bytes in [(1, 1, 1), (5, 17, 33), (9, 30, 700)]:
        a, b = surrounded(any_bytes(2, m, k_bytes))[0], surrounded(any_bytes(k_bytes, n), transposed=True)[0]
        check_out(a, b, a_format=a_format, b_format=b_format, plan=f"{family}:tile=64x64", split_k=1)


@each("layout", LAYOUTS)
@each("aligned", [True, False])
def test_4_bit_operands_in_any_layout(device, layout, aligned):
    a, _ = surrounded(any_bytes(130, 144), layout[0] == "t", aligned)
    b, _ = surrounded(any_bytes(144, 200), layout[1] == "t", aligned)
    check(a, b, **INT4)


def test_a_negative_value_leaves_its_neighbour_alone(device):
    a, b = (
        torch.tensor([[-1, 7, -8, 0]], dtype=I8),
        torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, -1]], dtype=I8),
    )
    assert gemm(pack_int4(a), pack_int4(b, 0), **INT4).tolist() == [[-1, 7, -8]]
    assert gemm(pack_int4(a), pack_int4(b, 0), out_format="int4", **INT4).tolist() == [[0x7F, 0x08]]


@each("mode", SPLIT_MODES)
def test_4_bit_operands_with_a_zero_point_and_scales(device, mode):
    terms = {"zero_a": whole(40, dtype=I32, limit=8), "scale_b": powers_of_two(51), "out_dtype": F32}
    a, b = any_bytes(40, 401), any_bytes(51, 401).t()
    check(a, b, a_format="uint4", b_format="int4", split_k=3, split_k_mode=mode, **terms)


@each("family", FAMILIES)
@each("out", [I8, BF16, I32])
def test_interleave_32(device, family, out):
    for m, n, k in [(1, 32, 32), (70, 96, 160), (257, 288, 640)]:
        a, b = any_bytes(k // 32, m, 32), any_bytes(k // 32, n, 32, dtype=I8)
        terms = {"c": whole(n // 32, m, 32), "bias": whole(n), "scale_a": powers_of_two(m) / 1024}
        check_out(a, b, interleave=32, out_dtype=out, plan=f"{family}:tile=128x128", split_k=1, **terms)


@each("family", FAMILIES)
def test_interleave_64(device, family):
    for m, n, k in [(3, 64, 64), (130, 192, 448)]:
        a, b = any_bytes(k // 64, m, 32), any_bytes(k // 64, n, 32)
        check_out(a, b, interleave=64, out_format="int4", alpha=1 / 64, plan=family, **INT4)


@each("mode", SPLIT_MODES)
def test_interleaved_split_k_with_a_zero_point(device, mode):
    a, b = any_bytes(20, 50, 32), any_bytes(20, 64, 32, dtype=I8)
    for c in (whole(32, dtype=I32), whole(2, 1, 1, dtype=I32)):
        check(a, b, c=c, zero_a=whole(50, dtype=I32), interleave=32, split_k=3, split_k_mode=mode)


@each("n", [32, 2048, 20000])
def test_the_column_sums_of_an_interleaved_weight(device, n):
    a, b = any_bytes(5, 3, 32), any_bytes(5, n, 32, dtype=I8)
    check(a, b, zero_a=whole(3, dtype=I32), interleave=32)


@each("transposed", [False, True])
def test_interleaved_tensors_of_any_strides(device, transposed):
    a, b, c = (surrounded(any_bytes(3, rows, 32), transposed, aligned=False)[0] for rows in (20, 96, 20))
    check_out(a, b, transposed, aligned=False, c=c, interleave=32)


def test_an_interleaved_output_is_the_next_layer_s_input(device):
    x, first, second = whole(40, 64, dtype=I8), whole(96, 64, dtype=I8), whole(32, 96, dtype=I8)
    hidden = gemm(interleave(x), interleave(first), out_dtype=I8, interleave=32)
    expected = gemm(gemm(x, first.t(), out_dtype=I8), second.t())
    assert_same(deinterleave(gemm(hidden, interleave(second), interleave=32)), expected)
