import pytest
import torch

from tests.support import assert_same, each, needs_gpu
from tests.support.small_models import (
    GatedMlp,
    assert_near,
    converted_layers,
    logits,
    ops_in,
    plain_mlp,
    rows,
    tokens,
    transformer,
)
from torch_gemm import calibrate, convert

each_static = each("precision", ["fp8", "int8"])


@each_static
@pytest.mark.parametrize("make", [GatedMlp, plain_mlp])
def test_the_first_gemm_writes_8_bits_into_the_second(device, precision, make):
    model, x, seen = make(), rows(64), []
    expected = model(x)
    _, second = converted_layers(convert(model, precision)).values()
    with second.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(x)
    largest = seen[0].abs().max().float()
    assert calibrate(model, [x / 2, x, x[:0]]) is model
    torch.testing.assert_close(second.channel_scale.max(), largest / {"fp8": 448, "int8": 127}[precision])
    assert ops_in(model, x) == ["quantize", "gemm", *["div"] * (precision == "int8"), "gemm"]
    assert_near(model(x), expected, "fp8")


@each_static
def test_the_second_layer_still_takes_floats(device, precision):
    model, hidden = convert(GatedMlp(), precision), rows(8, width=320)
    expected = model.down_proj(hidden)
    assert_near(calibrate(model, [rows(64)]).down_proj(hidden), expected, precision)


def test_an_outlying_channel_does_not_take_the_precision_of_the_rest():
    model, x = plain_mlp(), rows(256)
    with torch.no_grad():
        model[0].weight[7] *= 100
        model[3].weight[:, 7] /= 10
    expected = model(x)
    scale = calibrate(convert(model, "int8"), [x])[3].channel_scale
    assert scale[7] > 10 * scale.median()
    assert_near(model(x), expected, "int8")


def test_an_fp8_weight_is_not_rounded_again():
    model = convert(GatedMlp(), "fp8")
    weight, meant = model.down_proj.weight.codes.clone(), model.down_proj.dequantized()
    for size in (1, 3):
        calibrate(model, [size * rows(8)])
        assert_same(model.down_proj.weight.codes, weight)
        torch.testing.assert_close(model.down_proj.dequantized(), meant)


@each_static
def test_batches_of_zeros_give_finite_scales(precision):
    model = calibrate(convert(GatedMlp(bias=False), precision), [0 * rows(8)])
    assert model(rows(8)).isfinite().all()


@each("kind", ["llama", "qwen3", "mistral", "gemma", "phi", "phi3", "gpt2", "gpt_neox", "bert", "distilbert"])
def test_every_mlp_of_a_transformer_is_calibrated(kind):
    model, ids = transformer(kind), tokens()
    expected = logits(model, ids)
    calibrate(convert(model, "int8"), iter([ids, (ids,), [ids], {"input_ids": ids}]))
    assert sum(layer.calibrated for layer in converted_layers(model).values()) == 2
    assert_near(logits(model, ids), expected, "int8")


def test_calibrating_again_starts_afresh_and_keeps_the_mode():
    model, x = convert(GatedMlp(), "int8"), rows(8)
    expected, largest = model(x), calibrate(model, [x]).down_proj.channel_scale.max()
    assert calibrate(model, [8 * x]).down_proj.channel_scale.max() > 8 * largest
    assert_same(calibrate(model, [x]).down_proj.channel_scale.max(), largest)
    assert_near(model(x), expected, "int8")
    assert model.training


FAILURES = {
    "no batch reached an MLP": [],
    "NaN or infinity in gate_up_proj": [torch.full((1, 256), torch.nan)],
    "tgemm: ": [torch.ones(1, 256), torch.ones(1, 255)],
}


@each("message", FAILURES)
def test_a_failure_leaves_the_model_as_it_was(message):
    x = rows(8)
    model = calibrate(convert(GatedMlp(), "int8"), [x])
    expected = model(x)
    with pytest.raises((ValueError, RuntimeError), match=message):
        calibrate(model, FAILURES[message])
    assert_same(model(x), expected)
    assert not model.gate_up_proj._forward_hooks


@each("precision", [None, "fp8_block"])
def test_other_precisions_have_nothing_to_calibrate(precision):
    with pytest.raises(ValueError, match="no MLP to calibrate"):
        calibrate(convert(GatedMlp(), precision), [rows(8)])


@pytest.mark.parametrize("batch", [torch.ones(8, 256), {"x": torch.ones(8, 256)}])
def test_one_batch_is_not_taken_for_a_list_of_them(batch):
    with pytest.raises(TypeError, match=r"expected an iterable of batches. For one, pass \[batch\]"):
        calibrate(convert(GatedMlp(), "int8"), batch)


@each_static
@each("poison", [torch.nan, torch.inf])
@each("activation", [None, torch.nn.ReLU, torch.nn.Sigmoid])
@pytest.mark.usefixtures("always_quantizing")
def test_a_row_that_is_not_finite_stays_so_and_alone(device, precision, poison, activation):
    model, x = plain_mlp() if activation else GatedMlp(), rows(2, 4)
    if activation:
        model[1] = activation()
    expected = calibrate(convert(model, precision), [x])(x)
    x[1, 2, 5], expected[1, 2] = poison, torch.nan
    assert_same(model(x), expected)


def int8_mlp(calibrated):
    model = convert(GatedMlp(), "int8")
    return calibrate(model, [rows(8)]) if calibrated else model


# Whether the model is calibrated, whether the checkpoint is (None: calibrate instead), assign, and whether a graph
# would go stale.
CHANGES = [
    (False, None, False, True),
    (True, None, False, True),
    (False, True, False, True),
    (True, False, False, True),
    (True, True, True, True),
    (True, True, False, False),
    (False, False, False, False),
]


@needs_gpu
@each("change", CHANGES)
def test_a_change_that_a_captured_graph_would_miss_is_refused_until_the_graph_is_gone(change):
    if torch.cuda.get_allocator_backend() == "pluggable":
        pytest.skip("graph capture needs an allocator with pools")
    before, after, assign, goes_stale = change
    model, other, x, graph = int8_mlp(before), int8_mlp(before), rows(8), torch.cuda.CUDAGraph()
    checkpoint = None if after is None else int8_mlp(after).state_dict()

    def make_the_change(model):
        calibrate(model, [rows(8)]) if checkpoint is None else model.load_state_dict(checkpoint, assign=assign)

    expected = model(x)
    with torch.no_grad(), torch.cuda.graph(graph):
        result = model(x)
    make_the_change(other)
    if goes_stale:
        with pytest.raises(RuntimeError, match="tgemm: a CUDA graph holds this model"):
            make_the_change(model)
        assert_same(model(x), expected)
    else:
        make_the_change(model)
    graph.replay()
    assert_same(result, model(x))
    torch.cuda.synchronize()
    del graph
    make_the_change(model)
