"""Low-bit weights against 16-bit and fp8 inputs.

Each distinct kernel takes a second or two to compile on a GPU. So a test that is not about the plan pins one, types
are paired off rather than crossed, and what a kernel learns at run time varies in loops.
"""

import itertools

import pytest
import reference
import torch
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FP8_PAIRS,
    I8,
    I32,
    SPLIT_MODES,
    U8,
    as_output,
    assert_same,
    check,
    check_out,
    each,
    gemm,
    linear_gates,
    needs_gpu,
    operands,
    poisoned,
    powers_of_two,
    surrounded,
    whole,
)
from torch._dynamo.testing import CompileCounterWithBackend

import torch_gemm

ops = torch.ops.tgemm

E8M0 = torch.float8_e8m0fnu
FOUR_BITS = ["int4", "uint4", "fp4"]
WEIGHTS = [*FOUR_BITS, I8, U8, E4M3, E5M2]
SCALE_TYPES = [BF16, F32, E4M3, F16, E8M0]
GROUPS = [0, 16, 32, 64, 128, 256, 384]

# Each family with the 16-bit inputs that most tests give it, and then with all that it takes.
USUAL = {"sm90": BF16, "sm80": BF16, "sm75": F16, "simt": BF16}
ROUTES = [(family, dtype) for family in USUAL for dtype in (BF16, F16, E4M3) if (family, dtype) != ("sm75", BF16)]
ROUTES_OF_16_BITS = [(family, dtype) for family, dtype in ROUTES if dtype != E4M3]


def pinned(family, **more):
    return {"plan": f"{family}:tile=32x64", "split_k": 1, "out_dtype": F32} | more


