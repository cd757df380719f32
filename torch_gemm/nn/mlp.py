"""Several modules as few kernels: a layer takes the activation behind it, and hands its result to the next in 8 bits.

Nothing here changes what a module computes when it is called. A chain is looked at anew for each call, so it follows
every hook, adapter and replacement.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Dropout, Identity, Module

from torch_gemm.nn.linear import LinearLayer, apply_layer, can_feed

_OF_TORCH = {"ReLU": "relu", "GELU": "gelu", "SiLU": "silu", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_OF_TRANSFORMERS = {"GELUActivation": "gelu", "SiLUActivation": "silu", "QuickGELUActivation": "quick_gelu"}
_OF_TRANSFORMERS |= dict.fromkeys(
    ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "GELUTanh", "PytorchGELUTanh"), "gelu_tanh"
)
_ACTIVATIONS = {"torch.nn.modules.activation": _OF_TORCH, "transformers.activations": _OF_TRANSFORMERS}


class Call(NamedTuple):
    """A layer's product, for `second` alone if there is one. Where `activation` is False, the module is called."""

    module: Any
    activation: Any
    second: LinearLayer | None = None


def has_hooks(module: Module) -> bool:
    """Or a `forward` of its own. accelerate leaves the class's there once its hook is removed."""
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    return "forward" in module.__dict__ and getattr(module.forward, "__func__", None) is not type(module).forward


def activation_of(module: Any) -> str | None:
    """Its name in the op, if a call of the module does nothing else."""
    kind = type(module)
    name = _ACTIVATIONS[kind.__module__].get(kind.__name__) if kind.__module__ in _ACTIVATIONS else None
    if name is None or has_hooks(module):
        return None
    return "gelu_tanh" if kind is torch.nn.GELU and module.approximate == "tanh" else name


def calls_of(chain: Sequence[Any]) -> list[Call] | None:
    """For modules, and names of activations, that are applied in turn. None if a name has no layer to go into."""
    calls, at = [], 0
    while at < len(chain):
        module, at = chain[at], at + 1
        if module is None or isinstance(module, str):
            return None
        activation = module.activation if _is_bare(module) else False
        if activation is None and at < len(chain):
            activation = chain[at] if isinstance(chain[at], str) else activation_of(chain[at])
            at += activation is not None
        if not activation:
            calls.append(Call(module, activation))
            continue
        after = at
        while after < len(chain) and _does_nothing(chain[after]):
            after += 1
        feeds = after < len(chain) and _is_bare(chain[after], or_feeding=True) and can_feed(module, chain[after])
        calls.append(Call(module, activation, chain[after] if feeds else None))
        at = after
    return calls


def run(calls: list[Call], x: Any) -> Any:
    for module, activation, second in calls:
        x = module(x) if activation is False else apply_layer(module, x, activation, second)
    return x


def _is_bare(module: Any, or_feeding: bool = False) -> bool:
    """Whether a call of it is `apply_layer` and nothing else."""
    is_ours = getattr(type(module), "forward", None) is LinearLayer.forward and type(module).__call__ is Module.__call__
    return is_ours and not has_hooks(module) and (or_feeding or not module._fed)


def _does_nothing(module: Any) -> bool:
    is_idle = type(module) is Identity or (type(module) is Dropout and not (module.training and module.p))
    return is_idle and not has_hooks(module)
