"""Finding the static scales with which an MLP's first layer writes 8 bits straight into its second."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torch_gemm.convert.conversion import Model
from torch_gemm.convert.fusion import fused_methods
from torch_gemm.convert.report import logger
from torch_gemm.nn.linear import LinearLayer
from torch_gemm.nn.module import refuse_under_a_graph

# A few batches underestimate most channels, so none gets less range than this share of them needed.
_ORDINARY_CHANNELS = 0.99
_CANDIDATES = 9


def calibrate(model: Model, batches: Iterable[Any]) -> Model:
    """Run a model that was converted to "fp8" or "int8" on typical inputs, and fix the scales inside each MLP.

    A batch is a tensor, a sequence of the model's arguments or a mapping of its keyword arguments. Values beyond
    those that are seen here may saturate. It returns the model, which a batch that fails leaves as it was.
    """
    if isinstance(batches, Tensor | Mapping):
        raise TypeError(
            f"tgemm: got a {type(batches).__name__}, expected an iterable of batches. For one, pass [batch]"
        )
    paths = {layer: path for path, layer in model.named_modules()}
    names = {second: paths[first] for first, second in _pairs_in(model) if first.format.calibrates}
    if not names:
        raise ValueError(
            "tgemm: the model has no MLP to calibrate, expected one that convert() has fused in 'fp8' or 'int8', and "
            "that is not sharded and has no hook or adapter. No other precision needs calibration"
        )
    for second in names:
        refuse_under_a_graph(second)
    seen = _observe(model, names, batches)
    if not seen:
        raise ValueError("tgemm: no batch reached an MLP, expected at least one that does")
    if broken := [names[layer] for layer, channels in seen.items() if not channels.largest.isfinite().all()]:
        raise ValueError(f"tgemm: the batches give NaN or infinity in {broken[0]}, expected finite values")
    if unseen := [name for layer, name in names.items() if layer not in seen]:
        logger.warning("tgemm: not calibrated, because no batch reached them: %s", ", ".join(unseen))
    for second, channels in seen.items():
        _set_channel_scale(second, _channel_scale(channels, second))
    return model


def _pairs_in(model: torch.nn.Module) -> list[tuple[LinearLayer, LinearLayer]]:
    """Each layer that could hand its result on in 8 bits, and the layer that would take it."""
    with _in_eval_mode(model):
        calls = [call for method in fused_methods(model) for call in method.calls() or ()]
    pairs = [(layer, layer.fed) for layer in model.modules() if isinstance(layer, LinearLayer)]
    return [(first, second) for first, second in (*pairs, *((call.module, call.second) for call in calls)) if second]


@contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _set_channel_scale(layer: LinearLayer, channel_scale: Tensor) -> None:
    """From now on the layer's input counts in these units, and the weight's columns make up for them."""
    format, stored = layer.stored()
    factors = channel_scale if stored.channel_scale is None else channel_scale / stored.channel_scale
    if stored.scale is not None and (factors == factors[0]).all():
        stored = stored._replace(scale=stored.scale * factors[0])  # spares the weight a second rounding
    else:
        stored = format.quantize(layer.dequantized().mul_(channel_scale), None)
    layer.set_weight(format, stored._replace(channel_scale=channel_scale), layer.input_dtype)


@dataclass
class _Channels:
    """What each of a layer's inputs has held."""

    largest: Tensor
    sum_of_squares: Tensor
    rows: int = 0

    def add(self, output: Tensor) -> None:
        values = output.reshape(-1, output.size(-1)).float()
        self.largest = torch.maximum(self.largest, values.abs().amax(0))
        self.sum_of_squares += values.square().sum(0)
        self.rows += len(values)


def _channel_scale(channels: _Channels, second: LinearLayer) -> Tensor:
    """One range for all channels but the outliers, which get their own.

    A few channels of a trained MLP are tens of times larger than the rest. One int8 range for all would leave the
    rest a few levels, but a channel's own range enlarges its column of the next weight, and so coarsens that. This
    takes the common range with the least error from both. fp8 has an exponent, and needs no such trade.
    """
    largest = channels.largest if channels.largest.any() else torch.ones_like(channels.largest)
    if (dtype := second.format.input_type).is_floating_point:
        return torch.full_like(largest, float(largest.max()) / torch.finfo(dtype).max)
    weight, mean_squares = second.dequantized().abs_(), channels.sum_of_squares / channels.rows
    column_squares = weight.square().sum(0)

    def rounding_error(ranges: Tensor) -> float:
        of_input = (ranges.square() * column_squares).sum()
        of_weight = (weight * ranges).amax(1).square().sum() * (mean_squares / ranges.square()).sum()
        return float(of_input + of_weight)

    widest, narrowest = largest.max(), largest[largest > 0].quantile(_ORDINARY_CHANNELS)
    commons = [widest * (narrowest / widest) ** (i / (_CANDIDATES - 1)) for i in range(_CANDIDATES)]
    return min((largest.clamp(min=common) for common in commons), key=rounding_error) / torch.iinfo(torch.int8).max


def _observe(
    model: torch.nn.Module, layers: Iterable[LinearLayer], batches: Iterable[Any]
) -> dict[LinearLayer, _Channels]:
    """A layer with a hook gets floats, also if it is calibrated already."""
    seen: dict[LinearLayer, _Channels] = {}

    def note(layer: LinearLayer, arguments: tuple[Tensor, ...], options: dict[str, Tensor]) -> None:
        values = arguments[0] if arguments else options["input"]
        values = torch.cat(values.unbind()) if values.is_nested else values
        if values.numel():
            nothing = values.new_zeros(2, values.size(-1), dtype=torch.float32)
            seen.setdefault(layer, _Channels(nothing[0], nothing[1])).add(values)

    with ExitStack() as undo, _in_eval_mode(model), torch.no_grad():
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        for batch in tqdm(batches, desc="Calibrating"):
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*batch if isinstance(batch, tuple | list) else [batch])
    return seen
