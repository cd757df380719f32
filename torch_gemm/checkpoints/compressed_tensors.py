"""Writing a layer's weight as compressed-tensors does. `published` reads it back, to the same bits."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_gemm.checkpoints import published
from torch_gemm.checkpoints.schemes import Settings
from torch_gemm.formats.base import Format, Weight, is_wide_float
from torch_gemm.formats.eight_bit import BlockScaled, ChannelScaled
from torch_gemm.formats.elements import E4M3, FP8, INT4, MXFP4, NVFP4, Element, pack_nibbles
from torch_gemm.formats.low_bit import LowBit
from torch_gemm.formats.twelve_bit import TwelveBit
from torch_gemm.ops.calls import SCALE_BLOCK

_EXPERT = r"\.experts\.\d+\."


class Written(NamedTuple):
    tensors: dict[str, Tensor]
    # One of the config's groups, less its targets.
    scheme: Settings


def written(format: Format, weight: Weight) -> Written | None:
    """None where that format cannot say what the weight is."""
    if weight.channel_scale is not None or weight.input_order is not None or isinstance(format, TwelveBit):
        return None
    if isinstance(format, LowBit):
        if (found := _low_bit(format, weight)) and format.granularity:
            found.scheme["input_activations"] = _settings(8, "float", strategy="token", dynamic=True)
        return found
    assert isinstance(format, ChannelScaled)
    kind = "float" if format.dtype == E4M3 else "int"
    weights, inputs = _settings(8, kind, strategy="channel"), _settings(8, kind, strategy="token", dynamic=True)
    if isinstance(format, BlockScaled):
        rows, columns = weight.values.shape
        if rows % SCALE_BLOCK or columns % SCALE_BLOCK:
            return None
        try:
            weight = format.fit(weight, torch.float32, gated=False)
        except ValueError:  # the halves of a joined layer may each have blocks of their own
            return None
        weights |= {"strategy": "block", "block_structure": [SCALE_BLOCK] * 2}
        inputs |= {"strategy": "group", "group_size": SCALE_BLOCK}
    return Written(weight.by_name(), {"format": f"{kind}-quantized", "weights": weights, "input_activations": inputs})


def with_static_inputs(layer: Written, static: dict[str, Tensor], inputs: Settings | None) -> Written | None:
    """With the scales of its inputs that the layer was loaded with, and what the checkpoint said of those."""
    if "input_scale" in static and "weight_global_scale" in layer.tensors:  # ModelOpt's multiplies
        static = {"input_global_scale": static["input_scale"].reciprocal().reshape(1)}
    if inputs is None and "input_global_scale" in static:
        inputs = layer.scheme["weights"] | {"dynamic": "local"}
    elif inputs is None and static:
        if "input_activations" not in layer.scheme or static.get("input_scale", torch.empty(0)).numel() != 1:
            return None
        kind, is_symmetric = layer.scheme["input_activations"]["type"], "input_zero_point" not in static
        inputs = _settings(8, kind, strategy="tensor", symmetric=is_symmetric)
        static = {name: tensor.reshape(1) for name, tensor in static.items()}
    return Written(layer.tensors | static, layer.scheme | ({"input_activations": inputs} if inputs else {}))


def with_scale_in(dtype: torch.dtype, layer: Written) -> Written:
    """The model's type is what readers expect of a scale. It takes that wherever it loses no bit."""
    scale = layer.tensors["weight_scale"]
    is_exact = is_wide_float(scale) and scale.to(dtype).to(scale.dtype).equal(scale)
    return layer._replace(tensors=layer.tensors | {"weight_scale": scale.to(dtype)}) if is_exact else layer


def opens_as_an_expert(layer: Written) -> bool:
    """transformers and vLLM decode experts apart from other layers, and know fewer schemes there."""
    weights = layer.scheme["weights"]
    if "weight_packed" in layer.tensors:
        return layer.tensors.keys() <= {"weight_packed", "weight_scale", "weight_shape"}
    return (weights["type"], weights["strategy"]) == ("float", "channel") and "input_activations" in layer.scheme


def has_one_scheme(schemes: Iterable[Settings]) -> bool:
    return len(set(map(repr, schemes))) <= 1


def config_of(schemes: dict[str, Settings], in_floats: list[str]) -> Settings:
    """From each quantised layer's scheme, by its path."""
    groups: list[Settings] = []
    for scheme in schemes.values():
        groups += [] if scheme in groups else [scheme]
    formats = {group["format"] for group in groups} or {"dense"}
    # transformers finds the experts' group by a pattern.
    named = {f"re:.*{_EXPERT}.*" if re.search(_EXPERT, path) else path: scheme for path, scheme in schemes.items()}
    targets = [[target for target, scheme in named.items() if scheme == group] for group in groups]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{i}": {**group, "targets": targets[i] if len(groups) > 1 else ["Linear"]}
            for i, group in enumerate(groups)
        },
        "ignore": in_floats,
    }


def _settings(bits: int, kind: str, **others: Any) -> Settings:
    return {"num_bits": bits, "type": kind, "symmetric": True, "dynamic": False, **others}


def _low_bit(format: LowBit, weight: Weight) -> Written | None:
    assert weight.scale is not None
    element, size, inputs = format.element, weight.group_size, format.inputs_of(weight)
    if inputs % (size or 8):
        return None
    kind = "float" if element in (FP8, MXFP4, NVFP4) else "int"
    grouping = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    weights = _settings(8 // element.per_byte, kind, **grouping)
    if element is FP8:
        return Written(weight.by_name(), {"format": "naive-quantized", "weights": weights})
    if element is MXFP4:
        tensors = {"weight_packed": weight.values, "weight_scale": weight.scale.view(torch.uint8)}
        return Written(tensors, {"format": "mxfp4-pack-quantized", "weights": weights | {"scale_dtype": "torch.uint8"}})
    if element is NVFP4:
        return _nvfp4(weight, weights)

    tensors = {
        "weight_packed": _words(weight.values, element),
        "weight_scale": weight.scale,
        "weight_shape": torch.tensor([len(weight.values), inputs], device="cpu"),
    }
    if weight.zero_point is not None:
        zeros = weight.zero_point.t().contiguous()
        if len(weight.values) % 8 or (element is INT4 and not published.fits_4_bits(zeros)):
            return None
        packed = pack_nibbles(zeros.view(torch.uint8) & 15) if element is INT4 else zeros
        tensors["weight_zero_point"], weights["symmetric"] = _words(packed, element).t(), False
    return Written(tensors, {"format": "pack-quantized", "weights": weights})


def _nvfp4(weight: Weight, weights: Settings) -> Written | None:
    """It has one divisor for the weight, where we have a factor for each row."""
    assert weight.scale is not None
    assert weight.scale_2 is not None
    divisor = weight.scale_2[0].reciprocal()
    if not (divisor.reciprocal() == weight.scale_2).all():
        return None
    tensors = {"weight_packed": weight.values, "weight_scale": weight.scale, "weight_global_scale": divisor}
    weights = weights | {"strategy": "tensor_group", "scale_dtype": str(E4M3)}
    return Written(tensors, {"format": "nvfp4-pack-quantized", "weights": weights})


def _words(values: Tensor, element: Element) -> Tensor:
    return published.offset_flipped(values.view(torch.uint8), element).contiguous().view(torch.int32)
