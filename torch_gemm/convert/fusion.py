"""Fusing the MLPs of a model whose layers have been swapped.

A fused module keeps its class and its children, so its own code is always right. It gets an attribute in place of one
method, which runs that code whenever anything could tell the difference.
"""

import inspect
import weakref
from collections import Counter
from typing import Any

from torch.nn import Module, Sequential
from torch.nn.modules import module as every_module

from torch_gemm.convert import hooks
from torch_gemm.convert.patterns import Children, Mlp, bert_parts_of, mlp_of
from torch_gemm.nn import mlp
from torch_gemm.nn.halves import JOINED, Half, JoinedLinear, join_halves
from torch_gemm.nn.linear import Linear, LinearLayer
from torch_gemm.ops.calls import GATED

FUSED = "_tgemm_fused"
# DistilBERT and BERT keep their MLPs in these, which they apply to chunks of a sequence.
_METHODS = ("forward", "ff_chunk", "feed_forward_chunk")


class FusedMethod:
    """Stands in for a method of its owner. A strong reference to that would keep a deleted model's memory."""

    __slots__ = ("function", "name", "owner", "pattern")

    def __init__(self, owner: Module, name: str, children: Children) -> None:
        self.owner, self.name, self.function = weakref.ref(owner), name, getattr(type(owner), name, None)
        self.pattern: Any = self.match(type(owner), children)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        calls = self.calls() if len(inputs) == 1 and not named else None
        return self.run_own_code(*inputs, **named) if calls is None else mlp.run(calls, inputs[0])

    @property
    def __signature__(self) -> inspect.Signature:
        # Dynamo, which traces this for BERT, cannot bind a method.
        unbound = inspect.signature(getattr(type(self.owner()), self.name))
        return unbound.replace(parameters=list(unbound.parameters.values())[1:])

    @property
    def __code__(self) -> Any:
        return self.function.__code__  # type: ignore[union-attr]

    def __reduce__(self) -> tuple[Any, ...]:
        """The class's code may have changed by the time that a pickle is opened, so it is matched again."""
        owner: Any = self.owner()
        return type(self), (owner, self.name, owner._modules)

    def match(self, kind: type, children: Children) -> Any:
        return Mlp(()) if kind is Sequential else mlp_of(kind, self.name, children)

    def run_own_code(self, *inputs: Any, **named: Any) -> Any:
        owner = self.owner()
        return getattr(type(owner), self.name)(owner, *inputs, **named)

    def calls(self) -> list[mlp.Call] | None:
        """None if the owner's own code has to run."""
        chain = self.chain()
        return None if chain is None else mlp.calls_of(chain)

    def chain(self) -> list[Any] | None:
        owner: Any = self.owner()
        if self.pattern is None or getattr(type(owner), self.name) is not self.function:
            return None
        children, (steps, activation, gate, up) = owner._modules, self.pattern
        is_watched = every_module._global_forward_hooks or every_module._global_forward_pre_hooks
        # A sharded gate and its up layer cannot run apart.
        if is_watched and not (up and getattr(children.get(JOINED), "sharded", False)):
            return None
        if type(owner) is Sequential:
            return list(children.values())
        chain = [children.get(step.name) if step.kind == "child" else step.name for step in steps]
        if gate is None:
            return chain
        if (gated := _gated_name(activation, children)) is None:
            return None
        if up is None:
            return [children.get(gate), gated, *chain]
        first, second = children.get(gate), children.get(up)
        if type(first) is not Half or type(second) is not Half or mlp.has_hooks(first) or mlp.has_hooks(second):
            return None
        is_joined = first.joined is second.joined and not first.is_up and second.is_up
        return [children.get(JOINED), *chain] if is_joined and first.joined.activation == gated else None


class FusedBertMethod(FusedMethod):
    """`output(intermediate(x), x)`, where the first's result goes to a layer of the second alone."""

    __slots__ = ()

    def __call__(self, attention_output: Any) -> Any:
        owner: Any = self.owner()
        if (calls := self.calls()) is None:
            return self.run_own_code(attention_output)
        return owner._modules[self.pattern[1]](mlp.run(calls, attention_output), attention_output)

    def match(self, kind: type, children: Children) -> Any:
        parts = bert_parts_of(kind, self.name, children)
        return parts and (*parts, type(children[parts[1]]).forward)

    def calls(self) -> list[mlp.Call] | None:
        owner: Any = self.owner()
        if self.pattern is None or getattr(type(owner), self.name) is not self.function:
            return None
        first, second = (owner._modules.get(name) for name in self.pattern[:2])
        fused = None if first is None else first.__dict__.get("forward")
        if type(fused) is not FusedMethod or first._forward_hooks or first._forward_pre_hooks:
            return None
        if getattr(type(second), "forward", None) is not self.pattern[3] or mlp.has_hooks(second):
            return None
        chain, layer = fused.chain(), second._modules.get(self.pattern[2])
        calls = None if chain is None else mlp.calls_of([*chain, layer])
        return calls[:-1] if calls and calls[-1].module is layer and not calls[-1].activation else None


