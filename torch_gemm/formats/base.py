"""What every weight format can do, as the format of a weight that is not quantised does it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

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

    def half(self, second: int) -> "Weight":
        """The gate's rows of a gated layer's weight, or else the up layer's."""
        return self.map(lambda tensor: tensor.chunk(2)[second] if tensor.dim() == 2 else tensor)


class Quantized(NamedTuple):
    """What the first layer of an MLP hands to the second: 8-bit `values` that stand for `values * scale` in `dtype`.

    If the second is calibrated they count in units of its `channel_scale`, and may have no `scale`.
    """

    values: Tensor
    scale: Tensor | None
    dtype: torch.dtype


@dataclass(frozen=True)
class Format:
    """How to quantise, load, shard and call a weight. It holds no tensors: those are the layer's."""

    precision: str | None

    # Whether a layer can hand its result to the next as `Quantized`, and whether that waits for `calibrate`.
    feeds: ClassVar[bool] = False
    calibrates: ClassVar[bool] = False

    @property
    def b_format(self) -> str | None:
        return None

    @property
    def granularity(self) -> str | None:
        """What shares a scale in the input, if that is quantised."""
        return None

    def rows_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What inputs of `dtype` are cast to, before any quantising."""
        return torch.float32 if self.granularity and dtype == torch.float64 else dtype

    # Quantising

    def checked_group_size(self, group_size: int | None) -> int | None:
        """The caller's, or else the default."""
        if group_size is not None:
            raise ValueError(f"tgemm: group_size is {group_size!r}, expected None for precision {self.precision!r}")
        return None

    def obstacle(self, inputs: int) -> str | None:
        """Why a layer of this many inputs cannot have the format."""
        return None

    def quantize(self, weight: Tensor, group_size: int | None) -> Weight:
        return Weight(weight)

    def dequantize(self, weight: Weight) -> Tensor:
        """As a new float32 `[N, K]`."""
        return weight.values.detach().to(torch.float32, copy=True)

    def inputs_of(self, weight: Weight) -> int:
        return weight.values.size(-1)

    # Loading. Each raises ValueError for what it cannot keep the values of.

    def read(self, tensors: Tensors, group_size: int | None, checkpoint_format: str | None) -> Weight:
        """From all of a layer's tensors but its bias."""
        raise ValueError(f"tgemm: the tensors are {sorted(tensors)}, expected a quantised weight")

    def fit(self, weight: Weight, dtype: torch.dtype, gated: bool) -> Weight:
        """The same values as a layer of `dtype` stores them."""
        return weight

    def load(self, tensors: Tensors, stored: Weight, dtype: torch.dtype) -> dict[str, Tensor]:
        """What `load_state_dict` should write into a layer that holds `stored`."""
        return dict(tensors)

    def join(self, gate: Tensors, up: Tensors, group_size: int | None) -> dict[str, Tensor]:
        """The stored tensors of a gated layer, from those of its gate and its up layer."""
        check_halves(gate, up, {"weight"}, self.precision)
        return {name: _concatenated(gate[name], up[name]) for name in gate}

    def with_aligned_rows(self, values: Tensor) -> Tensor:
        """`values` itself, or a copy that the kernels read faster."""
        return values

    def with_adjoining_outputs(self, zero_point: Tensor, outputs: int) -> Tensor:
        """The same for a weight's zero points."""
        return zero_point

    def laid_out_as_experts(self, stack: Weight) -> Weight:
        """The same for all tensors of a stack."""
        return stack

    # Sharding

    def for_column_shards(self, weight: Weight, outputs: int, shards: int) -> Weight:
        """With matrices whose rows can all be cut into `shards` alike."""
        return weight

    def scale_block(self, weight: Weight) -> int:
        """How many inputs share a scale, so that a shard of K must end on a multiple. 0 if all do."""
        return 0

    # Calling

    def arguments(self, x: Any, weight: Weight) -> dict[str, Any]:
        """`gemm`'s, for `x @ weight.t()`. `x` is contiguous, or `Quantized` if the format `feeds`."""
        return {"a": x, "b": weight.values.t()}

    def feed(self, arguments: dict[str, Any], channel_scale: Tensor | None) -> Quantized:
        """That call's result, for a layer with this `channel_scale`."""
        raise NotImplementedError


def result_dtype(x: Tensor) -> torch.dtype:
    """That of `torch.nn.Linear`."""
    device = x.device.type
    autocast = x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else x.dtype


def is_wide_float(tensor: Tensor) -> bool:
    """Of 16 bits or more, as a weight is before it is quantised."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def refuse_casts(given: Tensors, stored: Tensors) -> None:
    """Loading would cast the values and leave their scale behind, or take the scale and leave the values."""
    for name, tensor in stored.items():
        other = given.get(name)
        if isinstance(other, Tensor) and other.dtype != tensor.dtype and 1 in (other.itemsize, tensor.itemsize):
            raise ValueError(
                f"tgemm: {name} is {other.dtype} in the checkpoint and {tensor.dtype} in the model. {ORDER}"
            )
    low_bit = [name for name in ("qweight", "weight_packed") if name in given and name not in stored]
    if low_bit and "weight" in stored:
        raise ValueError(f"tgemm: the checkpoint has {low_bit[0]}, and the model has no low-bit weight there. {ORDER}")


ORDER = (
    "Load a float checkpoint before convert(), and a quantised one after convert() has given the same layers its "
    "precision"
)


def _concatenated(gate: Tensor, up: Tensor) -> Tensor:
    """As bytes where it can, since `cat` lacks some 8-bit floats on some devices."""
    if gate.itemsize == 1 and gate.dtype == up.dtype:
        return torch.cat([gate.view(torch.uint8), up.view(torch.uint8)]).view(gate.dtype)
    return torch.cat([gate, up])


def check_halves(gate: Tensors, up: Tensors, needed: set[str], precision: str | None) -> None:
    if gate.keys() != up.keys() or not needed <= gate.keys():
        raise ValueError(
            f"tgemm: gate has {sorted(gate)} and up has {sorted(up)}, expected all the tensors of both at once, for "
            f"precision {precision!r}"
        )
    if described(gate["weight"]) != described(up["weight"]):
        raise ValueError(
            f"tgemm: the gate's weight is {described(gate['weight'])} and up's is {described(up['weight'])}, "
            "expected the same"
        )


def described(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)
