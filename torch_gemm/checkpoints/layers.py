"""One layer of a published checkpoint, given its shape and the config. What no kernel serves comes back as floats.

The rarer layouts are first rewritten as those that `published` reads.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_gemm.checkpoints import published
from torch_gemm.checkpoints.groups import OddGroupsError
from torch_gemm.checkpoints.reading import format_implied_by, read_published
from torch_gemm.checkpoints.schemes import Group, Scheme, Settings, closest
from torch_gemm.formats import FLOATS, FORMATS
from torch_gemm.formats.base import Format, Tensors, Weight, ceil_div, described, is_wide_float
from torch_gemm.formats.elements import E4M3, E8M0, FP8, INT4, INT8, Element
from torch_gemm.ops.calls import SCALE_BLOCK
from torch_gemm.ops.packing import unpack_int4

# It multiplies the layer's inputs.
INPUT_FACTOR = "pre_quant_scale"


class Expected(NamedTuple):
    """What the model knows of a layer."""

    outputs: int
    inputs: int
    # In the checkpoint and in the model.
    names: Sequence[str] = ()
    # The rows of each layer that it joins, as q, k and v.
    parts: Sequence[int] = ()


class Read(NamedTuple):
    format: Format
    weight: Weight
    # How the checkpoint has the inputs quantised, in compressed-tensors' words.
    input_activations: Settings | None = None


def read_layer(given: Tensors, expected: Expected, scheme: Scheme, precision: str | None) -> Read:
    tensors = published.with_own_names(given)
    factor = tensors.pop(INPUT_FACTOR, None)
    if tensors.keys() == {"weight"} and is_wide_float(tensors["weight"]):
        read = Read(FLOATS, Weight(tensors["weight"]))
    else:
        read = _read_quantized(tensors, expected, scheme, precision)
    if (shape := [len(read.weight.values), read.format.inputs_of(read.weight)]) != list(expected[:2]):
        raise ValueError(f"tgemm: the weight is {shape[0]}x{shape[1]}, expected {expected.outputs}x{expected.inputs}")
    if factor is None:
        return read
    if factor.shape != (expected.inputs,):
        raise ValueError(f"tgemm: {INPUT_FACTOR} is {described(factor)}, expected {expected.inputs} values")
    return Read(FLOATS, Weight(dequantized(read.format, read.weight) * factor.float()))


def dequantized(format: Format, weight: Weight) -> Tensor:
    return format.dequantize(format.fit(weight, torch.float32, gated=False))


def _read_quantized(tensors: dict[str, Tensor], expected: Expected, scheme: Scheme, precision: str | None) -> Read:
    version = scheme.checkpoint_format
    if "qweight" in tensors:
        published.require(tensors, "qzeros", "scales")
        if version == "gemv":
            tensors, version = _from_awq_gemv(tensors, expected, scheme.groups[0].size), None
        elif tensors["qweight"].dtype in (torch.int8, torch.int16, torch.int64):
            tensors, version = _in_32_bit_words(tensors, expected, version), "gptq_v2"
    else:
        published.require(tensors, "weight_packed" if "weight_packed" in tensors else "weight", "weight_scale")
        _mend_values(tensors, expected)
        _mend_scale(tensors, expected)

    group = _group_for(tensors, expected, scheme)
    if "weight" in tensors and is_wide_float(tensors["weight"]):
        _round_floats(tensors, expected, group)
    if group.rows > 1 and (group.rows, group.size, group.is_float) != (SCALE_BLOCK, SCALE_BLOCK, True):
        for name in tensors.keys() & {"weight_scale", "weight_zero_point"}:
            tensors[name] = tensors[name].repeat_interleave(group.rows, 0)[: expected.outputs]
        group = Group(group.bits, group.is_float, group.size)
    if "weight" in tensors and tensors["weight"].dtype == torch.float8_e5m2:
        return Read(
            FLOATS, Weight(tensors["weight"].float() * _scale_of_each(tensors["weight_scale"], expected, group))
        )

    precision = precision or _precision_of(group, tensors, expected)
    size = group.size if group.rows == 1 and not FORMATS[precision].feeds else None
    try:
        return Read(*read_published(tensors, precision, size, version), group.inputs)
    except OddGroupsError as odd:
        return Read(FLOATS, Weight(FORMATS[precision].dequantize(odd.weight)))


def _from_awq_gemv(tensors: dict[str, Tensor], expected: Expected, size: int | None) -> dict[str, Tensor]:
    """It has a row for each output, with padding behind its scales and zero points."""
    groups = ceil_div(expected.inputs, size or expected.inputs)
    zeros = unpack_int4(tensors.pop("qzeros").contiguous().view(torch.uint8), "uint4")[:, :groups]
    own = {"weight_packed": tensors.pop("qweight"), "weight_scale": tensors.pop("scales")[:, :groups]}
    shape = torch.tensor(expected[:2], device="cpu")
    return tensors | own | {"weight_zero_point": zeros.to(torch.int8) - 8, "weight_shape": shape}


def _in_32_bit_words(tensors: dict[str, Tensor], expected: Expected, version: str | None) -> dict[str, Tensor]:
    """From GPTQModel's other values of `pack_dtype`, as version 2."""
    words, zeros = tensors["qweight"], tensors["qzeros"]
    if version == "gptq":
        is_nibbles = 2 * len(words) * words.itemsize == expected.inputs
        zeros = zeros + int.from_bytes(bytes([0x11 if is_nibbles else 1]) * words.itemsize, "little")
    return tensors | {"qweight": words.t().contiguous().view(torch.int32).t(), "qzeros": zeros.view(torch.int32)}


