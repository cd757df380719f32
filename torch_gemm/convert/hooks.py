"""A `forward` that was set on a module: accelerate's, which only places its tensors, or anyone else's."""

import copy
import importlib
from typing import Any

from torch.nn import Module


def has_foreign_forward(module: Module) -> bool:
    if "forward" not in vars(module) or is_own_method(module.forward, module):
        return False
    hooks = accelerate_hooks(module)
    only_places = all(type(hook).__module__.startswith("accelerate.") for hook in hooks)
    return not (hooks and only_places and is_own_method(module._old_forward, module))


def accelerate_hooks(module: Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def is_offloaded(module: Module) -> bool:
    """Whether accelerate fetches its tensors, by their names, for each call."""
    return any(getattr(hook, "offload", False) for hook in accelerate_hooks(module))


def place_like(new: Module, old: Module) -> None:
    if accelerate_hooks(old):
        importlib.import_module("accelerate.hooks").add_hook_to_module(new, copy.copy(old._hf_hook))


def is_own_method(method: Any, module: Module) -> bool:
    return getattr(method, "__self__", None) is module and method.__func__ is type(module).forward
