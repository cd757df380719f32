"""A linear layer on the op. What depends on how its weight is stored is in `torch_gemm.formats`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_gemm._dtensors import is_dtensor
from torch_gemm._ops import ACTIVATIONS, GATED, gemm
from torch_gemm.epilogues.tracing import halving_of
from torch_gemm.formats import FORMATS, format_implied_by, format_named
from torch_gemm.formats.base import STORED_NAMES, Format, Quantized, Weight, is_wide_float
from torch_gemm.formats.published import CHECKPOINT_FORMATS, GROUP_SIZE
from torch_gemm.nn import loading, restoring
from torch_gemm.nn.adapters import Adaptable
from torch_gemm.nn.eager import in_one_call
from torch_gemm.nn.graphs import warn_of_stale_graphs
from torch_gemm.nn.loading import MARKER
from torch_gemm.nn.mixture import Activation
from torch_gemm.nn.quantized import Quantizable, as_parameter
from torch_gemm.nn.restoring import WEIGHT_BUFFERS

_BUFFERS = (*WEIGHT_BUFFERS, GROUP_SIZE, "format_version")


class Linear(Quantizable, Adaptable, torch.nn.Linear):
    """`activation(x @ weight.t() + bias)` in one GEMM.

    Args:
        precision: None keeps the weight in `dtype`. "fp8" and "int8" store it with a scale for each output channel,
            and quantise each row of the input. "fp8_block" has one for each 128x128 block, and for 1x128 of the input.
            "int8_weight", "fp8_weight", "int4_weight", "mxfp4_weight" and "nvfp4_weight" leave the input in 16 bits.
            "int4_fp8" is "int4_weight" with the input of "fp8".
        group_size: How many inputs share a scale in the last six, or 0 for all. By default 128 for int4, and 0 for
            8 bits. mxfp4's is 32 and nvfp4's 16.
        activation: One of `gemm`'s, or a function as for its `epilogue`. With one that halves the columns, the weight
            has `2 * out_features` rows.
        batch_invariant: Give a row the same bits whatever other rows are in the call.
    """

    weight_scale: Tensor | None
    weight_zero_point: Tensor | None
    channel_scale: Tensor | None
    format_version: Tensor | None
    # Whether a plain call applies `activation`, and hands `fed` 8 bits. In a converted MLP, only the MLP's call does.
    activates = True
    feeds = True
    was_conv1d = False
    # The precision that release 0.1.0 gave this layer, if it now stays in floats. Its state dicts have it so.
    released_precision: str | None = None
    _halving: str | None = None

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
        self.group_size = format_named(precision).checked_group_size(group_size)
        if not callable(activation) and activation not in (None, *ACTIVATIONS):
            raise ValueError(
                f"tgemm: activation is {activation!r}, expected None, a function or one of {', '.join(ACTIVATIONS)}"
            )
        halving = _halving_of(activation)
        super().__init__(in_features, 2 * out_features if halving else out_features, bias, device, dtype)
        self.activation, self._halving = activation, halving
        self.out_features = out_features
        self.precision = precision
        self.batch_invariant = batch_invariant
        # Whether the weight is a Conv1D's own, of shape [K, N].
        self.transposed = False
        self._dtype = self.weight.dtype
        # A tuple keeps it from becoming a child.
        self._fed: tuple[Linear, ...] = ()
        for name in _BUFFERS:
            self.register_buffer(name, None)
        self._store(self.format.quantize(self.weight, self.group_size), self.bias)

    @classmethod
    def from_float(
        cls,
        layer: torch.nn.Module,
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
        bias: Any = layer.bias
        if not is_wide_float(weight):
            raise ValueError(f"tgemm: the weight is {weight.dtype}, expected 16 bits or more. Use from_quantized")
        options: dict[str, Any] = {"dtype": weight.dtype, "activation": activation, "batch_invariant": batch_invariant}
        transposed = is_conv1d(layer) and precision is None
        stored = format.quantize(weight.t() if is_conv1d(layer) and not transposed else weight, group_size)
        new = cls._of(format, stored, bias, transposed, **options).train(layer.training)
        new.was_conv1d = is_conv1d(layer)
        return new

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
            dtype: The input type that `warmup` prepares for, and that groups' scales take if that is exact.
        """
        if checkpoint_format not in (None, *CHECKPOINT_FORMATS):
            raise ValueError(f"tgemm: checkpoint_format is {checkpoint_format!r}, expected None, 'gptq' or 'gptq_v2'")
        tensors = loading.with_own_names({"weight": weight, "weight_scale": weight_scale, **published})
        if others := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
            raise TypeError(f"tgemm: {others[0]} is a {type(tensors[others[0]]).__name__}, expected a tensor")
        format = format_implied_by(tensors) if precision is None else format_named(precision)
        options: dict[str, Any] = {"dtype": dtype, "activation": activation, "batch_invariant": batch_invariant}
        return cls._of(format, format.read(tensors, group_size, checkpoint_format), bias, **options)

    @classmethod
    def join(cls, gate: "Linear", up: "Linear", activation: str = "swiglu") -> "Linear":
        """One layer for `act(gate(x)) * up(x)`. `activation` is "swiglu", "geglu" or "geglu_tanh"."""
        if activation not in GATED.values():
            raise ValueError(f"tgemm: activation is {activation!r}, expected 'swiglu', 'geglu' or 'geglu_tanh'")
        if any(not isinstance(half, Linear) or half.activation for half in (gate, up)) or (
            gate.precision != up.precision or any(half.transposed or half.calibrated for half in (gate, up))
        ):
            raise ValueError(
                f"tgemm: gate is {gate} and up is {up}, expected two torch_gemm.nn.Linear of one precision, with "
                "[N, K] weights, no activation and no calibration"
            )
        halves = [loading.with_own_names(half.state_dict()) for half in (gate, up)]
        joined: dict[str, Any] = gate.format.join(halves[0], halves[1], gate.group_size)
        stored: list[Any] = [joined.get(name) for name in STORED_NAMES]
        return cls._of(
            gate.format,
            Weight(*stored)._replace(group_size=gate.group_size),
            joined.get("bias"),
            dtype=gate.input_dtype,
            activation=activation,
            batch_invariant=gate.batch_invariant or up.batch_invariant,
        ).train(gate.training)

    def feed(self, second: "Linear") -> None:
        """Promise that this layer's result goes to `second` alone, so that it may be `Quantized` in the epilogue.

        "fp8_block" does that at once, and "fp8" and "int8" after `calibrate`.
        """
        if not self.format.feeds or self.precision != getattr(second, "precision", None):
            raise ValueError(
                f"tgemm: the layers are {self} and {second}, expected one 8-bit precision: 'fp8', 'int8' or 'fp8_block'"
            )
        self._fed = (second,)

    def activate_on_request(self, activation: str) -> None:
        """A call with `activate=True` applies it. For any other, this stays the plain linear layer that it was."""
        self.activation, self.activates = activation, False
        if self.gated and self.precision:
            self._store(self._stored(), self.bias)

    @property
    def format(self) -> Format:
        return FORMATS[self.precision]

    @property
    def fed(self) -> "Linear | None":
        """The layer that takes this one's result in 8 bits. The hooks of a sharded layer pass on nothing but floats."""
        if not self._fed or self.sharded or self._fed[0].sharded:
            return None
        return self._fed[0] if self._fed[0].precision == self.precision else None

    @property
    def gated(self) -> bool:
        """Whether the weight's rows are two halves, the gate's first."""
        return self.activation in GATED.values() or self._halving == "chunks"

    @property
    def activated_features(self) -> int:
        return self.out_features // 2 if self.gated and not self.activates else self.out_features

    @property
    def calibrated(self) -> bool:
        return self.channel_scale is not None

    @property
    def sharded(self) -> bool:
        return is_dtensor(self._parameters.get("weight"))

    def dequantized(self) -> Tensor:
        """The `[N, K]` weight that the layer multiplies by, as a new float32 tensor."""
        return self.format.dequantize(self._stored())

    def forward(
        self, input: Tensor | Quantized, *, activate: bool = False, feed: bool = False, half: int | None = None
    ) -> Any:
        """The keywords are for a converted MLP, and for the halves of its joined layer."""
        activation = self.activation if (activate or self.activates) and half is None else None
        fed = self.fed if self._fed and (feed or self.feeds) and self._hands_on() else None
        if half is None and (y := in_one_call(self, input, activation, fed is not None)) is not None:
            return y
        weight, bias = self._stored(), self.bias
        if weight.values.dim() > 2:
            from torch_gemm.distributed.shards import on_gated_shards

            if activation is None:
                raise RuntimeError(
                    "tgemm: a gated layer that is sharded runs only with its activation, so a hook or an adapter "
                    "cannot come between them. Convert with fuse=False"
                )
            return on_gated_shards(partial(self._multiply, activation=activation), input, weight, bias)
        if half is not None:
            return self._multiply(input, weight.half(half), None if bias is None else bias.chunk(2)[half])
        return self._multiply(input, weight, bias, activation, fed)

    def extra_repr(self) -> str:
        names = "precision", "group_size", "activation", "batch_invariant", "transposed"
        options = {name: getattr(self, name) for name in names}
        if not self.activates:
            options["activation"] = f"{self.activation} in its MLP"
        return ", ".join([super().extra_repr(), *(f"{name}={value}" for name, value in options.items() if value)])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 had neither groups nor their buffers."""
        super().__setstate__({"group_size": None, **state})  # type: ignore[no-untyped-call]
        for name in _BUFFERS:
            self._buffers.setdefault(name, None)
        self._lay_out()

    def _multiply(
        self,
        x: Tensor | Quantized,
        weight: Weight,
        bias: Tensor | None,
        activation: Activation | None = None,
        fed: "Linear | None" = None,
    ) -> Any:
        format = self.format
        if not isinstance(x, Quantized):
            x = x.contiguous()  # one layout of the input bounds the kernels that a layer can need
        elif not format.feeds:
            raise TypeError(f"tgemm: the input is quantised, expected a tensor for {self}")
        arguments = format.arguments(x, weight)
        arguments.update(bias=bias, batch_invariant=self.batch_invariant)
        arguments["epilogue" if callable(activation) else "activation"] = activation
        if fed is not None:
            return format.feed(arguments, fed.channel_scale)
        return gemm(**arguments)

    def _hands_on(self) -> bool:
        """Whether the next layer is ready to take the result in 8 bits."""
        return not FORMATS[self.precision].calibrates or self._fed[0]._buffers["channel_scale"] is not None

    def _stored(self) -> Weight:
        buffers = self._buffers  # far quicker than attributes
        return Weight(
            self.weight.t() if self.transposed else self.weight,
            buffers["weight_scale"],
            buffers["weight_zero_point"],
            buffers["weight_scale_2"],
            buffers["channel_scale"],
            buffers["input_order"],
            self.group_size,
        )

    @classmethod
    def _of(
        cls, format: Format, weight: Weight, bias: Tensor | None, transposed: bool = False, **options: Any
    ) -> "Linear":
        rows, columns = weight.values.shape[::-1] if transposed else (len(weight.values), format.inputs_of(weight))
        halves = 2 if _halving_of(options["activation"]) else 1
        if rows % halves:
            raise ValueError(f"tgemm: the weight has {rows} outputs, expected an even number for a gated activation")
        if bias is not None and bias.shape != (rows,):
            raise ValueError(f"tgemm: bias has shape {list(bias.shape)}, expected [{rows}]")
        layer = cls(columns, rows // halves, device="meta", precision=format.precision, **options)
        layer.transposed = transposed
        layer._store(weight, bias)
        return layer

    def _store(self, weight: Weight, bias: Tensor | None) -> None:
        weight = self.format.fit(weight, self._dtype, self.gated)
        device, tensors = weight.values.device, weight.by_name()
        for name in WEIGHT_BUFFERS:
            setattr(self, name, tensors[name].to(device).contiguous() if name in tensors else None)
        self.group_size = weight.group_size
        if weight.group_size is not None:
            setattr(self, GROUP_SIZE, torch.tensor(weight.group_size, dtype=torch.int32, device=device))
        if self.precision is not None:
            self.format_version = loading.format_version(device)
        self.weight = as_parameter(weight.values)
        self.register_parameter("bias", None if bias is None else as_parameter(bias))
        self._lay_out()

    def _weights(self) -> list[Tensor]:
        return [self.weight]

    def _lay_out(self) -> None:
        super()._lay_out()
        if self.sharded:
            return
        if (aligned := self.format.with_aligned_rows(self.weight)) is not self.weight:
            self.weight.data = aligned
        if self.weight_zero_point is not None:
            self.weight_zero_point = self.format.with_adjoining_outputs(self.weight_zero_point, self.activated_features)

    def _set_channel_scale(self, channel_scale: Tensor) -> None:
        """From now on the input counts in these units, and the weight's columns make up for them."""
        factors = channel_scale if self.channel_scale is None else channel_scale / self.channel_scale
        if self.weight_scale is not None and (factors == factors[0]).all():
            self.weight_scale = self.weight_scale * factors[0]  # spares the weight a second rounding
        else:
            self._store(self.format.quantize(self.dequantized().mul_(channel_scale), None), self.bias)
        self.channel_scale = channel_scale
        self._lay_out()

    def _as_stored(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return restoring.as_stored(self, tensors)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        loading.adapt(self, state_dict, prefix)
        own = loading.below(state_dict, prefix)
        if restoring.returns_to_floats(self, own):
            restoring.drop_precision(self, own["weight"])
            warn_of_stale_graphs(self.weight.device)
        elif restoring.regains_precision(self, own):
            restoring.take_released_precision(self)
            warn_of_stale_graphs(self.weight.device)
        before = restoring.form_of(self)
        if self.precision is not None:
            if "weight" in own:
                restoring.make_room_for(self, own)
            state_dict[prefix + MARKER] = self._parameters[MARKER]
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._lay_out()
        if any(old is not new for old, new in zip(before, restoring.form_of(self), strict=True)):
            warn_of_stale_graphs(self.weight.device)


def is_conv1d(layer: torch.nn.Module) -> bool:
    """Whether it is transformers' `Conv1D`, a linear layer with a `[K, N]` weight."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def is_linear(layer: torch.nn.Module) -> bool:
    return isinstance(layer, torch.nn.Linear) or is_conv1d(layer)


def shape_of(layer: Any) -> tuple[int, int]:
    """N and K, of a layer that is not converted."""
    rows, columns = layer.weight.shape
    return (columns, rows) if is_conv1d(layer) else (rows, columns)


def _halving_of(activation: Activation | None) -> str | None:
    return halving_of(activation) if callable(activation) else "chunks" if activation in GATED.values() else None
