"""convert(): what it swaps and fuses, what it leaves, and that the model stays right."""

import copy
import gc
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.support import BF16, F16, F32, assert_same, each, needs_gpu
from tests.support.small_models import (
    CONFIGS,
    GatedMlp,
    assert_near,
    converted_layers,
    each_8_bits,
    each_precision,
    fused_activations,
    logits,
    ops_in,
    plain_mlp,
    rows,
    tokens,
    transformer,
    with_rounded_weights,
)
from torch_gemm import convert
from torch_gemm.nn import Linear

FUSED = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3"), "swiglu")
FUSED |= dict.fromkeys(("gemma", "gemma2", "gemma3_text"), "geglu_tanh") | dict.fromkeys(("gpt2", "phi"), "gelu_tanh")
FUSED |= dict.fromkeys(("gpt_neox", "falcon", "bert", "distilbert"), "gelu")


@each("kind", CONFIGS)
def test_an_architecture_keeps_its_results(kind):
    model, ids = transformer(kind, F32, initializer_range=0.1), tokens()
    expected = logits(model, ids)
    assert convert(model) is model
    torch.testing.assert_close(logits(model, ids), expected, rtol=1e-4, atol=1e-4)
    assert not {"mm", "addmm"} & set(ops_in(model, ids))
    if kind in FUSED:
        assert fused_activations(model.base_model) == [FUSED[kind]] * 2


def test_clip_s_mlp_is_fused_where_its_activation_is_one_of_ours():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    for name, activation in (("gelu", "gelu"), ("quick_gelu", "quick_gelu"), ("mish", None)):
        model, ids = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, hidden_act=name)).eval(), tokens()
        expected = model(ids).last_hidden_state
        torch.testing.assert_close(convert(model)(ids).last_hidden_state, expected, rtol=1e-4, atol=1e-4)
        assert fused_activations(model) == ([activation] if activation else [])


@each("kind", ["llama", "gpt2", "bert"])
@each_precision
def test_each_precision_stays_near_the_original(device, kind, precision):
    model, ids = transformer(kind), tokens()
    expected = logits(model, ids)
    assert_near(logits(convert(model, precision), ids), expected, precision)
    head = model.get_output_embeddings()
    assert {layer.precision for layer in converted_layers(model).values() if layer is not head} == {precision}
    assert head.precision is None


@each_precision
@pytest.mark.usefixtures("always_quantizing")
def test_the_kernels_of_a_gated_mlp(device, precision):
    expected = {None: ["gemm", "gemm"], "fp8_block": ["quantize", "gemm_quant", "gemm"]}
    assert ops_in(convert(GatedMlp(), precision), rows(3)) == expected.get(precision, ["quantize", "gemm"] * 2)


def test_the_head_is_quantised_on_request_unless_it_is_tied(caplog):
    assert convert(transformer(), "fp8", quantize_head=True).lm_head.precision == "fp8"
    tied = convert(transformer(tie_word_embeddings=True), "fp8", quantize_head=True)
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    assert "so that the weight stays tied: lm_head" in caplog.text


@each_precision
def test_layers_that_share_a_weight_still_do(precision):
    first, second = (nn.Linear(256, 256, dtype=BF16) for _ in range(2))
    second.weight = first.weight
    model, x = nn.Sequential(first, nn.ReLU(), second, nn.Tanh(), first), rows(4)
    expected = model(x)
    assert_near(convert(model, precision)(x), expected, precision)
    assert model[0] is model[4]
    assert model[0].weight is model[2].weight
    assert model[2].precision == precision


@each_precision
@each("grad", [False, True])
@each("dtype", [F32, BF16])
def test_parents_that_read_a_weight_stay_right(device, precision, grad, dtype):
    # Without grad, the encoder layer has a fast path that reads every weight.
    model, x = nn.TransformerEncoderLayer(256, 4, 320, batch_first=True, dtype=dtype).eval(), rows(2, 5, dtype=dtype)
    with torch.set_grad_enabled(grad):
        expected = model(x)
        assert_near(convert(model, precision)(x), expected, precision)
    precisions = [layer.precision for layer in converted_layers(model).values()]
    assert precisions == [precision if dtype == BF16 else None, precision, precision]


