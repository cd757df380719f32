"""The ops, typed and documented. docs/operators.md is the full reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_gemm.epilogues.tracing import EpilogueLike, arguments_and_layout, epilogue_arguments

Arguments = dict[str, Any]

# How many values along K or N share a scale of 8-bit operands.
SCALE_BLOCK = 128

_PLAIN, _GATED = torch.ops.tgemm._activations()
# Each gated activation, by what it applies to the gate.
GATED: dict[str, str] = {plain: gated for plain, gated in zip(_PLAIN, _GATED, strict=True) if gated}
ACTIVATIONS: tuple[str, ...] = (*_PLAIN, *GATED.values())


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    zero_a: Tensor | None = None,
    b_sums: Tensor | None = None,
    out_scale: Tensor | None = None,
    out_zero: Tensor | None = None,
    zero_b: Tensor | None = None,
    scale_b2: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    a_format: str | None = None,
    b_format: str | None = None,
    scale_block: int = 0,
    out_format: str | None = None,
    interleave: int = 0,
    split_k: int | None = None,
    split_k_mode: str | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    plan: str | None = None,
    out: Tensor | None = None,
    epilogue: EpilogueLike | None = None,
    epilogue_args: Sequence[Tensor | float] = (),
) -> Tensor | Any:
    """`torch.matmul(a, b)` with a fused epilogue, rounded once.

        y      = activation(alpha * scale_a * scale_b * ((a - zero_a) @ b) + beta * c + bias)
        result = convert(y / out_scale, + out_zero)

    A low-bit weight is a `b` of fewer bits than a float `a`. Its product is `a @ ((b - zero_b) * scale_b * scale_b2)`.

    Args:
        a: `[..., M, K]` or a vector, with any strides.
        b: `[..., K, N]` or a vector. A linear layer passes `weight.t()`.
        c: Broadcasts to the product's shape. It is not read if `beta` is 0.
        bias: `[N]` or `[..., 1, N]`.
        scale_a: One element or one a row; with `scale_block`, also `[..., M, ceil(K/128)]`.
        scale_b: One element or one a column; with `scale_block`, also `[..., ceil(K/128), ceil(N/128) or N]`.
            For a low-bit weight, `[..., ceil(K/scale_block), N]`, which may be float8_e4m3fn or float8_e8m0fnu.
        zero_a: The int32 zero point of an integer `a`, in `scale_a`'s shapes.
        b_sums: The int32 column sums of `b`, which spare `zero_a` a pass over it.
        out_scale: Divides the result: one element, one a row or one a column.
        out_zero: One int32, added to an integer result before it saturates.
        zero_b: The int8 or uint8 zero point of a low-bit integer weight: one element, or `scale_b`'s shape.
        scale_b2: A low-bit weight's second scale, such as NVFP4's global one: one element or one a column.
        activation: `relu`, `gelu`, `gelu_tanh`, `silu`, `sigmoid`, `tanh` or `quick_gelu`; or, on columns
            `[gate | up]`, `swiglu`, `geglu` or `geglu_tanh`.
        out_dtype: The result's type. By default the operands' own, bfloat16 for fp8 and for scaled integers,
            and int32 for other integers.
        a_format, b_format, out_format: `int4` or `uint4`, for a uint8 tensor with two values a byte. A low-bit
            weight's may be `fp4` too, or `fp12` for the bytes of `pack_fp12`.
        scale_block: 128 for scales in blocks, which need 8-bit operands. A low-bit weight's groups are 16, 32, 64 or
            a multiple of 128.
        interleave: 32 or 64, for operands and a result in the layout of `torch_gemm.interleave`.
        split_k: Into how many splits to cut K, 1 to 256. By default the planner chooses.
        split_k_mode: How the splits are reduced: `serial`, `batched` or `cluster`.
        fast_accum: Leave fp8 sums in the tensor cores' narrower accumulator.
        batch_invariant: Give a row the same bits whatever other rows are in the call.
        plan: A kernel family, or the text of a plan from `explain`.
        out: Write the result here, and return it. It may be `c` itself.
        epilogue: Pointwise PyTorch code, `f(y, *epilogue_args)`, that runs in the kernel after the activation.
            It is traced at each call, unless it is an `Epilogue`. It may return a tuple of up to four results, which
            `gemm` then does too, and a result may be a reduction along the columns.
        epilogue_args: Numbers, and tensors that broadcast to the values that they meet.
    """
    tensors = (a, b, c, bias, scale_a, scale_b, zero_a, b_sums, out_scale, out_zero, zero_b, scale_b2)
    options: dict[str, Any] = {
        "alpha": alpha,
        "beta": beta,
        "activation": activation,
        "a_format": a_format,
        "b_format": b_format,
        "scale_block": scale_block,
        "out_format": out_format,
        "interleave": interleave,
        "split_k": split_k,
        "split_k_mode": split_k_mode,
        "fast_accum": fast_accum,
        "batch_invariant": batch_invariant,
        "plan": plan,
    }
    of_epilogue, layout = arguments_and_layout(epilogue, epilogue_args, a.dtype)
    if out is None:
        options["out_dtype"] = out_dtype
    if not is_dynamo_compiling():  # PyTorch converts a keyword that is given far more slowly than it fills one in
        options = {name: value for name, value in options.items() if value is not _DEFAULTS[name]}
    options |= of_epilogue
    if out is None:
        if layout is None:
            return torch.ops.tgemm.gemm.default(*tensors, **options)
        return layout.arranged(torch.ops.tgemm._gemm_results.default(*tensors, **options))
    if layout is not None:
        raise RuntimeError("tgemm: the epilogue returns a tuple or a reduction, expected no out")
    if out_dtype not in (None, out.dtype):
        raise RuntimeError(f"tgemm: out_dtype is {out_dtype}, expected None or out's dtype, {out.dtype}")
    torch.ops.tgemm.gemm_out.default(out, *tensors, **options)
    return out


_DEFAULTS = gemm.__kwdefaults__ or {}


def gemm_quant(
    a: Tensor,
    b: Tensor,
    *tensors: Tensor | None,
    epilogue: EpilogueLike | None = None,
    epilogue_args: Sequence[Tensor | float] = (),
    **arguments: Any,
) -> tuple[Tensor, Tensor]:
    """`quantize(gemm(a, b, ...), out_dtype, "block")` in one kernel, by default to float8_e4m3fn.

    It takes `gemm`'s arguments but `out_scale`, `out_zero`, `out_format`, `interleave` and `out`.
    """
    arguments |= epilogue_arguments(epilogue, epilogue_args, a.dtype)
    result: tuple[Tensor, Tensor] = torch.ops.tgemm.gemm_quant.default(a, b, *tensors, **arguments)
    return result


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    a_rows: Tensor | None = None,
    bias: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    zero_b: Tensor | None = None,
    scale_b2: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    b_format: str | None = None,
    scale_block: int = 0,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    plan: str | None = None,
    epilogue: EpilogueLike | None = None,
    epilogue_args: Sequence[Tensor | float] = (),
) -> Tensor:
    """Multiplies runs of rows by their own matrices. The host reads no index, so one graph serves every routing.

    Args:
        a: `[T, K]`.
        b: `[G, K, N]`. `bias`, `scale_b`, `zero_b` and `scale_b2` have a leading G too.
        offsets: int32 `[G]`, where each group's rows end. Rows past the last end are 0.
        a_rows: int32 or int64 `[R]`. Row r of the result then takes `a[a_rows[r]]`, or zeros if there is no such row.
        scale_a: As for `gemm`, by the rows of `a`. The other arguments are `gemm`'s.
    """
    result: Tensor = torch.ops.tgemm.grouped_gemm.default(
        *(a, b, offsets, a_rows, bias, scale_a, scale_b, zero_b, scale_b2),
        activation=activation,
        out_dtype=out_dtype,
        b_format=b_format,
        scale_block=scale_block,
        fast_accum=fast_accum,
        batch_invariant=batch_invariant,
        plan=plan,
        **epilogue_arguments(epilogue, epilogue_args, a.dtype),
    )
    return result


def reduce(
    partials: Tensor,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_scale: Tensor | None = None,
    out_zero: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    epilogue: EpilogueLike | None = None,
    epilogue_args: Sequence[Tensor | float] = (),
) -> Tensor:
    """Sum `partials` (`[splits, ..., M, N]`; float32, int32 or float64) in index order and apply `gemm`'s epilogue."""
    tensors = (partials, c, bias, scale_a, scale_b, out_scale, out_zero)
    result: Tensor = torch.ops.tgemm.reduce.default(
        *tensors,
        alpha=alpha,
        beta=beta,
        activation=activation,
        out_dtype=out_dtype,
        out_format=out_format,
        **epilogue_arguments(epilogue, epilogue_args, partials.dtype),
    )
    return result


def quantize(x: Tensor, dtype: torch.dtype, granularity: str = "row") -> tuple[Tensor, Tensor]:
    """`(q, scale)` with `x` close to `q * scale`, for int8 or fp8.

    There is one float32 scale a `tensor`, a `row`, a `block` of 1x128 or a `tile` of 128x128.
    """
    result: tuple[Tensor, Tensor] = torch.ops.tgemm.quantize.default(x, dtype, granularity)
    return result


def arguments_by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    return {parameter.name: value for parameter, value in zip(op._schema.arguments, args, strict=False)} | kwargs
