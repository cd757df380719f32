"""What every weight format can do, as the format of a weight that is not quantised does it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]

# A state dict's names for the tensors of a `Weight`, in its order.
STORED_NAMES = ("weight", "weight_scale", "weight_zero_point", "weight_scale_2", "channel_scale", "input_order")


class Weight(NamedTuple):
    """`(values - zero_point) * scale * scale_2 / channel_scale`, whose column k meets input `input_order[k]`.

    A matrix has a row for each output, and a vector an element for each input.
    """

    values: Tensor
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    scale_2: Tensor | None = None
    channel_scale: Tensor | None = None
    input_order: Tensor | None = None
    # For a low-bit weight: how many inputs share a scale, or 0 for all.
    group_size: int | None = None

    def by_name(self) -> dict[str, Tensor]:
        named = zip(STORED_NAMES, self[:-1], strict=True)
        return {name: tensor for name, tensor in named if tensor is not None}

    def map(self, function: Callable[[Any], Tensor]) -> "Weight":
        tensors: list[Any] = [None if tensor is None else function(tensor) for tensor in self[:-1]]
        return Weight(*tensors)._replace(group_size=self.group_size)

    def half(self, second: bool) -> "Weight":
        """The gate's rows of a gated layer's weight, or else the up layer's."""
        return self.map(lambda tensor: tensor.chunk(2)[int(second)] if tensor.dim() == 2 else tensor)


class Quantized(NamedTuple):
    """What the first layer of an MLP hands to the second: 8-bit `values` that stand for `values * scale` in `dtype`.

    If the second is calibrated they count in units of its `channel_scale`, may have no `scale`, and few rows stay in
    16 bits.
    """

    values: Tensor
    scale: Tensor | None
    dtype: torch.dtype


class Format:
    """How to quantise, join, lay out and shard a weight. It holds no tensors."""

    # Whether a layer can hand its result to the next as `Quantized`, and whether that waits for `calibrate`.
    feeds = calibrates = False
    # The op's name for the packing of the values.
    b_format: str | None = None
    # If inputs are quantised: what shares a scale in them, and their type.
    granularity: str | None = None
    input_type = torch.float8_e4m3fn

    def __init__(self, precision: str | None) -> None:
        self.precision = precision

    def rows_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What inputs of `dtype` are cast to, before any quantising."""
        return torch.float32 if self.granularity and dtype == torch.float64 else dtype

    def checked_group_size(self, group_size: int | None) -> int | None:
        """The caller's, or else the default."""
        if group_size is not None:
            raise ValueError(f"tgemm: group_size is {group_size!r}, expected None for precision {self.precision!r}")
        return None

    def obstacle(self, inputs: int) -> str | None:
        """Why a layer of this many inputs cannot have the format."""
        return None

    def check_floats(self, weight: Tensor) -> None:
        """Raises what `quantize` would for these values."""

    def quantize(self, weight: Tensor, group_size: int | None) -> Weight:
        return Weight(weight)

    def dequantize(self, weight: Weight) -> Tensor:
        """As a new float32 `[N, K]`."""
        return weight.values.detach().to(torch.float32, copy=True)

    def inputs_of(self, weight: Weight) -> int:
        return weight.values.size(-1)

    def check_inputs(self, x: Tensor, weight: Weight) -> None:
        """The op cannot: it sees whole packs of a weight, and the input only once that is reordered."""
        if weight.group_size is not None and (x.ndim == 0 or x.shape[-1] != self.inputs_of(weight)):
            raise RuntimeError(f"tgemm: the input has shape {list(x.shape)}, expected {self.inputs_of(weight)} columns")

    def scale_block(self, weight: Weight) -> int:
        """How many inputs share a scale, so that a shard of K must end on a multiple. 0 if all do."""
        return 0

    def fit(self, weight: Weight, dtype: torch.dtype, gated: bool) -> Weight:
        """The same values, with scales of the type and shape that a layer of `dtype` stores."""
        return weight

    def join(self, gate: Weight, up: Weight) -> Weight:
        """The gate's rows and then the up layer's. It raises `ValueError` unless one weight can hold both."""
        if described(gate.values) != described(up.values):
            raise ValueError(
                f"tgemm: the gate's weight is {described(gate.values)} and up's is {described(up.values)}, "
                "expected the same"
            )
        by_row: list[Any] = [
            first if first is None else _concatenated(first, second)
            for first, second in zip(gate[:4], up[:4], strict=True)
        ]
        return Weight(*by_row)._replace(input_order=gate.input_order, group_size=gate.group_size)

    def laid_out(self, weight: Weight, gated: bool) -> Weight:
        """With the strides that the kernels read fastest. The weight may be a stack of experts'."""
        return weight.map(Tensor.contiguous)

    def for_column_shards(self, weight: Weight, outputs: int, shards: int) -> Weight:
        """With matrices whose rows can all be cut into `shards` alike."""
        return weight


def result_dtype(x: Tensor) -> torch.dtype:
    """That of `torch.nn.Linear`."""
    if not torch._C._is_any_autocast_enabled():  # far quicker than a device's name
        return x.dtype
    device = x.device.type
    autocast = x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else x.dtype


def is_wide_float(tensor: Tensor) -> bool:
    """Of 16 bits or more, as a weight is before it is quantised."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def _concatenated(gate: Any, up: Any) -> Tensor:
    """As bytes where it can, since `cat` lacks some 8-bit floats on some devices."""
    if gate.itemsize == 1 and gate.dtype == up.dtype:
        return torch.cat([gate.view(torch.uint8), up.view(torch.uint8)]).view(gate.dtype)
    return torch.cat([gate, up])


def described(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)