@each("kind", ["mamba", "t5"])
def test_the_layers_of_transformers_that_read_a_weight_are_quantised(device, kind):
    if kind == "t5":
        config = transformers.T5Config(d_model=128, d_ff=256, num_layers=1, vocab_size=96)
        model = transformers.T5EncoderModel(config).to(BF16).eval()
    else:
        model = transformer(kind, num_hidden_layers=1, state_size=8, time_step_rank=16).backbone
    expected = with_rounded_weights(model, "int8_weight")(ids := tokens())[0]
    assert_near(convert(model, "int8_weight")(ids)[0], expected)
    assert {layer.precision for layer in model.modules() if isinstance(layer, nn.Linear)} == {"int8_weight"}


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


BY_HAND = "(if not, swap it with torch_gemm.nn.Linear.from_float)"


def test_it_logs_what_it_leaves_and_why(caplog):
    names = ["plain", "filtered", "hooked", "normalised", "head"]
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names} | {"own": Doubling(8, 8)})
    model["hooked"].register_forward_hook(lambda *_: None)
    nn.utils.parametrizations.weight_norm(model["normalised"])
    with caplog.at_level(logging.INFO, "torch_gemm"):
        convert(model, "int8", filter=lambda name, layer: name != "filtered" and layer.in_features == 8)
    assert {name: layer.precision for name, layer in converted_layers(model).items()} == {"plain": "int8", "head": None}
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert record.getMessage().split("; ") == [
        "tgemm: converted 14.5% of the weights to int8, 1.76kB before and 1.60kB after",
        "left alone, as the filter asks: filtered",
        "left alone, because it has hooks, or a forward of its own: hooked (add them after convert)",
        f"left alone, because it is a ParametrizedLinear, which may compute something else: normalised {BY_HAND}",
        "not quantised, as the output head: head (pass quantize_head=True)",
        f"left alone, because it is a Doubling, which may compute something else: own {BY_HAND}",
    ]


def test_it_warns_of_experts_that_it_leaves_and_not_of_a_model_that_it_takes(caplog):
    class OwnExperts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(2, 8, 8))

    with caplog.at_level(logging.INFO, "torch_gemm"):
        convert(torch.nn.Sequential(OwnExperts()), "fp8")
        convert(transformer("mixtral"), "fp8")
        convert(transformer(), "fp8")
    own, mixtral, dense = caplog.records
    assert (own.levelno, mixtral.levelno, dense.levelno) == (logging.WARNING, logging.INFO, logging.INFO)
    assert "lack transformers' usual interface: 0 (build torch_gemm.nn.Experts from them)" in own.getMessage()
    assert "converted 98.7% of the weights to fp8" in mixtral.getMessage()


class LookAlike(GatedMlp):
    """Has the names of Llama's MLP."""

    def __init__(self):
        super().__init__(dtype=F32)
        self.act_fn = nn.SiLU()


class Clamped(LookAlike):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=0.1)) * self.up_proj(x))


class Swapped(LookAlike):
    def forward(self, x):
        return self.down_proj(self.gate_proj(x) * self.act_fn(self.up_proj(x)))


class Residual(LookAlike):
    def forward(self, x):
        return x + self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class ReusedGate(LookAlike):
    def forward(self, x):
        gate = self.gate_proj(x)
        return self.down_proj(self.act_fn(gate) * self.up_proj(x) + gate)


class ReusedActivation(LookAlike):
    def forward(self, x):
        return self.act_fn(self.down_proj(self.act_fn(self.gate_proj(x))))


class DependsOnShape(LookAlike):
    def forward(self, x):
        gate = self.gate_proj(x)
        return self.down_proj((self.act_fn(gate) if x.dim() == 3 else gate) * self.up_proj(x))


class DependsOnType(LookAlike):
    def forward(self, x):
        return -x if isinstance(x, torch.Tensor) else super().forward(x)


class ScalesInPlace(LookAlike):
    def forward(self, x):
        gate = self.act_fn(self.gate_proj(x))
        x.mul_(-1)
        return self.down_proj(gate * self.up_proj(x))


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = GatedMlp(dtype=F32)

    def forward(self, x):
        return self.mlp(x) + self.mlp.gate_proj(x).sum()


