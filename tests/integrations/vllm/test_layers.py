"""The plug-in in vLLM's real models and loaders, on the CPU. `make vllm-test` runs this with each release."""

import copy
import json
import pickle
import subprocess
import sys
import weakref

import pytest
import safetensors.torch
import torch
from torch.utils._pytree import tree_map_only

from benchmarks.workloads import engines
from tests.integrations.vllm.cases import CASES, CHECKPOINTS, needs_checkpoints
from tests.integrations.vllm.hopper import Hopper, config_of, loaded, vllm
from tests.integrations.vllm.layers import check, error_of, precisions_of, products_of
from tests.support import BF16, ROOT, assert_same, each
from torch_gemm.formats import PRECISIONS
from torch_gemm.integrations.vllm import engine
from torch_gemm.integrations.vllm.ahead import runs_of
from torch_gemm.tuning.rehearsal import calls_of

pytestmark = needs_checkpoints


@pytest.fixture
def log(monkeypatch):
    lines = []
    monkeypatch.setattr(engine.logger, "info_once", lambda text, *values: lines.append(text % values))
    return lines


@each("name", CASES)
def test_a_checkpoint_keeps_its_values_and_is_held_once(name):
    if name.endswith("act_order") and not vllm.__version__.startswith("0.26"):
        pytest.skip("later releases refuse such checkpoints")
    with loaded(config_of(CHECKPOINTS / name)) as model:
        assert precisions_of(model) == {CASES[name], *[None] * name.startswith("gpt_oss")}
        check(model, CHECKPOINTS / name)
        held = sum({x.data_ptr(): x.untyped_storage().nbytes() for x in model.parameters()}.values())
        assert held < 1.15 * (CHECKPOINTS / name / "model.safetensors").stat().st_size


@each("name", sorted(folder.name for folder in CHECKPOINTS.glob("*-saved-*")))
def test_a_folder_that_we_saved_passes_vllm_s_loader(name):
    with loaded(config_of(CHECKPOINTS / name)) as model:
        assert precisions_of(model) == {name.rpartition("-")[2]}
        check(model, CHECKPOINTS / name)


@each("name", ["llama-floats", "qwen2-floats", "llama-w4a16"])
def test_the_head_is_ours(name):
    with loaded(config_of(CHECKPOINTS / name)) as model:
        x, values = torch.randn(3, 256, dtype=BF16), torch.load(CHECKPOINTS / name / "values.pt")
        with torch.profiler.profile() as profile:
            logits = model.compute_logits(x)
        assert "tgemm::_linear" in {event.name for event in profile.events()}
        assert error_of(logits, x.float() @ values.get("lm_head.weight", values["model.embed_tokens.weight"]).T) < 0.01


@each("precision", PRECISIONS)
@each("name", ["qwen2-floats", "qwen3_moe-floats"])
def test_a_float_checkpoint_is_quantised_a_layer_at_a_time(name, precision, monkeypatch):
    from torch_gemm.integrations.vllm.weights import Place

    floats, store = [], Place.store

    def watched(place, layer, weight):
        assert all(earlier() is None for owner, earlier in floats if owner is not layer)
        floats.extend((layer, weakref.ref(x)) for x in place.loaded(layer).values())
        store(place, layer, weight)

    monkeypatch.setattr(Place, "store", watched)
    with loaded(config_of(CHECKPOINTS / name, f"tgemm_{precision}")) as model:
        assert precisions_of(model) == {precision}
        assert floats
        check(model, CHECKPOINTS / name, 0.22 if "4" in precision else 0.08 if "8" in precision else 0.01)


def test_each_rank_s_shard_is_its_part_of_the_whole(tmp_path):
    names = [name for name in CASES if "act_order" not in name]
    cases = [f"{name},tgemm," for name in names] + [
        f"{name},tgemm,experts" for name in names if "llama" not in name and name != "qwen2-floats"
    ]
    cases += ["qwen2-floats,tgemm_fp12_weight,", "qwen3_moe-floats,tgemm_fp12_weight,experts"]
    command = [sys.executable, "-m", "tests.integrations.vllm.layers"]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path, *cases], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        for rank in ranks:
            assert set(cases) <= set(rank.communicate(timeout=900)[0].split())
    finally:
        for rank in ranks:
            rank.kill()


@each("case", [*(name for name in CASES if name.startswith("qwen3")), "qwen3_moe-floats,_int4_weight"])
def test_reloaded_weights_land_in_the_same_memory(case):
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    def weights_of(model):
        named = (each for layer in products_of(model).values() for each in layer.named_parameters())
        return [x for name, x in named if x.numel() and not name.endswith(("shape", "g_idx"))]

    name, _, precision = case.partition(",")
    config = config_of(CHECKPOINTS / name, f"tgemm{precision}")
    with loaded(config) as model:
        tensors = weights_of(model)
        before = [x.clone() for x in tensors]
        for x in tensors:
            x.view(torch.uint8).zero_() if x.itemsize == 1 else x.zero_()
        initialize_layerwise_reload(model)
        model.load_weights(get_model_loader(config.load_config).get_all_weights(config.model_config, model))
        finalize_layerwise_reload(model, config.model_config)
        after = weights_of(model)
        assert [x.data_ptr() for x in after] == [x.data_ptr() for x in tensors]
        for actual, expected in zip(after, before, strict=True):
            assert_same(actual.data, expected)


def test_a_repacked_weight_refuses_to_be_written_in_place():
    with loaded(config_of(CHECKPOINTS / "qwen3_moe-floats", "tgemm_fp8")) as model:
        for name in ("self_attn.o_proj", "mlp.experts.0.up_proj"):
            floats = 256, 512 if "attn" in name else 256
            with pytest.raises(RuntimeError, match="Call reload_weights"):
                model.load_weights([(f"model.layers.0.{name}.weight", torch.ones(floats))])


