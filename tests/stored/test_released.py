"""What was stored with a release, or written against it, goes on working. store.py made the files."""

import copy
import json
import pickle
import pkgutil
import sys
from pathlib import Path

import pytest
import torch

import torch_gemm
from tests.stored.models import FOLDERS, MODELS, new_model
from tests.stored.store import CALLS, GPU, arguments_of, parameters_of, problem_of
from tests.support import assert_same, each, explain, finish, small_models, start_python
from tests.support.small_models import assert_near, converted_layers, each_8_bits, logits, ops_in, tokens, transformer
from torch_gemm.__main__ import main

HERE = Path(__file__).parent
RELEASES = ["0.1.0", "0.2.0"]


def of_each_release(name):
    load = torch.load if name.endswith(".pt") else lambda path: json.loads(path.read_text())
    return {release: load(HERE / release / name) for release in RELEASES}


NAMES, PLANS = of_each_release("names.json"), of_each_release("plans.json")
RESULTS, STATE_DICTS = of_each_release("results.pt"), of_each_release("state_dicts.pt")
each_release = each("release", RELEASES)
each_model = pytest.mark.parametrize(("release", "name"), [(x, name) for x in RELEASES for name in STATE_DICTS[x]])


@pytest.fixture
def pickled(release, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "small_models", small_models)  # as the pickles of 0.1.0 name it
    return torch.load(HERE / release / "models.pickle", weights_only=False)[name]


def assert_gives_the_stored_result(model, release, name, device="cpu"):
    # Another processor adds in another order, which can move a value to the next 8-bit level.
    result = model(RESULTS[release]["input"].to(device)).cpu()
    assert_near(result, RESULTS[release][name], None if device == "cpu" else "int8")


@each_model
@pytest.mark.usefixtures("always_quantizing")
def test_a_state_dict_loads_and_is_saved_as_it_was(device, release, name):
    stored, model = STATE_DICTS[release][name], new_model(name)
    model.load_state_dict(stored)
    assert_gives_the_stored_result(model, release, name, device)
    saved = model.state_dict()
    for key in [key for key in stored if key not in saved]:  # `Counted` is no longer fused, and its gate is `b`
        halves = [saved.pop(key.replace("gate_up_proj", half)) for half in ("b", "a")]
        saved[key] = torch.cat(halves) if halves[0].dim() == 2 or key.endswith("bias") else halves[0]
    assert saved.keys() == stored.keys()
    for key, tensor in saved.items():
        assert_same(tensor.cpu(), stored[key])


@each_model
@pytest.mark.usefixtures("always_quantizing")
def test_a_pickled_model_opens_whole(release, name, pickled):
    assert_gives_the_stored_result(pickled, release, name)
    twin, x = new_model(name), RESULTS[release]["input"]
    twin.load_state_dict(pickled.state_dict())
    # 0.2.0 left the layers whose parent reads their weight.
    ops = [["gemm" if op == "mm" else op for op in ops_in(model, x)] for model in (pickled, twin)]
    assert ops[0] == ops[1]
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):  # no MLP runs fused
        assert_near(pickled(x), RESULTS[release][name], "fp8" if MODELS[name][1] else None)
    pickled.load_state_dict(twin.state_dict())
    assert_gives_the_stored_result(pickled.float().bfloat16(), release, name)


@each_release
@each("name", ["float", "int8 calibrated"])
def test_an_adapter_on_a_pickled_model_is_right(release, name, pickled):
    peft, twin = pytest.importorskip("peft"), new_model(name)
    twin.load_state_dict(pickled.state_dict())
    targets, results = ["gate_proj", "down_proj", "1.0"], []
    if release == "0.1.0":  # it left no trace of where a Sequential's activation was
        with pytest.raises(ValueError, match="tgemm: for adapters, load the state dict"):
            peft.get_peft_model(copy.deepcopy(pickled), peft.LoraConfig(target_modules=[targets.pop()]))
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    for model in (pickled, twin):
        torch.manual_seed(0)
        results.append(peft.get_peft_model(model, config).eval()(RESULTS[release]["input"]))
    assert_same(*results)
    assert not results[0].equal(RESULTS[release][name])


@each("name", FOLDERS)
def test_a_saved_folder_opens(name):
    model = torch_gemm.from_pretrained(HERE / "0.2.0" / name)
    assert_near(logits(model, RESULTS["0.2.0"]["ids"]), RESULTS["0.2.0"][name])
    assert {layer.precision for layer in converted_layers(model).values()} == {FOLDERS[name][1]["precision"], None}


@each_8_bits
def test_layers_that_the_release_left_in_floats_load_as_floats(precision):
    """It took none of Falcon's, so its state dict is the original's."""
    original, model, ids = transformer("falcon"), torch_gemm.convert(transformer("falcon"), precision), tokens()
    assert {layer.precision for layer in converted_layers(model.transformer).values()} == {precision}
    model.load_state_dict(original.state_dict())
    assert_same(logits(model, ids), logits(torch_gemm.convert(original), ids))
    assert model.state_dict().keys() == original.state_dict().keys()


