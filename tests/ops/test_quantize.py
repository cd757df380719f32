import torch

from tests.support import BF16, E4M3, E5M2, F16, F32, I8, assert_same, each, reference, surrounded
from torch_gemm import quantize

GRANULARITIES = ["row", "tensor", "block", "tile"]


def check(x, dtype, granularity):
    q, scale = quantize(x, dtype, granularity)
    expected_q, expected_scale = reference.quantize(x, dtype, granularity)
    assert_same(scale, expected_scale)
    assert_same(q, expected_q)
    assert q.is_contiguous()
    assert scale.is_contiguous()


@each("source", [F32, F16, BF16])
@each("dtype", [I8, E4M3, E5M2])
@each("granularity", GRANULARITIES)
def test_values(device, source, dtype, granularity):
    for shape in [(1,), (5, 7), (2, 3, 264), (9, 4096), (2, 40000), (2, 33001), (2, 300, 400)]:
        if len(shape) > 1 or granularity != "tile":
            check(torch.randn(shape).to(source), dtype, granularity)


@each("length", [8, 64, 65, 128, 200, 256, 512, 520, 1023, 1024, 1032])
def test_many_short_rows(device, length):
    x = (torch.randn(261, length) * torch.rand(261, 1)).to(BF16)
    check(x, E4M3, "row")
    check(surrounded(x)[0], E4M3, "row")


@each("length", [131072, 131080, 200001])
def test_very_long_rows(device, length):
    rows = 3 if torch.get_default_device().type == "cpu" else 70  # more than L2 holds
    x = torch.randn(rows, length + 8) * torch.rand(rows, 1)
    check(x[:, :length], I8, "row")
    x[1, length - 1] = torch.inf
    assert (~quantize(x[:, :length], I8)[1].isfinite()).nonzero().tolist() == [[1, 0]]


@each("granularity", GRANULARITIES)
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
    assert quantize(torch.zeros(2, 130), I8, "block")[1].tolist() == [[1, 1], [1, 1]]
    assert quantize(torch.zeros(130, 0), I8, "tile")[1].shape == (2, 0)


@each("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_scale(device, value):
    x = torch.randn(3, 5000)
    x[1, 4321] = value
    assert quantize(x, I8)[1].isfinite().flatten().tolist() == [True, False, True]
    assert not quantize(x, E4M3, "tensor")[1].isfinite()
    assert (~quantize(x, E4M3, "block")[1].isfinite()).nonzero().tolist() == [[1, 33]]
    assert (~quantize(x, I8, "tile")[1].isfinite()).nonzero().tolist() == [[0, 33]]
