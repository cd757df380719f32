"""What has been attached to a module: PyTorch's hooks, accelerate's, or a `forward` of its own."""

import importlib
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as _every_module

# Theirs place a value or note a module's name, whatever the value is.
_BLIND = ("torch.distributed.", "torch.utils.module_tracker", "accelerate.")


def has_hooks(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or _has_own_forward(module)


def is_watched(module: Module) -> bool:
    """Whether a hook may care what the module's input or result means."""
    return has_hooks(module) and (
        not _are_blind([*module._forward_hooks.values(), *module._forward_pre_hooks.values()])
        or has_foreign_forward(module)
    )


def has_foreign_forward(module: Module) -> bool:
    """One that was set on the module, and not by accelerate to place its tensors."""
    if not _has_own_forward(module):
        return False
    hooks = accelerate_hooks(module)
    return not (hooks and _are_blind(hooks) and _is_own_method(module._old_forward, module))


def accelerate_hooks(module: Module) -> list[Any]:
    hook = module.__dict__.get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def is_offloaded(module: Module) -> bool:
    """Whether accelerate fetches its tensors, by their names, for each call."""
    return any(getattr(hook, "offload", False) for hook in accelerate_hooks(module))


def place_like(new: Module, old: Module) -> None:
    if accelerate_hooks(old):
        importlib.import_module("accelerate.hooks").add_hook_to_module(new, old._hf_hook)


def change_class(module: Module, new: type[Module]) -> None:
    """accelerate keeps the old class's bound `forward`, also once its hook is removed."""
    names = [name for name in ("forward", "_old_forward") if _is_own_method(vars(module).get(name), module)]
    module.__class__ = new
    vars(module).update(dict.fromkeys(names, new.forward.__get__(module)))


def are_all_watched() -> bool:
    after, before = _every_module._global_forward_hooks, _every_module._global_forward_pre_hooks
    return bool(after or before) and not _are_blind([*after.values(), *before.values()])


def _are_blind(hooks: list[Any]) -> bool:
    return all(getattr(hook, "__module__", "").startswith(_BLIND) for hook in hooks)


def _has_own_forward(module: Module) -> bool:
    return "forward" in module.__dict__ and not _is_own_method(module.forward, module)


def _is_own_method(method: Any, module: Module) -> bool:
    return getattr(method, "__self__", None) is module and method.__func__ is type(module).forward
