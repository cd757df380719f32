"""A layer of experts as a function of its tensors: in one call of C++, or a step at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_gemm._ops import quantize
from torch_gemm.epilogues.tracing import epilogue_arguments
from torch_gemm.formats.base import Format, Weight, result_dtype

_ops = torch.ops.tgemm

Activation = str | Callable[..., Any]


class _Asked:
    in_steps = False


_asked = _Asked()


@contextmanager
def products_in_steps() -> Iterator[None]:
    """So that a dispatch mode sees each product of a layer."""
    before, _asked.in_steps = _asked.in_steps, True
    try:
        yield
    finally:
        _asked.in_steps = before


class Projection(NamedTuple):
    """`[E, N, K]` weights, and `[E, N]` biases."""

    weight: Weight
    bias: Tensor | None


class Mixture(NamedTuple):
    format: Format
    gate_up: Projection
    down: Projection
    activation: Activation
    batch_invariant: bool = False
    # Whether `activation` is no epilogue, and so runs between the two products as PyTorch code.
    runs_apart: bool = False

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, in_steps: bool = False) -> Tensor:
        dtype = result_dtype(x)
        x = x.to(self.format.rows_dtype(dtype)).contiguous()
        reorders = self.gate_up.weight.input_order is not None or self.down.weight.input_order is not None
        if in_steps or _asked.in_steps or reorders or self.runs_apart:
            return self._in_slices(x, ids, weights).to(dtype)
        activation, epilogue = self._activation(x.dtype)
        y: Tensor = _ops._experts.default(
            *(x, ids, weights, *self._operands(self.gate_up, x.dtype), *self._operands(self.down, x.dtype)),
            *(self.format.b_format, self.format.granularity, activation, self.batch_invariant),
            **epilogue,
        )
        return y.to(dtype)

    def _activation(self, dtype: torch.dtype) -> tuple[str | None, dict[str, Any]]:
        if isinstance(self.activation, str):
            return self.activation, {}
        return None, {} if self.runs_apart else epilogue_arguments(self.activation, (), dtype)

    def _operands(self, projection: Projection, dtype: torch.dtype) -> tuple[Any, ...]:
        weight, values = projection.weight, projection.weight.values
        if self.format.precision is None and values.dtype != dtype and torch.is_autocast_enabled(values.device.type):
            values = values.to(dtype)
        return values, projection.bias, weight.scale, weight.zero_point, weight.scale_2, self.format.scale_block(weight)

    def _in_slices(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        slices = _ops._slice_inputs.default(x, ids, weights, self.gate_up.weight.values, self.down.weight.values)
        if len(slices[0]) == 1:
            return self._in_steps(x, ids, weights)
        out = x.new_empty(x.size(0), self.down.weight.values.size(1))
        for rows, *inputs in zip(out.tensor_split(len(slices[0])), *slices, strict=True):
            rows.copy_(self._in_steps(*inputs))
        return out

    def _in_steps(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        experts = len(self.down.weight.values)
        ends, tokens, places = _ops._order_pairs.default(ids, experts)
        activation, epilogue = self._activation(x.dtype)
        first = self._product(self.gate_up, x, tokens, ends, self.format.granularity)
        first |= {"activation": activation, **epilogue}
        granularity = self.format.granularity and "block"
        if granularity and not self.runs_apart and self.down.weight.input_order is None:
            inner, scale = _ops._grouped_gemm_quant.default(**first | {"out_dtype": first["a"].dtype})
            second = self._product(self.down, x, None, ends, None) | {"a": inner, "scale_a": scale}
        else:
            inner = _ops.grouped_gemm.default(**first)
            if self.runs_apart and callable(self.activation):
                inner = self.activation(inner).to(x.dtype)
            second = self._product(self.down, inner, None, ends, granularity)
        rows = _ops.grouped_gemm.default(**second | ({"scale_block": 128} if granularity else {}))
        result: Tensor = _ops._combine.default(rows, ids, weights, places, experts)
        return result

    def _product(
        self, projection: Projection, a: Tensor, a_rows: Tensor | None, ends: Tensor, granularity: str | None
    ) -> dict[str, Any]:
        """`grouped_gemm`'s arguments."""
        b, bias, scale, zero_point, scale_2, scale_block = self._operands(projection, a.dtype)
        order, dtype, scale_a = projection.weight.input_order, a.dtype, None
        if order is not None:
            a, a_rows = a if a_rows is None else a[a_rows], None
            expert = torch.searchsorted(ends, torch.arange(a.size(0), dtype=ends.dtype, device=a.device), right=True)
            a = a.gather(1, order[expert.clamp(max=len(order) - 1)])
        if granularity:
            a, scale_a = quantize(a, torch.float8_e4m3fn if self.format.b_format else b.dtype, granularity)
        weight = {"b": b, "scale_b": scale, "zero_b": zero_point, "scale_b2": scale_2}
        return {
            "a": a,
            **{name: tensor.mT for name, tensor in weight.items() if tensor is not None},
            "offsets": ends,
            "a_rows": a_rows,
            "bias": bias,
            "scale_a": scale_a,
            "out_dtype": dtype,
            "b_format": self.format.b_format,
            "scale_block": scale_block,
            "batch_invariant": self.batch_invariant,
        }
