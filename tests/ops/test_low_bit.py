"""The values of low-bit weights, their scales and zero points, against 16-bit and fp8 inputs.

Each distinct kernel takes a second or two to compile on a GPU. So a test that is not about the plan pins one, types
are paired off rather than crossed, and what a kernel learns at run time varies in loops.
"""

import itertools

import torch

from tests.support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    I8,
    U8,
    assert_same,
    check,
    check_out,
    each,
    gemm,
    needs_gpu,
    powers_of_two,
    reference,
)
from tests.support.low_bit_inputs import (
    E8M0,
    FORMATS,
    FOUR_BITS,
    GROUPS,
    ROUTES,
    ROUTES_OF_16_BITS,
    SCALE_TYPES,
    USUAL,
    WEIGHTS,
    count,
    in_poison,
    layer,
    nvfp4,
    pinned,
    signed_powers,
    values_of,
    weight,
    with_zeros,
)

# Values


def test_the_reference_reads_the_published_codes():
    codes = torch.tensor([[0x10], [0x32], [0x54], [0x76], [0xF8]], dtype=U8)
    assert reference.dequantized(codes, b_format="fp4").flatten().tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -6]
    assert reference.dequantized(codes, b_format="int4").flatten().tolist() == [*range(8), -8, -1]
    terms = {
        "scale_b": torch.tensor([[128], [126]], dtype=U8).view(E8M0),
        "zero_b": torch.tensor([[1], [15]], dtype=U8),
    }
    values = reference.dequantized(codes, b_format="uint4", scale_block=8, scale_b2=torch.tensor(3.0), **terms)
    assert values.flatten().tolist() == [-6, 0, 6, 12, 18, 24, 30, 36, -10.5, 0]


@each("route", ROUTES)
def test_an_identity_times_every_code_gives_the_weights(device, route):
    family, dtype = route
    for kind in FOUR_BITS if dtype == E4M3 else WEIGHTS:
        arguments = weight(kind, 256, 256)
        b = arguments["b"]
        # Every byte at every place along K
        b.view(U8).copy_((torch.arange(len(b))[:, None] + torch.arange(256)) % 256)
        if kind in (E4M3, E5M2):
            b.view(U8).masked_fill_(~b.float().isfinite(), 0)
            arguments["scale_b"].sign_()  # float16 holds no more than the codes' own range
        assert_same(gemm(torch.eye(256).to(dtype), **arguments, **pinned(family)), values_of(arguments).float())


@each("route", ROUTES)
def test_every_weight_type(device, route):
    family, dtype = route
    for kind in FOUR_BITS if dtype == E4M3 else WEIGHTS:
        for m, n, k in [(1, 8, 2), (5, 72, 130), (70, 200, 1440)]:
            check_out(**layer(m, n, k, kind, dtype), **pinned(family))


@each("route", ROUTES_OF_16_BITS)
@each("kind", [E4M3, E5M2])
def test_a_code_that_is_not_finite_spoils_its_own_column_alone(device, route, kind):
    family, dtype = route
    every_code = torch.arange(256).to(U8)
    bad = every_code[~every_code.view(kind).float().isfinite()].tolist()
    arguments = weight(kind, 72, 200)
    for i, code in enumerate(bad):
        arguments["b"].view(U8)[27 * i + 3, 9 * i] = code
    result = check(torch.ones(3, 200, dtype=dtype), **arguments, **pinned(family))
    assert (~result.isfinite()).sum() == 3 * len(bad) > 0


# Scales and zero points


def scale_cases():
    """Each family meets every group size and every scale type, and sm90 each size twice."""
    kinds = itertools.cycle(["int4", "fp4", I8, "uint4", E4M3, "int4"])
    for turn, family in enumerate(["sm90", *USUAL]):
        for i, group in enumerate(GROUPS):
            yield family, next(kinds), group, SCALE_TYPES[(i + 2 * turn) % len(SCALE_TYPES)]


def check_groups(family, kind, group, scale, dtype):
    size = group or 128
    for m, n, k in [(3, 40, size - 2), (20, 72, size + 2), (33, 136, 3 * size), (9, 70, 1160)]:
        check_out(**layer(m, n, k, kind, dtype, group, scale), **pinned(family))


