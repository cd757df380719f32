"""transformers' modules of experts, which hold all of them in two 3-D parameters."""

import copy
from collections.abc import Sequence
from functools import lru_cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_gemm.convert import hooks
from torch_gemm.epilogues.statements import UnsupportedError
from torch_gemm.epilogues.tracing import Epilogue, trace
from torch_gemm.formats import FLOATS, format_named
from torch_gemm.formats.base import Format
from torch_gemm.formats.stacks import quantized_stack
from torch_gemm.nn import functional
from torch_gemm.nn.experts import Experts, projections_in
from torch_gemm.nn.functional import Activation, Projection
from torch_gemm.nn.mlp import activation_of
from torch_gemm.ops.calls import GATED
from torch_gemm.ops.dtensors import is_dtensor

IMPLEMENTATION = "tgemm"


class ConvertedExperts(Experts):
    """What such a module becomes, in place, so that it keeps its hooks and the wrappers that spread it over GPUs."""

    original: type[Module]
    # Whether it holds just this rank's share of the experts.
    is_shard = False

    @property
    def activation(self) -> Activation:  # type: ignore[override]
        return gate_of(self, self.original)

    def __getattr__(self, name: str) -> Any:
        """The original class's other methods and constants go on working."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "original" or not hasattr(self.original, name):
                raise
            member = getattr(self.original, name)
            return member.__get__(self) if isinstance(member, (FunctionType, property)) else member


def register_implementation(moe: Any) -> None:
    """`experts_implementation="tgemm"` runs a module of experts on its own parameters."""
    moe.ExpertsInterface.register(IMPLEMENTATION, _forward)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    inputs = hidden_states, top_k_index, top_k_weights
    if isinstance(module, Experts):
        return Experts.forward(module, *inputs)
    if getattr(module, "has_post_expert_norm", False):
        raise NotImplementedError(f"tgemm: {type(module).__name__} has a norm after each expert, expected none")
    gate, (gate_up, down) = gate_of(module, type(module)), float_projections(module)
    return functional.experts(*inputs, FLOATS, gate_up, down, gate, is_pointwise=is_pointwise(gate))


def is_llama4(kind: type) -> bool:
    """Its experts take every token, so it is their parent that has to change."""
    return kind.__name__ == "Llama4TextExperts" and kind.__module__.startswith("transformers.")


def holds_experts(module: Module) -> bool:
    """Whether it has the interface that transformers' implementations of experts share."""
    return not isinstance(module, Experts) and (
        is_llama4(type(module)) or (hasattr(module, "is_transposed") and hasattr(module, "has_gate"))
    )


def has_own_forward(module: Module) -> bool:
    """As a subclass may. transformers wraps the `forward` that any implementation can stand in for."""
    return not is_llama4(type(module)) and not hasattr(type(module).forward, "__wrapped__")


def projections_of(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def is_transposed(module: Any) -> bool:
    return is_llama4(type(module)) or bool(module.is_transposed)


def weights_of_experts(module: Module) -> int:
    return sum(getattr(module, name).numel() for name in projections_of(module))


def float_projections(module: Any) -> list[Projection]:
    """This rank's, as `[E, N, K]`."""
    return projections_in(module, projections_of(module), is_transposed(module))[1]


def take_experts(module: Any, precision: str | None, group_size: int | None, batch_invariant: bool) -> None:
    format = format_named(precision)
    size = format.checked_group_size(group_size if precision else None)
    floats = float_projections(module) if precision else []
    quantized = [Projection(quantized_stack(format, weight.values, size), bias) for weight, bias in floats]
    become_experts(module, format, quantized, batch_invariant)


def become_experts(module: Any, format: Format, projections: Sequence[Projection], batch_invariant: bool) -> None:
    """Without `projections`, it keeps its parameters."""
    names, original = projections_of(module), type(module)
    first = getattr(module, names[0])
    attributes = {
        "original": original,
        "weight_names": names,
        "transposed": is_transposed(module),
        "is_pointwise": is_pointwise(gate_of(module, original)),
        "batch_invariant": batch_invariant,
        "is_shard": is_dtensor(first),
        "top_k": getattr(getattr(module, "config", None), "num_experts_per_tok", None),
    }
    if hooks.has_foreign_forward(module):  # which calls the old class's, and that whatever its config names
        module.config = copy.copy(module.config)
        module.config._experts_implementation_internal = IMPLEMENTATION
    change_class(module, ConvertedExperts)
    vars(module).update(attributes)
    if projections:
        module.set_projections(format, projections, first.dtype)


def change_class(module: Module, new: type[Module]) -> None:
    """accelerate keeps the old class's bound `forward`, also once its hook is removed."""
    names = [name for name in ("forward", "_old_forward") if hooks.is_own_method(vars(module).get(name), module)]
    module.__class__ = new
    vars(module).update(dict.fromkeys(names, new.forward.__get__(module)))


def gate_of(module: Any, kind: Any) -> Activation:
    """The function between the module's two products, as it is now."""
    has_gate = getattr(module, "has_gate", True)
    if not has_gate or is_llama4(kind) or kind._apply_gate.__name__ == "_default_apply_gate":
        name = activation_of(module.act_fn)
        return (GATED.get(name or "") or partial(_gated, module.act_fn)) if has_gate else name or module.act_fn
    if kind.__name__ == "GptOssExperts" and not torch.compiler.is_compiling():
        return _kept_gate(kind._apply_gate, module.alpha, module.limit)
    return partial(kind._apply_gate, module)


def is_pointwise(gate: Activation) -> bool:
    try:
        if not isinstance(gate, str):
            trace(gate, (), torch.float32)
    except (UnsupportedError, TypeError, AttributeError):  # it reduces, or insists on real tensors
        return False
    return True


def _gated(activation: Module, y: Any) -> Any:
    gate, up = y.chunk(2, -1)
    return activation(gate) * up


@lru_cache
def _kept_gate(function: Any, alpha: float, limit: float) -> Epilogue:
    """Tracing it at each call would slow down decoding. It is shown these two attributes alone."""
    return Epilogue(partial(function, SimpleNamespace(alpha=alpha, limit=limit)))
