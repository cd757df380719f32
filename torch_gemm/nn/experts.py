"""A mixture of experts on the grouped product. Its tensors have the names that transformers gives them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_gemm._dtensors import local_part
from torch_gemm._ops import ACTIVATIONS, GATED
from torch_gemm.epilogues.tracing import halving_of
from torch_gemm.formats import FORMATS, format_implied_by, format_named
from torch_gemm.formats.base import ORDER, Format, Tensors, Weight, described, is_wide_float, refuse_casts
from torch_gemm.formats.stacks import expert_of, stacked
from torch_gemm.nn import loading
from torch_gemm.nn.graphs import warn_of_stale_graphs
from torch_gemm.nn.mixture import Activation, Mixture, Projection
from torch_gemm.nn.quantized import Quantizable, as_parameter

# What follows a projection's name in those of its buffers.
_BUFFERS = {"scale": "_scale", "zero_point": "_zero_point", "scale_2": "_scale_2", "input_order": "_input_order"}
_GROUP_SIZE = "_group_size"


class Experts(Quantizable):
    """Each token's weighted sum over its experts' MLPs. Build it with `from_float` or `from_quantized`."""

    gate_up_proj: Tensor
    down_proj: Tensor
    # A model without a gate calls the first "up_proj".
    projections = ("gate_up_proj", "down_proj")
    # Whether a float weight is stored as [E, K, N], and whether the model that this came from has it so.
    transposed = False
    was_transposed = False
    runs_apart = False
    # Whether it holds just this rank's share of a model's experts.
    is_shard = False
    # How many experts a token has, if that is known. `warmup` prepares for more if not.
    top_k: int | None = None

    def __init__(
        self, precision: str | None, dtype: torch.dtype, activation: Activation, batch_invariant: bool
    ) -> None:
        super().__init__()
        if not callable(activation) and activation not in ACTIVATIONS:
            raise ValueError(
                f"tgemm: activation is {activation!r}, expected a function or one of {', '.join(ACTIVATIONS)}"
            )
        self.precision, self._dtype = precision, dtype
        self.activation, self.batch_invariant = activation, batch_invariant
        self.group_sizes: dict[str, int | None] = {}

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
        format = format_named(precision)
        size = format.checked_group_size(group_size)
        if gate_up.dtype != down.dtype:
            raise ValueError(f"tgemm: gate_up is {gate_up.dtype} and down {down.dtype}, expected one type")
        weights = [quantized_stack(format, each, size, name) for name, each in (("gate_up", gate_up), ("down", down))]
        layer = cls(precision, gate_up.dtype, activation, batch_invariant)
        layer._store_checked(Projection(weights[0], gate_up_bias), Projection(weights[1], down_bias))
        return layer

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
        both = [loading.with_own_names(tensors) for tensors in (gate_up, down)]
        biases = [tensors.pop("bias", None) for tensors in both]
        if all(tensors.keys() == {"weight"} and is_wide_float(tensors["weight"]) for tensors in both):
            options: dict[str, Any] = {
                "activation": activation,
                "batch_invariant": batch_invariant,
                "group_size": group_size,
            }
            floats = both[0]["weight"], both[1]["weight"]
            return cls.from_float(*floats, precision, gate_up_bias=biases[0], down_bias=biases[1], **options)
        counts = {tensor.shape[:1] for tensors in both for tensor in tensors.values()}
        if len(counts) != 1 or (experts := sum(counts.pop())) == 0:
            shapes = [{name: list(tensor.shape) for name, tensor in tensors.items()} for tensors in both]
            raise ValueError(f"tgemm: gate_up has {shapes[0]} and down {shapes[1]}, expected one leading E on all")

        def of_expert(tensors: Tensors, index: int) -> dict[str, Tensor]:
            return {name: tensor[index] for name, tensor in tensors.items()}

        format = format_implied_by(of_expert(both[0], 0)) if precision is None else format_named(precision)

        def read(tensors: Tensors) -> Weight:
            def weight_of(index: int) -> Weight:
                return fitted(format, format.read(of_expert(tensors, index), group_size, checkpoint_format), dtype)

            return stacked(weight_of, experts)

        layer = cls(format.precision, dtype, activation, batch_invariant)
        layer._store_checked(Projection(read(both[0]), biases[0]), Projection(read(both[1]), biases[1]))
        return layer

    @property
    def format(self) -> Format:
        return FORMATS[self.precision]

    @property
    def mixture(self) -> Mixture:
        first, second = self.projections
        projections = self.projection(first), self.projection(second)
        return Mixture(self.format, *projections, self.activation, self.batch_invariant, self.runs_apart)

    def projection(self, name: str) -> Projection:
        """With this rank's experts, if they are spread over several."""
        values, bias = local_part(getattr(self, name)), local_part(getattr(self, f"{name}_bias"))
        if self.precision is None:
            return Projection(Weight(values.mT if self.transposed else values), bias)
        if name not in self._parameters:
            raise RuntimeError(
                f"tgemm: {name} is quantised, and an adapter or a parametrisation changes it. Leave these "
                "experts in floats"
            )
        scale, zero_point, scale_2, order = (self._buffers[name + suffix] for suffix in _BUFFERS.values())
        return Projection(Weight(values, scale, zero_point, scale_2, None, order, self.group_sizes[name]), bias)

    def dequantized(self) -> tuple[Tensor, Tensor]:
        """The `[E, 2I, H]` and `[E, H, I]` weights that the layer multiplies by, as new float32 tensors."""
        first, second = (self.dequantized_as(name, torch.float32) for name in self.projections)
        return first, second

    def dequantized_as(self, name: str, dtype: torch.dtype, device: str | None = None) -> Tensor:
        stack = self.projection(name).weight
        floats = (self.format.dequantize(expert_of(stack, index)) for index in range(len(stack.values)))
        return torch.stack([each.to(device=device, dtype=dtype) for each in floats])

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """`[T, H]` from `[T, H]`, `[T, k]` and `[T, k]`. An id outside `[0, E)` adds nothing, whatever its weight."""
        return self.mixture(x, expert_ids, expert_weights)

    def extra_repr(self) -> str:
        experts, hidden, inner = *self.projection(self.projections[1]).weight.values.shape[:2], self.inner_features
        activation = getattr(self.activation, "__name__", self.activation)
        options = {"precision": self.precision, "activation": activation, "batch_invariant": self.batch_invariant}
        return ", ".join([f"{experts} of {hidden}x{inner}", *(f"{name}={x}" for name, x in options.items() if x)])

    @property
    def inner_features(self) -> int:
        return self.format.inputs_of(self.projection(self.projections[1]).weight)

    def _store_checked(self, gate_up: Projection, down: Projection) -> None:
        named = isinstance(self.activation, str)
        halves = self.activation in GATED.values() if isinstance(self.activation, str) else halving_of(self.activation)
        first, second = (
            [*each.weight.values.shape[:2], self.format.inputs_of(each.weight)] for each in (gate_up, down)
        )
        expected = [second[0], second[2] * (2 if halves else 1), second[1]]
        if first != expected:
            raise ValueError(
                f"tgemm: gate_up is {first} and down is {second}, expected gate_up to be {expected} for "
                f"{repr(self.activation) if named else 'this activation'}"
            )
        for name, each in (("gate_up", gate_up), ("down", down)):
            if each.bias is not None and each.bias.shape != each.weight.values.shape[:2]:
                raise ValueError(
                    f"tgemm: {name}'s bias has shape {list(each.bias.shape)}, expected "
                    f"{list(each.weight.values.shape[:2])}"
                )
        self.store(gate_up, down)

    def store(self, *projections: Projection) -> None:
        """In the layer's `precision`."""
        for name, (weight, bias) in zip(self.projections, projections, strict=True):
            device = weight.values.device
            self.register_parameter(name, as_parameter(weight.values))
            self.register_parameter(f"{name}_bias", None if bias is None else as_parameter(bias))
            for field, suffix in _BUFFERS.items():
                tensor = getattr(weight, field)
                self.register_buffer(name + suffix, None if tensor is None else tensor.to(device))
            size = self.group_sizes[name] = weight.group_size
            self.register_buffer(
                name + _GROUP_SIZE, None if size is None else torch.tensor(size, dtype=torch.int32, device=device)
            )
        self.register_buffer("format_version", loading.format_version(device) if self.precision else None)
        self._lay_out()

    def _weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.projections]

    def _lay_out(self) -> None:
        super()._lay_out()
        if self.precision is None:
            return
        for name in self.projections:
            weight = self.projection(name).weight
            laid_out = self.format.laid_out_as_experts(weight)
            if laid_out.values is not weight.values:
                getattr(self, name).data = laid_out.values
            self._buffers.update({name + suffix: getattr(laid_out, field) for field, suffix in _BUFFERS.items()})

    def _as_stored(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        own = loading.with_own_names(tensors)
        if self.precision is None or self._returns_to_floats(own):
            refuse_casts(own, {} if self.precision else dict(self.named_parameters(recurse=False)))
            return own
        refuse_casts(own, dict(self.named_parameters(recurse=False)))
        for name in (name for name in self.projections if name in own):
            scale, stored = own.get(f"{name}_scale"), self.projection(name).weight
            in_groups = name + _GROUP_SIZE in own
            if scale is None or stored.scale is None or in_groups != (stored.group_size is not None):
                raise ValueError(f"tgemm: {name} comes without the scales of {self.precision!r}. {ORDER}")
            is_fixed = not in_groups or 1 in (scale.itemsize, stored.scale.itemsize)
            if own[name].shape != stored.values.shape or (is_fixed and described(scale) != described(stored.scale)):
                raise ValueError(
                    f"tgemm: {name} is {described(own[name])} with a scale of {described(scale)}, expected "
                    f"{described(stored.values)} and {described(stored.scale)} for {self.precision!r}"
                )
        return own | {"format_version": loading.format_version(self._weights()[0].device)} if own else own

    def _returns_to_floats(self, tensors: Mapping[str, Any]) -> bool:
        given = [tensors.get(name) for name in self.projections]
        return self.was_left and self.precision is not None and all(x is not None and is_wide_float(x) for x in given)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        loading.adapt(self, state_dict, prefix)
        own = loading.below(state_dict, prefix)
        if self._returns_to_floats(own):
            self._drop_precision(own)
        elif self.precision is not None:
            state_dict[prefix + loading.MARKER] = self._parameters[loading.MARKER]
            for name in (name for name in self.projections if name in own):
                self._make_room_for(own, name)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._lay_out()

    def _drop_precision(self, tensors: Tensors) -> None:
        biases, device = [getattr(self, f"{name}_bias") for name in self.projections], self._weights()[0].device
        self.precision, self.transposed = None, self.was_transposed
        del self._parameters[loading.MARKER]
        floats = [torch.empty_like(tensors[name], dtype=self._dtype, device=device) for name in self.projections]
        self.store(*(Projection(Weight(values), bias) for values, bias in zip(floats, biases, strict=True)))
        warn_of_stale_graphs(device)

    def _make_room_for(self, tensors: Tensors, name: str) -> None:
        """The checkpoint's groups, zero points and order of inputs replace the layer's."""
        device, size = self._weights()[0].device, tensors.get(name + _GROUP_SIZE)
        if size is not None and not size.is_meta:
            self.group_sizes[name] = int(size)
        for key in (name + suffix for suffix in _BUFFERS.values()):
            new, old = tensors.get(key), self._buffers[key]
            if (new is None or described(new)) != (old is None or described(old)):
                self._buffers[key] = None if new is None else torch.empty_like(new, device=device)
                warn_of_stale_graphs(device)


def quantized_stack(format: Format, floats: Tensor, group_size: int | None, name: str = "the weight") -> Weight:
    if floats.dim() != 3 or not is_wide_float(floats) or not len(floats):
        raise ValueError(f"tgemm: {name} is {described(floats)}, expected [E, N, K] floats of 16 bits or more")
    if format.precision is None:
        return Weight(floats)
    weight_of: Callable[[int], Weight] = lambda i: fitted(format, format.quantize(floats[i], group_size), floats.dtype)  # noqa: E731
    return stacked(weight_of, len(floats))


def fitted(format: Format, weight: Weight, dtype: torch.dtype) -> Weight:
    """Any weight may be two halves, each with blocks of its own."""
    return format.fit(weight, dtype, gated=len(weight.values) % 2 == 0)
