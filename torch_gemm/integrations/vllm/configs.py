"""The quantisation configs that vLLM gets, and which layers they take."""

from functools import cache
from typing import Any, get_args

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, QuantizationMethods, get_quantization_config
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from torch_gemm.formats import FLOATS, FORMATS
from torch_gemm.formats.base import Format
from torch_gemm.integrations.vllm import experts, linear
from torch_gemm.integrations.vllm.engine import Engine
from torch_gemm.integrations.vllm.names import NAME, NAMES

_OWN_METHOD = "tgemm_takes_over_from"


class FloatsConfig(QuantizationConfig):
    """For a checkpoint that is not quantised."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FloatsConfig":
        return cls(NAME)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        own = UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        return _method_for(layer, prefix, own, FORMATS[NAMES[self.name]])


def note_own_method(config: dict[str, Any], hf_config: Any) -> None:
    """The one that vLLM takes if the user names none. It can depend on the model, which `from_config` never sees."""
    kinds = map(get_quantization_config, get_args(QuantizationMethods))
    claims = (kind.override_quantization_method(config, None, hf_config=hf_config) for kind in kinds)
    method = next(filter(None, claims), config["quant_method"])
    for holder in (hf_config, getattr(hf_config, "text_config", None)):
        for name in ("quantization_config", "compression_config"):
            if settings := getattr(holder, name, None):
                settings[_OWN_METHOD] = method


def quantized_config(name: str, config: dict[str, Any]) -> Any:
    method = config[_OWN_METHOD]
    if name != NAME:
        raise ValueError(f"tgemm: the checkpoint is quantised already, by {method}. Pass --quantization {NAME}")
    settings = {key: value for key, value in config.items() if key != _OWN_METHOD}
    return _taking_over(get_quantization_config(method)).from_config(settings)


@cache
def _taking_over(kind: Any) -> Any:
    """Models look at the class and the name of a checkpoint's config, so ours is a subclass of vLLM's own."""

    class TakingOver(kind):
        def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
            return _method_for(layer, prefix, super().get_quant_method(layer, prefix), FLOATS)

        def __reduce__(self) -> Any:
            return _empty_config, (kind,), vars(self)

    return TakingOver


def _empty_config(kind: Any) -> Any:
    return object.__new__(_taking_over(kind))


def _method_for(layer: Any, prefix: str, own: Any, wanted: Format) -> Any:
    """`own` is what vLLM would use, or None for its default. A float layer is to be quantised to `wanted`."""
    if not isinstance(layer, (LinearBase, RoutedExperts, VocabParallelEmbedding)):
        return own
    engine = Engine.current()
    if isinstance(layer, RoutedExperts):
        own = own or UnquantizedFusedMoEMethod(layer.moe_config)
        return experts.method_for(engine, layer, prefix, own, wanted)
    if isinstance(layer, VocabParallelEmbedding):
        if not (isinstance(layer, ParallelLMHead) or engine.ties_embeddings):
            return own
        own = own or UnquantizedEmbeddingMethod()
    # Routers and other small layers are replicated. Like the head, they stay in floats.
    is_quantizable = isinstance(layer, LinearBase) and not isinstance(layer, ReplicatedLinear)
    return own and linear.method_for(engine, layer, prefix, own, wanted if is_quantizable else FLOATS)
