"""Linear layers and layers of experts as functions of a format and its tensors. They need no module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from torch_gemm.epilogues.tracing import epilogue_arguments
from torch_gemm.formats.base import Format, Quantized, Weight, result_dtype
from torch_gemm.formats.inputs import are_few_in_16_bits, rows_for
from torch_gemm.ops.calls import SCALE_BLOCK, Arguments, gemm, gemm_quant, quantize

Activation = str | Callable[..., Any]

_ops = torch.ops.tgemm
_linear, _linear_quant = _ops._linear.default.op, _ops._linear_quant.default.op  # saves a frame of Python


class Projection(NamedTuple):
    """`[E, N, K]` weights, and `[E, N]` biases."""

    weight: Weight
    bias: Tensor | None


def linear(
    x: Tensor | Quantized,
    format: Format,
    weight: Weight,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    batch_invariant: bool = False,
    into: Weight | None = None,
    always_quantizes: bool = False,
) -> Any:
    """`activation(x @ weight.t() + bias)`. It may be `Quantized`, to go `into` a next layer's weight of this format.

    A format with 8-bit inputs takes few rows in their 16 bits, unless it is `batch_invariant` or `always_quantizes`.
    """
    is_eager = not (is_compiling() or is_in_torch_dispatch_mode() or torch._C._is_any_autocast_enabled())
    if isinstance(x, Quantized):
        if not format.feeds:
            raise TypeError(f"tgemm: the input is quantised, expected a tensor for precision {format.precision!r}")
        (a, scale_a, dtype), granularity = x, None
    elif x.is_nested:
        return _on_nested(x, lambda rows: linear(rows, format, weight, bias, activation, batch_invariant))
    elif weight.values.dim() > 2:
        return _on_gated_shards(x, format, weight, bias, activation, batch_invariant)
    else:
        dtype, granularity, scale_a = x.dtype if is_eager else result_dtype(x), format.granularity, None
        a = x if format.precision is None else rows_for(x, format, weight, dtype)
        if granularity and not (batch_invariant or always_quantizes) and are_few_in_16_bits(a):
            granularity, into = None, into if format.calibrates else None

    # When decoding, the host's time is the model's, so the usual eager call is one dispatch. Tracers see the steps.
    # PyTorch takes 2 µs to convert a dtype, so the default goes unsaid.
    if is_eager and type(a) is Tensor and not callable(activation) and (into is None or not format.calibrates):
        y = (_linear if into is None else _linear_quant)(
            a, weight.values, bias, weight.scale, weight.zero_point, weight.scale_2, format.scale_block(weight),
            format.b_format, granularity, activation, batch_invariant, scale_a, None if dtype is a.dtype else dtype,
        )  # fmt: skip
        return y if into is None else Quantized(y[0], y[1], dtype)

    a = a.contiguous()  # one layout of the input bounds the kernels that a layer can need
    if granularity:
        a, scale_a = quantize(a, format.input_type, granularity)
    arguments: Arguments = operands(format, weight) | {"a": a, "scale_a": scale_a, "batch_invariant": batch_invariant}
    arguments["bias"] = bias
    arguments["epilogue" if callable(activation) else "activation"] = activation
    if into is None:
        return gemm(**arguments, out_dtype=dtype)
    if not format.calibrates:
        return Quantized(*gemm_quant(**arguments), dtype)
    values = gemm(**arguments, out_scale=into.channel_scale, out_dtype=a.dtype)
    # int8 has no NaN, so a row's scale carries it: 1, or NaN where the input's is not finite.
    return Quantized(values, None if values.is_floating_point() or scale_a is None else scale_a / scale_a, dtype)


def operands(format: Format, weight: Weight) -> Arguments:
    """The arguments of `gemm` or `grouped_gemm` that describe a weight."""
    stored = {"b": weight.values, "scale_b": weight.scale, "zero_b": weight.zero_point, "scale_b2": weight.scale_2}
    transposed = {name: tensor.transpose(-1, -2) for name, tensor in stored.items() if tensor is not None}
    return transposed | {"b_format": format.b_format, "scale_block": format.scale_block(weight)}


def _on_nested(x: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
    if x.layout == torch.jagged:
        lengths = {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen}
        rows = function(x.values())
        return torch.nested.nested_tensor_from_jagged(rows, x.offsets(), x.lengths(), x._ragged_idx, **lengths)
    parts = x.unbind()
    return torch.nested.as_nested_tensor(list(function(torch.cat(parts)).split([len(part) for part in parts])))


def _on_gated_shards(x: Any, format: Format, weight: Weight, bias: Any, *options: Any) -> Tensor:
    """ColwiseParallel keeps a gated layer's tensors as [gate or up, row, ...], so each rank has a gated layer."""
    from torch_gemm.ops import shards  # it imports DTensor

    def local(tensor: Any) -> Any:
        return tensor.to_local().flatten(0, 1) if tensor.dim() > 1 else tensor.to_local()

    y = linear(shards.gathered(x), format, weight.map(local), None if bias is None else local(bias), *options)
    return shards.side_by_side(y, x, weight.values.size(1) * (1 if options[0] else 2))