def _mend_values(tensors: dict[str, Tensor], expected: Expected) -> None:
    values = tensors.get("weight")
    if values is None or values.dim() != 2:
        return
    if values.dtype == torch.uint8 and (2 * len(values), values.size(1)) == expected[:2]:
        # ModelOpt's int4 pairs two outputs in a byte. Its second scale is only for a step through fp8.
        tensors["weight"] = unpack_int4(values.t().contiguous(), "int4").t()
        tensors.pop("weight_scale_2", None)
    elif values.dtype == torch.int8 and (len(values), 2 * values.size(1)) == expected[:2]:
        tensors["weight"] = values.view(torch.uint8)  # fp4, as DeepSeek writes it


def _mend_scale(tensors: dict[str, Tensor], expected: Expected) -> None:
    scale, values = tensors["weight_scale"], tensors.get("weight")
    if scale.dim() == 4:  # ModelOpt's blocks
        scale = scale.squeeze((1, 3))
    if values is not None and values.dtype in (E4M3, torch.float8_e5m2) and scale.dtype in (torch.uint8, E8M0):
        scale = scale.view(E8M0).float()
    tensors["weight_scale"] = scale
    if len(expected.parts) > 1:
        spread_scales_of_parts(tensors, expected.parts)


def spread_scales_of_parts(tensors: dict[str, Tensor], parts: Sequence[int]) -> None:
    """A scale for each of several joined layers becomes one for each row. `parts` has their rows."""
    for name in tensors.keys() & {"weight_scale", "weight_scale_2", "weight_global_scale"}:
        if tensors[name].shape == (len(parts),):
            counts = torch.tensor(parts, device=tensors[name].device)
            tensors[name] = tensors[name].repeat_interleave(counts)[:, None]


