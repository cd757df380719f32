import json
import warnings
from functools import partial

import pytest
import torch

import torch_gemm
from tests.support import BF16, E4M3, assert_same, check, each, finish, gemm, needs_gpu, operands, start_python
from torch_gemm.tuning import tuning_file
from torch_gemm.tuning.timing import race

PROBLEM = "1x16x256x4096 sm90 bf16/k bf16/k bf16"
ODD_PLAN = "sm90:tile=128x96,schedule=cooperative,cluster=1x1,split_k=5,split_k_mode=serial"
DAMAGED = [b"{", b"\xff\xfe\x00", b"[]", b'{"format": 2}', b'{"format": 1, "gpus": {"g": []}}', b"[" * 100000]
DAMAGED += [b'{"format": 1, "gpus": {"g": {"p": %s}}}' % plan for plan in (b"3", b"null", b'"sm91"', b'"\\ud800"')]


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TGEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    yield tmp_path / "tuning.json"
    tuning_file.use_plans({})


def store(path, gpu):
    path.write_text(f'{{"format": 1, "gpus": {{"{gpu}": {{"{PROBLEM}": "{ODD_PLAN}"}}}}}}')
    tuning_file.load_plans()


def test_a_problem_s_text_is_a_stored_format():
    def text(dtype, **arguments):
        a, b = operands(16, 256, 4096, dtype)
        return torch.ops.tgemm._candidates(a, b, arch="sm_90", **arguments)[0]

    assert text(BF16) == PROBLEM
    assert text(E4M3, c=torch.ones(1)) == "1x16x256x4096 sm90 e4m3/k e4m3/k bf16 promoted c"
    mlp = {"scale_a": torch.ones(16, 32), "scale_block": 128, "activation": "swiglu", "block_quantized": True}
    assert text(E4M3, **mlp) == "1x16x256x4096 sm90 e4m3/k e4m3/k e4m3 block_scales gated silu quantized"


def test_saving_keeps_what_is_there(path):
    store(path, "one")
    tuning_file.save_plans("one", {"another problem": "sm80"})
    tuning_file.save_plans("two", {PROBLEM: "sm90"})
    gpus = {"one": {PROBLEM: ODD_PLAN, "another problem": "sm80"}, "two": {PROBLEM: "sm90"}}
    assert json.loads(path.read_text()) == {"format": 1, "gpus": gpus}


@pytest.mark.parametrize("contents", DAMAGED, ids=range(len(DAMAGED)))
def test_a_damaged_file_warns_and_is_left_alone(path, contents):
    path.write_bytes(contents)
    with pytest.warns(UserWarning, match="tuning.json cannot be used") as caught:
        tuning_file.load_plans_or_warn()
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="cannot be used"):
        torch_gemm.tune(*operands(8, 8, 8))
    assert path.read_bytes() == contents


@each("contents", ["", "\n"])
def test_an_empty_file_has_no_plans_yet(path, contents):
    path.write_text(contents)
    assert tuning_file.load_plans() == {}
    tuning_file.save_plans("one", {PROBLEM: "sm90"})
    assert tuning_file.load_plans() == {"one": {PROBLEM: "sm90"}}


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TGEMM_TUNING_FILE", "~/plans.json")
    assert tuning_file.tuning_path() == tmp_path / "plans.json"
    monkeypatch.setenv("TGEMM_TUNING_FILE", "")
    monkeypatch.setenv("XDG_DATA_HOME", "~/data")
    assert tuning_file.tuning_path() == tmp_path / "data/tgemm/tuning.json"


def test_import_survives_a_damaged_file(path):
    path.write_text("{")
    output, errors = finish(start_python("import torch, torch_gemm; print(torch.cuda.is_initialized())"))
    assert (output, errors.count("cannot be used")) == ("False\n", 1)


@each("options", [{"batch_invariant": True}, {"plan": "sm90"}, {"split_k": 2}])
def test_nothing_to_tune(device, path, options):
    with pytest.raises(ValueError, match="no call to tune"):
        torch_gemm.tune(*operands(16, 64, 256), **options)
    assert not path.exists()


@needs_gpu
def test_a_stored_plan_serves_its_own_call_alone(path):
    a, b = torch.randn(16, 4096, dtype=BF16), torch.randn(256, 4096, dtype=BF16).t()
    invariant = gemm(a, b, batch_invariant=True, out_dtype=BF16)
    store(path, torch.cuda.get_device_name())
    assert str(torch_gemm.explain(a, b)) == ODD_PLAN
    check(*operands(16, 256, 4096))
    assert str(torch_gemm.explain(a[1:], b)) != ODD_PLAN
    assert torch_gemm.explain(a, b, batch_invariant=True).split_k == 1
    assert_same(gemm(a, b, batch_invariant=True), invariant)


@needs_gpu
def test_another_gpu_s_file_warns_once(path, capfd):
    store(path, "Another GPU")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(str(torch_gemm.explain(*operands(m, 256, 4096))) != ODD_PLAN for m in (16, 17))
    said = capfd.readouterr().err + "".join(str(warning.message) for warning in caught)
    assert said.count("made on another GPU") == 1


@needs_gpu
def test_a_later_process_uses_the_winner(path):
    (tuned,) = torch_gemm.tune(*operands(16, 256, 4096))
    assert tuned.problem == PROBLEM
    assert 0 < tuned.microseconds <= tuned.untuned_microseconds
    code = "import torch, torch_gemm, tests.support as support; torch.set_default_device('cuda')\n"
    output, _ = finish(start_python(code + "print(torch_gemm.explain(*support.operands(16, 256, 4096)))"))
    assert output.strip() == tuned.plan


@needs_gpu
def test_a_model_s_equal_layers_are_tuned_once(path):
    model = torch_gemm.convert(torch.nn.Sequential(*(torch.nn.Linear(64, 64, dtype=BF16) for _ in range(3))))
    x = torch.randn(40, 64, dtype=BF16)  # too many rows for the thin kernel, which would change the bits
    before = model(x)
    (tuned,) = torch_gemm.tune(model, x)
    assert json.loads(path.read_text())["gpus"] == {torch.cuda.get_device_name(): {tuned.problem: tuned.plan}}
    assert_same(model(x), before)


@pytest.mark.gpu
def test_both_products_of_a_layer_of_experts_are_tuned(path):
    gate_up, down = torch.randn(8, 256, 256, device="cuda").to(BF16), torch.randn(8, 256, 128, device="cuda").to(BF16)
    layer = torch_gemm.nn.Experts.from_float(gate_up / 16, down / 16)
    x, weights = torch.randn(40, 256, device="cuda").to(BF16), torch.rand(40, 2, device="cuda")
    ids = torch.randint(8, (40, 2), device="cuda")
    expected = layer(x, ids, weights)
    assert len(torch_gemm.tune(layer, x, ids, weights)) == 2
    torch.testing.assert_close(layer(x, ids, weights), expected, rtol=0.02, atol=0.02)


@pytest.mark.gpu
def test_racing_many_candidates_takes_the_memory_of_few():
    size = 64 << 20
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    race({str(i): partial(torch.ones, size, dtype=torch.uint8, device="cuda") for i in range(24)}, [()], 1, 100)
    assert torch.cuda.max_memory_reserved() - before < 4 * size
