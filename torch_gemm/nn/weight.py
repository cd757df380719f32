"""The parameter that holds a quantised weight. To all code but the layer's own, it is the float weight."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.nn import Parameter
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_gemm.checkpoints.state_dicts import form_of
from torch_gemm.formats import FLOATS, FORMATS
from torch_gemm.formats.base import Format, Weight
from torch_gemm.formats.stacks import expert_of
from torch_gemm.nn.functional import operands
from torch_gemm.ops.calls import gemm
from torch_gemm.ops.dtensors import is_dtensor

aten = torch.ops.aten

# The attributes for a `Weight`'s tensors. Pickles and exported programs hold these names.
_FIELDS = ("codes", "scale", "zero_point", "scale_2", "channel_scale", "input_order")
_READ_ONLY = "tgemm: a quantised weight is read-only. Change it, or merge an adapter into it, before convert()"


class QuantizedWeight(Tensor):
    """It has the float weight's shape and type, and whatever reads it gets the dequantised values.

    Its views and its copies on other devices are of this class too, and read-only. Any other copy is a plain tensor.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    scale_2: Tensor | None
    channel_scale: Tensor | None
    input_order: Tensor | None
    group_size: int | None
    precision: str
    compute_dtype: torch.dtype  # a view may reinterpret it
    # Whether it shows the whole weight as [..., K, N] or as [..., N, K]. None for any other view.
    transposed: bool | None

    def __new__(cls, weight: Tensor, requires_grad: bool = False, **_: Any) -> Any:
        """Other libraries rebuild a parameter as `type(parameter)(value, requires_grad=...)`."""
        if not isinstance(weight, QuantizedWeight):
            raise RuntimeError("tgemm: a quantised weight cannot be set from one tensor. Use load_state_dict")
        return Parameter(weight, requires_grad)

    @staticmethod
    def of(format: Format, stored: Weight, dtype: torch.dtype, transposed: bool = False) -> "QuantizedWeight":
        shape = _shape_of(format, stored)
        strides = make_contiguous_strides_for(shape)
        geometry = (_swapped(shape), _swapped(strides), 0) if transposed else (shape, strides, 0)
        return _wrap(stored, str(format.precision), dtype, dtype, *geometry)

    @property
    def stored(self) -> Weight:
        return Weight(
            self.codes, self.scale, self.zero_point, self.scale_2, self.channel_scale, self.input_order, self.group_size
        )

    def holding(self, stored: Weight) -> "QuantizedWeight":
        """The same view of other tensors."""
        return _wrap(stored, self.precision, self.compute_dtype, self.dtype, *_geometry_of(self))

    def dequantized(self) -> Tensor:
        whole = dequantize(FORMATS[self.precision], self.stored, self.compute_dtype)
        return whole.flatten().view(self.dtype).as_strided(*_geometry_of(self))

    # `.data = other` is how modules and other libraries move a parameter.
    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, QuantizedWeight) or not isinstance(self, Parameter):
            raise RuntimeError(_READ_ONLY)
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        vars(self).update({name: getattr(other, name) for name in QuantizedWeight.__annotations__})

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> Tensor:
        """A part is copied, as its caller may want an address: `distribute_tensor` hands it to a collective."""
        return Tensor.contiguous(self.clone() if self.transposed is None else self, memory_format=memory_format)

    def tolist(self) -> list[Any]:
        return self.dequantized().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantized().numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.precision}, {list(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.holding(self.stored.map(lambda tensor: copy.deepcopy(tensor, memo)))
        return Parameter(twin, self.requires_grad) if isinstance(self, Parameter) else twin

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in _FIELDS if getattr(self, name) is not None]
        return names, (self.group_size, self.precision, self.compute_dtype, self.dtype, *_geometry_of(self))

    @staticmethod
    def __tensor_unflatten__(tensors: Any, context: tuple[Any, ...], size: Any, stride: Any) -> "QuantizedWeight":
        group_size, *kind, own_size, own_stride, offset = context
        stored = Weight._make([*map(tensors.get, _FIELDS), group_size])
        return _wrap(stored, *kind, size or own_size, stride or own_stride, offset)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """That it exists keeps PyTorch's transformer layers off their fused path, which would read every weight."""
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Under inference mode, composite ops arrive whole.
        for handler in filter(None, (_HANDLERS.get(op, _view if op.is_view else None), type(op).decompose)):
            if (result := handler(op, *args, **kwargs)) is not NotImplemented:
                return result
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in op._schema.arguments if each.is_write]
        # Collectives write to their first argument without saying so in their schema.
        if any(isinstance(each, cls) for each in tree_leaves([written, args[: op._opname.endswith("_")]])):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs))
        return op(*args, **kwargs)


torch.serialization.add_safe_globals([QuantizedWeight])


def unpacked(weight: Tensor, transposed: bool) -> tuple[Format, Weight]:
    """A layer's parameter as `functional` takes it."""
    if type(weight) is QuantizedWeight and weight.transposed is transposed:
        return FORMATS[weight.precision], weight.stored
    if weight.itemsize == 1:
        raise RuntimeError(f"tgemm: the weight is plain {weight.dtype}, without its scales. Use load_state_dict")
    return FLOATS, Weight(weight.transpose(-1, -2) if transposed else weight)


