"""Finding a model's MLPs, by running each module's code on symbols."""

import copy
import inspect
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import getitem, mul
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map

from torch_gemm._ops import GATED
from torch_gemm.convert.reads import ancestors, has_branch, reads_of

_ACTIVATION_CLASSES = {
    "torch.nn.modules.activation": {
        "ReLU": "relu",
        "GELU": "gelu",
        "SiLU": "silu",
        "Sigmoid": "sigmoid",
        "Tanh": "tanh",
    },
    "transformers.activations": {
        "GELUActivation": "gelu",
        "SiLUActivation": "silu",
        **dict.fromkeys(
            ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "GELUTanh", "PytorchGELUTanh"),
            "gelu_tanh",
        ),
    },
}
_ACTIVATION_FUNCTIONS: dict[Any, str] = {
    F.relu: "relu",
    torch.relu: "relu",
    F.gelu: "gelu",
    F.silu: "silu",
    torch.sigmoid: "sigmoid",
    torch.tanh: "tanh",
}
# BERT and its descendants keep an MLP's layers in two children, which this method calls.
_ACROSS_CHILDREN = "feed_forward_chunk"


@dataclass(frozen=True)
class Mlp:
    """`second(activation(first(x)) * up(x))`. Names are relative to `owner`."""

    owner: Module
    first: str
    activation: str
    up: str | None
    second: str | None
    # The activation's module, if it has one, whose work the first layer takes over.
    absorbed: tuple[str, ...]
    # Those between the two layers, which an 8-bit result cannot pass.
    dropouts: tuple[str, ...]
    # If the owner's own code cannot stay: the modules that the first layer's result passes through, in order.
    rest_of_forward: tuple[str, ...] | None