def count(size, group):
    return -(-size // group) if group else 1


def in_poison(tensor, transposed=True, aligned=True):
    """By default with K contiguous, as checkpoints store a weight and its scales."""
    if tensor.dtype != E8M0:
        return surrounded(tensor, transposed, aligned)[0]
    view, buffer = surrounded(tensor.view(U8), transposed, aligned)
    buffer.masked_fill_(buffer == poisoned(1, dtype=U8), 255)  # NaN
    return view.view(E8M0)


def signed_powers(*shape, dtype):
    if dtype == E8M0:
        return torch.randint(125, 129, shape, dtype=U8).view(E8M0)
    return (powers_of_two(*shape) * (2 * torch.randint(2, shape) - 1)).to(dtype)


def random_bytes(*shape, dtype=U8):
    return torch.randint(256, shape, dtype=U8).view(dtype)


def weight(kind, n, k, group=128, scale=BF16, batch=()):
    """gemm's arguments for a weight of any codes, with a different scale for each group."""
    if kind in FOUR_BITS:
        arguments = {"b": random_bytes(*batch, k // 2, n), "b_format": kind}
    else:
        is_float = kind.is_floating_point
        arguments = {
            "b": whole(*batch, k, n, dtype=kind, limit=8) if is_float else random_bytes(*batch, k, n, dtype=kind)
        }
    scale_b = in_poison(signed_powers(*batch, count(k, group), n, dtype=scale))
    return arguments | {"b": in_poison(arguments["b"]), "scale_b": scale_b, "scale_block": group}


def layer(m, n, k, kind="int4", dtype=BF16, group=128, scale=BF16, batch=()):
    a, _ = surrounded(whole(*batch, m, k, dtype=dtype))
    return {"a": a} | weight(kind, n, k, group, scale, batch)


def with_zeros(arguments, dtype=U8, low=0, high=15, shape=None):
    zeros = torch.randint(low, high + 1, arguments["scale_b"].shape if shape is None else shape).to(dtype)
    return arguments | {"zero_b": in_poison(zeros) if zeros.dim() > 1 else zeros}


def values_of(arguments):
    return reference.dequantized(**{name: value for name, value in arguments.items() if name != "a"})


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


def mxfp4(m, n, k, dtype, batch=()):
    return layer(m, n, k, "fp4", dtype, 32, E8M0, batch)


def nvfp4(m, n, k, dtype, batch=()):
    return layer(m, n, k, "fp4", dtype, 16, E4M3, batch) | {"scale_b2": torch.tensor(0.5)}


def gptq(m, n, k, dtype, batch=()):
    return with_zeros(layer(m, n, k, "uint4", dtype, 128, F16, batch))


def plain_int4(m, n, k, dtype, batch=()):
    return layer(m, n, k, "int4", dtype, batch=batch)


def plain_int8(m, n, k, dtype, batch=()):
    return layer(m, n, k, I8, dtype, batch=batch)


FORMATS = {build.__name__: build for build in (plain_int4, plain_int8, gptq, mxfp4, nvfp4)}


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


# Layouts and batches


def every_other(tensor, dim):
    bits = tensor.view(U8) if tensor.itemsize == 1 else tensor
    return torch.stack([bits, torch.full_like(bits, 127)], dim).select(dim, 0).view(tensor.dtype)


VIEWS = {
    "row-major": lambda tensor: in_poison(tensor, False),
    "row-major, odd pitch and offset": lambda tensor: in_poison(tensor, False, False),
    "column-major, odd pitch and offset": lambda tensor: in_poison(tensor, True, False),
    "column-major, no gaps": lambda tensor: every_other(tensor.t(), 0).t(),
    "every other row": lambda tensor: every_other(tensor, 1),
    "every other column": lambda tensor: every_other(tensor, 2),
    "one row, expanded": lambda tensor: tensor[:1].expand_as(tensor),
    "one column, expanded": lambda tensor: tensor[:, :1].expand_as(tensor),
}


@each("family", USUAL)
@each("format", ["plain_int8", "gptq", "mxfp4"])
def test_any_strides(device, family, format):
    for m, n, k in [(9, 70, 330), (1, 64, 384)]:
        arguments = FORMATS[format](m, n, k, USUAL[family])
        names = [name for name, value in arguments.items() if torch.is_tensor(value)]
        for view, changed in itertools.product(VIEWS.values(), [*([name] for name in names), names]):
            check(**arguments | {name: view(arguments[name]) for name in changed}, **pinned(family))


@each("family", USUAL)
def test_the_stride_of_a_dimension_of_one_means_nothing(device, family):
    arguments = gptq(1, 1, 128, USUAL[family])
    for stride in (0, 1, 7):
        strides = {"a": (stride, 1), "b": (1, stride), "scale_b": (stride, stride), "zero_b": (stride, stride)}
        views = {name: arguments[name].as_strided(arguments[name].shape, strides[name]) for name in strides}
        check(**arguments | views, **pinned(family))


@each("family", USUAL)
def test_batches_broadcast(device, family):
    dtype = USUAL[family]
    for of_a, of_b, of_scales in [
        ((3,), (), ()),
        ((), (3,), (3,)),
        ((3,), (3,), ()),
        ((3,), (), (3,)),
        ((2, 1), (1, 3), (2, 3)),
        ((2, 1, 2, 2), (2, 2, 1, 2), (2, 1, 1)),
    ]:
        terms = gptq(1, 72, 400, dtype, of_scales)
        a, b = layer(9, 1, 400, dtype=dtype, batch=of_a)["a"], gptq(1, 72, 400, dtype, of_b)["b"]
        check(**terms | {"a": a, "b": b}, **pinned(family))


@each("family", USUAL)
def test_vectors(device, family):
    arguments = gptq(5, 72, 400, USUAL[family])
    assert check(**arguments | {"a": arguments["a"][0]}, **pinned(family)).shape == (72,)
    arguments = gptq(5, 1, 400, USUAL[family])
    assert check(**arguments | {"b": arguments["b"][:, 0]}, **pinned(family)).shape == (5,)


@each("family", USUAL)
def test_empty_sizes(device, family):
    for batch, m, n, k in [((), 0, 8, 256), ((), 3, 0, 256), ((), 3, 8, 0), ((0,), 3, 8, 256)]:
        terms = {"c": whole(m, n), "bias": whole(n), "beta": 2}
        check(**gptq(m, n, k, USUAL[family], batch), **terms, **pinned(family))


@needs_gpu
@each("family", ["sm90", "sm80"])
def test_a_weight_with_offsets_above_2_to_the_31(family):
    arguments = plain_int4(3, 70, 256, BF16)
    far_apart = torch.empty(70, 1 << 25, dtype=U8)[:, :128].t()
    check(**arguments | {"b": far_apart.copy_(arguments["b"])}, **pinned(family))


# The epilogue and the other ops


@each("route", [("sm90", E4M3), *USUAL.items()])
def test_every_term_of_the_epilogue(device, route):
    family, dtype = route
    for m, n, k in [(1, 8, 2), (37, 201, 400)]:
        terms = {"c": whole(2, m, n), "bias": whole(n, dtype=F32), "scale_a": powers_of_two(m, 1)}
        terms |= {"scale_b2": powers_of_two(n), "alpha": 0.5, "beta": -2, "activation": "relu"}
        for transposed, aligned in [(False, True), (True, False)]:
            arguments = gptq(m, n, k, dtype, (2,)) | terms | pinned(family, out_dtype=None)
            check_out(**arguments, transposed=transposed, aligned=aligned)


@each("case", [("sm90", I8), ("sm90", E4M3), ("sm90", "int4"), ("sm80", I8), ("sm75", "uint4"), ("simt", F64)])
def test_other_outputs(device, case):
    family, out = case
    for n in (1, 17, 160):
        terms = pinned(family, out_dtype=None) | {"out_scale": 8 * powers_of_two(n)} | as_output(out)
        check_out(**plain_int4(37, n, 400, USUAL[family]), **terms)


@each("family", ["sm90", "sm80"])
def test_out_may_be_c_but_no_part_of_the_weight(device, family):
    arguments = gptq(8, 72, 400, BF16) | pinned(family)
    c = whole(8, 72, dtype=F32)
    expected = reference.gemm(**arguments, c=c)
    torch_gemm.gemm(**arguments, c=c, out=c)
    assert_same(c, expected)
    for name, inside in {"zero_b": c.view(U8)[:4, :72], "scale_b2": c[0]}.items():
        with pytest.raises(RuntimeError, match=name):
            torch_gemm.gemm(**arguments | {name: inside}, out=c)
    assert_same(c, expected)


def gates(n):
    return linear_gates(n, gate=8192)


@each("family", USUAL)
@each("format", ["gptq", "nvfp4"])
def test_a_gate_meets_its_own_up_column(device, family, format):
    for m, n, k in [(1, 2, 2), (9, 70, 130), (37, 400, 400)]:
        second = {"scale_b2": powers_of_two(n)} if format == "nvfp4" else {}
        check_out(**FORMATS[format](m, n, k, USUAL[family]) | second, **gates(n), **pinned(family))


@each("family", ["sm90", "sm80"])
def test_blocks_of_scales_run_over_the_joined_gate_and_up(device, family):
    for n in (400, 512):
        blocks = {"scale_b": signed_powers(4, count(n, 128), dtype=F32)}
        check_out(**layer(9, n, 400, E4M3) | blocks, **gates(n), **pinned(family))


@each("activation", ["gelu_tanh", "geglu"])
def test_activations_that_are_not_exact(device, activation):
    arguments = plain_int4(37, 200, 400, BF16) | pinned("sm90", activation=activation, alpha=2**-6)
    torch.testing.assert_close(gemm(**arguments), reference.gemm(**arguments), rtol=1e-4, atol=1e-4)


@each("route", [("sm90", E4M3), *USUAL.items()])
@each("gated", [False, True])
def test_gemm_quant(device, route, gated):
    family, dtype = route
    for m, n, k in [(1, 2, 2), (37, 600, 400)]:
        arguments = plain_int4(m, n, k, dtype) | (gates(n) if gated else {}) | pinned(family, out_dtype=E4M3)
        for actual, wanted in zip(ops.gemm_quant(**arguments), reference.gemm_quant(**arguments), strict=True):
            assert_same(actual, wanted)


# Splits


@each("route", [("sm90", E4M3), *USUAL.items()])
@each("mode", SPLIT_MODES)
def test_every_split_mode(device, route, mode):
    family, dtype = route
    for splits, k in [(2, 514), (3, 1160), (8, 4304), (8, 130)]:
        terms = {"bias": whole(72), "activation": "relu"} | pinned(family, split_k=splits, split_k_mode=mode)
        check_out(**gptq(37, 72, k, dtype, (2,)), **terms)


@each("family", ["sm90", "sm80"])
@each("group", [16, 384])
def test_a_split_may_begin_inside_a_group(device, family, group):
    for splits in (2, 3, 5, 7):
        arguments = layer(9, 72, 2880, "fp4", BF16, group, E4M3) | {"scale_b2": powers_of_two(72)}
        check_out(**arguments, **gates(72) | {"alpha": 0.25}, **pinned(family, split_k=splits, split_k_mode="cluster"))


@each("dtype", [BF16, E4M3])
def test_a_split_last_wave(device, dtype):
    for splits, (m, n, k) in [(2, (130, 9000, 1160)), (6, (300, 6008, 3200))]:
        arguments = gptq(m, n, k, dtype) | {
            "bias": whole(n),
            "plan": f"sm90:tile=128x128,split_k=1,tail_split={splits}",
        }
        assert "tail_split" in str(torch_gemm.explain(**arguments, arch="sm_90"))
        if device == "cuda":
            check_out(**arguments)


@needs_gpu
@each("case", [("sm90", BF16, None), ("sm90", E4M3, None), ("sm90", BF16, 3), ("sm80", BF16, None)])
def test_batch_invariance(case):
    family, dtype, splits = case
    arguments = weight("int4", 1536, 4304) | {"plan": family, "split_k": splits, "batch_invariant": True}
    arguments["scale_b"].uniform_(0.5, 1.5)
    a = torch.randn(1500, 4304).to(dtype)
    everything = gemm(a, **arguments, out_dtype=F32)
    for first, rows in [(0, 1), (777, 1), (5, 16), (1001, 50), (300, 260)]:
        assert_same(gemm(a[first : first + rows], **arguments, out_dtype=F32), everything[first : first + rows])
    assert_same(gemm(a.view(3, 500, -1), **arguments, out_dtype=F32).flatten(0, 1), everything)


@needs_gpu
def test_the_planner_s_own_choices():
    for m, n, k in [
        (1, 24576, 496),
        (16, 4096, 4096),
        (33, 255, 514),
        (7, 50257, 768),
        (256, 4096, 14336),
        (4100, 3420, 1280),
    ]:
        check(**plain_int4(m, n, k, BF16))


# Tiles

SWAPPED = [f"sm90:{hint}" for hint in ops._menu("sm90_swapped")]
MULTISTAGE = [f"sm80:{hint}" for hint in ops._menu("multistage")]
# The multistage kernel's widest tile is for dense operands alone.
TILE_CASES = [(hint, "int4") for hint in MULTISTAGE if "tile=128x256" not in hint]
TILE_CASES += itertools.product(SWAPPED, ["int4", BF16, I8, E4M3])


def gets_its_tile(arguments):
    hinted, planned = (str(plan).split(":")[1] for plan in (arguments["plan"], plan_of(arguments)))
    return set(hinted.split(",")) <= set(planned.split(","))


def plan_of(arguments):
    return torch_gemm.explain(**arguments, arch="sm_90")


def for_tile(hint, kind, m, n, k):
    """The arguments of a call that runs the tile of `hint`."""
    arguments = plain_int4(m, n, k, BF16) if kind == "int4" else dict(zip("ab", operands(m, n, k, kind), strict=True))
    arguments |= {"plan": hint, "split_k": 1}
    # A large tile has no registers for fp8's second accumulator. These sums are exact in the narrow one too.
    arguments["fast_accum"] = kind == E4M3 and not gets_its_tile(arguments)
    assert gets_its_tile(arguments), plan_of(arguments)
    return arguments


@each("case", TILE_CASES)
def test_a_hint_gets_its_tile(case):
    rows, columns, _ = plan_of(for_tile(*case, 1, 8, 2)).tile
    assert f"tile={rows}x{columns}," in case[0]


@needs_gpu
@each("case", TILE_CASES)
def test_every_tile_at_its_edges(case):
    rows, columns, depth = plan_of(for_tile(*case, 1, 8, 2)).tile
    sizes = [(1, 8, 2), (2, columns, depth), (rows - 1, columns + 1, depth + 2), (rows + 1, 3 * columns - 8, 5 * depth)]
    sizes += [(3 * rows, 2 * columns, 25 * depth - 2), (5 * rows - 3, 60 * columns + 8, 3 * depth)]
    for size in sizes:
        check_out(**for_tile(*case, *size))


@needs_gpu
@each("hint", SWAPPED)
def test_gate_and_up_meet_in_every_swapped_tile(hint):
    """With fp8 inputs in every other tile that takes them, and otherwise with zero points."""
    rows, columns, _ = plan_of(for_tile(hint, "int4", 1, 8, 2)).tile
    m, n, k = 2 * rows + 1, 3 * columns + 16, 1160
    options = gates(n) | {"out_dtype": F32, "plan": hint, "split_k": 1}
    arguments = plain_int4(m, n, k, E4M3) | options
    if SWAPPED.index(hint) % 2 == 0 or not gets_its_tile(arguments):
        arguments = gptq(m, n, k, BF16) | options
    assert gets_its_tile(arguments), plan_of(arguments)
    check_out(**arguments)


@each("dtypes", FP8_PAIRS)
def test_fp8_operands_on_turing_s_tensor_cores(device, dtypes):
    for m, n, k in [(1, 8, 1), (37, 200, 401)]:
        check_out(*operands(m, n, k, dtypes), scale_a=powers_of_two(m, 1), **pinned("sm75"))


@each("by_column", [False, True])
def test_fp8_operands_with_block_scales_on_turing_s_tensor_cores(device, by_column):
    for m, n, k in [(1, 130, 129), (70, 576, 400)]:
        scale_a = in_poison(powers_of_two(m, count(k, 128)))
        scale_b = in_poison(powers_of_two(count(k, 128), n if by_column else count(n, 128)))
        check_out(*operands(m, n, k, E4M3), scale_a=scale_a, scale_b=scale_b, scale_block=128, **pinned("sm75"))


# With the rest of PyTorch


@needs_gpu
@each("family", USUAL)
@each("format", ["plain_int4", "plain_int8"])
def test_no_call_writes_a_dequantised_weight(family, format):
    arguments = FORMATS[format](16, 4096, 4096, USUAL[family]) | pinned(family)
    size = arguments["b"].nbytes
    # A weight that cannot be read where it lies is copied, in its own bits.
    for b, allowed in [(arguments["b"], size // 4), (in_poison(arguments["b"], False, False), size * 5 // 4)]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gemm(**arguments | {"b": b})
        assert torch.cuda.max_memory_allocated() - before < allowed


@each("op", ["gemm", "gemm_out", "gemm_quant"])
def test_opcheck(device, op):
    arguments = gptq(9, 72, 400, BF16) | {"scale_b2": powers_of_two(1), "plan": "sm90:tile=32x64", "split_k": 1}
    tensors = ([whole(9, 72)] if op == "gemm_out" else []) + [arguments.pop("a"), arguments.pop("b")]
    # The check of the schema compares tensors with allclose, which takes no fp8.
    arguments |= {"out_dtype": I8} if op == "gemm_quant" else {}
    assert set(torch.library.opcheck(getattr(ops, op).default, tuple(tensors), arguments).values()) == {"SUCCESS"}


def test_one_graph_serves_every_m(device):
    arguments = gptq(1, 72, 400, BF16) | pinned("sm90")
    del arguments["a"]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: torch_gemm.gemm(x, **arguments), backend=counter, fullgraph=True, dynamic=True)
    for m in (5, 2, 129):
        a = whole(m, 400)
        assert_same(compiled(a), reference.gemm(a, **arguments))
    assert counter.frame_count == 1


def test_autocast_casts_the_inputs_alone(device):
    arguments = plain_int4(9, 72, 400, BF16) | pinned("sm90")
    with torch.autocast(device, BF16):
        assert_same(gemm(**arguments | {"a": arguments["a"].float()}), reference.gemm(**arguments))


@each("dtype", [BF16, F16, E4M3])
def test_meta_gives_the_real_result_s_shape_and_type(dtype):
    arguments = gptq(5, 70, 400, dtype, (2,)) | {"activation": "swiglu"}
    on_meta = {name: value.to("meta") if torch.is_tensor(value) else value for name, value in arguments.items()}
    real, fake = gemm(**arguments), gemm(**on_meta)
    assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)
    assert (real.shape, real.dtype) == ((2, 5, 35), BF16 if dtype == E4M3 else dtype)


# Refusals


def t(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def int4_call(**changes):
    """M is 3, N is 200 and K is 400, in 7 groups."""
    arguments = {
        "a": t(3, 400),
        "b": t(200, 200, dtype=U8),
        "b_format": "int4",
        "scale_b": t(7, 200),
        "scale_block": 64,
    }
    return gemm(**arguments | changes)


def dense_call(dtype, **arguments):
    return gemm(t(3, 400, dtype=dtype), t(400, 200, dtype=dtype), **arguments)


NO_SCALES = {"scale_b": None, "scale_block": 0}

# What the message holds, and the call
BAD_CALLS = {
    ("scale_b has shape [6, 200]", "7, 200]"): lambda: int4_call(scale_b=t(6, 200)),
    ("scale_b has shape [200, 7]", "7, 200]"): lambda: int4_call(scale_b=t(200, 7)),
    ("scale_b has shape [7, 2]", "7, 200]"): lambda: int4_call(scale_b=t(7, 2)),
    ("scale_b has shape [7, 200]", "1, 200]"): lambda: int4_call(scale_block=0),
    ("scale_b has shape [2, 7, 200]",): lambda: int4_call(scale_b=t(2, 7, 200)),
    ("scale_b has shape [200, 1]", ".t()"): lambda: int4_call(scale_b=t(200, 1), scale_block=0),
    ("scale_b is uint8", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu"): lambda: int4_call(scale_b=t(7, 200, dtype=U8)),
    ("scale_b is float8_e5m2",): lambda: int4_call(scale_b=t(7, 200, dtype=E5M2)),
    ("scale_b is float8_e8m0fnu",): lambda: dense_call(BF16, scale_b=t(200, dtype=E8M0)),
    ("scale_b2 has shape [7, 200]", "1, 200]"): lambda: int4_call(scale_b2=t(7, 200)),
    ("scale_b2 is float64", "float32"): lambda: int4_call(scale_b2=t(1, dtype=F64)),
    ("scale_b2", "weight"): lambda: dense_call(BF16, scale_b2=t(1)),
    ("scale_a has shape [3, 7]",): lambda: int4_call(scale_a=t(3, 7)),
    ("zero_b has shape [7, 100]", "7, 200]"): lambda: int4_call(zero_b=t(7, 100, dtype=U8)),
    ("zero_b has shape [200]", "7, 200]"): lambda: int4_call(zero_b=t(200, dtype=U8)),
    ("zero_b is int32", "uint8"): lambda: int4_call(zero_b=t(7, 200, dtype=I32)),
    ("zero_b is bfloat16", "uint8"): lambda: int4_call(zero_b=t(1)),
    ("zero_b", "fp4"): lambda: int4_call(b_format="fp4", zero_b=t(1, dtype=U8)),
    ("zero_b", "integer"): lambda: int4_call(b=t(400, 200, dtype=E4M3), b_format=None, zero_b=t(1, dtype=U8)),
    ("zero_b", "weight"): lambda: dense_call(I8, zero_b=t(1, dtype=I8)),
    ("zero_a",): lambda: int4_call(zero_a=t(1, dtype=I32)),
    ("scale_block is 8", "16"): lambda: int4_call(scale_block=8),
    ("scale_block is 48", "16"): lambda: int4_call(scale_block=48),
    ("scale_block is 192", "128"): lambda: int4_call(scale_block=192),
    ("scale_block is -128",): lambda: int4_call(scale_block=-128),
    ("scale_block is 64", "128"): lambda: int4_call(a=t(3, 400, dtype=E4M3)),
    ("scale_block is 256", "128"): lambda: int4_call(a=t(3, 400, dtype=E4M3), scale_b=t(2, 200), scale_block=256),
    ("a is float32", "bfloat16"): lambda: int4_call(a=t(3, 400, dtype=F32)),
    ("a is float8_e5m2",): lambda: int4_call(a=t(3, 400, dtype=E5M2), **NO_SCALES),
    ("a is float8_e4m3fn and b is int8",): lambda: gemm(t(3, 400, dtype=E4M3), t(400, 200, dtype=I8)),
    ("b is int32", "uint8"): lambda: int4_call(b=t(50, 200, dtype=I32)),
    ("b has shape [400, 200]", "K/2"): lambda: int4_call(b=t(400, 200, dtype=U8)),
    ("a has shape [3, 401]",): lambda: int4_call(a=t(3, 401)),
    ("b_format is 'nf4'", "fp4"): lambda: int4_call(b_format="nf4"),
    ("a_format is 'fp4'",): lambda: int4_call(a=t(3, 200, dtype=U8), a_format="fp4", b_format="fp4", **NO_SCALES),
    ("out_format is 'fp4'",): lambda: int4_call(out_format="fp4"),
    ("interleave",): lambda: int4_call(interleave=64),
    ("family dp4a",): lambda: int4_call(plan="dp4a"),
    ("family sm75", "bfloat16"): lambda: int4_call(plan="sm75"),
}


@each("words", BAD_CALLS)
def test_bad_calls(device, words):
    with pytest.raises(RuntimeError, match=r"tgemm: .*expected") as real:
        BAD_CALLS[words]()
    assert real.type is RuntimeError
    assert all(word in str(real.value) for word in words), real.value
    with torch.device("meta"), pytest.raises(RuntimeError) as fake:
        BAD_CALLS[words]()
    assert str(fake.value) == str(real.value)


@needs_gpu
@each("name", ["zero_b", "scale_b2"])
def test_tensors_on_another_device(name):
    with pytest.raises(RuntimeError, match=f"{name} is on cpu"):
        int4_call(**{name: t(1, dtype=U8 if name == "zero_b" else F32).cpu()})