@needs_gpu
@each("case", list(scale_cases()))
def test_scales_on_each_family(case):
    check_groups(*case, USUAL[case[0]])


@each("group", GROUPS)
def test_every_scale_type_and_group_on_the_cpu(group):
    for kind, scale in itertools.product(["int4", E4M3], SCALE_TYPES):
        check_groups("sm90", kind, group, scale, BF16)


@each("family", USUAL)
@each("format", FORMATS)
def test_short_last_groups_many_groups_and_one_column(device, family, format):
    for m, n, k in [(16, 40, 2880), (3, 1, 4304), (33, 9, 7392), (1, 24, 129 * 128 + 2)]:
        check_out(**FORMATS[format](m, n, k, USUAL[family]), **pinned(family))


@each("family", USUAL)
@each("format", ["mxfp4", "nvfp4"])
def test_a_scale_of_nan_spoils_its_own_column_alone(device, family, format):
    arguments = FORMATS[format](5, 72, 400, USUAL[family])
    arguments["scale_b"].view(U8)[7, 33] = 255
    assert check(**arguments, **pinned(family)).isnan().sum() == 5


@each("family", USUAL)
def test_no_scale_or_one_for_all_of_k(device, family):
    arguments = layer(9, 72, 400, "int4", USUAL[family], group=0, batch=(2,))
    for shape in [(), (1,), (72,), (1, 72), (2, 1, 1), (2, 1, 72)]:
        check(
            **arguments | {"scale_b": signed_powers(*shape, dtype=BF16) if shape else torch.tensor(2.0).bfloat16()},
            **pinned(family),
        )
    check(**arguments | {"scale_b": None}, **pinned(family, out_dtype=None))


@each("route", [("sm90", E4M3), *USUAL.items()])
def test_blocks_of_128_by_128(device, route):
    family, dtype = route
    for m, n, k in [(1, 130, 130), (7, 576, 400), (70, 200, 100)]:
        blocks = {"scale_b": in_poison(signed_powers(count(k, 128), count(n, 128), dtype=F32))}
        arguments = layer(m, n, k, "uint4" if dtype == E4M3 else E4M3, dtype) | blocks
        check_out(**with_zeros(arguments) if dtype == E4M3 else arguments, **pinned(family))


@each("family", USUAL)
def test_a_second_scale_in_each_shape_is_not_rounded_to_the_inputs_type(device, family):
    arguments = nvfp4(64, 72, 64, USUAL[family], batch=(2,)) | {"a": torch.eye(64).to(USUAL[family])}
    for shape in [(), (1,), (72,), (1, 72), (2, 1, 1), (2, 1, 72)]:
        check(**arguments | {"scale_b2": torch.randint(1 << 14, 1 << 15, shape) / 2**40}, **pinned(family))


@each("family", USUAL)
@each("inputs", ["16 bits", "fp8"])
def test_scale_a_in_blocks(device, family, inputs):
    for m, n, k in [(1, 130, 130), (7, 576, 400), (70, 72, 1160)]:
        arguments = layer(m, n, k, "int4", E4M3 if inputs == "fp8" else USUAL[family])
        check_out(**arguments, scale_a=in_poison(powers_of_two(m, count(k, 128)), m > 7), **pinned(family))


@each("family", USUAL)
def test_fp8_inputs_with_scales_by_row_and_column(device, family):
    for m, n, k in [(1, 8, 2), (70, 200, 400)]:
        arguments = layer(m, n, k, "int4", E4M3, group=0, scale=F32)
        assert check(**arguments, scale_a=powers_of_two(m, 1), **pinned(family, out_dtype=None)).dtype == BF16


@each("kind", ["int4", "fp4"])
def test_fast_accum_on_weights_that_fp8_holds(device, kind):
    check_out(**layer(70, 200, 258, kind, E4M3), **pinned("sm90", fast_accum=True))


def test_fp8_inputs_move_their_sum_to_float32(device):
    """256 * 4 * 64 from the first group, and 8064 terms of 1 from the others."""
    a, scale_b = torch.ones(1, 8192), torch.ones(64, 8, dtype=BF16)
    b = torch.full((8, 4096), 0x11, dtype=U8).t()
    a[0, :128], a[0, 0], b[0], scale_b[0] = 0, 256, 0x44, 64
    result = gemm(a.to(E4M3), b, scale_b=scale_b, b_format="int4", scale_block=128, **pinned("sm90"))
    assert result.flatten().tolist() == [65536 + 8064] * 8


