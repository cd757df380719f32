"""Models with random weights, a step of each, and the bars of their variants."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.report.models import ADVICE

LLAMA_3_8B: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 8,
    "max_position_embeddings": 8192,
}
# Those of Llama-3-8B, Qwen3-30B-A3B, ViT-L/16 and Whisper large-v3, with fewer layers. BERT-base and GPT-2 are whole.
SIZES: dict[str, dict[str, Any]] = {
    "llama": LLAMA_3_8B,
    "qwen3_moe": {"num_hidden_layers": 4, "head_dim": 128, "norm_topk_prob": True, "vocab_size": 1000},
    "vit": {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 8},
    "whisper": {"d_model": 1280, "encoder_ffn_dim": 5120, "encoder_attention_heads": 20, "encoder_layers": 8}
    | {"num_mel_bins": 128, "decoder_layers": 0},
}
FLUX_WIDTH, FLUX_HEADS = 3072, 24
CENTRES, DIMENSIONS = 4096, 256

# Under torch.compile, transformers hands SDPA a mask even where none is needed. It makes none for this name.
transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)


@dataclass(frozen=True)
class Case:
    """A variant is a precision for `convert`, "unquantised" for none, or "backend" for the unconverted model.

    A precision with "+backend" is the converted model under the back end, and with "+calibrated" it has fixed scales.
    """

    model: str
    batch: int
    tokens: int
    # Of each variant, if it has one.
    bars: Mapping[str, float | None]
    cached: int = 0
    attention: str = "sdpa"
    # Whether the call has the `attention_mask` that a tokenizer gives.
    padding_mask: bool = False
    # The unconverted contenders. With experts, the faster of transformers' implementations counts.
    originals: tuple[str, ...] = ("original",)
    dtype: torch.dtype = torch.bfloat16
    # Unless it is None, each variant's error against the model in this type is shown beside the original's.
    wider: torch.dtype | None = None


DECODE, PREFILL = {"unquantised": 1.04, "fp8": 1.4}, {"unquantised": 1.0, "fp8": 1.4}
BACKEND, EITHER = {"backend": 1.0}, ("original", "batched_mm")
ADVISED: dict[str, float | None] = dict.fromkeys(ADVICE)
ONE_TOKEN = ADVISED | DECODE | {"fp12_weight": 1.3, "int4_weight": 2.2}
BOTH = {"unquantised+backend": 1.16, "fp8+backend": 1.85, "int4_weight+backend": 2.8}
FLOAT32: dict[str, Any] = {"dtype": torch.float32, "wider": torch.float64}
CASES = {
    "decode_1": Case("llama", 1, 1, ONE_TOKEN | BACKEND | BOTH, cached=127, wider=torch.float32),
    "decode_16": Case("llama", 16, 1, ADVISED | DECODE | {"int4_weight": 1.9}, cached=127),
    "prefill": Case("llama", 1, 4096, ADVISED | PREFILL | {"int4_weight": 0.95, "int4_fp8": 1.15}),
    "encoder": Case("bert", 128, 128, {"int8+calibrated": 1.25} | BACKEND, padding_mask=True),
    # The mask that transformers then makes sends SDPA to its float32 fallback.
    "encoder_ids_only": Case("bert", 128, 128, {"int8+calibrated": 1.25}),
    "prefill_unmasked": Case("llama", 1, 4096, PREFILL, attention="unmasked"),
    "experts_1": Case("qwen3_moe", 1, 1, {"unquantised": 1.2}, cached=127, originals=EITHER),
    "experts_32": Case("qwen3_moe", 32, 1, {"int4_weight": 1.8}, cached=127, originals=EITHER),
    "experts_4096": Case("qwen3_moe", 1, 4096, {"unquantised": 1.2}, attention="unmasked"),
    "vit": Case("vit", 64, 197, BACKEND, attention="unmasked"),
    "whisper": Case("whisper", 4, 3000, BACKEND, attention="unmasked"),
    "flux": Case("flux", 1, 4608, BACKEND),
    "gpt2": Case("gpt2", 8, 1024, BACKEND, attention="unmasked"),
    "encoder_float32": Case("bert", 128, 128, {"backend": 1.5}, padding_mask=True, **FLOAT32),
    "distances": Case("centres", 1, 65536, {"backend": 1.6}, **FLOAT32),
}


class DiffusionBlock(torch.nn.Module):
    """Attention and an MLP at Flux's sizes, each modulated and gated by a conditioning vector."""

    def __init__(self) -> None:
        super().__init__()
        self.modulation = torch.nn.Linear(FLUX_WIDTH, 6 * FLUX_WIDTH)
        self.qkv, self.out = torch.nn.Linear(FLUX_WIDTH, 3 * FLUX_WIDTH), torch.nn.Linear(FLUX_WIDTH, FLUX_WIDTH)
        self.up, self.down = torch.nn.Linear(FLUX_WIDTH, 4 * FLUX_WIDTH), torch.nn.Linear(4 * FLUX_WIDTH, FLUX_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(F.silu(x[:, :1])).chunk(6, -1)
        qkv = self.qkv(F.layer_norm(x, (FLUX_WIDTH,)) * (1 + scale) + shift)
        q, k, v = qkv.unflatten(-1, (3, FLUX_HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(F.rms_norm(q, q.shape[-1:]), F.rms_norm(k, k.shape[-1:]), v)
        x = x + gate * self.out(attended.transpose(1, 2).flatten(2))
        inner = F.gelu(self.up(F.layer_norm(x, (FLUX_WIDTH,)) * (1 + mlp_scale) + mlp_shift), approximate="tanh")
        result: Tensor = x + mlp_gate * self.down(inner)
        return result


class Centres(torch.nn.Module):
    """Gives each point's distance to each centre."""

    def __init__(self) -> None:
        super().__init__()
        self.centres = torch.nn.Parameter(torch.randn(CENTRES, DIMENSIONS))

    def forward(self, points: Tensor) -> Tensor:
        return torch.cdist(points, self.centres)


OWN_MODELS = {"flux": DiffusionBlock, "centres": Centres}


def new_model(case: Case, variant: str) -> Any:
    """Only GPT-2 has an output head."""
    if case.model in OWN_MODELS:
        return OWN_MODELS[case.model]().to(case.dtype)
    config = transformers.AutoConfig.for_model(case.model, **SIZES.get(case.model, {}))
    models: Any = transformers.AutoModelForCausalLM if case.model == "gpt2" else transformers.AutoModel
    options = {"attn_implementation": case.attention}
    if case.model == "qwen3_moe":
        options["experts_implementation"] = "batched_mm" if variant == "batched_mm" else "grouped_mm"
    model = models.from_config(config, dtype=case.dtype, **options).eval()
    return model.encoder if case.model == "whisper" else model


def new_input(case: Case) -> Tensor:
    shapes = {"vit": (3, 224, 224), "whisper": (128, case.tokens), "flux": (case.tokens, FLUX_WIDTH)}
    shapes["centres"] = case.tokens, DIMENSIONS
    if case.model in shapes:
        return torch.randn(case.batch, *shapes[case.model], dtype=case.dtype)
    return torch.randint(1000, (case.batch, case.tokens))


def step_of(model: Any, case: Case) -> Callable[[Tensor], Tensor]:
    if case.model in ("vit", "whisper", *OWN_MODELS):
        return lambda x: model(x)[0]
    if not case.cached:
        mask = torch.ones(case.batch, case.tokens, dtype=torch.int64) if case.padding_mask else None
        return lambda ids: model(ids, attention_mask=mask, use_cache=False)[0]
    cache: Any = transformers.StaticCache(model.config, max_cache_len=case.cached + case.tokens)
    # A few tokens at a time, as transformers' batched_mm copies an expert for each.
    for ids in torch.randint(1000, (case.batch, case.cached)).split(max(1, 128 // case.batch), 1):
        model(ids, None, None, cache)

    def decode(ids: Tensor) -> Tensor:
        hidden: Tensor = model(ids, None, None, cache)[0]
        for layer in cache.layers:  # every replay is the same step
            layer.cumulative_length.sub_(case.tokens)
        return hidden

    return decode
