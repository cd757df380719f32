"""What was stored with release 0.1.0, or written against it, goes on working. fixtures/store.py made the files."""

import json
import pickle
import pkgutil
from pathlib import Path

import pytest
import torch
from fixtures.store import CALLS, GPU, VARIANTS, arguments_of, new_model, parameters_of, problem_of
from small_models import assert_near, converted_layers, each_8_bits, logits, ops_in, tokens, transformer
from support import assert_same, each, explain, finish, start_python

import torch_gemm
from torch_gemm.__main__ import main

FOLDER = Path(__file__).parent / "fixtures" / "0.1.0"
NAMES = dict(json.loads((FOLDER / "names.json").read_text()))
PLANS = json.loads((FOLDER / "plans.json").read_text())
RESULTS = torch.load(FOLDER / "results.pt")


def assert_gives_the_stored_result(model, name, device="cpu"):
    # Another processor adds in another order, which can move a value to the next 8-bit level.
    assert_near(model(RESULTS["input"].to(device)).cpu(), RESULTS[name])


@each("variant", VARIANTS)
def test_a_state_dict_loads_and_is_saved_as_it_was(device, variant):
    stored = torch.load(FOLDER / "state_dicts.pt")[variant]
    model = new_model(variant.split()[0])
    model.load_state_dict(stored)
    assert_gives_the_stored_result(model, variant, device)
    assert model.state_dict().keys() == stored.keys()
    for name, tensor in model.state_dict().items():
        assert_same(tensor.cpu(), stored[name])


@each("variant", VARIANTS)
def test_a_pickled_model_opens_whole(variant):
    model = torch.load(FOLDER / "models.pickle", weights_only=False)[variant]
    assert_gives_the_stored_result(model, variant)
    twin = new_model(variant.split()[0])
    twin.load_state_dict(model.state_dict())
    # A first layer that the release pickled always activates.
    layers = repr(converted_layers(twin)).replace(" in its MLP", "")
    assert repr(converted_layers(model)) == layers
    assert ops_in(model, RESULTS["input"]) == ops_in(twin, RESULTS["input"])
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_gives_the_stored_result(model, variant)
    model.load_state_dict(twin.state_dict())
    assert_gives_the_stored_result(model.float().bfloat16(), variant)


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


def test_an_exported_program_runs():
    program = torch.export.load(FOLDER / "program.pt2").module()
    assert_gives_the_stored_result(program, "program")
    assert program(RESULTS["input"][:3]).shape == (3, RESULTS["program"].size(1))


@each("index", range(len(CALLS)))
def test_plan_text_names_the_same_plan(index):
    text, family, tile, split_k, split_k_mode = PLANS[index]
    plan = explain(*CALLS[index][:4], plan=text)
    assert (plan.family, list(plan.tile), plan.split_k, plan.split_k_mode) == (family, tile, split_k, split_k_mode)
    assert explain(*CALLS[index][:4], plan=str(plan)) == plan
    if "patch=" in text:
        cluster = text.partition("patch=")[2][:3]
        assert f"={cluster}," in str(plan)
        assert ("teams=2" in text) == any(words in str(plan) for words in ("teams=2", "schedule=pingpong"))


def test_a_tuning_file_opens_and_its_problems_keep_their_text():
    path = FOLDER / "tuning.json"
    _, errors = finish(start_python("import torch_gemm", TGEMM_TUNING_FILE=str(path)))
    assert "tuning" not in errors
    assert json.loads(path.read_text())["gpus"][GPU].keys() == {problem_of(*call[:4]) for call in CALLS[:4]}


@pytest.mark.gpu
def test_a_tuning_file_s_plans_are_used(tmp_path):
    path = tmp_path / "tuning.json"
    path.write_text((FOLDER / "tuning.json").read_text().replace(GPU, torch.cuda.get_device_name()))
    code = f"""
import torch, torch_gemm, support
torch.set_default_device("cuda")
for m, n, k, dtype, text in {CALLS[:4]}:
    a, b = support.operands(m, n, k, dtype)
    print(torch_gemm.explain(a, b) == torch_gemm.explain(a, b, plan=text))
"""
    assert finish(start_python(code, TGEMM_TUNING_FILE=str(path)))[0] == "True\n" * 4


@each("name", NAMES)
def test_a_public_name_takes_its_arguments(name):
    """New arguments are optional and move no positional one. One that was required may gain a default."""
    released = NAMES[name]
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


@each("path", ["_plans:CacheInfo", "_plans:CompiledKernel", "_tune:Tuned", "_convert:convert", "_ops:gemm"])
def test_other_pickled_names(path):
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
