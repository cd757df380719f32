"""A linear layer on the op."""

from abc import ABCMeta
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_gemm.checkpoints.reading import read_published
from torch_gemm.checkpoints.reloading import reloaded_matrix
from torch_gemm.checkpoints.state_dicts import refuse_casts, with_own_names
from torch_gemm.epilogues.tracing import halving_of
from torch_gemm.formats import format_named
from torch_gemm.formats.base import Format, Quantized, Weight, is_wide_float
from torch_gemm.nn.functional import Activation, linear
from torch_gemm.nn.module import Quantizable
from torch_gemm.nn.weight import QuantizedWeight, dequantize
from torch_gemm.ops.calls import ACTIVATIONS, GATED
from torch_gemm.ops.dtensors import is_dtensor


class LinearLayer(Quantizable):
    """All of `Linear` but its ways to be built. A converted `Conv1D` shares it."""

    weight_names = ("weight",)
    weight: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int
    activation: Activation | None = None
    batch_invariant = False
    # The layer that `feed` named. A tuple keeps it from becoming a child.
    _fed: tuple["LinearLayer", ...] = ()

    @property
    def group_size(self) -> int | None:
        return self.stored()[1].group_size

    @property
    def calibrated(self) -> bool:
        return self.stored()[1].channel_scale is not None

    @property
    def sharded(self) -> bool:
        return is_dtensor(self.stored()[1].values)

    @property
    def fed(self) -> "LinearLayer | None":
        """The layer that `feed` named, while it can take this one's result in 8 bits."""
        return self._fed[0] if self._fed and can_feed(self, self._fed[0]) else None

    def feed(self, second: "LinearLayer") -> None:
        """Promise that this layer's result goes to `second` alone, so that it may be `Quantized` in the epilogue.

        "fp8_block" does that at once, and "fp8" and "int8" after `calibrate`.
        """
        if not self.format.feeds or self.precision != getattr(second, "precision", None):
            raise ValueError(f"tgemm: the layers are {self} and {second}, expected one 8-bit precision for both")
        self._fed = (second,)

    def dequantized(self) -> Tensor:
        """The `[N, K]` weight that the layer multiplies by, as a new float32 tensor."""
        return dequantize(*self.stored(), torch.float32)

    def forward(self, input: Tensor | Quantized) -> Any:
        return apply_layer(self, input, self.activation, self.fed if self._fed else None)

    def extra_repr(self) -> str:
        names = "in_features", "out_features", "precision", "group_size", "activation", "batch_invariant"
        options = {name: getattr(self, name) for name in names if getattr(self, name)} | {"bias": self.bias is not None}
        return ", ".join(f"{name}={value}" for name, value in options.items())

    def set_weight(self, format: Format, stored: Weight, dtype: torch.dtype) -> None:
        self.store("weight", self.as_weight(format, format.fit(stored, dtype, self.gated), dtype))

    def read(self, tensors: Mapping[str, Any], missing: list[str]) -> dict[str, Any]:
        given = with_own_names(tensors)
        if not self.sharded and "weight" in given and given["weight"].dim() > 2:  # gathered from a gated layer's shards
            given = {name: tensor.flatten(0, 1) if tensor.dim() > 1 else tensor for name, tensor in given.items()}
        others = {"bias", *self._parameters, *self._buffers, *self._modules} - {"weight"}
        rest = {name: given.pop(name) for name in list(given) if name.partition(".")[0] in others}
        return rest | self._read_weight(given, missing)

    def _read_weight(self, given: dict[str, Any], missing: list[str]) -> dict[str, Any]:
        (format, own), weight = self.stored(), given.get("weight")
        if isinstance(weight, QuantizedWeight):
            return given | {"weight": self._checked(weight)}
        if format.precision and given and not (given.keys() == {"weight"} and is_wide_float(given["weight"])):
            stored = reloaded_matrix(format, own, given, missing, self.input_dtype, self.gated)
            return {"weight": self._checked(self.as_weight(format, stored, self.input_dtype))}
        refuse_casts(given, {} if format.precision else {"weight": own.values})
        if weight is None:
            return given
        weight = self.from_saved_floats(weight)
        return given | {"weight": self._checked(weight) if format.precision else weight}

    def from_saved_floats(self, weight: Tensor) -> Tensor:
        return weight

    def _checked(self, weight: Tensor) -> Tensor:
        if weight.shape != self.weight.shape:
            shapes = ["x".join(map(str, each.shape)) for each in (weight, self.weight)]
            raise ValueError(f"tgemm: the weight is {shapes[0]} in the checkpoint, expected the layer's {shapes[1]}")
        return weight