def _elements_of(tensors: Tensors, expected: Expected) -> set[tuple[int, bool]]:
    """The bits and the kinds that the values can be."""
    values = tensors.get("weight")
    if values is not None and is_wide_float(values):
        return {(4, False), (8, False), (8, True)}
    if values is not None and values.dtype == torch.int8:
        return {(8, False), (4 if published.fits_4_bits(values) else 8, False)}
    if values is not None and values.dtype == torch.float8_e5m2:
        return {(8, True)}
    element: Element = published.element_of({"weight_shape": torch.tensor(expected[:2], device="cpu"), **tensors})
    return {(8 // element.per_byte, element not in (INT4, INT8))}


def _group_for(tensors: Tensors, expected: Expected, scheme: Scheme) -> Group:
    """The one of the config's that the tensors fit."""
    elements, scale = _elements_of(tensors, expected), tensors.get("weight_scale")
    scale = tensors["scales"].t() if scale is None else scale
    rows, columns = scale.shape if scale.dim() == 2 else (scale.numel(), 1)

    def fits(group: Group) -> bool:
        has_size = group.size is None or columns == ceil_div(expected.inputs, group.size or expected.inputs)
        has_rows = rows in (ceil_div(expected.outputs, group.rows), 1 if columns == 1 else -1)
        return (group.bits, group.is_float) in elements and has_size and (has_rows or group.size is None)

    if not scheme.groups:
        bits, is_float = min(elements) if columns > 1 else max(elements)
        return Group(bits, is_float)
    if not (fitting := list(filter(fits, scheme.groups))):
        kinds = " or ".join(str(Group(*element)) for element in sorted(elements))
        raise ValueError(
            f"tgemm: the {expected.outputs}x{expected.inputs} weight is {kinds} with scales of shape {[rows, columns]}"
            f", and the config says {' or '.join(dict.fromkeys(map(str, scheme.groups)))}"
        )
    group = closest(fitting, expected.names)
    is_told_apart = "g_idx" in tensors and len({each.size for each in fitting}) > 1
    return Group(group.bits, group.is_float) if is_told_apart else group


def _scale_of_each(scale: Tensor, expected: Expected, group: Group) -> Tensor:
    """`[N, K]`, in float32."""
    scale = scale.float().reshape(scale.shape if scale.dim() == 2 else (-1, 1))
    for dim, (total, size) in enumerate(zip(expected[:2], (group.rows, group.size), strict=True)):
        if scale.size(dim) not in (1, total):
            scale = scale.repeat_interleave(size if size and size > 1 else SCALE_BLOCK, dim).narrow(dim, 0, total)
    return scale.expand(*expected[:2])


def _round_floats(tensors: dict[str, Tensor], expected: Expected, group: Group) -> None:
    """compressed-tensors can save a weight before it is rounded, with its scales beside it."""
    if not group.tells_inputs or "weight_g_idx" in tensors:
        raise ValueError(f"tgemm: weight is {described(tensors['weight'])} beside its scale, expected 4 or 8 bits")
    weight = tensors["weight"]
    levels = weight / _scale_of_each(tensors["weight_scale"], expected, group).to(weight.dtype)
    if "weight_zero_point" in tensors:
        levels += _scale_of_each(tensors["weight_zero_point"], expected, group).to(weight.dtype)
    top = 2 ** (group.bits - 1)
    limits = (-FP8.largest, FP8.largest) if group.is_float else (-top, top - 1)
    tensors["weight"] = (
        levels.clamp(*limits).to(E4M3) if group.is_float else levels.clamp(*limits).round().to(torch.int8)
    )


def _precision_of(group: Group, tensors: Tensors, expected: Expected) -> str:
    """Inputs keep 16 bits wherever ours would be other than the checkpoint's."""
    inputs = group.inputs or {}
    has_8_bits = inputs.get("num_bits") == 8
    has_fp8 = has_8_bits and inputs.get("type") == "float"
    if group.bits == 4 and group.is_float:
        implied = str(format_implied_by(tensors).precision)
        return "mxfp4_fp8" if has_fp8 and implied == "mxfp4_weight" else implied
    if group.bits == 4:
        return "int4_fp8" if has_fp8 and (group.size or 0) % SCALE_BLOCK == 0 else "int4_weight"
    name, scale = "fp8" if group.is_float else "int8", tensors.get("weight_scale", torch.empty(()))
    is_asymmetric = "weight_zero_point" in tensors and bool(tensors["weight_zero_point"].float().any())
    keeps_inputs = group.tells_inputs and not (has_8_bits and has_fp8 == group.is_float)
    if "weight" not in tensors or is_asymmetric or keeps_inputs:
        return f"{name}_weight"
    blocks = tuple(ceil_div(size, SCALE_BLOCK) for size in expected[:2])
    if group.is_float and (group.rows > 1 or (group.size is None and scale.shape == blocks != (1, 1))):
        return "fp8_block"
    return name if scale.dim() < 2 or scale.size(1) == 1 else f"{name}_weight"
