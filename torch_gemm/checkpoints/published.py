"""Reading one layer's low-bit weight as GPTQ, AWQ, compressed-tensors and ModelOpt write it, and as we do.

Publishers store an integer plus an offset of 8 or 128. We store two's complement, which needs no zero point where the
weight is symmetric. docs/checkpoints.md has the layouts.
"""

import torch
from torch import Tensor

from torch_gemm.checkpoints import groups
from torch_gemm.formats.base import Tensors, Weight, ceil_div, described
from torch_gemm.formats.eight_bit import blocks, scale_of_each_row
from torch_gemm.formats.elements import E4M3, E8M0, FP8, INT4, INT8, MXFP4, NVFP4, Element, pack_nibbles
from torch_gemm.ops.calls import SCALE_BLOCK
from torch_gemm.ops.packing import unpack_int4

CHECKPOINT_FORMATS = ("gptq", "gptq_v2")
# In our own state dicts alone.
GROUP_SIZE = "weight_group_size"
# In a saved folder that is not in compressed-tensors' format.
OWN = "tgemm_"

ORDER = (
    "Load a float checkpoint before convert(), and a quantised one after convert() has given the same layers its "
    "precision"
)

_INTEGERS = {4: INT4, 8: INT8}
# The nibble of an AWQ word that holds each of its columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_SAMPLE = 256  # rows
_FP4_GROUP_SIZES: dict[Element, int] = {MXFP4: 32, NVFP4: 16}
# Each row of the input gets a scale of its own at run time, or none, and the attention's are not the layer's.
UNUSED = {"input_scale", "input_global_scale", "input_zero_point", "input_scale_ub", "activation_scale"}
UNUSED |= {f"{part}_{name}" for part in ("q", "k", "v", "prob", "output") for name in ("scale", "zero_point")}


def with_own_names(tensors: Tensors) -> dict[str, Tensor]:
    """Less those that say nothing about the weight."""
    if f"{OWN}precision" in tensors:
        kept = {name for name in tensors if name.startswith(OWN) or name == "bias"} - {f"{OWN}precision"}
        return {name.removeprefix(OWN): tensors[name] for name in kept}
    if any("bitsandbytes" in name or name.endswith(("absmax", "quant_map")) for name in tensors):
        kind = "fp4" if any(name.endswith("bitsandbytes__fp4") for name in tensors) else "nf4"
        raise ValueError(
            f"tgemm: the weight is bitsandbytes' {kind}, whose values come from a table, which is not supported. "
            "Convert the float model to 'int4_weight' instead"
        )
    own = {name: tensor for name, tensor in tensors.items() if name not in UNUSED}
    if "weight_scale_inv" in own:
        if "weight_scale" in own:
            raise ValueError("tgemm: both weight_scale and weight_scale_inv are given, expected one")
        # In spite of its name, it multiplies the stored weight.
        own["weight_scale"] = own.pop("weight_scale_inv")
    return own


def as_own(precision: str, stored: Tensors) -> dict[str, Tensor]:
    """A state dict's tensors and the precision's name, under names that no other reader takes."""
    tensors = {name: x.view(torch.uint8) if x.dtype == E8M0 else x for name, x in stored.items()}
    tensors["precision"] = torch.tensor(list(precision.encode()), dtype=torch.uint8)
    return {OWN + name: tensor for name, tensor in tensors.items()}


def own_precision(tensors: Tensors) -> str | None:
    name = tensors.get(f"{OWN}precision")
    return None if name is None else bytes(name.tolist()).decode()


