"""Finding the static scales with which an MLP's first layer writes 8 bits straight into its second."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torch_gemm._convert import Model, logger
from torch_gemm._ops import quantize
from torch_gemm.nn import Linear


def calibrate(model: Model, batches: Iterable[Any]) -> Model:
    """Run a model that was converted to "fp8" or "int8" on typical inputs, and fix the scale inside each MLP.

    A batch is a tensor, a sequence of the model's arguments or a mapping of its keyword arguments. Values beyond
    the largest that is seen here will saturate. It returns the model, which a failure leaves as it was.
    """
    if isinstance(batches, Tensor | Mapping):
        raise TypeError(
            f"tgemm: batches is a {type(batches).__name__}, expected an iterable of batches. For one, pass [batch]"
        )
    names = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, Linear) and layer.fed is not None and layer.precision != "fp8_block"
    }
    if not names:
        raise ValueError(
            "tgemm: the model has no MLP to calibrate, expected one that convert() has fused in 'fp8' or 'int8', and "
            "that is not sharded. 'fp8_block' needs no calibration"
        )
    largest = _largest_outputs(model, names, batches)
    if not largest:
        raise ValueError("tgemm: no batch reached an MLP, expected at least one that does")
    if broken := [names[layer] for layer, value in largest.items() if not value.isfinite()]:
        raise ValueError(f"tgemm: the batches give NaN or infinity in {broken[0]}, expected finite values")
    if unseen := [name for layer, name in names.items() if layer not in largest]:
        logger.warning("tgemm: not calibrated, because no batch reached them: %s", ", ".join(unseen))
    for layer, value in largest.items():
        _, layer.out_scale = quantize(value.reshape(1), layer.weight.dtype, "tensor")
    return model


def _largest_outputs(model: torch.nn.Module, layers: Iterable[Linear], batches: Iterable[Any]) -> dict[Linear, Tensor]:
    largest: dict[Linear, Tensor] = {}

    def observe(layer: Linear, _: Any, output: Tensor) -> None:
        if output.numel():
            value = output.abs().amax().float()
            largest[layer] = torch.maximum(largest.get(layer, value), value)

    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for layer in layers:
            undo.callback(setattr, layer, "out_scale", layer.out_scale)
            layer.out_scale = None
            undo.enter_context(layer.register_forward_hook(observe))
        for batch in tqdm(batches, desc="Calibrating"):
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*batch if isinstance(batch, tuple | list) else [batch])
    return largest