class Linear(LinearLayer, torch.nn.Linear, metaclass=ABCMeta):  # type: ignore[misc]
    """`activation(x @ weight.t() + bias)` in one GEMM.

    Args:
        precision: None keeps the weight in `dtype`. "fp8" and "int8" store it with a scale for each output channel,
            and quantise each row of the input. "fp8_block" has one for each 128x128 block, and for 1x128 of the input.
            "fp12_weight", "int8_weight", "fp8_weight", "int4_weight", "mxfp4_weight" and "nvfp4_weight" leave the
            input in 16 bits. "int4_fp8" and "mxfp4_fp8" have those weights and the input of "fp8".
        group_size: How many inputs share a scale of int4 (by default 128) or of 8 bits (0, for all).
        activation: One of `gemm`'s, or a function as for its `epilogue`. With one that halves the columns, the weight
            has `2 * out_features` rows.
        batch_invariant: Give a row the same bits whatever other rows are in the call.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        precision: str | None = None,
        activation: Activation | None = None,
        batch_invariant: bool = False,
        group_size: int | None = None,
    ) -> None:
        format, halving = format_named(precision), checked_halving_of(activation)
        group_size = format.checked_group_size(group_size)
        super().__init__(in_features, 2 * out_features if halving else out_features, bias, device, dtype)
        self.out_features, self.gated = out_features, halving == "chunks"
        self.activation, self.batch_invariant = activation, batch_invariant
        self.set_weight(format, format.quantize(self.weight, group_size), self.weight.dtype)

    @classmethod
    def from_float(
        cls,
        layer: Module,
        precision: str | None = None,
        *,
        activation: Activation | None = None,
        batch_invariant: bool = False,
        group_size: int | None = None,
    ) -> "Linear":
        """From a `torch.nn.Linear` or GPT-2's `Conv1D`. It shares the bias, and the weight unless it quantises it."""
        format = format_named(precision)
        group_size = format.checked_group_size(group_size)
        if not is_linear(layer) or isinstance(layer, Linear):
            raise TypeError(f"tgemm: layer is {layer}, expected a torch.nn.Linear or Conv1D that is not converted yet")
        weight: Any = layer.weight
        if not is_wide_float(weight):
            raise ValueError(f"tgemm: the weight is {weight.dtype}, expected 16 bits or more. Use from_quantized")
        kind, floats = (LinearFromConv1D, weight.t()) if is_conv1d(layer) else (cls, weight)
        stored = format.quantize(floats, group_size)
        return kind.of(format, stored, layer.bias, weight.dtype, activation, batch_invariant).train(layer.training)

    @classmethod
    def from_quantized(
        cls,
        weight: Tensor | None = None,
        weight_scale: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        precision: str | None = None,
        group_size: int | None = None,
        checkpoint_format: str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        activation: Activation | None = None,
        batch_invariant: bool = False,
        **published: Tensor,
    ) -> "Linear":
        """From one layer's tensors, named as a checkpoint names them. It keeps their values.

        Args:
            precision: By default the one that the tensors imply. An 8-bit `weight` implies 8-bit inputs.
            group_size: The checkpoint's, where a short last group leaves its tensors ambiguous.
            checkpoint_format: "gptq" (the default) or "gptq_v2", as a GPTQ checkpoint's config says.
            dtype: The type that the weight reads as, and that groups' scales take if that is exact.
        """
        tensors = {"weight": weight, "weight_scale": weight_scale, **published}
        format, stored = read_published(tensors, precision, group_size, checkpoint_format or "gptq")
        return cls.of(format, stored, bias, dtype, activation, batch_invariant)

    @classmethod
    def join(cls, gate: "Linear", up: "Linear", activation: str = "swiglu") -> "Linear":
        """One layer for `act(gate(x)) * up(x)`. `activation` is "swiglu", "geglu" or "geglu_tanh"."""
        if activation not in GATED.values():
            raise ValueError(f"tgemm: activation is {activation!r}, expected 'swiglu', 'geglu' or 'geglu_tanh'")
        is_plain = all(isinstance(half, Linear) and not half.activation for half in (gate, up))
        if not is_plain or gate.precision != up.precision or (gate.bias is None) != (up.bias is None):
            raise ValueError(
                f"tgemm: gate is {gate} and up is {up}, expected two torch_gemm.nn.Linear of one precision, with no "
                "activation, and with a bias each or none"
            )
        with torch.no_grad():
            stored = gate.format.join(gate.stored()[1], up.stored()[1])
            bias = None if gate.bias is None or up.bias is None else torch.cat([gate.bias, up.bias])
        invariant = gate.batch_invariant or up.batch_invariant
        return cls.of(gate.format, stored, bias, gate.input_dtype, activation, invariant).train(gate.training)

    @classmethod
    def of(
        cls,
        format: Format,
        stored: Weight,
        bias: Any,
        dtype: torch.dtype,
        activation: Activation | None = None,
        batch_invariant: bool = False,
    ) -> "Linear":
        rows, halving = stored.values.size(0), checked_halving_of(activation)
        if halving and rows % 2:
            raise ValueError(f"tgemm: the weight has {rows} outputs, expected an even number for a gated activation")
        if bias is not None and bias.shape != (rows,):
            raise ValueError(f"tgemm: bias has shape {list(bias.shape)}, expected [{rows}]")
        sizes = format.inputs_of(stored), rows // 2 if halving else rows
        layer = cls(*sizes, device="meta", activation=activation, batch_invariant=batch_invariant)
        layer.set_weight(format, stored, dtype)
        layer.store("bias", bias)
        return layer