def element_of(tensors: Tensors, expected: Element = INT4) -> Element:
    """What the weight's elements are. `expected` decides where the tensors cannot."""
    if "qweight" in tensors:
        require(tensors, "qzeros", "scales")
        zeros, scales = _matrix(tensors, "qzeros", torch.int32), _matrix(tensors, "scales")
        return _integers_of(zeros.size(1), scales.size(1), "qzeros")
    name = "weight_packed" if "weight_packed" in tensors else "weight"
    require(tensors, name)
    values = _matrix(tensors, name)
    if name == "weight" and values.dtype in (torch.int8, E4M3):
        return FP8 if values.dtype == E4M3 else INT4 if expected is INT4 else INT8
    if name == "weight_packed" and values.dtype == torch.int32:
        if "weight_shape" in tensors:
            return _integers_of(values.size(1), _declared_shape(tensors)[1], name)
        return INT8 if expected is INT8 else INT4
    if values.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        advice = f". {ORDER}" if values.itemsize > 1 else ""
        raise ValueError(f"tgemm: {name} is {described(values)}, expected float8_e4m3fn, int8 or packed values{advice}")
    require(tensors, "weight_scale")
    scale = tensors["weight_scale"]
    if scale.dtype in (torch.uint8, E8M0, E4M3):
        return NVFP4 if scale.dtype == E4M3 else MXFP4
    if GROUP_SIZE not in tensors:
        raise ValueError(
            f"tgemm: {name} is packed in bytes and its scale is {scale.dtype}, which does not say what a nibble means. "
            "Expected e8m0 or e4m3 scales for fp4, or integers as int8 or in weight_packed's int32"
        )
    return INT4


def read_weight(
    tensors: Tensors, element: Element, group_size: int | None, likely_size: int | None, checkpoint_format: str | None
) -> Weight:
    """With `[N, G]` scales and zero points, in groups of a size that the op takes."""
    rest = {name: tensor.detach() for name, tensor in tensors.items()}
    if "qweight" in rest:
        weight = _read_gptq_or_awq(rest, element, checkpoint_format)
    elif element in _FP4_GROUP_SIZES:
        weight = _read_fp4(rest, element)
    else:
        weight = _read_compressed_tensors(rest, element)
    rows, inputs = len(weight.values), weight.values.size(1) * element.per_byte

    sizes = {"group_size": group_size, "its format": _FP4_GROUP_SIZES.get(element)}
    if GROUP_SIZE in rest and not (stored_size := rest.pop(GROUP_SIZE)).is_meta:
        sizes[GROUP_SIZE] = int(stored_size)
    order = _checked_order(rest.pop("input_order"), inputs) if "input_order" in rest else None
    group_of_input = rest.pop("g_idx" if "g_idx" in rest else "weight_g_idx", None)
    # compressed-tensors fills an unused one with -1.
    if group_of_input is not None and not (group_of_input == -1).all():
        order, sizes["g_idx"] = groups.order_by_group(group_of_input, inputs)
        if order is not None:
            weight = weight._replace(values=_columns(weight.values, order.to(weight.values.device), element))
    if rest:
        raise ValueError(f"tgemm: there are {sorted(rest)} beside the {element.name} weight, which would be ignored")

    assert weight.scale is not None
    if element is FP8 and rows > 1 and weight.scale.shape == (blocks(rows), blocks(inputs)) != (1, 1):
        weight, sizes["its blocks"] = weight._replace(scale=scale_of_each_row(weight.scale, rows)), SCALE_BLOCK
    return groups.in_groups(weight._replace(input_order=order), inputs, sizes, likely_size)


def _read_gptq_or_awq(rest: dict[str, Tensor], element: Element, checkpoint_format: str | None) -> Weight:
    words = _matrix(rest, "qweight", torch.int32)
    zeros, scales = rest.pop("qzeros"), rest.pop("scales")
    del rest["qweight"]
    outputs, bits = scales.size(1), 8 // element.per_byte
    if words.size(1) == outputs:
        values = offset_flipped(_bytes(words.t()), element)
        # Version 1 takes 1 from all of a word's zeros at once, so that a 0 borrows from its neighbour.
        readings = {"gptq": zeros + (0x11111111 if bits == 4 else 0x01010101), "gptq_v2": zeros}
        for version, packed in readings.items():
            readings[version] = _unpacked(offset_flipped(_bytes(packed), element), element)[:, :outputs].t()
        zero_point = readings[_gptq_version(values, readings, element, checkpoint_format)]
    elif 8 * words.size(1) == outputs and bits == 4:
        _check_even(len(words))
        values = offset_flipped(pack_nibbles(_awq_columns(words).t()), element)
        zero_point = _awq_columns(zeros).t().to(torch.int8) - 8
    else:
        raise ValueError(
            f"tgemm: qweight has shape {list(words.shape)} and scales {list(scales.shape)}, expected GPTQ's "
            f"[K/{32 // bits}, {outputs}] or 4-bit AWQ's [K, {outputs // 8}]"
        )
    return Weight(values, scales.t(), zero_point)


