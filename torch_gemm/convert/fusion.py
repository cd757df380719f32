"""Fusing the MLPs of a model whose layers have been swapped."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from torch import fx
from torch.nn import Module

from torch_gemm._ops import GATED
from torch_gemm.convert import hooks
from torch_gemm.convert.fused import JOINED, give_program, is_final
from torch_gemm.convert.in_own_code import fuse_in_own_code
from torch_gemm.convert.mlps import Mlp, find_mlps
from torch_gemm.convert.program import Activate, Program, Result, Skipped, Step
from torch_gemm.convert.tracing import ACROSS_CHILDREN, IMMUTABLE, Trace, trace, traced_method
from torch_gemm.nn.halves import Half
from torch_gemm.nn.linear import Linear


def fuse_mlps(model: Module, new_layers: set[Module]) -> None:
    """It empties `new_layers` as it goes, so that a gate and its up layer are freed once they are joined."""
    new_layers &= _unshared_layers(model)
    for owner in [module for module in model.modules() if module._modules]:
        reach = owner.modules() if traced_method(type(owner)) == ACROSS_CHILDREN else owner.children()
        layers = {each for layer in reach for each in ([layer] if layer in new_layers else _fused_before(layer))}
        if layers & new_layers and not is_final(owner):
            traced = trace(owner)
            new_layers -= _fuse(owner, traced, layers) if traced else fuse_in_own_code(owner, layers & new_layers)


def _unshared_layers(model: Module) -> set[Module]:
    """One attribute of one module leads to each, and to its weight."""
    places = Counter(child for module in model.modules() for child in module._modules.values())
    holders = Counter(id(tensor) for module in model.modules() for tensor in module._parameters.values())
    layers = [layer for layer in model.modules() if isinstance(layer, Linear)]
    return {layer for layer in layers if places[layer] == 1 and holders[id(layer.weight)] == 1}


def _fused_before(layer: Module) -> tuple[Module, ...]:
    """The MLP that it starts since an earlier conversion, whose program the new one replaces."""
    return (layer, *layer._fed) if isinstance(layer, Linear) and not layer.activates else ()


def _fuse(owner: Module, traced: Trace, layers: Collection[Module]) -> set[Module]:
    """Returns the layers that now start an MLP, or have left the model."""
    mlps = find_mlps(owner, traced.graph, layers) if _can_be_watched(traced) else []
    taken = {_module(owner, node) for mlp in mlps for node in (mlp.first, mlp.up) if node}
    if not mlps or not all(_move_activation(owner, mlp) for mlp in mlps):
        return set()
    joined = [(str(mlp.first.target), str(mlp.up.target)) for mlp in mlps if mlp.up]
    give_program(owner, _program(owner, traced, mlps), joined[0] if joined else None)
    for mlp in mlps:
        first, second = _first_layer(owner, mlp), mlp.second and _module(owner, mlp.second)
        first.feeds = False
        if second and first.format.feeds and second.precision == first.precision:
            first.feed(second)
    return taken


def _can_be_watched(traced: Trace) -> bool:
    """A program keeps the constants that the code worked out, and cannot see a change inside a list or a config."""
    values = [value for settings in traced.settings.values() for value in settings.values()]
    return all(isinstance(value, IMMUTABLE) or callable(value) for value in values) or not any(
        isinstance(argument, float) for node in traced.graph.nodes for argument in (*node.args, *node.kwargs.values())
    )


def _module(owner: Module, node: fx.Node) -> Any:
    return owner.get_submodule(str(node.target))


def _first_layer(owner: Module, mlp: Mlp) -> Any:
    return owner.get_submodule(JOINED) if mlp.up else _module(owner, mlp.first)


def _move_activation(owner: Module, mlp: Mlp) -> bool:
    first = _module(owner, mlp.first)
    if hooks.is_offloaded(first) and mlp.activation in GATED.values():  # its stored tensors would change
        return False
    if mlp.up is None:
        first.activate_on_request(mlp.activation)
        return True
    up = _module(owner, mlp.up)
    if hasattr(owner, JOINED) or "." in f"{mlp.first.target}{mlp.up.target}" or not _are_alike(first, up):
        return False
    try:
        joined = Linear.join(first, up, mlp.activation)
    except ValueError:  # a checkpoint may give them different groups
        return False
    joined.was_left = first.was_left
    hooks.place_like(joined, first)
    children: dict[str, Module | None] = {}
    for name, child in owner._modules.items():
        if child is first:
            children[JOINED] = joined
        children[name] = Half(joined, is_up=child is up) if child in (first, up) else child
    owner._modules = children
    return True


def _are_alike(gate: Linear, up: Linear) -> bool:
    forms = [[(x.shape, x.dtype, x.device) for x in half.parameters()] for half in (gate, up)]
    return (
        forms[0] == forms[1]
        and not (gate.was_conv1d or up.was_conv1d)
        and gate.was_left == up.was_left
        and not hooks.is_offloaded(up)
    )


def _program(owner: Module, traced: Trace, mlps: list[Mlp]) -> Program:
    placeholder, *nodes, output = traced.graph.nodes
    results = {placeholder: Result(0)}
    starts, inside = {mlp.first: mlp for mlp in mlps}, {node for mlp in mlps for node in mlp.nodes}
    steps: list[Step | Activate] = []
    last_steps: dict[int, int] = {}

    def result_of(node: fx.Node) -> Any:
        last_steps[results[node].number] = len(steps)
        return results[node]

    for node in nodes:
        if mlp := starts.get(node):
            first, second = JOINED if mlp.up else node.target, str(mlp.second.target) if mlp.second else None
            dropouts = tuple(str(dropout.target) for dropout in mlp.dropouts)
            steps.append(Activate(first, mlp.activation, result_of(node.args[0]), dropouts, second, bool(mlp.up)))
            results[mlp.nodes[-1]] = Result(len(steps))
        elif node not in inside:
            steps.append(Step(node.op, node.target, _plain(node.args, result_of), _plain(node.kwargs, result_of)))
            results[node] = Result(len(steps))
    result = _plain(output.args[0], result_of)
    steps = [
        replace(step, frees=tuple(number for number, last in last_steps.items() if last == i))
        for i, step in enumerate(steps)
    ]
    activations = [step for step in steps if isinstance(step, Activate) and not step.joined]
    return Program(
        tuple(steps), result, (*_skipped(owner, traced, mlps), *activations), traced.settings[""], tuple(owner._modules)
    )


def _plain(value: Any, result_of: Callable[[fx.Node], Any]) -> Any:
    """Without fx's nodes and its immutable containers."""
    if isinstance(value, dict):
        return {name: _plain(each, result_of) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_plain(each, result_of) for each in value)
    return fx.node.map_arg(value, result_of)


def _skipped(owner: Module, traced: Trace, mlps: list[Mlp]) -> tuple[Skipped, ...]:
    skipped = [
        Skipped(path, type(owner.get_submodule(path)), settings, inlined=True)
        for path, settings in traced.settings.items()
        if path
    ]
    for mlp in mlps:
        for node in [*([mlp.first, mlp.up] if mlp.up else []), *mlp.absorbed]:
            if node.op == "call_module":
                skipped.append(Skipped.of(str(node.target), _module(owner, node)))
    return tuple(skipped)