class KeepsItsHiddenValues(LookAlike):
    def forward(self, x):
        self.hidden = F.silu(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(self.hidden)


@pytest.mark.parametrize("kind", [*LookAlike.__subclasses__(), Parent])
def test_an_mlp_is_fused_by_what_it_computes_and_not_by_its_names(kind):
    model, x = kind(), rows(4, dtype=F32)
    converted, in_blocks = convert(copy.deepcopy(model)), convert(copy.deepcopy(model), "fp8_block")
    torch.testing.assert_close(converted(x.clone()), model(x.clone()))
    torch.testing.assert_close(getattr(converted, "hidden", 0), getattr(model, "hidden", 0))
    assert_near(in_blocks(x.clone()), model(x.clone()), "fp8_block")


@each("left", ["gate_proj", "up_proj", "down_proj"])
def test_an_mlp_with_one_layer_filtered_out(left):
    model, x = GatedMlp(), rows(4)
    expected = model(x)
    assert_near(convert(model, "fp8_block", filter=lambda name, _: name != left)(x), expected, "fp8_block")
    assert type(model.get_submodule(left)) is nn.Linear


def test_a_fused_mlp_keeps_its_class_and_hooks():
    model, seen = GatedMlp(), []
    model.register_forward_hook(lambda module, inputs, output: seen.append(output))
    result = convert(model)(x=rows(4))
    assert isinstance(model, GatedMlp)
    assert seen == [result]


def test_a_second_conversion_takes_what_the_first_left():
    model, ids = transformer(), tokens()
    expected = logits(model, ids)
    convert(convert(model, "int8", filter=lambda name, _: "mlp" in name), "fp8")
    layer = model.model.layers[0]
    assert (layer.mlp.gate_up_proj.precision, layer.self_attn.q_proj.precision) == ("int8", "fp8")
    assert_near(logits(model, ids), expected, "fp8")


@each_precision
def test_each_old_weight_is_freed_before_the_next_layer_is_converted(precision, monkeypatch):
    model = nn.Sequential(*(GatedMlp(bias=False) for _ in range(4)))
    old, from_float, counts = [weakref.ref(weight) for weight in model.parameters()], Linear.from_float, []

    def counting(*arguments, **options):
        current = set(map(id, model.parameters()))
        counts.append(sum(weight() is not None and id(weight()) not in current for weight in old))
        return from_float(*arguments, **options)

    monkeypatch.setattr(Linear, "from_float", counting)
    gc.disable()  # a cycle would hold a weight for long
    try:
        convert(model, precision)
    finally:
        gc.enable()
    assert counts == [0] * 12


@needs_gpu
@each_8_bits
def test_peak_memory_is_the_model_and_one_layer(precision):
    model = nn.Sequential(*(GatedMlp(2048, 4096) for _ in range(4)))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    convert(model, precision)
    assert torch.cuda.max_memory_allocated() - before <= 1.01 * (2 * 4096 * 2048 * BF16.itemsize)


@each_precision
def test_a_copy_is_independent_and_gives_the_same_bits(precision, tmp_path):
    model, x = convert(nn.Sequential(GatedMlp(), plain_mlp()), precision), rows(4)
    expected = model(x)
    torch.save(model, tmp_path / "model.pt")
    copies = copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)
    model.to("meta")
    for each_copy in copies:
        assert_same(each_copy(x), expected)


@each_precision
def test_a_model_moves_and_halves(device, precision):
    with torch.device("cpu"):
        model, ids = convert(transformer(), precision), tokens()
        expected = logits(model, ids)
    assert_near(logits(model.to(device).half(), ids.to(device)).cpu(), expected.to(F16), precision)


@needs_gpu
@each_precision
def test_a_batch_invariant_model_gives_a_row_the_same_bits_in_any_batch(precision):
    model, x = convert(GatedMlp(4096, 1024), precision, batch_invariant=True), rows(700, width=4096)
    for count in (1, 16, 129):
        assert_same(model(x[:count]), model(x)[:count])


def test_a_refusal_changes_nothing():
    model = GatedMlp()
    with pytest.raises(ValueError, match="precision is 'FP8', expected None, 'fp8'"):
        convert(model, "FP8")
    with pytest.raises(ZeroDivisionError):
        convert(model, filter=lambda name, _: 1 / (name != "down_proj"))
    with pytest.raises(TypeError, match=r"Use torch_gemm\.nn\.Linear\.from_float"):
        convert(model.up_proj)
    assert not converted_layers(model)
