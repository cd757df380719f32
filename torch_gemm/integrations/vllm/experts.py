"""vLLM's layers of experts on our grouped products. Routing, shared experts and collectives stay vLLM's."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from torch_gemm.formats.base import Format, Weight
from torch_gemm.formats.stacks import quantized_stack
from torch_gemm.integrations.vllm.engine import Engine, report_left
from torch_gemm.integrations.vllm.products import ACTIVATIONS, experts_run
from torch_gemm.integrations.vllm.weights import PROCESSED, Place, Source, load_shared_tensors_once
from torch_gemm.nn.functional import Projection, experts

_FLOATS = "UnquantizedFusedMoEMethod"
# vLLM pads these for its own kernels. Ours need only whole groups on each rank.
_UNPADDED = ("GptOssMxfp4MoEMethod", "PackedMxfp4MoEMethod")
# The methods whose tensors we know.
_KNOWN = (
    *(_FLOATS, *_UNPADDED, "AutoGPTQMoEMethod", "AutoAWQMoEMethod", "Fp8MoEMethod"),
    *(f"CompressedTensors{name}MoEMethod" for name in ("WNA16", "WNA16Marlin", "W8A8Fp8", "W8A8Int8")),
    *(f"CompressedTensorsW4A4{name}MoEMethod" for name in ("Mxfp4", "Nvfp4")),
    *("ModelOptFp8MoEMethod", "ModelOptNvFp4FusedMoE"),
)
_MX_GROUP = 32


def method_for(engine: Engine, layer: Any, prefix: str, own: Any, wanted: Format) -> Any:
    source, moe = Source.of(own, layer), layer.moe_config
    parallel = moe.moe_parallel_config
    changed = [name for name in ("swiglu_limit", "swiglu_alpha", "swiglu_beta") if getattr(layer, name) is not None]
    reasons = {
        f"tgemm does not read the tensors of {source.kind}": source.kind not in _KNOWN,
        f"tgemm is not known to be faster on sm_{engine.capability}": engine.capability != 90 and not wanted.precision,
        "it is not in a 16-bit type": layer.params_dtype.itemsize != 2,
        f"its activation is {' with '.join([layer.activation.value, *changed])}": changed
        or layer.activation.value not in ACTIVATIONS,
        "it weighs the experts' inputs": layer.apply_router_weight_on_input,
        "its inputs are reordered for each expert": source.reorders_inputs,
        "LoRA is enabled": moe.is_lora_enabled,
        "its tokens come from other ranks": parallel.dp_size > 1 or moe.is_sequence_parallel or parallel.pcp_size > 1,
        "its experts move between ranks": parallel.enable_eplb,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        report_left(prefix, reason)
        return own
    return _named_as(type(own).__name__)(engine, prefix, own, source, wanted)


@cache
def _named_as(name: str) -> Any:
    """vLLM's loader tells a checkpoint's layout by the name of the method's class."""
    return type(name, (TgemmExpertsMethod,), {})


class TgemmExpertsMethod(FusedMoEMethodBase):
    """vLLM's `own` method creates the tensors and so shards them. This one takes them over once they are loaded."""

    def __init__(self, engine: Engine, prefix: str, own: Any, source: Source, wanted: Format) -> None:
        super().__init__(own.moe)
        self.engine, self.prefix, self.own, self.source = engine, prefix, own, source
        self.format, self.places = wanted, (Place("w13_"), Place("w2_"))
        self.uses_meta_device, self.has_bias = wanted.precision is not None, False

    def uses_weight_scale_2_pattern(self) -> Any:
        return self.own.uses_weight_scale_2_pattern()

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_roundup_sizes(self, hidden: int, inner: int, *rest: Any) -> Any:
        if self.source.kind in _UNPADDED:
            return hidden, inner + -inner % _MX_GROUP
        return self.own.maybe_roundup_sizes(hidden, inner, *rest)

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        with torch.device("meta" if self.uses_meta_device else torch.get_default_device()):
            self.own.create_weights(layer=layer, **arguments)
        load_shared_tensors_once(layer)
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, PROCESSED, False):
            return
        hidden, inner = layer.hidden_size, layer.intermediate_size_per_partition
        try:
            read = [
                self._read(layer, *each)
                for each in zip(self.places, ([inner] * 2, [hidden]), (hidden, inner), strict=True)
            ]
            if read[0][0] is not read[1][0]:
                raise ValueError(f"tgemm: its projections are {read[0][0].precision} and {read[1][0].precision}")
        except ValueError as error:
            if self.uses_meta_device or self.places[0].form or self.source.kind in _UNPADDED:
                raise ValueError(f"{error}, in {self.prefix}") from None
            report_left(self.prefix, str(error).removeprefix("tgemm: "))
            layer.quant_method = self.own
            return self.own.process_weights_after_loading(layer)  # type: ignore[no-any-return]
        # vLLM gives GPTQ's experts biases of zeros, in case the checkpoint has any.
        biases = (getattr(layer, f"{place.prefix}bias", None) for place in self.places)
        has_bias = self.moe.has_bias or any(bias is not None and bool(bias.any()) for bias in biases)
        if self.places[0].form and has_bias > self.has_bias:
            raise RuntimeError(f"tgemm: the reloaded experts of {self.prefix} have biases, and the first had none")
        self.has_bias |= has_bias
        self.format, self.activation = read[0][0], ACTIVATIONS[layer.activation.value]
        for place, (format, weight) in zip(self.places, read, strict=True):
            place.store(layer, format.laid_out(weight, gated=place is self.places[0]))
        setattr(layer, PROCESSED, True)
        form = self.activation, layer.top_k, *((x.shape, x.dtype) for x in layer.parameters())
        (gate_up, down), invariant = self._projections(layer), self.engine.batch_invariant
        run = experts_run(self.format, gate_up, down, self.activation, layer.top_k, layer.params_dtype, invariant)
        self.engine.warm_up(form, [run])

    def _read(self, layer: Any, place: Place, parts: list[int], inputs: int) -> tuple[Format, Weight]:
        """All experts are read as one tall matrix."""
        loaded, count = place.loaded(layer), layer.local_num_experts
        if self.source.kind == _FLOATS:
            return self.format, quantized_stack(self.format, loaded["weight"].data, None)
        tensors = {}
        for name, parameter in loaded.items():
            stack = (
                parameter.data.mT
                if getattr(parameter, "is_transposed", False) and parameter.dim() == 3
                else parameter.data
            )
            tall = stack.flatten(0, 1) if stack.dim() > 1 else stack
            tensors[name] = tall.t() if name in ("qweight", "qzeros", "scales") else tall
        format, weight = self.source.read(tensors, parts * count, inputs, layer.params_dtype)
        return format, weight.map(lambda tensor: tensor.unflatten(0, (count, -1)))

    def _projections(self, layer: Any) -> tuple[Projection, Projection]:
        gate_up, down = (
            Projection(each.weight(layer), getattr(layer, f"{each.prefix}bias", None) if self.has_bias else None)
            for each in self.places
        )
        return gate_up, down

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        """vLLM runs the shared experts itself, for a method that does not say that it can."""
        if layer.expert_map is not None:  # another rank's experts are -1, as padding is already
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        options = self.activation, self.engine.batch_invariant
        return experts(x, topk_ids, topk_weights, self.format, *self._projections(layer), *options)