def _gptq_version(values: Tensor, zero_points: dict[str, Tensor], element: Element, label: str | None) -> str:
    """The one that the label names, unless the tensors show the other. Without a label they must show one."""
    if values.is_meta:
        return label or "gptq"
    shown = [version for version, zeros in zero_points.items() if not zeros.any()]  # it is symmetric
    # Weights average 0, and misread ones a level beside it. A level of 8 bits is lost in their own spread.
    if not shown and element is INT4 and len(values) >= 8 and values.size(1) >= 32:
        row_means = _unpacked(values[:_SAMPLE], element).float().mean(1)
        offsets = {version: row_means - zeros[:_SAMPLE].float().mean(1) for version, zeros in zero_points.items()}
        shown = [version for version, offset in offsets.items() if abs(offset.mean()) < 0.25 and offset.std() < 0.5]
    if label and shown not in ([], [label]):
        raise ValueError(
            f"tgemm: the checkpoint_format is {label!r}, but the zero points are those of the other version of GPTQ, "
            f"{shown[0]!r}"
        )
    if not (label or shown):
        raise ValueError(
            "tgemm: the tensors do not show which version of GPTQ they are. Load them with their config, or pass "
            "checkpoint_format, 'gptq' or 'gptq_v2', to Linear.from_quantized"
        )
    return label or shown[0]


def _awq_columns(words: Tensor) -> Tensor:
    return unpack_int4(_bytes(words), "uint4").view(len(words), -1, 8)[..., _AWQ_NIBBLES].flatten(1)


def _read_fp4(rest: dict[str, Tensor], element: Element) -> Weight:
    values = rest.pop("weight_packed" if "weight_packed" in rest else "weight").view(torch.uint8)
    if "weight_shape" in rest:
        _check_declared_shape(rest, len(values), 2 * values.size(1))
    scale = rest.pop("weight_scale")
    if element is MXFP4:
        return Weight(values, scale.view(E8M0))
    name = "weight_global_scale" if "weight_global_scale" in rest else "weight_scale_2"
    if name not in rest:
        raise ValueError("tgemm: the nvfp4 weight has no global scale, expected weight_global_scale or weight_scale_2")
    second = rest.pop(name)
    if not second.is_floating_point() or (second.numel() != 1 and second.shape != (len(values), 1)):
        raise ValueError(f"tgemm: {name} is {described(second)}, expected one float, or [{len(values)}, 1]")
    # compressed-tensors divides by its global scale, and ModelOpt multiplies.
    scale_2 = second.float().reciprocal() if name == "weight_global_scale" else second.float()
    return Weight(values, scale, scale_2=scale_2.reshape(-1, 1).expand(len(values), 1))