def fuse_mlps(model: Module) -> None:
    places = Counter(id(x) for each in model.modules() for x in (*each._modules.values(), *each._parameters.values()))
    # Children come first, as BERT's method needs its child's. The list has no layers, so each joined pair is freed.
    for owner in reversed([module for module in model.modules() if module._modules]):
        fuse(owner, places)


def fuse(owner: Module, places: Counter[int]) -> None:
    """`places` counts how many attributes lead to each module and parameter."""
    for name in _METHODS if FUSED not in vars(owner) and not hooks.has_foreign_forward(owner) else ():
        if not hasattr(type(owner), name) or (name != "forward" and name in vars(owner)):
            continue
        fused = (FusedBertMethod if name == _METHODS[-1] else FusedMethod)(owner, name, owner._modules)
        if isinstance(fused.pattern, Mlp) and fused.pattern.gate is not None:
            _prepare_gate(owner, fused.pattern, places)
        if _is_worth_it(owner, fused):
            is_wrapped = name == "forward" and hooks.accelerate_hooks(owner)
            vars(owner).update({FUSED: fused, "_old_forward" if is_wrapped else name: fused})
            return


def fused_methods(model: Module) -> list[FusedMethod]:
    return [vars(module)[FUSED] for module in model.modules() if FUSED in vars(module)]


def _is_worth_it(owner: Module, fused: FusedMethod) -> bool:
    """Whether one of our layers is in it. Hooks and adapters that are in the way now may go later."""
    if fused.pattern is None:
        return False
    if isinstance(fused, FusedBertMethod):
        return FUSED in vars(owner._modules[fused.pattern[0]])
    has_layers = any(isinstance(getattr(each, "base_layer", each), LinearLayer) for each in owner._modules.values())
    steps = [*fused.pattern.chain, fused.pattern.activation]
    has_function = any(step is not None and step.kind == "function" for step in steps)
    return has_layers and (has_function or any(map(mlp.activation_of, owner._modules.values())))


def _prepare_gate(owner: Module, pattern: Mlp, places: Counter[int]) -> None:
    children: Any = owner._modules
    gate, up, activation = children[pattern.gate], children.get(pattern.up), _gated_name(pattern.activation, children)
    layers = [gate] if up is None else [gate, up]
    is_plain = all(type(x) is Linear and not (x.activation or x.sharded or hooks.is_offloaded(x)) for x in layers)
    if activation is None or not is_plain:
        return
    if up is None:
        gate.gated = gate.out_features % 2 == 0
        gate.set_weight(*gate.stored(), gate.input_dtype)
        return
    is_shared = any(places[id(each)] > 1 for layer in layers for each in (layer, *layer.parameters()))
    is_watched = any(x._forward_hooks or x._forward_pre_hooks or hooks.has_foreign_forward(x) for x in layers)
    forms = [[(x.shape, x.dtype, x.device) for x in layer.parameters()] for layer in layers]
    if hasattr(owner, JOINED) or is_shared or is_watched or forms[0] != forms[1]:
        return
    try:
        joined = Linear.join(gate, up, activation)
    except ValueError:  # they may differ in their precision, their groups or their order of inputs
        return
    hooks.place_like(joined, gate)
    put_halves(owner, joined, str(pattern.gate), str(pattern.up))


def put_halves(owner: Module, joined: Any, gate: str, up: str) -> None:
    """The joined layer comes before both, so that a copy of the owner copies it first."""
    children: dict[str, Module | None] = {}
    for name, child in owner._modules.items():
        if name in (gate, up, JOINED):
            children[JOINED] = joined
            children |= {each: Half(joined, is_up=each == up) for each in ((gate, up) if name == JOINED else (name,))}
        else:
            children[name] = child
    owner._modules, joined.__class__ = children, JoinedLinear
    owner.register_load_state_dict_pre_hook(join_halves)


def _gated_name(step: Any, children: Children) -> str | None:
    name = step.name if step.kind == "function" else mlp.activation_of(children.get(step.name))
    return GATED.get(name) if name else None
