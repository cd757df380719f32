"""A checkpoint's quantised experts: one by one as linear layers, stacked as gpt-oss has them, or as we save them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_gemm.checkpoints import published
from torch_gemm.checkpoints.reading import read_weight
from torch_gemm.checkpoints.state_dicts import below
from torch_gemm.formats import format_named
from torch_gemm.formats.base import Weight
from torch_gemm.formats.stacks import fitted, stacked
from torch_gemm.integrations.transformers.experts import become_experts, float_projections, projections_of, take_experts
from torch_gemm.nn import Linear
from torch_gemm.nn.functional import Projection

# A single expert's layers, as Mixtral names them and as the others do.
_LAYERS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("w1", "w3"), ("gate_proj", "up_proj")],
    "up_proj": [("up_proj",)],
    "down_proj": [("w2",), ("down_proj",)],
}

# From a layer's name below the module, its tensors, and the float layer that it stands for.
ReadLinear = Callable[[str, dict[str, Tensor], torch.nn.Linear], Linear]


def fill(
    module: Any, tensors: dict[str, Tensor], read: ReadLinear, precision: str | None, batch_invariant: bool
) -> None:
    """Makes the module, which is on the meta device, the `Experts` that these tensors describe."""
    if own := published.own_precision(tensors):
        if precision not in (None, own):
            raise ValueError(f"tgemm: the experts were saved in {own!r}, expected {precision!r}")
        take_experts(module, own, None, batch_invariant)
        biases = {name: tensor for name, tensor in tensors.items() if name.endswith("_bias")}
        stored = {
            name: _with_own_dtype(x, module.state_dict().get(name))
            for name, x in published.with_own_names(tensors).items()
        }
        module.load_state_dict(stored | biases, assign=True)
        return
    reader = _Reader(module, tensors, read, precision)
    projections = [
        reader.projection(*each) for each in zip(projections_of(module), float_projections(module), strict=True)
    ]
    if reader.rest:
        raise ValueError(
            f"tgemm: there are {sorted(reader.rest)[:3]} beside the experts' weights, which would be ignored"
        )
    if len(reader.precisions) != 1:
        raise ValueError(
            f"tgemm: one layer's experts are in {sorted(map(str, reader.precisions))}, expected one precision"
        )
    (found,) = reader.precisions
    become_experts(module, format_named(found), projections, batch_invariant)


def _with_own_dtype(tensor: Tensor, own: Tensor | None) -> Tensor:
    """e8m0 is saved as bytes."""
    return tensor.view(own.dtype) if own is not None and tensor.dtype == torch.uint8 and own.itemsize == 1 else tensor


class _Reader:
    """Takes what it reads out of `rest`."""

    def __init__(self, module: Any, tensors: dict[str, Tensor], read: ReadLinear, precision: str | None) -> None:
        self.module, self.rest, self.read, self.precision = module, tensors, read, precision
        self.precisions: set[str | None] = set()

    def projection(self, name: str, empty: Projection) -> Projection:
        like, bias = empty.weight.values, self.rest.pop(f"{name}_bias", None)
        weight = self._from_blocks(name, like) if f"{name}_blocks" in self.rest else self._one_by_one(name, like)
        if (bias is None) != (empty.bias is None) or (bias is not None and bias.shape != like.shape[:2]):
            raise ValueError(f"tgemm: {name}_bias is missing, or is not the model's")
        return Projection(weight, None if bias is None else bias.to(like.dtype))

    def _from_blocks(self, name: str, like: Tensor) -> Weight:
        format = format_named(self.precision or "mxfp4_weight")
        blocks, scales = self.rest.pop(f"{name}_blocks"), self.rest.pop(f"{name}_scales", None)
        experts, rows, inputs = like.shape
        if blocks.shape != (experts, rows, inputs // 32, 16) or scales is None or scales.shape != blocks.shape[:3]:
            raise ValueError(
                f"tgemm: {name}_blocks has shape {list(blocks.shape)}, expected {[experts, rows, inputs // 32, 16]} "
                f"and {name}_scales with a byte for each block"
            )
        self.precisions.add(format.precision)

        def weight_of(index: int) -> Weight:
            own = {"weight_packed": blocks[index].flatten(1), "weight_scale": scales[index]}
            return fitted(format, read_weight(format, own), like.dtype)

        return stacked(weight_of, experts)

    def _one_by_one(self, name: str, like: Tensor) -> Weight:
        experts, rows, inputs = like.shape
        names = next((each for each in _LAYERS[name] if below(self.rest, f"0.{each[0]}.")), _LAYERS[name][-1])
        original = torch.nn.Linear(inputs, rows // len(names), False, "meta", like.dtype)
        by_layer: dict[str, dict[str, Tensor]] = {}
        for key in list(self.rest):
            path, _, tensor_name = key.rpartition(".")
            if path.partition(".")[2] in names:
                by_layer.setdefault(path, {})[tensor_name] = self.rest.pop(key)

        def weight_of(index: int) -> Weight:
            paths = [f"{index}.{each}" for each in names]
            if lacking := [path for path in paths if path not in by_layer]:
                raise ValueError(f"tgemm: the checkpoint lacks the expert's layer {lacking[0]}")
            layers = [self.read(path, by_layer.pop(path), original) for path in paths]
            if any(layer.bias is not None for layer in layers):
                raise ValueError(f"tgemm: {paths[0]} has a bias, expected none")
            self.precisions.update(layer.precision for layer in layers)
            layer = Linear.join(*layers) if len(layers) == 2 else layers[0]  # type: ignore[arg-type]
            return fitted(layer.format, layer.stored()[1].map(Tensor.detach), like.dtype)

        weight = stacked(weight_of, experts)
        self.rest.update({path: next(iter(tensors.values())) for path, tensors in by_layer.items()})
        return weight