def dequantize(format: Format, stored: Weight, dtype: torch.dtype) -> Tensor:
    """A new `[N, K]`, or `[E, N, K]` for a stack. The shards of a weight are gathered."""
    if is_dtensor(stored.values):
        from torch_gemm.ops.shards import gathered  # it imports DTensor

        stored = stored.map(lambda x: gathered(x).flatten(0, -2) if is_dtensor(x) and x.dim() > 1 else x)
    if stored.values.dim() == 2:
        return format.dequantize(stored).to(dtype)
    return torch.stack([format.dequantize(expert_of(stored, i)).to(dtype) for i in range(stored.values.size(0))])


def _shape_of(format: Format, stored: Weight) -> tuple[int, ...]:
    leading = stored.values.shape[:-1]
    return *((math.prod(leading),) if is_dtensor(stored.values) else leading), format.inputs_of(stored)


def _swapped(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return *sizes[:-2], sizes[-1], sizes[-2]


def _geometry_of(tensor: Tensor) -> tuple[Any, Any, Any]:
    with torch._C.DisableTorchFunctionSubclass():
        return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _wrap(stored: Weight, precision: str, compute_dtype: torch.dtype, *view: Any) -> QuantizedWeight:
    """`view` is a type, sizes, strides and an offset into the contiguous weight."""
    (dtype, size, stride, offset), values = view, stored.values
    with torch.inference_mode(False):  # a view of a parameter shares its version counter, which needs one
        weight = Tensor._make_wrapper_subclass(QuantizedWeight, size, stride, offset, dtype=dtype, device=values.device)
    shape = _shape_of(FORMATS[precision], stored)
    strides = make_contiguous_strides_for(shape)
    wholes = [(shape, strides), (_swapped(shape), _swapped(strides))]  # no dict, as these may be symbolic
    is_whole = dtype == compute_dtype and all(type(each) is int for each in (*size, *stride))
    vars(weight).update(zip((*_FIELDS, "group_size"), stored, strict=True))
    weight.precision, weight.compute_dtype = precision, compute_dtype
    own = tuple(size), tuple(stride)
    weight.transposed = own != wholes[0] if is_whole and own in wholes else None
    return weight


def _view(op: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
    """The op on a meta tensor gives the view's geometry."""
    if op._can_decompose() or any(isinstance(each, (Tensor, torch.SymInt)) for each in tree_leaves((args, kwargs))):
        return NotImplemented
    with _disable_current_modes():
        size = math.prod(_shape_of(FORMATS[weight.precision], weight.stored))
        whole = torch.empty(size, dtype=weight.compute_dtype, device="meta").view(weight.dtype)
        views = op(whole.as_strided(*_geometry_of(weight)), *args, **kwargs)
    kind = weight.stored, weight.precision, weight.compute_dtype
    return tree_map_only(Tensor, lambda view: _wrap(*kind, view.dtype, *_geometry_of(view)), views)


def _move(op: Any, weight: Any, *args: Any, **options: Any) -> Any:
    """To another device or to pinned memory."""
    moves = op is not aten._to_copy.default or options.get("device", weight.device) != weight.device
    if not moves or options.pop("dtype", weight.dtype) != weight.dtype:
        return NotImplemented
    stored = weight.stored.map(lambda tensor: op(tensor, *args, **options))
    return weight.holding(FORMATS[weight.precision].laid_out(stored, gated=False))


def _copy(op: Any, weight: Any, source: Any, *options: Any) -> Any:
    kinds = [
        isinstance(each, QuantizedWeight)
        and each.transposed is not None
        and (each.precision, each.transposed, form_of(each.stored))
        for each in (weight, source)
    ]
    if not kinds[0] or kinds[0] != kinds[1]:
        return NotImplemented
    for target, given in zip(weight.stored.by_name().values(), source.stored.by_name().values(), strict=True):
        op(target, given, *options)
    return weight


def _on_each_tensor(op: Any, weight: Any, *args: Any) -> Any:
    return [op(tensor, *args) for tensor in weight.stored.by_name().values()][0]  # noqa: RUF015


def _multiply(op: Any, *tensors: Any, **factors: Any) -> Any:
    """A parent's own product with a weight, such as `F.linear`'s, reads the stored bytes if its input has 16 bits."""
    *addend, left, right = tensors
    weight, x = (right, left) if isinstance(right, QuantizedWeight) else (left, right.t())
    is_plain = not factors and not any(isinstance(each, QuantizedWeight) for each in (x, *addend))
    if not (is_plain and isinstance(weight, QuantizedWeight) and weight.transposed is (weight is right)):
        return NotImplemented
    stored = weight.stored
    if x.dtype != weight.dtype or x.itemsize != 2 or stored.channel_scale is not None or is_dtensor(stored.values):
        return NotImplemented
    x = x if stored.input_order is None else x.index_select(1, stored.input_order)
    arguments = operands(FORMATS[weight.precision], stored)
    if weight is left:
        return NotImplemented if addend else gemm(x, **arguments).t().contiguous()
    return gemm(x, **arguments, **{"bias" if each.shape == weight.shape[1:] else "c": each for each in addend})


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _move,
    aten._pin_memory.default: _move,
    aten.copy_.default: _copy,
    aten.is_pinned.default: _on_each_tensor,
    aten.record_stream.default: _on_each_tensor,
    aten.mm.default: _multiply,
    aten.addmm.default: _multiply,
}