def test_unless_it_is_named_nothing_changes():
    config = config_of(CHECKPOINTS / "llama-floats", None)
    with loaded(config) as model:
        assert precisions_of(model) == {"vllm"}
    assert config.additional_config == {}
    assert type(config_of(CHECKPOINTS / "llama-gptq", None).quant_config).__name__ == "AutoGPTQConfig"


def test_importing_torch_gemm_does_not_import_vllm():
    subprocess.run([sys.executable, "-c", "import sys, torch_gemm; assert 'vllm' not in sys.modules"], check=True)


@each("name", ["llama-floats", "llama-gptq", "llama-fp8"])
def test_a_config_reaches_other_processes_whole(name):
    config, own = (config_of(CHECKPOINTS / name, method).quant_config for method in ("tgemm", None))
    for twin in (pickle.loads(pickle.dumps(config)), copy.deepcopy(config)):
        assert type(twin) is type(config)
        assert vars(twin).keys() == vars(config).keys()
    assert own is None or (isinstance(config, type(own)) and config.get_name() == own.get_name())


def test_a_precision_is_refused_for_a_quantised_checkpoint():
    with pytest.raises(ValueError, match=r"quantised already, by compressed-tensors\. Pass --quantization tgemm"):
        config_of(CHECKPOINTS / "llama-w4a16", "tgemm_fp8")


def test_a_release_that_lacks_something_gets_a_message():
    code = f"""
from tests.integrations.vllm.hopper import config_of
import vllm.model_executor.layers.linear as module
config_of({str(CHECKPOINTS / "llama-gptq")!r}, None)
del module.UnquantizedLinearMethod
config_of({str(CHECKPOINTS / "llama-floats")!r})
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "lacks what the plug-in needs" in result.stderr
    assert "UnquantizedLinearMethod" in result.stderr


def built(config):
    """Without weights, since vLLM's own kernels cannot process them here."""
    return loaded(config, weights=False)


def test_with_lora_the_experts_stay_and_the_log_says_why(log):
    with built(config_of(CHECKPOINTS / "qwen3_moe-floats", enable_lora=True)) as model:
        assert precisions_of(model) == {None, "vllm"}
    assert log == ["tgemm: model.layers.*.mlp.experts stays on vLLM's kernel, because LoRA is enabled"]


@each("case", [("llama-gptq", 8, {None}), ("llama-floats", 8, {"vllm"}), ("llama-nvfp4", 10, {"vllm"})])
def test_other_gpus_keep_vllm_s_kernels_where_ours_are_not_known_to_win(case, monkeypatch, log):
    name, major, precisions = case
    capability = type(Hopper.get_device_capability())(major, 0)
    monkeypatch.setattr(engine.current_platform, "get_device_capability", lambda device_id=0: capability)
    with built(config_of(CHECKPOINTS / name)) as model:
        assert precisions_of(model) == precisions
    assert all(f"on sm_{major}0" in line for line in log)
    assert log


def test_tensors_that_cannot_be_read_go_back_to_vllm_s_method(log, monkeypatch):
    with built(config_of(CHECKPOINTS / "llama-w4a16")) as model:
        layer, processed = next(iter(products_of(model).values())), []
        method = layer.quant_method
        layer.register_parameter("rotation", torch.nn.Parameter(torch.ones(3)))
        monkeypatch.setattr(method.own, "process_weights_after_loading", processed.append)
        method.process_weights_after_loading(layer)
    assert (layer.quant_method, processed) == (method.own, [layer])
    assert "['rotation'] beside the int4 weight" in log[0]


def test_batch_invariance_reaches_every_product(monkeypatch):
    monkeypatch.setattr(engine.envs, "VLLM_BATCH_INVARIANT", True, raising=False)
    calls = []
    monkeypatch.setattr(engine.Engine, "warm_up", lambda self, form, runs: calls.extend(calls_of(runs)))
    with loaded(config_of(CHECKPOINTS / "qwen3_moe-fp8")):
        assert {call.op.__name__ for call in calls} == {"gemm.default", "_experts.default"}
        assert all(call.for_two["batch_invariant"] for call in calls)


@each(
    "case", [*(name for name in CASES if "order" not in name and "round" not in name), "qwen3_moe-floats,fp12_weight"]
)
def test_warmup_foresees_the_engine_s_calls_from_shapes_alone(case, monkeypatch):
    def forms(runs):
        described = lambda x: (x.shape, x.stride(), x.dtype)  # noqa: E731
        return {(call.op, repr(tree_map_only(torch.Tensor, described, call.for_two))) for call in calls_of(runs)}

    (name, _, precision), needed = case.partition(","), set()
    monkeypatch.setattr(engine.Engine, "warm_up", lambda self, form, runs: needed.update(forms(runs)))
    with loaded(config_of(CHECKPOINTS / name, f"tgemm_{precision}".rstrip("_"), dtype="auto")):
        assert needed
    foreseen = forms(runs_of(str(CHECKPOINTS / name), precision or None, "cpu"))
    assert needed <= foreseen, (needed - foreseen, foreseen - needed)


@each("case", [("llama", "w4a16", "int4_weight"), ("qwen", "w4a16", "int4_weight"), ("llama", "fp8", "fp8")])
def test_the_race_s_random_checkpoints_load(case, tmp_path):
    name, format, precision = case
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 128} | ({"num_experts": 8} if name == "qwen" else {})
    config = engines.config_of(engines.MODELS[name] | sizes, engines.QUANTIZATIONS[format], 1)
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(dict(engines.random_tensors(config, "cpu")), tmp_path / "model.safetensors")
    with loaded(config_of(tmp_path)) as model:
        assert precisions_of(model) == {precision}