_asked = SimpleNamespace(in_steps=False)


@contextmanager
def products_in_steps() -> Iterator[None]:
    """So that a dispatch mode sees each product of a layer of experts."""
    before, _asked.in_steps = _asked.in_steps, True
    try:
        yield
    finally:
        _asked.in_steps = before


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    format: Format,
    gate_up: Projection,
    down: Projection,
    activation: Activation,
    batch_invariant: bool = False,
    is_pointwise: bool = True,
) -> Tensor:
    """Each token's weighted sum over its experts' MLPs.

    An activation that is not pointwise can be no epilogue, and runs between the two products as PyTorch code.
    """
    format.check_inputs(x, gate_up.weight)
    dtype = result_dtype(x)
    x = x.to(format.rows_dtype(dtype)).contiguous()
    if format.precision is None and torch._C._is_any_autocast_enabled():
        gate_up, down = (each._replace(weight=Weight(each.weight.values.to(dtype))) for each in (gate_up, down))
    if isinstance(activation, str):
        finish: Arguments = {"activation": activation}
    else:
        finish = epilogue_arguments(activation, (), x.dtype) if is_pointwise else {}
    if is_pointwise and not _asked.in_steps and gate_up.weight.input_order is None and down.weight.input_order is None:
        stored = [
            (w.values, bias, w.scale, w.zero_point, w.scale_2, format.scale_block(w)) for w, bias in (gate_up, down)
        ]
        options = format.b_format, format.granularity, finish.pop("activation", None), batch_invariant
        y: Tensor = _ops._experts.default(x, ids, weights, *stored[0], *stored[1], *options, **finish)
        return y.to(dtype)

    steps = _Steps(format, gate_up, down, finish, None if is_pointwise else activation, batch_invariant)
    slices = _ops._slice_inputs.default(x, ids, weights, gate_up.weight.values, down.weight.values)
    if len(slices[0]) == 1:
        return steps.run(x, ids, weights).to(dtype)
    y = x.new_empty(x.size(0), down.weight.values.size(1), dtype=dtype)
    for rows, *inputs in zip(y.tensor_split(len(slices[0])), *slices, strict=True):
        rows.copy_(steps.run(*inputs))
    return y


class _Steps(NamedTuple):
    """A layer of experts as its separate ops. `finish` is the first product's epilogue, and `between` follows it."""

    format: Format
    gate_up: Projection
    down: Projection
    finish: Arguments
    between: Any
    batch_invariant: bool

    def run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        count = self.down.weight.values.size(0)
        ends, tokens, places = _ops._order_pairs.default(ids, count)
        first = self._product(self.gate_up, x, tokens, ends, self.format.granularity) | self.finish
        granularity = self.format.granularity and "block"
        if granularity and self.between is None and self.down.weight.input_order is None:
            inner, scale = _ops._grouped_gemm_quant.default(**first | {"out_dtype": self.format.input_type})
            second = self._product(self.down, x, None, ends, None) | {"a": inner, "scale_a": scale}
        else:
            inner = _ops.grouped_gemm.default(**first)
            inner = inner if self.between is None else self.between(inner).to(x.dtype)
            second = self._product(self.down, inner, None, ends, granularity)
        second["scale_block"] = second["scale_block"] or (SCALE_BLOCK if granularity else 0)
        rows = _ops.grouped_gemm.default(**second)
        result: Tensor = _ops._combine.default(rows, ids, weights, places, count)
        return result

    def _product(
        self, projection: Projection, a: Tensor, a_rows: Tensor | None, ends: Tensor, granularity: str | None
    ) -> Arguments:
        order, dtype, scale_a = projection.weight.input_order, a.dtype, None
        if order is not None:
            a, a_rows = a if a_rows is None else a[a_rows], None
            expert = torch.searchsorted(ends, torch.arange(a.size(0), dtype=ends.dtype, device=a.device), right=True)
            a = a.gather(1, order[expert.clamp(max=order.size(0) - 1)])
        if granularity:
            a, scale_a = quantize(a, self.format.input_type, granularity)
        rows = {"a": a, "offsets": ends, "a_rows": a_rows, "scale_a": scale_a, "out_dtype": dtype}
        rest = {"bias": projection.bias, "batch_invariant": self.batch_invariant}
        return operands(self.format, projection.weight) | rows | rest
