"""Finding the static scales with which an MLP's first layer writes 8 bits straight into its second."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torch_gemm.convert.conversion import Model
from torch_gemm.convert.report import logger
from torch_gemm.nn import Linear
from torch_gemm.nn.graphs import warn_of_stale_graphs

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
            f"tgemm: batches is a {type(batches).__name__}, expected an iterable of batches. For one, pass [batch]"
        )
    names = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, Linear) and layer.fed is not None and layer.format.calibrates
    }
    if not names:
        raise ValueError(
            "tgemm: the model has no MLP to calibrate, expected one that convert() has fused in 'fp8' or 'int8', and "
            "that is not sharded. No other precision needs calibration"
        )
    seen = _observe(model, names, batches)
    if not seen:
        raise ValueError("tgemm: no batch reached an MLP, expected at least one that does")
    if broken := [names[layer] for layer, channels in seen.items() if not channels.largest.isfinite().all()]:
        raise ValueError(f"tgemm: the batches give NaN or infinity in {broken[0]}, expected finite values")
    if unseen := [name for layer, name in names.items() if layer not in seen]:
        logger.warning("tgemm: not calibrated, because no batch reached them: %s", ", ".join(unseen))
    for device in {layer.weight.device for layer in seen}:
        warn_of_stale_graphs(device)
    for layer, channels in seen.items():
        if layer.fed is not None:
            layer.fed._set_channel_scale(_channel_scale(channels, layer.fed))
    return model


@dataclass
class _Channels:
    """What each of a layer's output channels has held."""

    largest: Tensor
    sum_of_squares: Tensor
    rows: int = 0

    def add(self, output: Tensor) -> None:
        values = output.reshape(-1, output.size(-1)).float()
        self.largest = torch.maximum(self.largest, values.abs().amax(0))
        self.sum_of_squares += values.square().sum(0)
        self.rows += len(values)


def _channel_scale(channels: _Channels, second: Linear) -> Tensor:
    """One range for all channels but the outliers, which get their own.

    A few channels of a trained MLP are tens of times larger than the rest. One int8 range for all would leave the
    rest a few levels, but a channel's own range enlarges its column of the next weight, and so coarsens that. This
    takes the common range with the least error from both. fp8 has an exponent, and needs no such trade.
    """
    largest = channels.largest if channels.largest.any() else torch.ones_like(channels.largest)
    if second.weight.is_floating_point():
        return torch.full_like(largest, float(largest.max()) / torch.finfo(second.weight.dtype).max)
    weight, mean_squares = second.dequantized().abs_(), channels.sum_of_squares / channels.rows
    column_squares = weight.square().sum(0)

    def rounding_error(ranges: Tensor) -> float:
        of_input = (ranges.square() * column_squares).sum()
        of_weight = (weight * ranges).amax(1).square().sum() * (mean_squares / ranges.square()).sum()
        return float(of_input + of_weight)

    widest, narrowest = largest.max(), largest[largest > 0].quantile(_ORDINARY_CHANNELS)
    commons = [widest * (narrowest / widest) ** (i / (_CANDIDATES - 1)) for i in range(_CANDIDATES)]
    return min((largest.clamp(min=common) for common in commons), key=rounding_error) / torch.iinfo(torch.int8).max


def _observe(model: torch.nn.Module, layers: Iterable[Linear], batches: Iterable[Any]) -> dict[Linear, _Channels]:
    seen: dict[Linear, _Channels] = {}

    def note(layer: Linear, _: Linear, arguments: tuple[Tensor, ...], options: dict[str, Tensor]) -> None:
        values = arguments[0] if arguments else options["input"]
        if values.numel():
            nothing = values.new_zeros(2, values.size(-1), dtype=torch.float32)
            seen.setdefault(layer, _Channels(nothing[0], nothing[1])).add(values)

    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for layer in layers:
            undo.enter_context(layer._fed[0].register_forward_pre_hook(partial(note, layer), with_kwargs=True))
            # So that its result comes as floats, also if it is calibrated already.
            undo.callback(setattr, layer, "_fed", layer._fed)
            layer._fed = ()
        for batch in tqdm(batches, desc="Calibrating"):
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*batch if isinstance(batch, tuple | list) else [batch])
    return seen
