"""transformers' modules of experts, which hold all of them in two 3-D parameters."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_gemm._dtensors import is_dtensor, local_part
from torch_gemm._ops import GATED
from torch_gemm.convert import hooks
from torch_gemm.epilogues.statements import UnsupportedError
from torch_gemm.epilogues.tracing import trace
from torch_gemm.formats import FORMATS, format_named
from torch_gemm.formats.base import Weight
from torch_gemm.nn.experts import Experts, quantized_stack
from torch_gemm.nn.mixture import Activation, Mixture, Projection

IMPLEMENTATION = "tgemm"

_BUILT_IN_GATES = {f"v1;y;first 0;second 0;{plain} 1;mul 3 2": gated for plain, gated in GATED.items()}


def is_llama4(module: Module) -> bool:
    """Its experts take every token, so it is their parent that has to change."""
    return type(module).__name__ == "Llama4TextExperts"


def holds_experts(module: Module) -> bool:
    """Whether it has the interface that transformers' implementations of experts share."""
    return not isinstance(module, Experts) and (
        is_llama4(module) or (hasattr(module, "is_transposed") and hasattr(module, "has_gate"))
    )


def is_router(model: Module, path: str) -> bool:
    """Or a part of one. A small error in it changes which experts a token gets."""
    names = path.split(".")
    gates = (i for i, name in enumerate(names) if name == "gate" or "router" in name or name.endswith("_gate"))
    return any("experts" in model.get_submodule(".".join(names[:i]))._modules for i in gates)


def projections_of(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def is_transposed(module: Any) -> bool:
    return is_llama4(module) or bool(module.is_transposed)


def float_projections(module: Any) -> list[Projection]:
    """This rank's, as `[E, N, K]`."""
    stored = [
        (local_part(getattr(module, name)), local_part(getattr(module, f"{name}_bias", None)))
        for name in projections_of(module)
    ]
    return [Projection(Weight(values.mT if is_transposed(module) else values), bias) for values, bias in stored]


def take_experts(module: Any, precision: str | None, group_size: int | None, batch_invariant: bool) -> None:
    format = format_named(precision)
    size = format.checked_group_size(group_size if precision else None)
    floats = float_projections(module)
    quantized = [Projection(quantized_stack(format, weight.values, size), bias) for weight, bias in floats if precision]
    become_experts(module, precision, quantized, batch_invariant)


def become_experts(module: Any, precision: str | None, quantized: list[Projection], batch_invariant: bool) -> None:
    """In place, so that it keeps its hooks, and the wrappers that spread it over several GPUs."""
    names, transposed = projections_of(module), is_transposed(module)
    first = getattr(module, names[0])
    original = _without_weights(module, names)
    activation, runs_apart = _activation_of(original)
    if hooks.has_foreign_forward(module):  # which calls the old class's, and that whatever its config names
        module.config = copy.copy(module.config)
        module.config._experts_implementation_internal = IMPLEMENTATION
    hooks.change_class(module, Experts)
    vars(module).update(
        precision=precision,
        _dtype=first.dtype,
        activation=activation,
        runs_apart=runs_apart,
        batch_invariant=batch_invariant,
        group_sizes={},
        projections=names,
        transposed=transposed and not precision,
        was_transposed=transposed,
        was_left=True,
        is_shard=is_dtensor(first),
        top_k=getattr(getattr(module, "config", None), "num_experts_per_tok", None),
    )
    for name in (f"{name}_bias" for name in names if not hasattr(module, f"{name}_bias")):
        module.register_parameter(name, None)
    if precision:
        module.store(*quantized)


def register_implementation(moe: Any) -> None:
    moe.ExpertsInterface.register(IMPLEMENTATION, _forward)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What `experts_implementation="tgemm"` runs, on the module's own parameters."""
    if isinstance(module, Experts):
        return Experts.forward(module, hidden_states, top_k_index, top_k_weights)
    if getattr(module, "has_post_expert_norm", False):
        raise NotImplementedError(f"tgemm: {type(module).__name__} has a norm after each expert, expected none")
    activation, runs_apart = _activation_of(module)
    gate_up, down = float_projections(module)
    return Mixture(FORMATS[None], gate_up, down, activation, False, runs_apart)(
        hidden_states, top_k_index, top_k_weights
    )


def _without_weights(module: Module, names: tuple[str, str]) -> Module:
    """Enough of the module to run its gate."""
    shell = Module.__new__(type(module))
    attributes = {name: value for name, value in vars(module).items() if "forward" not in name and "hook" not in name}
    Module.__init__(shell)
    vars(shell).update(attributes, _parameters={k: v for k, v in module._parameters.items() if not k.startswith(names)})
    vars(shell).update(_buffers=dict(module._buffers), _modules=dict(module._modules))
    return shell


class _Gate:
    """A module's own function between its two products."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, y: Any) -> Any:
        if is_llama4(self.module):
            gate, up = y.chunk(2, -1)
            return self.module.act_fn(gate) * up
        return self.module._apply_gate(y) if self.module.has_gate else self.module.act_fn(y)

    def __repr__(self) -> str:
        return f"that of {type(self.module).__name__}"


def _activation_of(module: Module) -> tuple[Activation, bool]:
    """And whether it runs apart."""
    gate = _Gate(module)
    try:
        return _BUILT_IN_GATES.get(trace(gate, (), torch.float32)[1], gate), False
    except (UnsupportedError, TypeError, AttributeError):  # its code is not pointwise, or insists on real tensors
        return gate, True
