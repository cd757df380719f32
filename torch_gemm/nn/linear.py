"""A linear layer on the op. docs/models.md is the full reference."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import Parameter

from torch_gemm._ops import gemm, gemm_quant, quantize
from torch_gemm._shards import from_shard, local_shard
from torch_gemm.formats import eight_bit
from torch_gemm.nn import loading
from torch_gemm.nn.graphs import warn_of_stale_graphs

_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", *eight_bit.GATED.values())


class Quantized(NamedTuple):
    """What the first layer of an MLP hands to the second: 8-bit `values` that stand for `values * scale` in `dtype`.

    If the second is calibrated they count in units of its `channel_scale`, and may have no `scale`.
    """

    values: Tensor
    scale: Tensor | None
    dtype: torch.dtype


class Linear(loading.Loading, torch.nn.Linear):
    """`activation(x @ weight.t() + bias)` in one GEMM.

    Args:
        precision: None keeps the weight in `dtype`. "fp8" and "int8" store it with a scale for each output channel,
            and quantise each row of the input. "fp8_block" has one for each 128x128 block, and for 1x128 of the input.
        activation: As `gemm`'s. With a gated one the weight has `2 * out_features` rows, the gate's first.
        batch_invariant: Give a row the same bits whatever other rows are in the call.
    """

    weight_scale: Tensor | None
    channel_scale: Tensor | None
    format_version: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        precision: str | None = None,
        activation: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        eight_bit.check_precision(precision)
        if activation not in (None, *_ACTIVATIONS):
            raise ValueError(f"tgemm: activation is {activation!r}, expected None or one of {', '.join(_ACTIVATIONS)}")
        self.activation = activation
        super().__init__(in_features, 2 * out_features if self.gated else out_features, bias, device, dtype)
        self.out_features = out_features
        self.precision = precision
        self.batch_invariant = batch_invariant
        # Whether the weight is a Conv1D's own, of shape [K, N].
        self.transposed = False
        self._dtype = self.weight.dtype
        # A tuple keeps it from becoming a child.
        self._fed: tuple[Linear, ...] = ()
        for name in ("weight_scale", "channel_scale", "format_version"):
            self.register_buffer(name, None)
        if precision is not None:
            self._store(*eight_bit.quantize_weight(self.weight, precision), self.bias)

    @classmethod
    def from_float(
        cls,
        layer: torch.nn.Module,
        precision: str | None = None,
        *,
        activation: str | None = None,
        batch_invariant: bool = False,
    ) -> "Linear":
        """From a `torch.nn.Linear` or GPT-2's `Conv1D`. It shares the bias, and the weight unless it quantises it."""
        eight_bit.check_precision(precision)
        if not is_linear(layer) or isinstance(layer, Linear):
            raise TypeError(f"tgemm: layer is {layer}, expected a torch.nn.Linear or Conv1D that is not converted yet")
        weight: Any = layer.weight
        bias: Any = layer.bias
        if not weight.is_floating_point() or weight.element_size() == 1:
            raise ValueError(f"tgemm: the weight is {weight.dtype}, expected 16 bits or more. Use from_quantized")
        options: dict[str, Any] = {"dtype": weight.dtype, "activation": activation, "batch_invariant": batch_invariant}
        if precision is None:
            return cls._of(weight, None, bias, transposed=is_conv1d(layer), **options).train(layer.training)
        values, scale = eight_bit.quantize_weight(weight.t() if is_conv1d(layer) else weight, precision)
        return cls._of(values, scale, bias, precision=precision, **options).train(layer.training)

    @classmethod
    def from_quantized(
        cls,
        weight: Tensor,
        weight_scale: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        activation: str | None = None,
        batch_invariant: bool = False,
        **published: Tensor,
    ) -> "Linear":
        """From an `[N, K]` float8_e4m3fn or int8 weight, with its tensors named as a checkpoint names them.

        `weight_scale`, or `weight_scale_inv`, multiplies the weight. It has one element, one for each output channel
        or, for fp8, one for each 128x128 block. `dtype` is the input type that `warmup` prepares for.
        """
        tensors = loading.with_own_names({"weight_scale": weight_scale, **published})
        if tensors.keys() != {"weight_scale"}:
            raise ValueError(
                f"tgemm: beside weight and bias there are {sorted(tensors)}, expected weight_scale or weight_scale_inv"
            )
        scale = tensors["weight_scale"]
        options: dict[str, Any] = {"dtype": dtype, "activation": activation, "batch_invariant": batch_invariant}
        return cls._of(weight, scale, bias, precision=eight_bit.precision_of(weight, scale), **options)

    @classmethod
    def join(cls, gate: "Linear", up: "Linear", activation: str = "swiglu") -> "Linear":
        """One layer for `act(gate(x)) * up(x)`. `activation` is "swiglu", "geglu" or "geglu_tanh"."""
        if activation not in eight_bit.GATED.values():
            raise ValueError(f"tgemm: activation is {activation!r}, expected 'swiglu', 'geglu' or 'geglu_tanh'")
        if any(not isinstance(half, Linear) or half.activation for half in (gate, up)) or (
            gate.precision != up.precision or any(half.transposed or half.calibrated for half in (gate, up))
        ):
            raise ValueError(
                f"tgemm: gate is {gate} and up is {up}, expected two torch_gemm.nn.Linear of one precision, with "
                "[N, K] weights, no activation and no calibration"
            )
        halves = [loading.with_own_names(half.state_dict()) for half in (gate, up)]
        joined = eight_bit.join_halves(halves[0], halves[1], gate.precision)
        return cls._of(
            joined["weight"],
            joined.get("weight_scale"),
            joined.get("bias"),
            dtype=gate.input_dtype,
            precision=gate.precision,
            activation=activation,
            batch_invariant=gate.batch_invariant or up.batch_invariant,
        ).train(gate.training)

    def feed(self, second: "Linear") -> None:
        """Promise that this layer's result goes to `second` alone, so that it may be `Quantized` in the epilogue.

        "fp8_block" does that at once, and "fp8" and "int8" after `calibrate`.
        """
        if self.precision is None or self.precision != getattr(second, "precision", None):
            raise ValueError(f"tgemm: the layers are {self} and {second}, expected one 8-bit precision")
        self._fed = (second,)

    @property
    def fed(self) -> "Linear | None":
        """The layer that takes this one's result in 8 bits. The hooks of a sharded layer pass on nothing but floats."""
        return self._fed[0] if self._fed and not self.sharded and not self._fed[0].sharded else None

    @property
    def gated(self) -> bool:
        return self.activation in eight_bit.GATED.values()

    @property
    def calibrated(self) -> bool:
        return self.channel_scale is not None

    @property
    def sharded(self) -> bool:
        return isinstance(self.weight, DTensor)

    @property
    def input_dtype(self) -> torch.dtype:
        """What the weight's type would be if it were not quantised."""
        return self._dtype if self.precision else self.weight.dtype

    def dequantized(self) -> Tensor:
        """The `[N, K]` weight that the layer multiplies by, as a new float32 tensor."""
        weight = (self.weight.t() if self.transposed else self.weight).detach().to(torch.float32, copy=True)
        if self.weight_scale is None:
            return weight
        scale = self.weight_scale
        if self.precision == "fp8_block":
            scale = eight_bit.scale_of_each_row(scale, len(weight)).repeat_interleave(eight_bit.SCALE_BLOCK, 1)
        weight *= scale[:, : self.in_features]
        return weight if self.channel_scale is None else weight.div_(self.channel_scale)

    def forward(self, input: Tensor | Quantized) -> Any:
        tensors: list[Any] = [self.weight, self.weight_scale, self.bias]
        if self.weight.dim() == 2:
            return self._multiply(input, *tensors)
        # ColwiseParallel keeps a gated layer's tensors as [gate or up, row, ...], so each rank has a gated layer.
        x: Any = input
        local: list[Any] = [tensor if tensor is None else tensor.to_local().flatten(0, 1) for tensor in tensors]
        result = self._multiply(local_shard(x, [Replicate()]), *local)
        return from_shard(result, x, [Shard(x.dim() - 1)], (*x.shape[:-1], self.out_features))

    def extra_repr(self) -> str:
        options = {name: getattr(self, name) for name in ("precision", "activation", "batch_invariant", "transposed")}
        return ", ".join([super().extra_repr(), *(f"{name}={value}" for name, value in options.items() if value)])

    def _multiply(self, x: Tensor | Quantized, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Any:
        b = weight if self.transposed else weight.t()
        options: dict[str, Any] = {"bias": bias, "activation": self.activation, "batch_invariant": self.batch_invariant}
        if not isinstance(x, Quantized):
            # One layout of the input bounds the kernels that a layer can need.
            x = x.contiguous()
            if scale is None:
                return gemm(x, b, **options)
            x = self._quantized(x)
        if scale is None:
            raise TypeError(f"tgemm: the input is quantised, expected a tensor for {self}, which is not")

        in_blocks = self.precision == "fp8_block"
        options |= {"scale_a": x.scale, "scale_b": scale.t(), "scale_block": eight_bit.SCALE_BLOCK if in_blocks else 0}
        if in_blocks and self.fed is not None:
            return Quantized(*gemm_quant(x.values, b, **options), x.dtype)
        if self.fed is not None and self.fed.calibrated:
            values = gemm(x.values, b, out_scale=self.fed.channel_scale, out_dtype=weight.dtype, **options)
            # int8 has no NaN, so a row's scale carries it: 1, or NaN where the input's is not finite.
            return Quantized(
                values, x.scale / x.scale if x.scale is not None and weight.dtype == torch.int8 else None, x.dtype
            )
        return gemm(x.values, b, out_dtype=x.dtype, **options)

    def _quantized(self, x: Tensor) -> Quantized:
        if torch.compiler.is_compiling():
            from torch_gemm.compile import shared_inputs  # noqa: F401  (it imports Inductor, which takes seconds)
        dtype, device = x.dtype, x.device.type
        if dtype == torch.float64:
            x = x.float()
        elif device != "meta" and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        if self.channel_scale is not None:
            x = x / self.channel_scale
        return Quantized(*quantize(x, self.weight.dtype, "block" if self.precision == "fp8_block" else "row"), dtype)

    @classmethod
    def _of(
        cls, weight: Tensor, scale: Tensor | None, bias: Tensor | None, transposed: bool = False, **options: Any
    ) -> "Linear":
        rows, columns = weight.shape[::-1] if transposed else weight.shape
        halves = 2 if options["activation"] in eight_bit.GATED.values() else 1
        if rows % halves:
            raise ValueError(f"tgemm: the weight has {rows} outputs, expected an even number for a gated activation")
        if bias is not None and bias.shape != (rows,):
            raise ValueError(f"tgemm: bias has shape {list(bias.shape)}, expected [{rows}]")
        layer = cls(columns, rows // halves, device="meta", **options)
        layer.transposed = transposed
        layer._store(weight, scale, bias)
        return layer

    def _store(self, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> None:
        if scale is not None and self.precision is not None:
            shape = eight_bit.scale_shape(self.precision, weight.size(0), weight.size(1), self.gated)
            self.weight_scale = eight_bit.fit_scale(scale, self.precision, weight.shape, shape).to(weight.device)
            self.format_version = loading.format_version(weight.device)
        self.weight = _as_parameter(weight)
        self.register_parameter("bias", None if bias is None else _as_parameter(bias))

    def _set_channel_scale(self, channel_scale: Tensor) -> None:
        """From now on the input counts in these units, and the weight's columns make up for them."""
        factors = channel_scale if self.channel_scale is None else channel_scale / self.channel_scale
        if self.weight_scale is not None and (factors == factors[0]).all():
            self.weight_scale = self.weight_scale * factors[0]  # spares the weight a second rounding
        else:
            weight = self.dequantized().mul_(channel_scale)
            self._store(*eight_bit.quantize_weight(weight, str(self.precision)), self.bias)
        self.channel_scale = channel_scale

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """Behind `.to()`, `.half()` and their kin. An 8-bit weight and the scales move, but keep their types."""
        fixed = [self.weight, *self.buffers(recurse=False)] if self.precision else []
        device = self.weight.device

        def keeping_fixed_types(tensor: Tensor) -> Tensor:
            sample = fn(torch.empty(0, dtype=tensor.dtype, device=device))
            keep = sample.dtype != tensor.dtype and any(tensor is other for other in fixed)
            return tensor.to(sample.device) if keep else fn(tensor)

        super()._apply(keeping_fixed_types, recurse)  # type: ignore[no-untyped-call]
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=device)).dtype
        return self

    def _as_stored(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        own = loading.with_own_names(tensors)
        if "weight" in own and own["weight"].dim() > self.weight.dim():  # gathered from ColwiseParallel's gated layer
            own = {name: tensor.flatten(0, 1) if tensor.dim() > 1 else tensor for name, tensor in own.items()}
        if "channel_scale" in own and self.precision not in ("fp8", "int8"):
            raise ValueError(f"tgemm: the checkpoint is calibrated, expected a layer in 'fp8' or 'int8', not {self}")
        # A weight that came later would pass for an uncalibrated one.
        if "channel_scale" in own and "weight" not in own:
            raise ValueError("tgemm: channel_scale comes without its weight. Load all the files as one dictionary")
        if self.weight_scale is None or self.precision is None:
            return own
        if "weight" in own:
            own["weight"] = own["weight"].contiguous()
            marker = self.format_version if self.sharded else loading.format_version(own["weight"].device)
            own["format_version"] = marker
        if "weight_scale" in own and not self.sharded:
            shapes = self.weight.shape, self.weight_scale.shape
            own["weight_scale"] = eight_bit.fit_scale(own["weight_scale"], self.precision, *shapes)
        return own

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        loading.adapt(self, state_dict, prefix)
        before = self.channel_scale
        # The layer ends up calibrated exactly if the checkpoint's was.
        if prefix + "channel_scale" not in state_dict:
            self.channel_scale = None if prefix + "weight" in state_dict else self.channel_scale
        elif self.channel_scale is None and self.weight_scale is not None:
            self.channel_scale = self.weight_scale.new_ones(self.in_features)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if self.channel_scale is not before:
            warn_of_stale_graphs(self.weight.device)


def is_conv1d(layer: torch.nn.Module) -> bool:
    """Whether it is transformers' `Conv1D`, a linear layer with a `[K, N]` weight."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def is_linear(layer: torch.nn.Module) -> bool:
    return isinstance(layer, torch.nn.Linear) or is_conv1d(layer)


def _as_parameter(tensor: Tensor) -> Parameter:
    """A float parameter stays the same object, and so stays tied."""
    if isinstance(tensor, Parameter) and tensor.element_size() > 1:
        return tensor
    return Parameter(tensor.detach().contiguous(), requires_grad=False)
