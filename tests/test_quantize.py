import reference
import torch
from support import BF16, E4M3, E5M2, F16, F32, I8, assert_same, each, surrounded

from torch_gemm import quantize

LARGEST = {I8: 127, E4M3: 448, E5M2: 57344}


def check(x, dtype, granularity):
    q, scale = quantize(x, dtype, granularity)
    largest = x.double().abs().amax(-1, keepdim=True) if granularity == "row" else x.double().abs().amax()
    assert_same(scale, (largest / LARGEST[dtype]).float())
    assert_same(q, reference.convert((x.double() / scale).float().double(), dtype))
    assert q.is_contiguous()
    assert scale.is_contiguous()


@each("source", [F32, F16, BF16])
@each("dtype", LARGEST)
@each("granularity", ["row", "tensor"])
def test_values(device, source, dtype, granularity):
    for shape in [(1,), (5, 7), (2, 3, 264), (9, 4096), (2, 40000), (2, 33001)]:
        check(torch.randn(shape).to(source), dtype, granularity)


@each("granularity", ["row", "tensor"])
def test_any_strides(device, granularity):
    x = torch.randn(3, 20, 40).to(BF16)
    for view in (surrounded(x)[0], surrounded(x, aligned=False)[0], x[0].t(), x[:1, :1].expand(3, 20, 40), x[..., ::2]):
        check(view, I8, granularity)


@each("magnitude", [1e-35, 1e37])
def test_extreme_magnitudes(device, magnitude):
    check(torch.randn(4, 64) * magnitude, E4M3, "row")


def test_zeros_and_empty_groups_have_scale_1(device):
    q, scale = quantize(torch.zeros(2, 8), I8)
    assert not q.any()
    assert scale.tolist() == [[1], [1]]
    assert quantize(torch.zeros(2, 0), I8)[1].tolist() == [[1], [1]]
    assert quantize(torch.zeros(0, 8), E4M3, "tensor")[1].item() == 1


@each("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_scale(device, value):
    x = torch.randn(3, 5000)
    x[1, 4321] = value
    assert quantize(x, I8)[1].isfinite().flatten().tolist() == [True, False, True]
    assert not quantize(x, E4M3, "tensor")[1].isfinite()
