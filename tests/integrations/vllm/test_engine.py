"""Whole engines on a GPU, with the plug-in against without."""

import contextlib
import json

import pytest
import safetensors.torch
import torch

import torch_gemm
from benchmarks.workloads.engines import QUANTIZATIONS, config_of, offline_engine
from tests.integrations.vllm.cases import CASES, CHECKPOINTS, needs_checkpoints
from tests.support import each

vllm = pytest.importorskip("vllm")
pytestmark = [pytest.mark.gpu, needs_checkpoints]


@pytest.fixture(autouse=True)
def with_the_checkpoint_s_own_scales(monkeypatch):
    """Otherwise vLLM quantises fp8 blocks anew, to scales that are powers of two."""
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")


@contextlib.contextmanager
def engine(name, quantization, enforce_eager=True, **options):
    from vllm.distributed import cleanup_dist_env_and_memory

    limits = {"max_model_len": 32, "max_num_batched_tokens": 64, "max_num_seqs": 4, "dtype": "bfloat16"}
    options |= {"quantization": quantization, "enforce_eager": enforce_eager}
    with contextlib.ExitStack() as undo:
        undo.callback(torch.compiler.reset)
        undo.callback(cleanup_dist_env_and_memory)  # also after a failed start, which would fail the next
        llm = offline_engine(str(CHECKPOINTS / name), 1 << 24, **limits, **options)
        undo.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def log_probabilities(llm, **options):
    """Of each token of some prompts. Then the engine decodes, and no request may have loaded a kernel."""
    prompts = torch.randint(1, 128, (6, 23), generator=torch.Generator().manual_seed(0)).tolist()
    sampling = vllm.SamplingParams(temperature=0, max_tokens=4, prompt_logprobs=0, ignore_eos=True, detokenize=False)
    before = torch_gemm.cache_info()
    replies = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False, **options)
    after = torch_gemm.cache_info()
    assert (after.compiled, after.loaded) == (before.compiled, before.loaded)
    steps = (zip(reply.prompt_token_ids[1:], reply.prompt_logprobs[1:], strict=True) for reply in replies)
    return torch.tensor([[step[token].logprob for token, step in each] for each in steps])


def assert_agree(ours, theirs, precision):
    """As a share of their spread. With 8-bit inputs, the two round to different steps."""
    error = float((ours - theirs).abs().mean() / theirs.std())
    print(f"log-probabilities differ by {error:.4f} of their spread")
    assert error < (0.12 if precision in ("fp8", "fp8_block", "int8") else 0.03)


def of_vllm(name, **options):
    with engine(name, None, **options) as llm:
        return log_probabilities(llm)


@each("name", ["llama-awq", "llama-fp8", "qwen3_moe-w4a16"])
def test_compiled_and_in_cuda_graphs(name):
    with engine(name, "tgemm", enforce_eager=False) as llm:
        ours = log_probabilities(llm)
    assert_agree(ours, of_vllm(name), CASES[name])


@each("name", CASES)
def test_log_probabilities_agree_with_vllm_s_own(name):
    with engine(name, "tgemm") as llm:
        ours = log_probabilities(llm)
    assert_agree(ours, of_vllm(name), CASES[name])


def in_fp8(name, folder):
    """The float checkpoint with each row of its projections rounded to fp8, as compressed-tensors."""
    config = json.loads((CHECKPOINTS / name / "config.json").read_text())
    config["quantization_config"] = config_of(config, QUANTIZATIONS["fp8"], None)["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    tensors = safetensors.torch.load_file(CHECKPOINTS / name / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        scale = tensors[f"{key}_scale"] = tensors[key].float().abs().amax(1, keepdim=True) / 448
        tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


@each("precision", ["fp12_weight", "fp8"])
@each("name", ["qwen2-floats", "qwen3_moe-floats"])
def test_quantised_as_it_loads(name, precision, tmp_path):
    """Against vLLM's kernels on the same weights. In fp8 they are far enough from the floats to change routes."""
    with engine(name, f"tgemm_{precision}") as llm:
        ours = log_probabilities(llm)
    assert_agree(ours, of_vllm(in_fp8(name, tmp_path) if precision == "fp8" else name), precision)


def test_it_wakes_from_sleep_as_it_was():
    with engine("qwen3_moe-awq", "tgemm", enable_sleep_mode=True) as llm:
        before = log_probabilities(llm)
        llm.sleep(level=1)
        llm.wake_up()
        assert log_probabilities(llm).equal(before)
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        llm.collective_rpc("reload_weights")
        llm.wake_up(tags=["kv_cache"])
        assert log_probabilities(llm).equal(before)


def test_an_adapter_is_applied_under_the_compiler(tmp_path):
    from vllm.lora.request import LoRARequest

    shapes = {"gate_proj": (512, 256), "up_proj": (512, 256), "down_proj": (256, 512)}
    tensors = {}
    for name, (outputs, inputs) in shapes.items():
        path = f"base_model.model.model.layers.0.mlp.{name}"
        tensors[f"{path}.lora_A.weight"], tensors[f"{path}.lora_B.weight"] = (
            torch.randn(8, inputs),
            torch.randn(outputs, 8),
        )
    safetensors.torch.save_file({name: x / 8 for name, x in tensors.items()}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": list(shapes)}))
    results, request = [], LoRARequest("adapter", 1, str(tmp_path))
    for quantization in ("tgemm", None):
        with engine("llama-w4a16", quantization, enforce_eager=quantization is None, enable_lora=True) as llm:
            results += [log_probabilities(llm, lora_request=request), log_probabilities(llm)]
    assert_agree(results[0], results[2], None)
    assert_agree(results[1], results[3], None)
    assert (results[0] - results[1]).abs().mean() > 0.2
