"""A fused MLP stays the module that it was: to hooks, to callers of its layers, and to whoever changes it."""

import abc
import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.support import F32, assert_same, each
from tests.support.small_models import (
    GatedMlp,
    assert_near,
    converted_layers,
    each_precision,
    fused_activations,
    logits,
    ops_in,
    plain_mlp,
    rows,
    tokens,
    transformer,
)
from torch_gemm import calibrate, convert
from torch_gemm.nn import Linear
from torch_gemm.tuning.rehearsal import calls_of
from torch_gemm.tuning.warmup import runs_of

INNER = {
    "llama": "model.layers.0.mlp",
    "phi3": "model.layers.0.mlp",
    "gpt2": "transformer.h.0.mlp",
    "bert": "bert.encoder.layer.0",
}


def seen_by_a_hook(model, path, ids):
    seen = []
    with model.get_submodule(path).register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output))):
        return logits(model, ids), *seen[0]


@each("kind", INNER)
@each("precision", [None, "fp8_block"])
def test_a_later_hook_sees_the_original_s_values(device, kind, precision):
    original, ids = transformer(kind, num_hidden_layers=1, initializer_range=0.05), tokens()
    model = convert(copy.deepcopy(original), precision)
    fused = ops_in(model, ids)
    for path, _ in original.get_submodule(INNER[kind]).named_modules(prefix=INNER[kind]):
        if "attention" not in path:
            for value, expected in zip(*(seen_by_a_hook(one, path, ids) for one in (model, original)), strict=True):
                assert_near(value, expected, precision)
    assert ops_in(model, ids) == fused


def test_a_hook_on_all_modules_sees_them_too():
    model, x, seen = plain_mlp(), rows(4), []
    expected = model[0](x)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: seen.append(output)):
        convert(model)(x)
    assert_near(seen[0], expected)


@each_precision
def test_each_layer_and_slice_computes_what_it_did(device, precision):
    plain, gated, x = plain_mlp(), GatedMlp(), rows(4)

    def parts():
        return plain[0](x), plain[:1](x), plain[:2](x), nn.Sequential(*plain)(x), gated.gate_proj(x), gated.up_proj(x)

    expected = parts()
    convert(nn.Sequential(plain, gated), precision)
    for result, before in zip(parts(), expected, strict=True):
        assert_near(result, before, precision)


class Negating(Linear):
    def __call__(self, x):
        return -super().__call__(x)


@each("index", [0, 3])
def test_a_layer_s_own_call_runs(index):
    model, x = convert(plain_mlp()), rows(4)
    model[index].__class__ = Negating
    assert_near(model(x), nn.Sequential(*model)(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc1, self.act, self.fc2 = nn.LayerNorm(256), nn.Linear(256, 64), nn.GELU(), nn.Linear(64, 256)
        self.drop = nn.Dropout(1)

    def forward(self, x):
        return self.fc2(self.drop(self.act(self.fc1(self.norm(x)))))

    def hidden(self, x):
        return self.fc1(x)


CHANGES = {
    "nothing": lambda block: None,
    "the mode": lambda block: block.train(),
    "the activation": lambda block: setattr(block, "act", nn.Tanh()),
    "its setting": lambda block: setattr(block.act, "approximate", "tanh"),
    "a wrapper": lambda block: setattr(block, "fc1", nn.Sequential(block.fc1, nn.Tanh())),
    "a forward": lambda block: setattr(block.fc1, "forward", lambda x, own=block.fc1.forward: -own(x)),
    "another child": lambda block: setattr(block, "norm", nn.Tanh()),
}


@each("change", CHANGES)
def test_a_change_after_convert_takes_effect(change):
    original, x = Block().eval(), rows(4, dtype=F32)
    model = pickle.loads(pickle.dumps(convert(copy.deepcopy(original))))
    assert "gelu" not in ops_in(model, x)
    for block in (original, model):
        CHANGES[change](block)
    assert type(model) is Block
    torch.testing.assert_close(model(x), original(x))
    torch.testing.assert_close(model.hidden(x), original.hidden(x))
    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), original(x))


def test_a_change_to_the_class_takes_effect(monkeypatch):
    model, x = convert(Block().eval()), rows(4, dtype=F32)
    monkeypatch.setattr(Block, "forward", Block.hidden)
    assert model(x).shape == (4, 64)


strength, effects = 1.0, []


def effect(x):
    effects.append(x)
    return x


