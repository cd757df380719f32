"""Running a module's own code on symbols, to see what it does with its children."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import fx
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map

from torch_gemm.convert.hooks import has_foreign_forward, has_hooks
from torch_gemm.convert.source import may_branch

# BERT and its descendants keep an MLP's layers in two children, which this method calls.
ACROSS_CHILDREN = "feed_forward_chunk"

IMMUTABLE = (bool, int, float, str, type(None))
_OF_EVERY_MODULE = vars(Module()).keys() - {"training"}


@dataclass(frozen=True)
class Trace:
    graph: fx.Graph
    # By the path of each module whose code ran, "" for the owner: the attributes that the code read.
    settings: dict[str, dict[str, Any]]


def traced_method(kind: type) -> str:
    return ACROSS_CHILDREN if hasattr(kind, ACROSS_CHILDREN) else "forward"


def trace(owner: Module) -> Trace | None:
    """As for inference. None unless the graph does all that the code does."""
    method = traced_method(type(owner))
    code = _own_code(owner, method)
    if has_foreign_forward(owner) if method == "forward" else method in vars(owner):
        return None
    # A trace would see one side of a branch.
    if len(inspect.signature(code).parameters) != 2 or may_branch(code):
        return None
    tracer = _Tracer(inlines=method == ACROSS_CHILDREN)
    try:
        result = code(tracer.stand_in(owner, ""), tracer.create_proxy("placeholder", "x", (), {}))
        tracer.graph.output(tracer.create_arg(result))
        if not tracer.changed_nothing():
            return None
    except Exception:  # code that needs a real tensor, or looks inside a child, is no plain MLP
        return None
    finally:
        tracer.let_go()
    settings = {
        path: {name: name != "training" and getattr(owner.get_submodule(path), name) for name in names}
        for path, names in tracer.reads.items()
    }
    # A call whose result goes nowhere is made for its effect, as `x.mul_(2)` is.
    pure = all(node.users for node in tracer.graph.nodes if node.op != "output")
    # Pickle cannot store one.
    calls_an_op = any(type(node.target).__module__ == "torch._ops" for node in tracer.graph.nodes)
    return Trace(tracer.graph, settings) if pure and not calls_an_op else None


def _own_code(module: Module, method: str) -> Any:
    return getattr(getattr(module, "_unfused_class", type(module)), method)


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, inlines: bool) -> None:
        super().__init__(fx.Graph())
        self.inlines = inlines
        self.reads: dict[str, list[str]] = {}
        self.states: list[tuple[dict[str, Any], list[Any]]] = []

    def stand_in(self, module: Module, path: str) -> Any:
        """The code must not reach anything of the real module that it could change."""
        containers = {name: value for name, value in vars(module).items() if type(value) in (list, dict)}
        state = vars(module) | tree_map(lambda leaf: leaf, containers)
        # Nor a tensor, whose values would become constants.
        state.update(training=False, _parameters={}, _buffers={})
        state["_modules"] = {
            name: child if child is None else partial(self.call, child, f"{path}.{name}".lstrip("."))
            for name, child in module._modules.items()
        }
        read = self.reads.setdefault(path, [])

        def get(twin: Module, name: str) -> Any:
            value = object.__getattribute__(twin, name)
            if name not in _OF_EVERY_MODULE and (name in state or isinstance(value, IMMUTABLE)):
                read.append(name)
            return value

        twin: Any = object.__new__(type(type(module).__name__, (type(module),), {"__getattribute__": get}))
        object.__setattr__(twin, "__dict__", state)
        self.states.append((state, tree_leaves(state)))
        return twin

    def call(self, child: Module, path: str, /, *arguments: Any, **options: Any) -> Any:
        code = _own_code(child, "forward")
        if self.inlines and child._modules and not has_hooks(child) and not may_branch(code):
            return code(self.stand_in(child, path), *arguments, **options)
        return self.create_proxy("call_module", path, arguments, options)

    def changed_nothing(self) -> bool:
        return all(list(map(id, tree_leaves(state))) == list(map(id, before)) for state, before in self.states)

    def let_go(self) -> None:
        """The stand-ins are in cycles, which would keep the layers' memory until the next collection."""
        for state, leaves in self.states:
            state.clear()
            leaves.clear()