class LinearFromConv1D(Linear):
    """A `Linear` in place of transformers' `Conv1D`, whose state dicts have a float weight as `[K, N]`."""

    def as_saved(self, name: str) -> dict[str, Tensor]:
        return super().as_saved(name) if self.precision else {name: self.weight.detach().t()}

    def from_saved_floats(self, weight: Tensor) -> Tensor:
        return weight.t()


def apply_layer(layer: LinearLayer, x: Any, activation: Activation | None, second: LinearLayer | None = None) -> Any:
    """The layer's product with this activation. It goes to `second` in 8 bits, if that is ready for them."""
    format, stored = layer.stored()
    into = None if second is None else second.stored()[1]
    if into is not None and format.calibrates and into.channel_scale is None:
        into = None
    bias = layer._parameters["bias"] if "bias" in layer._parameters else layer.bias  # noqa: SIM401
    return linear(x, format, stored, bias, activation, layer.batch_invariant, into)


def can_feed(first: LinearLayer, second: LinearLayer) -> bool:
    """A hook on the second layer expects floats, and those of a sharded layer pass on nothing else."""
    format, stored = first.stored()
    if not format.feeds or second._forward_pre_hooks:
        return False
    next_format, next_stored = second.stored()
    return format is next_format and not (is_dtensor(stored.values) or is_dtensor(next_stored.values))


def is_conv1d(layer: Module) -> bool:
    """Whether it is transformers' `Conv1D`, a linear layer with a `[K, N]` weight."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def is_linear(layer: Module) -> bool:
    return isinstance(layer, torch.nn.Linear) or is_conv1d(layer)


def shape_of(layer: Any) -> tuple[int, int]:
    """N and K."""
    rows, columns = layer.weight.shape
    return (columns, rows) if is_conv1d(layer) else (rows, columns)


def checked_halving_of(activation: Activation | None) -> str | None:
    if callable(activation):
        return halving_of(activation)
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(f"tgemm: activation is {activation!r}, expected a function or one of {', '.join(ACTIVATIONS)}")
    return "chunks" if activation in GATED.values() else None
