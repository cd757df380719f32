"""The ops on DTensors.

Each dimension of the mesh splits one axis of the product, or none. A table of placements cannot say that sums
are reduced in the middle of an op, so these rules run the local calls and the collectives themselves.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_gemm.formats.eight_bit import scale_of_each_row
from torch_gemm.ops.calls import GATED, SCALE_BLOCK
from torch_gemm.ops.packing import FP12_PACK
from torch_gemm.ops.shards import from_shard, local_shard

ops = torch.ops.tgemm

# An axis is a dimension of the result, counted from its end, or the one that is summed.
M, N, K = -2, -1, 0
Axes = Sequence[int | None]

_OF_A_LOW_BIT_WEIGHT = ("scale_b", "zero_b", "scale_b2")
_PRODUCT_OPTIONS = ("b_format", "scale_block", "split_k", "split_k_mode", "fast_accum", "batch_invariant", "plan")
_LONGEST_INT32_SUM = 2**31 // 255**2
# Stands for a row's largest magnitude. A whole 16 bytes keep the quantised rows aligned.
_MAGNITUDE_COLUMNS = 16


def run_on_shards(op: Any, args: Any, kwargs: Any) -> Any:
    if op is ops._gemm_results.default:
        raise RuntimeError("tgemm: the epilogue returns a tuple or a reduction, expected plain tensors, not DTensors")
    named = zip(op._schema.arguments, args, strict=False)
    arguments = {parameter.name: value for parameter, value in named} | kwargs
    arguments.pop("autocast", None)  # it has had its effect
    # On the whole shapes, so that a bad call gets the usual message on every rank.
    whole = op(**{name: _meta(value) for name, value in arguments.items()})
    rule: Any = {ops.gemm: _gemm, ops.gemm_quant: _gemm_quant, ops.quantize: _quantize}[op.overloadpacket]
    with torch.no_grad():
        return rule(whole, **{name: value for name, value in arguments.items() if value is not None})


def splits_at_blocks(size: int, shards: int, block: int = SCALE_BLOCK) -> bool:
    """Whether the shards of a dimension and those of its block scales cover the same elements."""
    return shards == 1 or (size // -shards) % block == 0


def _meta(value: Any) -> Any:
    if isinstance(value, list):
        return [_meta(each) for each in value]
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value


def _sharded_dim(tensor: DTensor, placement: Placement) -> int | None:
    """Counted from the end."""
    return placement.dim % tensor.dim() - tensor.dim() if type(placement) is Shard else None


def _gemm(whole: Tensor, **arguments: Any) -> DTensor:
    of_epilogue = [("a tensor of the epilogue", tensor) for tensor in arguments.get("epilogue_args", ())]
    for name, value in (*arguments.items(), *of_epilogue):
        if isinstance(value, Tensor) and not isinstance(value, DTensor) and (value.numel() != 1 or name in ("a", "b")):
            raise RuntimeError(f"tgemm: {name} is a plain tensor among DTensors, expected a DTensor")
    product = _Product(arguments)
    axes, gated = product.axes, arguments.get("activation") in GATED.values()
    gated |= "epilogue" in arguments and whole.shape[-1:] != arguments["b"].shape[-1:]
    # The epilogue needs whole sums, and a gate needs its partner from the other half of the columns.
    final_axes = [None if axis == K or (axis == N and gated) else axis for axis in axes]
    if final_axes == axes:
        local = ops.gemm(**product.local(arguments, axes), out_dtype=whole.dtype)
    else:
        early = {"a", "b", "zero_a", *product.block_scales, *_PRODUCT_OPTIONS}
        early.update(_OF_A_LOW_BIT_WEIGHT if product.low_bit else ())
        first = {name: value for name, value in arguments.items() if name in early}
        rest = {name: value for name, value in arguments.items() if name not in early}
        a, b = arguments["a"], arguments["b"]
        whole_numbers = not a.is_floating_point() and not product.block_scales
        scales = rest.keys() & {"scale_a", "scale_b"}
        # The ranks' scaled sums of bytes could pass int32 together, so each is scaled first.
        if whole_numbers and scales and "zero_a" not in first and a.size(-1) > _LONGEST_INT32_SUM:
            first, whole_numbers = first | {name: rest.pop(name) for name in scales}, False
        accumulator = torch.int32 if whole_numbers else torch.float64 if a.dtype == torch.float64 else torch.float32
        partial_sums = ops.gemm(**product.local(first, axes), out_dtype=accumulator)
        sums = from_shard(partial_sums, a, _result_placements(axes, whole), (*whole.shape[:-1], b.size(-1)))
        summed = local_shard(sums, _result_placements(final_axes, whole))
        local = ops.reduce(summed[None], **product.local(rest, final_axes), out_dtype=whole.dtype)
    return from_shard(local, arguments["a"], _result_placements(final_axes, whole), whole.shape)


def _result_placements(axes: Axes, result: Tensor) -> list[Placement]:
    return [Replicate() if axis is None else Partial() if axis == K else Shard(result.dim() + axis) for axis in axes]


class _Product:
    """Which axis each dimension of the mesh splits, and what that means for each argument."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.a, self.b = a, b = arguments["a"], arguments["b"]
        self.mesh = a.device_mesh
        self.axes: list[int | None] = [None] * self.mesh.ndim
        self.block_scales: set[str] = set()
        self.low_bit = a.is_floating_point() and (b.element_size() < a.element_size() or "b_format" in arguments)
        if min(a.dim(), b.dim()) < 2 or any(arguments.get(name) for name in ("a_format", "out_format", "interleave")):
            return
        scale_a, scale_b = (arguments.get(name, torch.empty(0)) for name in ("scale_a", "scale_b"))
        if scale_a.dim() >= 2 and scale_a.size(-1) > 1:
            self.block_scales.add("scale_a")
        if scale_b.dim() >= 2 and (scale_b.size(-2) > 1 or scale_b.size(-1) not in (1, b.size(-1))):
            self.block_scales.add("scale_b")
        # b is the weight, which should stay where it is.
        self.axes = [
            self._axis_of("b", b, of_b) if self._axis_of("b", b, of_b) is not None else self._axis_of("a", a, of_a)
            for of_a, of_b in zip(a.placements, b.placements, strict=True)
        ]
        # A shard of K ends neither inside a block or group of scales nor inside a pack.
        pack = {None: 1, "fp12": FP12_PACK}.get(arguments.get("b_format"), 2)
        block = arguments.get("scale_block", 1) if self.block_scales else pack
        if "scale_a" in self.block_scales:
            block = max(block, SCALE_BLOCK)
        if not self._splits_at_blocks(K, a.size(-1), block):
            warnings.warn(
                f"tgemm: K is {a.size(-1)}, and its shards end inside a block of scales or a pack, so "
                f"each call gathers the operands. Shards of a multiple of {block} avoid that",
                stacklevel=1,
            )
            self.axes = [None if axis == K else axis for axis in self.axes]

    def local(self, arguments: dict[str, Any], axes: Axes) -> dict[str, Any]:
        # The op sums the local columns of b itself.
        local = {name: value for name, value in arguments.items() if name not in ("b_sums", "out_dtype")}
        if "epilogue_args" in local:
            local["epilogue_args"] = [self._local("c", tensor, axes) for tensor in local["epilogue_args"]]
        return {name: self._local(name, value, axes) for name, value in local.items()}

    def _local(self, name: str, value: Any, axes: Axes) -> Any:
        if not isinstance(value, DTensor):
            return value
        in_tiles = name in ("scale_b", "zero_b") and value.dim() >= 2 and "scale_b" in self.block_scales
        columns = self.b.size(-1)
        if in_tiles and value.size(-1) != columns and value.numel() > 1 and not self._splits_at_blocks(N, columns):
            value = self._scale_of_each_column(value)
        dims = [self._dim_of(name, value, axis) for axis in axes]
        return local_shard(value, [Replicate() if dim is None else Shard(value.dim() + dim) for dim in dims])

    def _splits_at_blocks(self, axis: int, size: int, block: int = SCALE_BLOCK) -> bool:
        for shards in (self.mesh.size(i) for i, split in enumerate(self.axes) if split == axis):
            if not splits_at_blocks(size, shards, block):
                return False
            size = -(size // -shards)
        return True

    def _scale_of_each_column(self, scale: DTensor) -> DTensor:
        everywhere = [Replicate()] * self.mesh.ndim
        columns = scale_of_each_row(local_shard(scale, everywhere).movedim(-1, 0), self.b.size(-1)).movedim(0, -1)
        return DTensor.from_local(columns, self.mesh, everywhere)

    def _axis_of(self, name: str, operand: DTensor, placement: Placement) -> int | None:
        dim = _sharded_dim(operand, placement)
        if dim is None or operand.size(dim) == 1:
            return None
        return K if dim == (-1 if name == "a" else -2) else dim

    @staticmethod
    def _dim_of(name: str, tensor: Tensor, axis: int | None) -> int | None:
        """The argument's dimension along the axis, unless it broadcasts there."""
        if name in ("a", "scale_a", "zero_a"):
            dims = {M: -1, N: None, K: None} if tensor.dim() == 1 else {N: None, K: -1}
        else:
            dims = {M: None, K: -2} if name in ("b", *_OF_A_LOW_BIT_WEIGHT) else {K: None}
        dim = None if axis is None else dims.get(axis, axis)
        return dim if dim is not None and -dim <= tensor.dim() and tensor.size(dim) != 1 else None


def _gemm_quant(whole: tuple[Tensor, Tensor], **arguments: Any) -> tuple[DTensor, DTensor]:
    values, _ = whole
    return _quantize(whole, _gemm(values.float(), **arguments), values.dtype, "block")


def _quantize(
    whole: tuple[Tensor, Tensor], x: DTensor, dtype: torch.dtype, granularity: str = "row"
) -> tuple[DTensor, DTensor]:
    """Gives the same bits as on the whole tensor."""
    placements: list[Placement] = []
    length = x.size(-1)
    for shards, placement in zip(x.device_mesh.shape, x.placements, strict=True):
        dim = _sharded_dim(x, placement)
        stays = dim is not None and granularity in ("row", "block") and x.size(dim) >= shards
        if stays and dim == -1:
            stays = granularity == "row" or (splits_at_blocks(length, shards) and length > SCALE_BLOCK * (shards - 1))
            length = -(length // -shards) if stays else length
        placements.append(placement if stays else Replicate())
    local = local_shard(x, placements)

    cuts_rows = [granularity == "row" and _sharded_dim(x, placement) == -1 for placement in placements]
    scale_placements = [Replicate() if cut else placement for cut, placement in zip(cuts_rows, placements, strict=True)]
    if any(cuts_rows):
        partial = [Partial("max") if cut else placement for cut, placement in zip(cuts_rows, placements, strict=True)]
        # A collective's maximum may lose NaN. Infinity keeps the scale from being finite just as well.
        largest = torch.nn.functional.pad(local.abs(), (0, 1)).amax(-1, keepdim=True).nan_to_num(torch.inf, torch.inf)
        largest = local_shard(from_shard(largest, x, partial, whole[1].shape), scale_placements)
        extended = torch.cat([local, largest.expand(*local.shape[:-1], _MAGNITUDE_COLUMNS)], -1)
        values, scale = ops.quantize(extended, dtype)
        values = values[..., :-_MAGNITUDE_COLUMNS]
    else:
        values, scale = ops.quantize(local, dtype, granularity)
    return from_shard(values, x, placements, whole[0].shape), from_shard(scale, x, scale_placements, whole[1].shape)
