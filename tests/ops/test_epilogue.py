"""Scales, zero points, c, bias and the rounding to each output type, bit for bit."""

import itertools

import torch

import torch_gemm
from tests.support import (
    BF16,
    DTYPES,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I32,
    OPERAND_PAIRS,
    OUTPUTS,
    U8,
    as_output,
    assert_same,
    check,
    check_out,
    each,
    gemm,
    needs_gpu,
    operands,
    poisoned,
    powers_of_two,
    reference,
    surrounded,
    through_the_epilogue,
    whole,
)

NAN, INF = torch.nan, torch.inf
ONE_KERNEL = {"plan": "sm90:tile=128x128,schedule=cooperative", "split_k": 1}


@each("dtypes", OPERAND_PAIRS)
@each("out", OUTPUTS)
def test_every_operand_type_to_every_output_type(device, dtypes, out):
    for m, n in [(130, 160), (67, 131)]:
        terms = {"scale_a": powers_of_two(m, 1), "scale_b": powers_of_two(n), "bias": whole(n, dtype=F32, limit=9)}
        check_out(*operands(m, n, 150, dtypes), **terms, **as_output(out), **ONE_KERNEL)


@needs_gpu
@each("dtype", [BF16, E4M3, I8])
@each("out", [BF16, E4M3, I8, "uint4"])
def test_cpu_and_cuda_agree(dtype, out):
    a, b = operands(77, 90, 300, dtype)
    # Scales with every bit in use: both round after each multiplication.
    tensors = {"a": a, "b": b, "scale_a": torch.rand(77, 1), "scale_b": torch.rand(90), "out_scale": torch.rand(90) + 1}
    on_cpu = gemm(**{name: tensor.cpu() for name, tensor in tensors.items()}, **as_output(out))
    assert_same(gemm(**tensors, **as_output(out)).cpu(), on_cpu)


def test_scale_granularities_mix(device):
    a, b = operands(37, 40, 50, E4M3, batch=(2, 3))
    rows = [None, (), (1,), (37,), (37, 1), (2, 1, 37, 1), (3, 1, 1)]
    columns = [None, (1, 1), (40,), (1, 40), (2, 3, 1, 40), (2, 1, 1, 1)]
    for shapes in itertools.product(rows, columns):
        scale_a, scale_b = (None if shape is None else powers_of_two(*shape) for shape in shapes)
        check(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=F32)


def test_terms_of_a_batch_with_one_weight(device):
    a, b = whole(3, 20, 32, dtype=I8), whole(24, 32, dtype=I8).t()
    for shape in [(3, 20, 1), (20, 1), (3, 1, 1)]:
        check(a, b, scale_a=powers_of_two(*shape), out_scale=powers_of_two(*shape), out_dtype=F32)
    check(a, b, bias=whole(3, 1, 24, dtype=I32))
    check(a[:, :1], b, scale_a=powers_of_two(3, 1, 1), c=whole(3, 1, 24))


@each("dtype", [F32, F16, BF16])
def test_scales_of_any_type_and_stride(device, dtype):
    scale_a, _ = surrounded(powers_of_two(70, 1, dtype=dtype), aligned=False)
    scale_b, _ = surrounded(powers_of_two(1, 45, dtype=dtype), transposed=True)
    check(*operands(70, 45, 33, I8), scale_a=scale_a, scale_b=scale_b, out_scale=scale_b, out_dtype=F32)


@each("shape", [(), (70, 1), (2, 70, 1), (45,), (1, 45)])
@each("out", [I8, U8, "int4"])
def test_out_scale_and_out_zero(device, shape, out):
    zero = torch.tensor([3], dtype=I32)
    check(*operands(70, 45, 33, batch=(2,)), out_scale=4 * powers_of_two(*shape), out_zero=zero, **as_output(out))


@each("dtype", DTYPES)
@each("out", [F32, I8])
def test_c_of_every_type(device, dtype, out):
    a, b = operands(150, 144, 32)
    c = whole(150, 144, dtype=dtype, limit=7)
    for view in [c, surrounded(c, aligned=False)[0], surrounded(c, transposed=True)[0], c[:1], c[:, :1], c[0, 0]]:
        check(a, b, c=view, alpha=0.5, beta=-2, out_dtype=out, **ONE_KERNEL)


