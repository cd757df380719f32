"""A checkpoint's quantised experts: one by one as linear layers, stacked, or as we save them."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_gemm.checkpoints import published
from torch_gemm.checkpoints.layers import Expected, Read
from torch_gemm.checkpoints.mixtures import common_format, in_one_form
from torch_gemm.formats import FLOATS
from torch_gemm.formats.base import Format, Weight, described
from torch_gemm.formats.stacks import fitted, stacked
from torch_gemm.integrations.checkpoint import StoredWeight
from torch_gemm.integrations.config import TgemmConfig
from torch_gemm.integrations.transformers.experts import become_experts, float_projections, projections_of, take_experts
from torch_gemm.nn.functional import Projection

# A single expert's layers, as Mixtral names them and as the others do.
_LAYERS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("w1", "w3"), ("gate_proj", "up_proj")],
    "up_proj": [("up_proj",)],
    "down_proj": [("w2",), ("down_proj",)],
}

ReadLayer = Callable[[dict[str, Tensor], Expected], Read]


def own_path(path: str) -> str | None:
    """The end of the path of a single expert's layer, such as `3.up_proj`."""
    found = re.search(r"\.(\d+\.\w+)$", path)
    return found[1] if found else None


def fill(
    module: Any,
    stored: list[list[StoredWeight]],
    read: ReadLayer,
    config: TgemmConfig,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Makes the module, which is on the meta device, the `Experts` of these weights, a list for each projection."""
    names, empty = projections_of(module), float_projections(module)
    if lacking := [name for name, weights in zip(names, stored, strict=True) if not weights]:
        raise ValueError(
            f"tgemm: the checkpoint lacks {lacking[0]} in a quantised form, which the other projection has"
        )
    if published.own_precision(stored[0][0].tensors):
        return _fill_as_saved(module, stored[0][0].tensors, config, device)
    shapes = [like.values.shape for like, _ in empty]
    # A square matrix does not show which way it is stored, but a layer never has two.
    is_turned = any(_is_turned(weights[0], shape) for weights, shape in zip(stored, shapes, strict=True))
    layers = [
        [read(*layer)[:2] for layer in _layers_of(name, weights, shape, is_turned)]
        for name, weights, shape in zip(names, stored, shapes, strict=True)
    ]
    format = common_format({format for projection in layers for format, _ in projection})
    if _orders_differ(layers[0], shapes[0][0]):
        format = FLOATS
    stacks = [_stack_of(format, layers.pop(0), shape[0], dtype) for shape in shapes]
    projections = [Projection(stack, bias) for stack, (_, bias) in zip(stacks, empty, strict=True)]
    become_experts(module, format, projections, config.batch_invariant)


def _fill_as_saved(module: Any, tensors: dict[str, Tensor], config: TgemmConfig, device: torch.device) -> None:
    if config.precision not in (None, precision := published.own_precision(tensors)):
        raise ValueError(f"tgemm: the experts were saved in {precision!r}, expected {config.precision!r}")
    take_experts(module, precision, None, config.batch_invariant)
    own, given = module.state_dict(), {}
    for name, tensor in published.with_own_names(tensors).items():
        is_e8m0 = name in own and tensor.dtype == torch.uint8 and own[name].itemsize == 1  # it is saved as bytes
        given[name] = (tensor.view(own[name].dtype) if is_e8m0 else tensor).to(device, copy=True)
    for name, weight in module.read(given, []).items():
        if name not in module.weight_names:
            raise ValueError(f"tgemm: there is {name} beside the experts' weights, which would be ignored")
        module.store(name, weight)


def _values_of(weight: StoredWeight) -> Tensor:
    published.require(weight.tensors, name := "weight_packed" if "weight_packed" in weight.tensors else "weight")
    return weight.tensors[name]


def _is_turned(weight: StoredWeight, shape: torch.Size) -> bool:
    return not weight.key.endswith(".weight") and _values_of(weight).shape[1:2] != shape[1:2]


def _layers_of(
    name: str, weights: list[StoredWeight], shape: torch.Size, is_turned: bool
) -> Iterator[tuple[dict[str, Tensor], Expected]]:
    """Expert by expert, a gate before its up layer."""
    experts, rows, inputs = shape
    if not weights[0].key.endswith(".weight"):
        key, tensors, _ = weights[0]
        if _values_of(weights[0]).shape[:1] != (experts,):
            raise ValueError(f"tgemm: {name} is {described(_values_of(weights[0]))}, expected {experts} experts")
        for index in range(experts):
            own = {each: x[index] if x.shape[:1] == (experts,) else x for each, x in tensors.items()}
            own = {each: x.flatten(1) if x.dim() == 3 else x.t() if is_turned else x for each, x in own.items()}
            yield own, Expected(rows, inputs, [key], [rows // 2] * 2 * (name == "gate_up_proj"))
        return
    by_path = {own_path(weight.key.removesuffix(".weight")): weight for weight in weights}
    names = next((each for each in _LAYERS[name] if f"0.{each[0]}" in by_path), _LAYERS[name][-1])
    for path in (f"{index}.{each}" for index in range(experts) for each in names):
        if path not in by_path:
            raise ValueError(f"tgemm: the checkpoint lacks the expert's layer {path}")
        key, tensors, _ = by_path.pop(path)
        if "bias" in tensors and tensors.pop("bias").any():
            raise ValueError(f"tgemm: {path} has a bias, expected none")
        yield tensors, Expected(rows // len(names), inputs, [key.removesuffix(".weight")])
    if by_path:
        raise ValueError(f"tgemm: there is {next(iter(by_path))} beside the experts' weights, which would be ignored")


def _orders_differ(layers: list[tuple[Format, Weight]], experts: int) -> bool:
    """Between a gate and its up layer, which then cannot be one weight."""
    orders = [None if weight.input_order is None else weight.input_order.tolist() for _, weight in layers]
    return len(layers) > experts and orders[::2] != orders[1::2]


def _stack_of(format: Format, layers: list[tuple[Format, Weight]], experts: int, dtype: torch.dtype) -> Weight:
    weights = in_one_form(format, layers)
    parts = len(weights) // experts

    def weight_of(index: int) -> Weight:
        own = [x if format.precision else Weight(x.values.to(dtype)) for x in weights[index * parts :][:parts]]
        return fitted(format, format.join(*own) if parts == 2 else own[0], dtype)

    return stacked(weight_of, experts)
