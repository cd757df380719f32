"""8-bit weights and the shapes of their scales."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torch_gemm._ops import quantize

SCALE_BLOCK = 128
WEIGHT_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "fp8_block": torch.float8_e4m3fn}
GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}

_ELEMENTS_AT_ONCE = 1 << 18


def check_precision(precision: str | None) -> None:
    if precision not in (None, *WEIGHT_DTYPES):
        raise ValueError(f"tgemm: precision is {precision!r}, expected None, 'fp8', 'int8' or 'fp8_block'")


def blocks(size: int) -> int:
    return -(-size // SCALE_BLOCK)


def scale_shape(precision: str, rows: int, columns: int, gated: bool = False) -> tuple[int, int]:
    if precision != "fp8_block":
        return rows, 1
    # Where the gate ends inside a block, that block's rows have two different scales.
    return rows if gated and rows // 2 % SCALE_BLOCK else blocks(rows), blocks(columns)


def scale_of_each_row(block_scale: Tensor, rows: int) -> Tensor:
    """`[rows, blocks of K]`, from that shape or from one scale a 128x128 block."""
    return block_scale if len(block_scale) == rows else block_scale.repeat_interleave(SCALE_BLOCK, 0)[:rows]


def fit_scale(scale: Tensor, precision: str, weight_shape: tuple[int, ...], stored_shape: tuple[int, ...]) -> Tensor:
    """`scale` as float32 in `stored_shape`, giving every element of the weight the factor that it had."""
    rows, columns = weight_shape
    if not scale.is_floating_point():
        raise ValueError(f"tgemm: the weight's scale is {scale.dtype}, expected a floating-point type")
    given, scale = scale.shape, scale.detach().float()
    if scale.numel() == 1 or given == (rows,):
        scale = scale.reshape(-1, 1)
    elif given == (blocks(rows), blocks(columns)) and stored_shape[0] == rows:
        scale = scale_of_each_row(scale, rows)
    elif given == (rows, blocks(columns)) and stored_shape[0] != rows:
        scale = scale[::SCALE_BLOCK] if scale_of_each_row(scale[::SCALE_BLOCK], rows).equal(scale) else scale
    if scale.shape not in (stored_shape, (stored_shape[0], 1), (1, 1)):
        raise ValueError(
            f"tgemm: the scale of a {rows}x{columns} weight has shape {list(given)} and the layer is {precision!r}, "
            f"expected one element, [{rows}] or [{rows}, 1] for 'fp8' and 'int8', "
            f"or [{blocks(rows)}, {blocks(columns)}] for 'fp8_block'"
        )
    return scale.expand(stored_shape).contiguous()


def precision_of(weight: Tensor, scale: Tensor) -> str:
    if weight.dim() != 2 or weight.dtype not in WEIGHT_DTYPES.values():
        raise ValueError(
            f"tgemm: weight is {weight.dtype} of shape {list(weight.shape)}, expected a float8_e4m3fn or int8 matrix"
        )
    if weight.dtype == torch.int8:
        return "int8"
    return "fp8_block" if scale.dim() == 2 and scale.numel() > 1 and scale.shape != (len(weight), 1) else "fp8"


def quantize_weight(weight: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """Works on a few rows at a time, so that the temporaries stay far smaller than the layer."""
    rows, columns = weight.shape
    values = weight.new_empty(rows, columns, dtype=WEIGHT_DTYPES[precision])
    scale = weight.new_empty(scale_shape(precision, rows, columns), dtype=torch.float32)
    if weight.is_meta:
        return values, scale
    granularity, rows_per_scale = ("tile", SCALE_BLOCK) if precision == "fp8_block" else ("row", 1)
    step = SCALE_BLOCK * blocks(_ELEMENTS_AT_ONCE // max(columns, 1) + 1)
    chunks = zip(weight.detach().split(step), values.split(step), scale.split(step // rows_per_scale), strict=True)
    for source, chunk_values, chunk_scale in chunks:
        chunk_values[:], chunk_scale[:] = quantize(source.float(), values.dtype, granularity)
    return values, scale


def join_halves(gate: Mapping[str, Tensor], up: Mapping[str, Tensor], precision: str | None) -> dict[str, Tensor]:
    """The stored tensors of a gated layer, from those of its gate and its up layer."""
    halves = gate, up
    if "weight" not in gate or gate.keys() != up.keys() or (precision and "weight_scale" not in gate):
        raise ValueError(
            f"tgemm: gate has {sorted(gate)} and up has {sorted(up)}, expected all the tensors of both at once, for "
            f"precision {precision!r}"
        )
    weights = [f"{half['weight'].dtype} of shape {list(half['weight'].shape)}" for half in halves]
    if weights[0] != weights[1]:
        raise ValueError(f"tgemm: the gate's weight is {weights[0]} and up's is {weights[1]}, expected the same")
    joined = {name: torch.cat([half[name] for half in halves]) for name in gate.keys() - {"weight_scale"}}
    if precision is not None:
        shape = gate["weight"].shape
        rows, columns = scale_shape(precision, 2 * shape[0], shape[1], gated=True)
        joined["weight_scale"] = torch.cat(
            [fit_scale(half["weight_scale"], precision, shape, (rows // 2, columns)) for half in halves]
        )
    return joined