@each("dtype", [F64, F32, F16, BF16, I32])
def test_bias_of_every_type(device, dtype):
    check(*operands(20, 41, 16, batch=(2,)), bias=whole(2, 1, 41, dtype=dtype, limit=100), out_dtype=F32)


def test_c_is_not_read_when_beta_is_zero(device):
    assert not check(*operands(20, 24, 16), c=poisoned(20, 24, dtype=BF16), beta=0).isnan().any()


@each("shape", [(), (50,), (3, 50, 1)])
@each("with_sums", [False, True])
def test_zero_points(device, shape, with_sums):
    a = torch.randint(0, 256, (3, 50, 200), dtype=U8)
    zero = torch.randint(0, 256, shape, dtype=I32)
    for b in (whole(70, 200, dtype=I8, limit=127).t(), whole(3, 200, 70, dtype=I8, limit=127)):
        sums = b.sum(-2, dtype=I32) if with_sums else None
        check(a, b, zero_a=zero, b_sums=sums)
        check(a, b, zero_a=zero, b_sums=sums, scale_b=powers_of_two(70))


@each("n", [1, 2, 17])
def test_tails_saturate(device, n):
    assert (gemm(torch.ones(3, 200, dtype=I8), torch.ones(200, n, dtype=I8), out_dtype=I8) == 127).all()


def test_an_integer_sum_keeps_its_fraction(device):
    a, b = torch.ones(1, 23, dtype=I8), torch.ones(23, 1, dtype=I8)
    assert gemm(a, b, alpha=0.25, activation="relu", out_dtype=F32).item() == 5.75


def test_a_sum_is_scaled_before_it_is_narrowed(device):
    a, scale = torch.full((2, 4096), 127, dtype=I8), torch.tensor(2.0**-8)
    assert (gemm(a, a.t(), scale_a=scale, scale_b=scale, out_dtype=F16) == 1008).all()


def test_integers_do_not_pass_through_float(device):
    a = torch.full((2, 4099), 127, dtype=I8)
    assert (gemm(a, a.t()) == 66112771).all()
    c, bias = torch.full((2, 2), 2**24 + 1, dtype=I32), torch.tensor([1, -(2**31)], dtype=I32)
    result = gemm(a, a.t(), c, bias, alpha=3.0, beta=-1, activation="relu")
    assert result[0].tolist() == [3 * 66112771 - 2**24, 0]


def test_an_exact_epilogue_saturates(device):
    a, b = torch.full((1, 16), 100, dtype=I8), torch.tensor([[100, -100]], dtype=I8).expand(16, 2)
    assert gemm(a, b, alpha=2**30).tolist() == [[2**31 - 1, -(2**31)]]


@each("split_k", [1, 4])
def test_the_integer_accumulator_wraps(device, split_k):
    a = torch.full((1, 40000), 255, dtype=U8)
    assert gemm(a, a.t(), split_k=split_k).item() == 255 * 255 * 40000 - 2**32


@each("case", [(I8, -128, 131_072), (U8, 255, 33_026), (U8, 255, 33_025)])
@each("rows", [(), (3,), (2, 3)])
def test_scaled_sums_of_bytes_do_not_wrap(device, case, rows):
    dtype, value, k = case
    a, b = torch.full((*rows, k), value, dtype=dtype), torch.full((8, k), value, dtype=dtype).t()
    by_row = powers_of_two(*rows, 1)
    for scales in ({"scale_a": by_row}, {"scale_a": by_row.flatten()[:1].half()}, {"scale_b": powers_of_two(8)}):
        expected = (float(value) ** 2 * k * next(iter(scales.values())).float()).expand(*rows, 8)
        torch.testing.assert_close(gemm(a, b, **scales, out_dtype=F32), expected, rtol=1e-5, atol=0)


def bytes_near(value, *shape, dtype):
    """Their sums pass int32 as those of `value` do, and differ along every dimension."""
    return (value - whole(*shape, dtype=I32, limit=8).abs() * (1 if value > 0 else -1)).to(dtype)


