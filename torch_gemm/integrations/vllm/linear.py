"""vLLM's linear layers and its head on our op."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from torch_gemm.checkpoints.state_dicts import form_of
from torch_gemm.formats import FLOATS
from torch_gemm.formats.base import Format, Weight
from torch_gemm.integrations.vllm.engine import Engine, report_left
from torch_gemm.integrations.vllm.products import gets_fp8_from_vllm, linear_runs, multiply
from torch_gemm.integrations.vllm.weights import PROCESSED, Place, Source, load_shared_tensors_once
from torch_gemm.ops.calls import SCALE_BLOCK

# The methods and schemes whose tensors we know. With these, our kernel for Ampere and later keeps up with Marlin.
_INTEGERS = ("AutoGPTQLinearMethod", "AutoAWQLinearMethod", "AutoAWQMarlinLinearMethod", "CompressedTensorsWNA16")
_ON_HOPPER = (
    *("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod", "Fp8LinearMethod"),
    *(f"CompressedTensors{name}" for name in ("W8A8Fp8", "W8A16Fp8", "W8A8Int8", "W4A4Fp4", "W4A4Mxfp4")),
    *(f"ModelOpt{name}LinearMethod" for name in ("", "Fp8", "Fp8PcPt", "NvFp4", "NvFp4W4A16")),
)


def method_for(engine: Engine, layer: Any, prefix: str, own: Any, wanted: Format) -> Any:
    source = Source.of(own, layer)
    if wanted.precision:
        reason = wanted.obstacle(getattr(layer, "input_size_per_partition", layer.input_size))
    elif source.kind not in (*_INTEGERS, *_ON_HOPPER):
        reason = f"tgemm does not read the tensors of {source.kind}"
    elif engine.capability != 90 and not (source.kind in _INTEGERS and engine.capability >= 80):
        reason = f"tgemm is not known to be faster with {source.kind} on sm_{engine.capability}"
    elif not getattr(source.settings, "input_symmetric", True):
        reason = "its inputs are quantised with a zero point"
    elif getattr(layer, "params_dtype", torch.get_default_dtype()).itemsize != 2:
        reason = "it is not in a 16-bit type"
    else:
        reason = None
    if reason:
        report_left(prefix, reason)
        return own
    if wanted.precision or not source.kind.startswith("Unquantized"):
        return TgemmLinearMethod(engine, prefix, own, source, wanted)
    return (TgemmFloatMethod if isinstance(own, UnquantizedLinearMethod) else TgemmHeadMethod)(engine)


class _Product:
    """What the methods share: the call, and its kernels for every number of tokens."""

    engine: Engine
    format = FLOATS
    quantize_input: Any = None

    def weight_of(self, layer: Any) -> Weight:
        return Weight(layer.weight)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.size(-1))
        a, scale = self.quantize_input(rows.contiguous()) if self.quantize_input else (rows, None)
        y = multiply(self.format, self.weight_of(layer), a, scale, bias, x.dtype, None, self.engine.batch_invariant)
        return y.view(*x.shape[:-1], y.size(-1))

    def warm_up(self, layer: Any, dtype: torch.dtype) -> None:
        weight, bias, gated = self.weight_of(layer), getattr(layer, "bias", None), is_gated(layer)
        if gated:
            self.engine.swiglu.weights.add(tuple(weight.values.t().shape))
        form = self.format.precision, dtype, gated, bias is None, *form_of(weight).items()
        self.engine.warm_up(form, linear_runs(self.format, weight, bias, dtype, gated, self.engine.batch_invariant))


def is_gated(layer: Any) -> bool:
    parts: list[int] = getattr(layer, "output_partition_sizes", [])
    return len(parts) == 2 and parts[0] == parts[1]


class _InFloats(_Product):
    """These are instances of vLLM's own, as models that read a float weight themselves ask for that."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.weight.dim() == 2:  # Mamba keeps a convolution's weight in a linear layer
            self.warm_up(layer, layer.weight.dtype)


@register_weight_loader_v2_supported_method
class TgemmFloatMethod(_InFloats, UnquantizedLinearMethod):
    pass


class TgemmHeadMethod(_InFloats, UnquantizedEmbeddingMethod):
    pass


@register_weight_loader_v2_supported_method
class TgemmLinearMethod(_Product, LinearMethodBase):
    """vLLM's `own` method creates the tensors and so shards them. This one takes them over once they are loaded."""

    def __init__(self, engine: Engine, prefix: str, own: Any, source: Source, wanted: Format) -> None:
        self.engine, self.prefix, self.own, self.source = engine, prefix, own, source
        self.format, self.place = wanted, Place()
        # vLLM then makes each float layer as its tensors arrive, and has it quantised at once.
        self.uses_meta_device = wanted.precision is not None

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.inputs, self.parts, self.dtype = input_size_per_partition, list(output_partition_sizes), params_dtype
        sizes = input_size_per_partition, output_partition_sizes, input_size, output_size
        with torch.device("meta" if self.uses_meta_device else torch.get_default_device()):
            self.own.create_weights(layer, *sizes, params_dtype, **attributes)
        load_shared_tensors_once(layer)
        if self.uses_meta_device:
            initialize_online_processing(layer)
        # Otherwise a model may quantise the input as the kernel of `own` wants it.
        vars(layer).pop("input_quant_key", None)
        layer.requires_unquantized_input = True
        # vLLM's quantiser can be built only while the model is.
        shapes = {"fp8": GroupShape.PER_TOKEN, "fp8_block": GroupShape(1, SCALE_BLOCK)}
        has_fp8 = self.format.precision in shapes or any(x.dtype == torch.float8_e4m3fn for x in layer.parameters())
        self.quantizers = {name: QuantFP8(False, shape, use_ue8m0=False) for name, shape in shapes.items() if has_fp8}

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, PROCESSED, False):
            return
        tensors = {name: parameter.data for name, parameter in self.place.loaded(layer).items()}
        try:
            if self.uses_meta_device:
                weight = self.format.fit(self.format.quantize(tensors["weight"], None), self.dtype, is_gated(layer))
            else:
                self.format, weight = self.source.read(tensors, self.parts, self.inputs, self.dtype)
        except ValueError as error:
            if self.uses_meta_device or self.place.form:
                raise ValueError(f"{error}, in {self.prefix}") from None
            report_left(self.prefix, str(error).removeprefix("tgemm: "))
            layer.quant_method = self.own
            return self.own.process_weights_after_loading(layer)  # type: ignore[no-any-return]
        self.place.store(layer, self.format.laid_out(weight, is_gated(layer)))
        setattr(layer, PROCESSED, True)
        if gets_fp8_from_vllm(self.format, self.inputs):
            self.quantize_input = self.quantizers[str(self.format.precision)]
        self.warm_up(layer, self.dtype)

    def weight_of(self, layer: Any) -> Weight:
        return self.place.weight(layer)