def test_nor_did_it_take_layers_under_accelerate_s_hooks():
    accelerate = pytest.importorskip("accelerate")
    original, ids = transformer(), tokens()
    model = torch_gemm.convert(accelerate.dispatch_model(transformer(), {"": "cpu"}, force_hooks=True), "fp8")
    model.load_state_dict(original.state_dict())
    assert_same(logits(model, ids), logits(torch_gemm.convert(original), ids))


@each_release
def test_an_exported_program_runs(release):
    program = torch.export.load(HERE / release / "program.pt2").module()
    assert_gives_the_stored_result(program, release, "program")
    assert program(RESULTS[release]["input"][:3]).shape == (3, RESULTS[release]["program"].size(1))


@pytest.mark.parametrize(("release", "index"), [(x, index) for x in RELEASES for index in range(len(PLANS[x]))])
def test_plan_text_names_the_same_plan(release, index):
    text, family, tile, split_k, split_k_mode = PLANS[release][index]
    plan = explain(*CALLS[index][:4], plan=text)
    assert (plan.family, list(plan.tile), plan.split_k, plan.split_k_mode) == (family, tile, split_k, split_k_mode)
    assert explain(*CALLS[index][:4], plan=str(plan)) == plan
    if "patch=" in text:
        cluster = text.partition("patch=")[2][:3]
        assert f"={cluster}," in str(plan)
        assert ("teams=2" in text) == any(words in str(plan) for words in ("teams=2", "schedule=pingpong"))


def calls_in_the_tuning_file(release):
    return [call for call in CALLS[: len(PLANS[release])] if call[4].startswith("sm90")]


@each_release
def test_a_tuning_file_opens_and_its_problems_keep_their_text(release):
    path = HERE / release / "tuning.json"
    _, errors = finish(start_python("import torch_gemm", TGEMM_TUNING_FILE=str(path)))
    assert "tuning" not in errors
    problems = {problem_of(*call[:4]) for call in calls_in_the_tuning_file(release)}
    assert json.loads(path.read_text())["gpus"][GPU].keys() == problems


@pytest.mark.gpu
@each_release
def test_a_tuning_file_s_plans_are_used(release, tmp_path):
    path, calls = tmp_path / "tuning.json", calls_in_the_tuning_file(release)
    path.write_text((HERE / release / "tuning.json").read_text().replace(GPU, torch.cuda.get_device_name()))
    code = f"""
import torch, torch_gemm, tests.support as support
torch.set_default_device("cuda")
for m, n, k, dtype, text in {calls}:
    a, b = support.operands(m, n, k, dtype)
    print(torch_gemm.explain(a, b) == torch_gemm.explain(a, b, plan=text))
"""
    assert finish(start_python(code, TGEMM_TUNING_FILE=str(path)))[0] == "True\n" * len(calls)


@pytest.mark.parametrize(("release", "name"), [(x, name) for x in RELEASES for name, _ in NAMES[x]])
def test_a_public_name_takes_its_arguments(release, name):
    """New arguments are optional and move no positional one. One that was required may gain a default."""
    released = dict(NAMES[release])[name]
    if name.startswith("torch.ops"):
        today = arguments_of(name.rpartition(".")[2])
    else:
        value = pkgutil.resolve_name(name.replace("torch_gemm.", "torch_gemm:", 1))
        if released is None:
            return
        today = parameters_of(value)
    by_name = {parameter[0]: parameter for parameter in today}
    for position, (parameter, kind, default, *of_type) in enumerate(released):
        now = by_name.pop(parameter)
        assert (now[1], now[3:]) == (kind, of_type)
        assert default in (None, now[2])
        assert "POSITIONAL" not in kind or today.index(now) == position
    assert all(default is not None or kind.startswith("VAR") for _, kind, default, *_ in by_name.values())


@each(
    "path", ["_plans:CacheInfo", "_plans:CompiledKernel", "_tune:Tuned", "tuning.tune:Tuned", "tuning.plans:CacheInfo"]
)
def test_pickled_results(path):
    module, name = path.split(":")
    assert pickle.loads(f"ctorch_gemm.{module}\n{name}\n.".encode()) is getattr(torch_gemm, name)


def test_the_import_paths():
    from torch_gemm import convert
    from torch_gemm.distributed import ColwiseParallel, RowwiseParallel
    from torch_gemm.nn import Linear, Quantized

    assert callable(convert)
    assert (Linear, Quantized) == (torch_gemm.nn.Linear, torch_gemm.nn.Quantized)
    assert [ColwiseParallel.__name__, RowwiseParallel.__name__] == torch_gemm.distributed.__all__[:2]


@each("line", ["info", "cache size", "bench 8 8 8 --plan sm90 --dtype fp64", "tune 8 8 8 --dtype int8"])
def test_the_command_lines_parse(line, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if line.split()[0] in ("bench", "tune"):
        with pytest.raises(SystemExit, match="needs a CUDA GPU"):
            main(line.split())
    else:
        main(line.split())
        assert "kernels" in capsys.readouterr().out