def _read_compressed_tensors(rest: dict[str, Tensor], element: Element) -> Weight:
    """Our own form is its unpacked one, but for two 4-bit values a byte."""
    require(rest, "weight_scale")
    values = rest.pop("weight_packed" if "weight_packed" in rest else "weight")
    if values.dtype == torch.int32:
        inputs = _declared_shape(rest)[1] if "weight_shape" in rest else 4 * values.size(1) * element.per_byte
        if element is INT4:
            _check_even(inputs)
        values = offset_flipped(_bytes(values)[:, : inputs // element.per_byte], element)
    elif values.dtype == torch.int8 and element is INT4:
        _check_even(values.size(1))
        if not fits_4_bits(values):
            raise ValueError("tgemm: weight is int8 with values outside -8 to 7, expected 4 bits. Use 'int8_weight'")
        values = pack_nibbles(values.view(torch.uint8) & 15)
    if "weight_shape" in rest:
        _check_declared_shape(rest, len(values), values.size(1) * element.per_byte)

    zero_point = rest.pop("weight_zero_point", None)
    if zero_point is not None and zero_point.dtype == torch.int32 and zero_point.dim() == 2 and element is not FP8:
        words = ceil_div(len(values), 4 * element.per_byte)
        if len(zero_point) != words:
            raise ValueError(f"tgemm: weight_zero_point is {described(zero_point)}, expected {words} packed rows")
        zero_point = _unpacked(offset_flipped(_bytes(zero_point.t()), element), element)[:, : len(values)].t()
    elif zero_point is not None and (zero_point.dtype != torch.int8 or element is FP8):
        if zero_point.float().any() or zero_point.dtype == torch.uint8:
            raise ValueError(
                f"tgemm: weight_zero_point is {described(zero_point)}, expected int8 or packed int32 for an integer "
                "weight, and zeros for fp8"
            )
        zero_point = None
    return Weight(values, rest.pop("weight_scale"), zero_point)


def fits_4_bits(values: Tensor) -> bool:
    return values.is_meta or not values.numel() or (int(values.min()) >= -8 and int(values.max()) <= 7)


def _bytes(words: Tensor) -> Tensor:
    """A word's lowest bits hold its lowest index, as a little-endian machine's first byte does."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), 4 * words.size(1))


def offset_flipped(octets: Tensor, element: Element) -> Tensor:
    """Flipping its top bit takes the offset from a value, or adds it."""
    return octets ^ 0x88 if element is INT4 else (octets ^ 0x80).view(torch.int8)


def _unpacked(values: Tensor, element: Element) -> Tensor:
    return unpack_int4(values, "int4") if element is INT4 else values


def _columns(values: Tensor, order: Tensor, element: Element) -> Tensor:
    if element.per_byte == 1:
        return values[:, order]
    return pack_nibbles(unpack_int4(values, "uint4")[:, order])


def _checked_order(order: Tensor, inputs: int) -> Tensor:
    indices = torch.arange(inputs, device=order.device)
    if order.dtype != torch.int64 or not (order.is_meta or order.sort().values.equal(indices)):
        raise ValueError(f"tgemm: input_order is {described(order)}, expected each int64 from 0 to {inputs - 1} once")
    return order


def _integers_of(words: int, values: int, name: str) -> Element:
    for bits, element in _INTEGERS.items():
        if words == ceil_div(values * bits, 32):
            return element
    raise ValueError(
        f"tgemm: {name} holds {values} values in {words} words, which is {32 * words / max(values, 1):.3g} bits each, "
        "expected 4 or 8"
    )


def _declared_shape(tensors: Tensors) -> list[int]:
    if tensors["weight_shape"].shape != (2,):
        raise ValueError(f"tgemm: weight_shape is {described(tensors['weight_shape'])}, expected two sizes")
    return [int(size) for size in tensors["weight_shape"].tolist()]


def _check_declared_shape(rest: dict[str, Tensor], rows: int, inputs: int) -> None:
    if _declared_shape(rest) != [rows, inputs]:
        raise ValueError(f"tgemm: weight_shape is {_declared_shape(rest)}, expected the weight's, [{rows}, {inputs}]")
    del rest["weight_shape"]


def _check_even(inputs: int) -> None:
    if inputs % 2:
        raise ValueError(f"tgemm: the weight has {inputs} inputs, expected an even number for 4 bits")


def require(tensors: Tensors, *names: str) -> None:
    if missing := [name for name in names if name not in tensors]:
        raise ValueError(
            f"tgemm: there are {sorted(tensors)}, expected {' and '.join(missing)} as well. A low-bit weight's tensors "
            "must come together, so load all of a checkpoint's files as one dictionary"
        )


def _matrix(tensors: Tensors, name: str, dtype: torch.dtype | None = None) -> Tensor:
    tensor = tensors[name]
    if tensor.dim() != 2 or dtype not in (None, tensor.dtype):
        raise ValueError(f"tgemm: {name} is {described(tensor)}, expected a matrix{f' of {dtype}' if dtype else ''}")
    return tensor
