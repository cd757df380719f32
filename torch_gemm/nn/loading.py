"""Reading state dicts, our own and published ones. docs/models.md defines the stored form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_gemm.formats import published
from torch_gemm.formats.base import refuse_casts

# Raise it only if a stored name changes its meaning, and go on reading every earlier version.
FORMAT_VERSION = 1
# Models take their type from their first parameter. A quantised layer's is this empty one, which no state dict holds.
MARKER = "compute_type"


class Loading(torch.nn.Module):
    """A module whose tensors may come in another form than it stores."""

    def _as_stored(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """From and to names below the module. It changes nothing, and raises `ValueError` for what cannot load."""
        raise NotImplementedError


def format_version(device: torch.device) -> Tensor:
    return torch.tensor(FORMAT_VERSION, dtype=torch.int32, device=device)


def below(tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def adapt(module: torch.nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Rewrites the module's part of `state_dict`, which is `load_state_dict`'s own copy."""
    given = below(state_dict, prefix)
    try:
        if isinstance(module, Loading):
            stored = module._as_stored(given)
        else:
            refuse_casts(stored := given, dict(module.named_parameters(recurse=False)))
    except ValueError as error:
        raise RuntimeError(f"{error} (loading {prefix.removesuffix('.') or 'the layer'})") from None
    for name in given:
        del state_dict[prefix + name]
    state_dict.update({prefix + name: tensor for name, tensor in stored.items()})


def rehearse_loading(module: torch.nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A pre-hook of `load_state_dict`, so that a layer's refusal comes before any other layer is written."""
    own = {key: tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
    adapt(module, own, prefix)
    for name, child in module.named_children():
        rehearse_loading(child, own, f"{prefix}{name}.")


def with_own_names(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """One layer's tensors under the names that we store, less those that say nothing about its weight."""
    own = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    own.pop(MARKER, None)  # from named_parameters() or an exported program
    version = own.pop("format_version", None)
    if version is not None and not version.is_meta and int(version) != FORMAT_VERSION:
        raise ValueError(
            f"tgemm: format_version is {int(version)}, expected {FORMAT_VERSION}. A later torch_gemm may read it"
        )
    return published.with_own_names(own)
