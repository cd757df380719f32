"""A mixture of experts on the grouped product. Its tensors have the names that transformers gives them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gemm.checkpoints.reading import read_published_stacks
from torch_gemm.checkpoints.reloading import take_stack
from torch_gemm.checkpoints.state_dicts import key_of, with_own_names
from torch_gemm.formats import FLOATS, format_named
from torch_gemm.formats.base import Format, Tensors, Weight, described, is_wide_float
from torch_gemm.formats.stacks import quantized_stack
from torch_gemm.nn import functional
from torch_gemm.nn.functional import Activation, Projection
from torch_gemm.nn.linear import checked_halving_of
from torch_gemm.nn.module import Quantizable
from torch_gemm.nn.weight import dequantize, unpacked
from torch_gemm.ops.dtensors import local_part


class Experts(Quantizable):
    """Each token's weighted sum over its experts' MLPs. Build it with `from_float` or `from_quantized`."""

    gate_up_proj: Tensor
    down_proj: Tensor
    activation: Activation
    # A model without a gate calls the first "up_proj".
    weight_names = ("gate_up_proj", "down_proj")
    batch_invariant = False
    # Whether `activation` can be an epilogue.
    is_pointwise = True
    # How many experts a token has, if that is known. `warmup` prepares for more if not.
    top_k: int | None = None

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        precision: str | None = None,
        *,
        activation: Activation = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        batch_invariant: bool = False,
        group_size: int | None = None,
    ) -> "Experts":
        """From `[E, 2I, H]`, the gate first, and `[E, H, I]`. It shares the tensors that it does not quantise.

        Args:
            precision, group_size: As for `Linear`.
            activation: One of `gemm`'s, or a function of the `[rows, 2I]` product, as for `epilogue`.
        """
        format, weights = _quantized(gate_up, down, precision, group_size)
        return cls._of(format, weights, [gate_up_bias, down_bias], gate_up.dtype, activation, batch_invariant)

    @classmethod
    def from_quantized(
        cls,
        gate_up: Tensors,
        down: Tensors,
        *,
        precision: str | None = None,
        activation: Activation = "swiglu",
        group_size: int | None = None,
        checkpoint_format: str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        batch_invariant: bool = False,
    ) -> "Experts":
        """From the tensors that `Linear.from_quantized` takes, each with a leading E. It keeps their values.

        A float `weight`, with or without a `bias`, is quantised to `precision`.
        """
        both = [with_own_names(tensors) for tensors in (gate_up, down)]
        biases = [tensors.pop("bias", None) for tensors in both]
        if all(tensors.keys() == {"weight"} and is_wide_float(tensors["weight"]) for tensors in both):
            dtype = both[0]["weight"].dtype
            format, weights = _quantized(both[0]["weight"], both[1]["weight"], precision, group_size)
        else:
            format, weights = read_published_stacks(both, precision, group_size, checkpoint_format or "gptq", dtype)
        return cls._of(format, weights, biases, dtype, activation, batch_invariant)

    @classmethod
    def _of(
        cls, format: Format, weights: list[Weight], biases: Any, dtype: torch.dtype, activation: Any, invariant: bool
    ) -> "Experts":
        halves, projections = checked_halving_of(activation or ""), list(map(Projection, weights, biases))
        first, second = ([*weight.values.shape[:2], format.inputs_of(weight)] for weight in weights)
        if first != (expected := [second[0], second[2] * (2 if halves else 1), second[1]]):
            raise ValueError(
                f"tgemm: gate_up is {first} and down is {second}, expected gate_up to be {expected} for "
                f"{'this activation' if callable(activation) else repr(activation)}"
            )
        for name, (_, bias), shape in zip(("gate_up", "down"), projections, (first, second), strict=True):
            if bias is not None and list(bias.shape) != shape[:2]:
                raise ValueError(f"tgemm: {name}'s bias has shape {list(bias.shape)}, expected {shape[:2]}")
        layer = cls()
        layer.activation, layer.batch_invariant = activation, invariant
        layer.set_projections(format, projections, dtype)
        return layer

    def set_projections(self, format: Format, projections: Sequence[Projection], dtype: torch.dtype) -> None:
        for name, (weight, bias) in zip(self.weight_names, projections, strict=True):
            self.store(name, self.as_weight(format, weight, dtype))
            self.store(f"{name}_bias", bias)

    def dequantized(self) -> tuple[Tensor, Tensor]:
        """The `[E, 2I, H]` and `[E, H, I]` weights that the layer multiplies by, as new float32 tensors."""
        format, projections = projections_in(self, self.weight_names, self.transposed)
        first, second = (dequantize(format, weight, torch.float32) for weight, _ in projections)
        return first, second

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """`[T, H]` from `[T, H]`, `[T, k]` and `[T, k]`. An id outside `[0, E)` adds nothing, whatever its weight."""
        format, (gate_up, down) = projections_in(self, self.weight_names, self.transposed)
        options = self.activation, self.batch_invariant, self.is_pointwise
        return functional.experts(x, expert_ids, expert_weights, format, gate_up, down, *options)

    def extra_repr(self) -> str:
        format, down = self.stored(self.weight_names[1])
        activation = getattr(self.activation, "__name__", self.activation)
        options = {"precision": self.precision, "activation": activation, "batch_invariant": self.batch_invariant}
        sizes = f"{down.values.size(0)} of {down.values.size(1)}x{format.inputs_of(down)}"
        return ", ".join([sizes, *(f"{name}={value}" for name, value in options.items() if value)])

    def read(self, tensors: Mapping[str, Any], missing: list[str]) -> dict[str, Any]:
        given = with_own_names(tensors)
        for name in filter(given.__contains__, self.weight_names):
            (format, own), new, old = self.stored(name), given[name], getattr(self, name)
            if not is_wide_float(new) or key_of(name, "weight_scale") in given:
                given[name] = self.as_weight(format, take_stack(format, own, given, name), self.input_dtype)
            elif format.precision and new.shape != old.shape:
                raise ValueError(f"tgemm: {name} is {described(new)}, expected {described(old)}")
        return given


def _quantized(gate_up: Tensor, down: Tensor, precision: str | None, size: int | None) -> tuple[Format, list[Weight]]:
    format = format_named(precision)
    size = format.checked_group_size(size)
    if gate_up.dtype != down.dtype:
        raise ValueError(f"tgemm: gate_up is {gate_up.dtype} and down {down.dtype}, expected one type")
    return format, [quantized_stack(format, each, size, name) for name, each in (("gate_up", gate_up), ("down", down))]


def projections_in(module: Any, names: Sequence[str], transposed: bool) -> tuple[Format, list[Projection]]:
    """Of any module of experts. Where they are spread over several ranks, these are this rank's."""
    weights = [local_part(getattr(module, name)) for name in names]
    biases = [local_part(getattr(module, f"{name}_bias", None)) for name in names]
    (format, first), (second_format, second) = (unpacked(weight, transposed) for weight in weights)
    if format is not second_format:  # as when an adapter makes floats of one
        format, (first, second) = FLOATS, [unpacked(weight.clone(), transposed)[1] for weight in weights]
    return format, [Projection(first, biases[0]), Projection(second, biases[1])]
