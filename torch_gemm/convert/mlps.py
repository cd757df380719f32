"""Finding the MLPs in a module's trace."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from operator import getitem, mul
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.nn import Module

from torch_gemm._ops import GATED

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
        "QuickGELUActivation": "quick_gelu",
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


@dataclass(frozen=True)
class Mlp:
    """`second(dropouts(activation(first(x)) * up(x)))`."""

    first: fx.Node
    activation: str
    up: fx.Node | None
    # The other nodes whose work the first layer takes over. The last gives the activated value.
    absorbed: tuple[fx.Node, ...]
    dropouts: tuple[fx.Node, ...]
    second: fx.Node | None

    @property
    def nodes(self) -> list[fx.Node]:
        """All before the second layer."""
        return [self.first, *filter(None, [self.up]), *self.absorbed, *self.dropouts]


def activation_of_module(module: Module) -> str | None:
    return _approximated(_ACTIVATION_CLASSES.get(type(module).__module__, {}).get(type(module).__name__), vars(module))


def _approximated(name: str | None, options: Mapping[str, Any]) -> str | None:
    return "gelu_tanh" if name == "gelu" and options.get("approximate") == "tanh" else name


def find_mlps(owner: Module, graph: fx.Graph, layers: Collection[Module]) -> list[Mlp]:
    """Those that the owner's code makes of `layers`, and whose inner values it uses for nothing else."""
    search = _Search(owner, graph, layers)
    return list(filter(None, map(search.starting_at, graph.nodes)))


class _Search:
    def __init__(self, owner: Module, graph: fx.Graph, layers: Collection[Module]) -> None:
        self.owner, self.graph, self.layers = owner, graph, layers
        self.calls = Counter(node.target for node in graph.nodes if node.op == "call_module")

    def starting_at(self, first: fx.Node) -> Mlp | None:
        if self.module_of(first) not in self.layers:
            return None
        gate, up_half = self.halves_of(first)
        activated = self.only_user(gate)
        if activated is None or not (activation := self.activation_of(activated)):
            return None
        absorbed = [*first.users, gate, up_half, activated] if up_half else [activated]
        factor = self.other_factor(activated) if activation in GATED else None
        up = factor if factor and self.module_of(factor) in self.layers and factor.args == gate.args else None
        if factor and (up or factor is up_half):
            activation, absorbed = GATED[activation], [*absorbed, *activated.users]
        elif up_half:
            return None

        second, dropouts = self.only_user(absorbed[-1]), []
        while second and type(self.module_of(second)) in (torch.nn.Dropout, torch.nn.Identity):
            dropouts.append(second)
            second = self.only_user(second)
        if second is None or self.module_of(second) not in self.layers:
            second, dropouts = None, []
        mlp = Mlp(first, activation, up, tuple(absorbed), tuple(dropouts), second)
        return mlp if up is None or self.is_all_but_a_chain(mlp) else None

    def module_of(self, node: fx.Node) -> Module | None:
        """The module that the node calls, if this is its one call, on one tensor."""
        if node.op != "call_module" or self.calls[node.target] != 1 or node.kwargs:
            return None
        module = self.owner.get_submodule(str(node.target))
        return module if list(node.args) == node.all_input_nodes[:1] and node.args else None

    @staticmethod
    def only_user(node: fx.Node) -> fx.Node | None:
        return next(iter(node.users)) if len(node.users) == 1 else None

    def activation_of(self, node: fx.Node) -> str | None:
        if module := self.module_of(node):
            return activation_of_module(module)
        return (
            _approximated(_ACTIVATION_FUNCTIONS.get(node.target), node.kwargs) if node.op == "call_function" else None
        )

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

    def is_all_but_a_chain(self, mlp: Mlp) -> bool:
        """Whether the MLP takes the owner's input, and only modules follow it. Joining gives the owner a new layer."""
        rest = [node for node in self.graph.nodes if node not in mlp.nodes and node.op not in ("placeholder", "output")]
        return mlp.first.all_input_nodes[0].op == "placeholder" and all(
            self.module_of(node) is not None and self.only_user(node) for node in rest
        )