@each("case", [(I8, 127, -128, I8, -128, 75_001), (U8, 255, 3, U8, 255, 80_000)])
@each("layout", ["nt", "nn"])
def test_nor_do_they_with_a_zero_point(device, case, layout):
    a_dtype, a_value, zero, b_dtype, b_value, k = case
    a, b = bytes_near(a_value, 2, 5, k, dtype=a_dtype), bytes_near(b_value, 2, 6, k, dtype=b_dtype).mT
    b = b.contiguous() if layout == "nn" else b
    zero_a, scale_a, bias = zero + whole(2, 5, 1, dtype=I32).abs(), powers_of_two(2, 5, 1), whole(6, dtype=F32) * 2**24
    expected = (a.double() - zero_a) @ b.double() * scale_a + bias
    assert (expected / scale_a).abs().min() > 2**31
    terms = {"zero_a": zero_a, "scale_a": scale_a, "bias": bias, "out_dtype": F32}
    torch.testing.assert_close(gemm(a, b, **terms), expected.float(), rtol=1e-6, atol=0)
    largest = torch_gemm.gemm(a, b, **terms, b_sums=b.sum(-2, dtype=I32), epilogue=lambda y: y.amax(-1))
    torch.testing.assert_close(largest, expected.amax(-1).float(), rtol=1e-6, atol=0)


def test_nor_when_they_are_interleaved(device):
    a, b = bytes_near(255, 5, 40_000, dtype=U8), bytes_near(255, 32, 40_000, dtype=U8)
    scale_b = powers_of_two(32)
    result = gemm(*map(torch_gemm.interleave, (a, b)), scale_b=scale_b, interleave=32, out_dtype=F32)
    expected = a.double() @ b.double().t() * scale_b
    torch.testing.assert_close(torch_gemm.deinterleave(result), expected.float(), rtol=1e-6, atol=0)


def test_rounding_to_integers(device):
    values = [0.5, 1.5, 2.5, -0.5, -1.5, NAN, INF, -INF, 3e9]
    assert through_the_epilogue(values, out_dtype=I8).tolist() == [0, 2, 2, 0, -2, 0, 127, -128, 127]
    assert through_the_epilogue(values, out_dtype=U8).tolist() == [0, 2, 2, 0, 0, 0, 255, 0, 255]
    assert through_the_epilogue(values, out_dtype=I32).tolist()[5:] == [0, 2**31 - 1, -(2**31), 2**31 - 1]
    zero = torch.tensor(1, dtype=I32)
    assert through_the_epilogue(values, out_dtype=I8, out_zero=zero).tolist() == [1, 3, 3, 1, -1, 1, 127, -128, 127]


def test_rounding_to_fp8(device):
    in_e4m3 = through_the_epilogue([500, -INF, NAN, 17, 19], out_dtype=E4M3)
    assert str(in_e4m3.tolist()) == "[448.0, -448.0, nan, 16.0, 20.0]"
    assert str(through_the_epilogue([1e5, -INF, NAN, 9], out_dtype=E5M2).tolist()) == "[57344.0, -57344.0, nan, 8.0]"
    assert through_the_epilogue([448, 3], out_dtype=E4M3, out_scale=torch.tensor(2.0)).tolist() == [224, 1.5]


def test_rounding_to_16_bits(device):
    assert through_the_epilogue([65520, -1e9, 2049, 2051], out_dtype=F16).tolist() == [INF, -INF, 2048, 2052]
    assert through_the_epilogue([257, 259], out_dtype=BF16).tolist() == [256, 260]


def test_nibbles_leave_their_neighbours_alone(device):
    assert through_the_epilogue([-1, 2, 3, -8, -3], out_format="int4").tolist() == [0x2F, 0x83, 0x0D]
    zero = torch.tensor(8, dtype=I32)
    assert through_the_epilogue([-1, 20, -9], out_format="uint4", out_zero=zero).tolist() == [0xF7, 0x00]


def test_fp8_sums_are_promoted(device):
    a = torch.ones(1, 8192)
    a[0, 0] = 256
    a = a.to(E4M3)
    assert abs(gemm(a, a.t(), out_dtype=F32, split_k=1).item() - 73727) <= 128


@each("fast_accum", [False, True])
def test_fp8_on_random_data(device, fast_accum):
    a, b = torch.randn(128, 4096).to(E4M3), torch.randn(256, 4096).to(E4M3).t()
    exact = reference.gemm(a, b, out_dtype=F64)
    error = (gemm(a, b, out_dtype=F32, fast_accum=fast_accum, split_k=1) - exact).norm() / exact.norm()
    assert error < (4e-3 if fast_accum else 2e-4)
