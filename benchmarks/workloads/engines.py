"""vLLM engines that open no port, and checkpoints of real models' sizes that exist only as they load."""

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads.models import LLAMA_3_8B

Config = dict[str, Any]

_QWEN3_30B_A3B = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "norm_topk_prob": True}
_QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS: dict[str, Config] = {
    "llama": LLAMA_3_8B | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "qwen": {**_QWEN3_30B_A3B, "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"},
}
MODELS["llama"] |= {"num_hidden_layers": 32, "vocab_size": 128256}
MODELS["qwen"] |= {"num_hidden_layers": 48, "vocab_size": 151936}

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
# As compressed-tensors has them.
QUANTIZATIONS: dict[str, Config | None] = {
    "bf16": None,
    "w4a16": {"format": "pack-quantized", "weights": _INT4},
    "fp8": {
        "format": "float-quantized",
        "weights": _FP8 | {"strategy": "channel"},
        "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
    },
}
_DEVIATION = 0.02

_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_OFFLINE |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1"}
_OFFLINE |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_USE_FLASHINFER_SAMPLER": "0"}


def offline_engine(folder: str, cache_bytes: int, **options: Any) -> Any:
    """In this process. The KV cache's size is given, as vLLM mismeasures free memory while other engines start."""
    os.environ.update(_OFFLINE)
    from vllm import LLM
    from vllm.model_executor.models import registry
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    registry._run_in_subprocess = lambda function: function()  # a second process would import everything again
    store = tempfile.TemporaryDirectory()

    class WithoutPort(UniProcExecutor):  # type: ignore[misc]
        def _distributed_args(self) -> tuple[str, int, int]:
            return f"file://{store.name}/store", 0, 0

    memory = {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": 0.01, "enable_prefix_caching": False}
    return LLM(folder, skip_tokenizer_init=True, distributed_executor_backend=WithoutPort, **memory, **options)


def config_of(model: Config, quantization: Config | None, layers: int | None) -> Config:
    """A tied head is the same product in less memory."""
    config = model | {
        "dtype": "bfloat16",
        "head_dim": 128,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    }
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    if quantization:
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": quantization["format"],
            "config_groups": {"all": quantization | {"targets": ["Linear"]}},
            "ignore": ["lm_head", "re:.*mlp.gate$"],
        }
    return config


def random_tensors(config: Config, device: str = "cuda") -> Iterator[tuple[str, Tensor]]:
    """The same in every process."""
    generator = torch.Generator(device).manual_seed(0)
    format, hidden = config.get("quantization_config", {}).get("format"), config["hidden_size"]
    queries, keys = (config["head_dim"] * config[f"num_{name}_heads"] for name in ("attention", "key_value"))

    def normal(deviation: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, deviation, generator=generator)

    def linear(path: str, rows: int, inputs: int) -> Iterator[tuple[str, Tensor]]:
        if format == "pack-quantized":
            octets = torch.randint(256, (rows, inputs // 2), dtype=torch.uint8, device=device, generator=generator)
            yield f"{path}.weight_packed", octets.view(torch.int32)
            yield f"{path}.weight_scale", normal(_DEVIATION / 4.6, rows, inputs // 128)
        elif format:
            yield f"{path}.weight", normal(50, rows, inputs).to(torch.float8_e4m3fn)
            yield f"{path}.weight_scale", torch.full((rows, 1), _DEVIATION / 50, device=device)
        else:
            yield f"{path}.weight", normal(_DEVIATION, rows, inputs)

    def mlp(path: str, inner: int) -> Iterator[tuple[str, Tensor]]:
        for name, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
            yield from linear(f"{path}.{name}_proj", *shape)

    yield "model.embed_tokens.weight", normal(1, config["vocab_size"], hidden)
    yield "model.norm.weight", normal(1, hidden).sign()
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
        for name, shape in shapes.items():
            yield from linear(f"{layer}.self_attn.{name}_proj", *shape)
        if "num_experts" in config:
            norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), config["head_dim"])
            yield f"{layer}.mlp.gate.weight", normal(_DEVIATION, config["num_experts"], hidden)
            for expert in range(config["num_experts"]):
                yield from mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
        else:
            yield from mlp(f"{layer}.mlp", config["intermediate_size"])
        yield from ((f"{layer}.{name}.weight", normal(1, size).sign()) for name, size in norms.items())
