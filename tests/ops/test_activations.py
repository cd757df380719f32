import torch

from tests.support import (
    BF16,
    E4M3,
    F32,
    F64,
    I8,
    SPLIT_MODES,
    assert_same,
    each,
    gemm,
    operands,
    powers_of_two,
    reference,
    through_the_epilogue,
    whole,
)


def assert_within_contract(actual, expected, tolerance=1e-5):
    assert ((actual - expected).abs() <= tolerance * expected.abs().clamp(min=1)).all()


def assert_within_contract_at_8_bits(values, activation):
    expected = reference.activate(values.double(), activation)
    # Steps of a hundredth of each value, or of 1e-4, leave little of the error to the rounding.
    step = (expected.abs() / 100).clamp(min=1e-4).float()
    error = (through_the_epilogue(values, activation=activation, out_scale=step, out_dtype=I8) * step - expected).abs()
    assert (error <= step / 2 + 1e-3 * expected.abs().clamp(min=1)).all()


@each("activation", reference.ACTIVATIONS)
def test_accuracy(device, activation):
    values = torch.cat([torch.linspace(-20, 20, 40001), torch.tensor([-13.24, 1e4, -1e4, 1e30, -1e30, 1e-30])])
    assert_within_contract(
        through_the_epilogue(values, activation=activation, out_dtype=F32),
        reference.activate(values.double(), activation),
    )


@each("activation", reference.ACTIVATIONS)
def test_accuracy_before_rounding_to_8_bits(device, activation):
    values = torch.linspace(-12, 12, 4800)
    assert_within_contract_at_8_bits(values, activation)


@each("activation", reference.GATES)
def test_a_large_up_value_does_not_magnify_the_error(device, activation):
    values = torch.cat([torch.linspace(-7, -4.5, 512), torch.full((512,), 1000.0)])
    assert_within_contract_at_8_bits(values, activation)


@each("activation", reference.ACTIVATIONS)
@each("out", [F32, E4M3])
def test_nan_stays(device, activation, out):
    result = through_the_epilogue([torch.nan, 1.0], activation=activation, out_dtype=out)
    assert result.isnan().tolist() == [True, False]


@each("activation", reference.GATES)
@each("kind", [(BF16, "nt"), (BF16, "nn"), (I8, "nt"), (E4M3, "nt")])
def test_gated(device, activation, kind):
    for n in (2, 74, 400):
        a, b = operands(70, n, 100, *kind, batch=(2,))
        terms = {
            "c": whole(70, n),
            "bias": whole(n),
            "scale_b": powers_of_two(n) / 8,
            "out_scale": powers_of_two(n // 2),
        }
        actual = gemm(a, b, activation=activation, out_dtype=F32, **terms)
        assert_within_contract(actual, reference.gemm(a, b, activation=activation, out_dtype=F64, **terms))


@each("mode", SPLIT_MODES)
@each("activation", ["gelu", "swiglu"])
def test_a_split_changes_no_bit_of_an_activation(device, mode, activation):
    for n in (74, 400):
        a, b = operands(70, n, 500, I8)
        terms = {"c": whole(70, n), "bias": torch.randn(n), "scale_b": torch.rand(n) / 16, "activation": activation}
        assert_same(gemm(a, b, split_k=3, split_k_mode=mode, **terms), gemm(a, b, split_k=1, **terms))