class Own(Block):
    """Each method is nearly a listed expression."""

    def reads_a_global(self, x):
        return self.fc2(self.act(self.fc1(x))) * strength

    def reads_an_attribute(self, x):
        return self.fc2(self.act(self.fc1(x))) if self.is_on else x

    def calls_a_function(self, x):
        return self.fc2(effect(self.act(self.fc1(x))))

    def appends(self, x):
        effects.append(x)
        return self.fc2(self.act(self.fc1(x)))

    def sets_an_attribute(self, x):
        self.seen = x
        return self.fc2(self.act(self.fc1(x)))

    def sets_a_global(self, x):
        global strength
        strength = 2.0
        return self.fc2(self.act(self.fc1(x)))

    def calls_a_child_for_nothing(self, x):
        self.norm(x)
        return self.fc2(self.act(self.fc1(x)))

    def catches_the_refusal(self, x):
        try:
            x = x * self.factor
        except Exception:
            x = self.norm(x)
        return self.fc2(self.act(self.fc1(x)))

    def tests_its_input(self, x):
        return self.fc2(self.act(self.fc1(x))) if x else x

    def imports(self, x):
        import math

        return self.fc2(self.act(self.fc1(x))) * math.pi

    def has_a_default(self, x, shift=None):
        y = self.act(self.fc1(x))
        return self.fc2(y if shift is None else y + shift)

    def uses_its_first_result_twice(self, x):
        y = self.fc1(x)
        return self.fc2(self.act(y) + y)


@each("method", [name for name in vars(Own) if not name.startswith("_")])
def test_any_other_forward_keeps_its_own_code_and_convert_does_not_run_it(method):
    model = type("Mlp", (Block,), {"forward": vars(Own)[method]})()
    assert not fused_activations(convert(model))
    assert "forward" not in vars(model)
    assert (strength, effects, hasattr(model, "seen")) == (1.0, [], False)


def test_a_subclass_keeps_its_own_code():
    assert fused_activations(convert(Block())) == ["gelu"]
    assert not fused_activations(convert(Own()))


def test_a_module_with_two_bases():
    class Head(abc.ABC, nn.Module):
        def __init__(self):
            nn.Module.__init__(self)
            self.linear, self.activation = nn.Linear(256, 64), nn.Tanh()

        def forward(self, x):
            return self.activation(self.linear(x))

    model, x = Head(), rows(4, dtype=F32)
    expected = model(x)
    assert fused_activations(convert(model)) == ["tanh"]
    torch.testing.assert_close(model(x), expected)