def has_hooks(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def find_mlps(model: Module, path: str, layers: Collection[Module]) -> Iterator[Mlp]:
    """The MLPs that the module at `path` makes of `layers`, where nothing else can see the values inside them."""
    owner = model.get_submodule(path)
    method = _ACROSS_CHILDREN if hasattr(owner, _ACROSS_CHILDREN) else "forward"
    candidates = owner.modules() if method == _ACROSS_CHILDREN else owner.children()
    if not any(module in layers for module in candidates) or (graph := _trace(owner, method)) is None:
        return
    search = _Search(owner, graph, layers)
    for node in graph.nodes:
        mlp = search.starting_at(node)
        if mlp and (method == "forward" or mlp.rest_of_forward is None) and not _used_elsewhere(model, path, mlp):
            yield mlp


def _trace(owner: Module, method: str) -> fx.Graph | None:
    code = getattr(owner, method)
    # A trace would see one side of a branch.
    if "forward" in vars(owner) or len(inspect.signature(code).parameters) != 1 or has_branch(code):
        return None
    tracer = fx.proxy.GraphAppendingTracer(fx.Graph())

    def record(name: str, *arguments: Any, **options: Any) -> fx.Proxy:
        result: fx.Proxy = tracer.create_proxy("call_module", name, arguments, options)
        return result

    def stand_in(module: Module, prefix: str) -> Any:
        twin: Any = copy.copy(module)
        # The code must not reach anything of the real module that it could change.
        containers = {name: value for name, value in vars(module).items() if type(value) in (list, dict)}
        vars(twin).update(tree_map(lambda leaf: leaf, containers), training=False, _modules={}, _buffers={})
        for name, child in module._modules.items():
            holds_layers = child is not None and method == _ACROSS_CHILDREN and child._modules
            if child is not None and holds_layers and not has_hooks(child) and not has_branch(child.forward):
                twin._modules[name] = stand_in(child, f"{prefix}{name}.").forward
            else:
                twin._modules[name] = child and partial(record, prefix + name)
        states[twin] = tree_leaves(vars(twin))
        return twin

    states: dict[Module, list[Any]] = {}
    try:
        result = getattr(stand_in(owner, ""), method)(tracer.create_proxy("placeholder", "x", (), {}))
        tracer.graph.output(tracer.create_arg(result))
    except Exception:  # code that needs a real tensor, or looks inside a child, is no plain MLP
        return None
    unchanged = all(list(map(id, tree_leaves(vars(twin)))) == list(map(id, state)) for twin, state in states.items())
    # A call whose result goes nowhere is made for its effect, as `x.mul_(2)` is.
    pure = all(node.users for node in tracer.graph.nodes if node.op != "output")
    return tracer.graph if unchanged and pure else None


class _Search:
    def __init__(self, owner: Module, graph: fx.Graph, layers: Collection[Module]) -> None:
        self.owner, self.graph, self.layers = owner, graph, layers
        self.calls = Counter(node.target for node in graph.nodes if node.op == "call_module")

    def starting_at(self, first: fx.Node) -> Mlp | None:
        if self.module_of(first) not in self.layers:
            return None
        gate, up_half = self.halves_of(first)
        last = self.only_user(gate)
        if last is None or not (activation := self.activation_of(last)):
            return None
        keeps_forward = last.op == "call_module"
        absorbed = [last] if keeps_forward else []
        factor = self.other_factor(last) if activation in GATED else None
        up = factor if factor and self.module_of(factor) in self.layers and factor.args == gate.args else None
        if factor and (up or factor is up_half):
            activation, (last,), keeps_forward = GATED[activation], factor.users, False
        elif up_half:
            return None

        second, dropouts = self.only_user(last), []
        while second and type(self.module_of(second)) in (torch.nn.Dropout, torch.nn.Identity):
            dropouts.append(second)
            second = self.only_user(second)
        feeds_layer = second is not None and self.module_of(second) in self.layers
        mlp = Mlp(
            self.owner,
            str(first.target),
            activation,
            str(up.target) if up else None,
            str(second.target) if second and feeds_layer else None,
            tuple(str(node.target) for node in absorbed),
            tuple(str(node.target) for node in dropouts if feeds_layer),
            None,
        )
        if keeps_forward:
            return mlp
        rest = self.chain_to_output(last) if first.all_input_nodes[0].op == "placeholder" else None
        whole = rest is not None and self.calls.keys() == {mlp.first, mlp.up, *mlp.absorbed, *rest} - {None}
        return replace(mlp, rest_of_forward=rest) if whole else None

    def module_of(self, node: fx.Node) -> Module | None:
        """The module that the node calls, if this is its one call, on one tensor, and no hook watches it."""
        if node.op != "call_module" or self.calls[node.target] != 1 or node.kwargs:
            return None
        module = self.owner.get_submodule(str(node.target))
        return module if list(node.args) == node.all_input_nodes[:1] and node.args and not has_hooks(module) else None

    @staticmethod
    def only_user(node: fx.Node) -> fx.Node | None:
        return next(iter(node.users)) if len(node.users) == 1 else None

    def activation_of(self, node: fx.Node) -> str | None:
        if module := self.module_of(node):
            name = _ACTIVATION_CLASSES.get(type(module).__module__, {}).get(type(module).__name__)
            options = vars(module)
        else:
            name = _ACTIVATION_FUNCTIONS.get(node.target) if node.op == "call_function" else None
            options = dict(node.kwargs)
        return "gelu_tanh" if name == "gelu" and options.get("approximate") == "tanh" else name

    def halves_of(self, node: fx.Node) -> tuple[fx.Node, fx.Node | None]:
        """`gate, up = node.chunk(2, dim=-1)`, as in Phi-3; or else the node itself and None."""
        chunk = self.only_user(node)
        if chunk and chunk.target in ("chunk", torch.chunk) and (*chunk.args[1:], *chunk.kwargs.values()) == (2, -1):
            halves = {user.args[1]: user for user in chunk.users if user.target is getitem and user.args[1] in (0, 1)}
            if len(halves) == len(chunk.users) == 2:
                return halves[0], halves[1]
        return node, None

    def other_factor(self, node: fx.Node) -> fx.Node | None:
        """What the node is multiplied by, if nothing else uses either of them."""
        product = self.only_user(node)
        if product is None or product.target not in (mul, torch.mul):
            return None
        factors = [other for other in product.all_input_nodes if other is not node]
        return factors[0] if len(factors) == 1 and self.only_user(factors[0]) else None

    def chain_to_output(self, node: fx.Node) -> tuple[str, ...] | None:
        """The modules that take the node's value, one after another, to the result."""
        user = self.only_user(node)
        if user is None or user.op == "output":
            return () if user and user.args[0] is node else None
        rest = self.chain_to_output(user) if self.module_of(user) is not None else None
        return None if rest is None else (str(user.target), *rest)


def _used_elsewhere(model: Module, path: str, mlp: Mlp) -> bool:
    """Whether another method, or a module further up, may reach a part whose result would change."""
    names = {name.split(".")[0] for name in (mlp.first, mlp.up, *mlp.absorbed, *mlp.dropouts) if name}
    own_reads = reads_of(mlp.owner)
    if any(len({read.method for read in own_reads if read[1:3] == ("self", name)}) > 1 for name in names):
        return True
    sliceable = isinstance(mlp.owner, torch.nn.Sequential)
    return any(
        read.attribute == down[-1] and (read.then in names or (sliceable and not read.called))
        for module, down in ancestors(model, path)
        for read in reads_of(module)
    )
