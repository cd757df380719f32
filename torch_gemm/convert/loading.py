"""A converted model's `load_state_dict`: a layer's refusal comes before any other layer is written."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from torch_gemm.checkpoints.published import ORDER
from torch_gemm.checkpoints.state_dicts import below, refuse_casts
from torch_gemm.convert import hooks
from torch_gemm.convert.fusion import fused_methods
from torch_gemm.convert.report import listed, logger
from torch_gemm.nn.halves import join_halves
from torch_gemm.nn.module import Quantizable, loading_error
from torch_gemm.nn.weight import QuantizedWeight

# They rewrite a state dict of an earlier release, in place.
upgrades: list[Callable[[Module, dict[str, Any], str], None]] = []


def rehearse_loading(model: Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """A pre-hook. Floats for some quantised layers make them float layers, as earlier releases had them."""
    for upgrade in upgrades:
        upgrade(model, state_dict, prefix)
    floats = _rehearse(model, below(state_dict, prefix), prefix, metadata.get("assign_to_params_buffers", False))
    if floats and _is_float_checkpoint(model, {layer for layer, _ in floats.values()}):
        raise RuntimeError(f"tgemm: the checkpoint has floats for every quantised layer. {ORDER}")
    for layer, weights in floats.values():
        layer.make_room(weights)
    if floats:
        logger.warning("tgemm: no longer quantised, as the checkpoint has it in floats: %s", listed(list(floats)))


def _rehearse(module: Module, tensors: dict[str, Any], prefix: str, assign: bool) -> dict[str, Any]:
    """Returns, by its path, each quantised layer that gets floats, with those."""
    floats = {}
    try:
        if isinstance(module, Quantizable):
            replaced = module.replaced_by(module.read(tensors, []), assign)
            if not all(isinstance(weight, QuantizedWeight) for weight in replaced.values()):
                floats[prefix.removesuffix(".")] = module, replaced
        else:
            refuse_casts(tensors, dict(module.named_parameters(recurse=False)))
    except ValueError as error:
        raise loading_error(error, prefix) from None
    join_halves(module, tensors, "", {}, False, [])
    for name, child in module.named_children():
        floats |= _rehearse(child, below(tensors, f"{name}."), f"{prefix}{name}.", assign)
    return floats


def _is_float_checkpoint(model: Module, given_floats: set[Module]) -> bool:
    """An earlier release may have left all these layers: outside MLPs, in Falcon, or under accelerate's hooks."""
    if any(isinstance(each, Quantizable) and each.precision and each not in given_floats for each in model.modules()):
        return False
    owners: list[Any] = [method.owner() for method in fused_methods(model)]
    layers = (layer for owner in owners if not type(owner).__name__.startswith("Falcon") for layer in owner.children())
    return any(layer in given_floats and not hooks.accelerate_hooks(layer) for layer in layers)