@each_precision
@each("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("make", [GatedMlp, plain_mlp])
def test_a_nested_batch(device, precision, layout, make):
    model, x = convert(make(), precision, batch_invariant=True), rows(16)
    batch = torch.nested.nested_tensor([x[:5], x[5:]], layout=layout)
    assert_near(torch.cat(model(batch).unbind()), model(x), precision)
    if layout == torch.jagged:
        assert (model(batch) + batch).shape == batch.shape


def test_a_parameter_is_never_taken_for_a_constant():
    class Scaled(GatedMlp):
        def forward(self, x):
            return self.down_proj(F.relu(self.up_proj(x))) * self.factor.item()

    model, x = Scaled(), rows(4)
    model.factor = nn.Parameter(torch.ones(()))
    convert(model).factor.data.zero_()
    assert_same(model(x).abs(), torch.zeros_like(x))


def test_a_sequential_grows_and_drops_out():
    model, x = calibrate(convert(plain_mlp(), "int8"), [rows(64)]), rows(4)
    expected = model(x)
    assert not model.train()(x).equal(model(x))
    assert_near(model.eval().append(nn.Tanh())(x), expected.tanh(), "int8")


@pytest.mark.usefixtures("always_quantizing")
def test_two_conversions_fuse_two_mlps_of_one_module():
    model, x = nn.Sequential(*plain_mlp(), *plain_mlp()).eval(), rows(4)
    expected = model(x)
    convert(convert(model, "fp8_block", filter=lambda name, _: name < "4"))
    assert ops_in(model, x) == ["quantize", "gemm_quant", "gemm", "gemm", "gemm"]
    assert_near(model(x), expected, "fp8_block")


def test_a_gate_and_its_up_layer_are_freed_before_the_next_are_joined(monkeypatch):
    model, counts, join = nn.Sequential(*(GatedMlp() for _ in range(3))), [], Linear.join
    halves = [weakref.ref(half.weight.untyped_storage()) for mlp in model for half in (mlp.gate_proj, mlp.up_proj)]

    def counting(*arguments):
        counts.append(sum(half() is not None for half in halves))
        return join(*arguments)

    monkeypatch.setattr(Linear, "join", counting)
    gc.disable()
    try:
        whole = weakref.ref(convert(model))
        del model
        assert (counts, whole()) == ([6, 4, 2], None)
    finally:
        gc.enable()


def test_warmup_sees_the_calls_of_an_mlp_that_is_watched():
    model = convert(nn.Sequential(GatedMlp(), plain_mlp(hidden=384)), "fp8_block")

    def kinds_of(calls):
        return {
            (str(call.op), call.for_two.get("activation"), call.for_two["b"].shape)
            for call in calls
            if "b" in call.for_two
        }

    for watched in ([], ["0.down_proj", "1.3"], ["0.up_proj", "1.1"]):
        for path in watched:
            model.get_submodule(path).register_forward_hook(lambda *_: None)
        real, planned = kinds_of(calls_of([lambda tokens: model(rows(tokens))])), kinds_of(calls_of(runs_of(model)))
        assert real <= planned
        assert watched or real >= {kind for kind in planned if kind[1]}


def test_values_are_freed_after_their_last_use():
    model, values = convert(nn.Sequential(*plain_mlp(), nn.Tanh(), GatedMlp(), nn.Tanh(), nn.Tanh())), []
    model[4].register_forward_hook(lambda _, inputs, output: values.append(weakref.ref(output)))
    model[7].register_forward_hook(lambda *_: values.append(values[0]()))
    with torch.no_grad():
        model(rows(4))
    assert values[1] is None


def test_without_fusion_every_layer_keeps_its_name():
    model, ids = transformer(), tokens()
    names, expected = {name for name, _ in model.named_modules()}, logits(model, ids)
    convert(model, "fp8", fuse=False)
    assert {name for name, _ in model.named_modules()} == names
    assert not any(layer.activation for layer in converted_layers(model).values())
    assert_near(logits(model, ids), expected, "fp8")


WRITES = {
    "in place": lambda layer: layer.weight.zero_(),
    "through data": lambda layer: layer.weight.data.mul_(0),
    "to data": lambda layer: setattr(layer.weight, "data", torch.zeros_like(layer.weight)),
    "by the library": lambda layer: nn.init.zeros_(layer.weight),
}


@each("write", WRITES)
@torch.no_grad()
def test_a_write_to_a_half_s_weight_counts_or_raises(write):
    model, x = convert(GatedMlp(bias=False)), rows(4)
    gate = model.gate_proj.weight.clone()
    with pytest.raises(RuntimeError, match=r"tgemm: .* Convert with fuse=False"):
        model.up_proj.weight = nn.Parameter(torch.zeros_like(model.up_proj.weight))
    WRITES[write](model.up_proj)
    assert_same(model(x).abs(), torch.zeros_like(x))
    assert_same(model.gate_proj.weight, gate)
    with pytest.raises(RuntimeError, match="tgemm: a quantised weight is read-only"):
        WRITES[write](convert(GatedMlp(), "int8").up_proj)


def seq2seq(kind):
    sizes = {"d_model": 128, "vocab_size": 96} | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    if kind.startswith("t5"):
        sizes |= {"d_ff": 320, "num_layers": 1, "feed_forward_proj": "gated-gelu" if kind == "t5_gated" else "relu"}
    else:
        sizes |= {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 1), ("ffn_dim", 320), ("attention_heads", 4))
        }
        sizes |= {"max_source_positions": 10, "decoder_start_token_id": 0}
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind.removesuffix("_gated"), **sizes)
    ).eval()
    inputs = torch.randn(2, 80, 20) if kind == "whisper" else torch.randint(96, (2, 7))
    decoder_ids = torch.randint(96, (2, 5))
    return model, lambda model: model(inputs, decoder_input_ids=decoder_ids, use_cache=False)[0]


def clip():
    config = transformers.CLIPVisionConfig(
        hidden_size=128, intermediate_size=320, num_hidden_layers=1, num_attention_heads=4, image_size=64
    )
    pixels = torch.randn(2, 3, 64, 64)
    return transformers.CLIPVisionModel(config).eval(), lambda model: model(pixels)[0]


@pytest.mark.exhaustive
@each("kind", ["whisper", "bart", "t5", "t5_gated", "clip"])
@torch.no_grad()
def test_mlps_inside_larger_forwards_keep_their_meaning(device, kind):
    original, run = clip() if kind == "clip" else seq2seq(kind)
    model = convert(copy.deepcopy(original))
    assert not {"mm", "addmm"} & set(ops_in(run, model))
    assert model.state_dict().keys() == original.state_dict().keys()
    torch.testing.assert_close(run(model), run(original), rtol=1e-4, atol=1e-4)
    torch.compiler.reset()
    torch.testing.assert_close(run(torch.compile(model, backend="eager", fullgraph=True)), run(model))
    torch.testing.assert_close(run(pickle.loads(pickle.dumps(model))), run(model))


def test_a_class_without_source_is_fused():
    scope = {"F": F, "GatedMlp": GatedMlp}
    exec(
        "class Typed(GatedMlp):\n"
        "    def forward(self, x):\n"
        "        return self.down_proj(self.up_proj(x) * F.silu(self.gate_proj(x)))",
        scope,
    )
    assert fused_activations(convert(scope["Typed"](), "fp8")) == ["swiglu"]