# The weight, its group, and the type and range of its zero points. Every difference fits bfloat16.
ZERO_POINTS = [("uint4", 32, U8, 0, 255), ("int4", 128, I8, -128, 127), (U8, 0, U8, 0, 255), (I8, 64, I8, -128, 127)]


@each("family", USUAL)
@each("case", ZERO_POINTS)
def test_zero_points_of_any_value(device, family, case):
    kind, group, dtype, low, high = case
    for m, n, k in [(1, 8, 2), (37, 200, 400)]:
        check_out(**with_zeros(layer(m, n, k, kind, USUAL[family], group), dtype, low, high), **pinned(family))


@each("family", USUAL)
def test_one_zero_point_for_all(device, family):
    arguments = layer(37, 72, 400, "uint4", USUAL[family])
    for zero, shape in [(0, ()), (8, (1,)), (15, (1, 1)), (200, ())]:
        check(**with_zeros(arguments, U8, zero, zero, shape), **pinned(family))


@each("family", ["sm90", "sm80"])
@each("kinds", [(U8, I8), (I8, U8), ("uint4", I8)])
def test_a_zero_point_of_the_other_signedness(device, family, kinds):
    """In float16, which holds differences of up to 383."""
    kind, dtype = kinds
    arguments = with_zeros(layer(9, 72, 400, kind, F16), dtype, torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    check(**arguments, **pinned(family))


@each("family", USUAL)
@each("highest", [15, 255])
def test_zero_points_are_not_rounded_against_fp8_inputs(device, family, highest):
    # With one input of 1 or -1 a row, no accumulator is too narrow.
    a = (torch.eye(400) * signed_powers(400, dtype=F32).sign()).to(E4M3)
    check(**with_zeros(layer(400, 72, 400, "uint4", E4M3), U8, 0, highest) | {"a": a}, **pinned(family))


def assert_rounded_at_most_once(arguments, dtype, family, may_not_be_finite=None):
    exact = values_of(arguments)
    result = gemm(torch.eye(len(exact)).to(dtype), **arguments, **pinned(family)).double()
    rounded = exact.to(dtype).double()
    excused = ~rounded.isfinite().all(0) | (False if may_not_be_finite is None else may_not_be_finite)
    assert ((result == exact) | (result == rounded) | (excused & ~result.isfinite())).all()


@each("route", ROUTES_OF_16_BITS)
@each("kind", ["int4", "uint4", U8])
def test_a_scale_that_the_inputs_type_cannot_hold_is_not_rounded_by_itself(device, route, kind):
    family, dtype = route
    arguments = weight(kind, 72, 256, scale=F32)
    # 15 bits, so that float32 holds each product
    arguments["scale_b"] *= torch.randint(1 << 14, 1 << 15, (2, 72)) / 2**18
    assert_rounded_at_most_once(arguments if kind == "int4" else with_zeros(arguments), dtype, family)


@each("route", ROUTES_OF_16_BITS)
@each("kind", ["int4", "fp4", I8])
def test_scales_of_any_size_give_no_wrong_finite_result(device, route, kind):
    family, dtype = route
    exponents = torch.arange(-80, 120)
    arguments = weight(kind, len(exponents), 128)
    scales = torch.exp2(exponents.double()) * torch.randint(128, 256, exponents.shape) / 128
    arguments["scale_b"].copy_(scales * arguments["scale_b"].sign())
    assert_rounded_at_most_once(arguments, dtype, family, may_not_be_finite=exponents >= 24)


@each("dtype", [BF16, F16])
def test_the_error_on_random_data_is_no_worse_than_matmul_s(device, dtype):
    arguments = weight("int4", 512, 2048, scale=dtype)
    arguments["scale_b"].uniform_(0.002, 0.006)
    a = torch.randn(24, 2048).to(dtype)
    exact = a.double() @ values_of(arguments)
    theirs = (a.float() @ values_of(arguments).to(dtype).float()).to(dtype)
    assert (gemm(a, **arguments) - exact).norm() <= 1.02 * (theirs - exact).norm()
