"""The pass that moves SwiGLU into its product, in the graphs that vLLM compiles."""

from functools import cache
from itertools import permutations
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context

from torch_gemm.compile.activations import activations_in
from torch_gemm.compile.nodes import CASTS, adding_before, name_of, passes_on, value_of
from torch_gemm.compile.products import Product, product_at
from torch_gemm.compile.tails import Tail, half_taken_by, tails_of


class SwigluPass(InductorPass):
    """It goes by the graph alone, so whatever else reads the product, as an adapter does, leaves it unfused."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier
        # The shapes of `b` for which the fused kernels are ready.
        self.weights: set[tuple[int, ...]] = set()

    def __call__(self, graph: fx.Graph) -> None:
        if self.earlier and self.earlier.is_applicable_for_range(get_pass_context().compile_range):
            self.earlier(graph)
        for node in graph.find_nodes(op="call_function", target=torch.ops.tgemm.gemm.default):
            product = product_at(node)
            if not isinstance(product, Product) or product.arguments.get("activation"):
                continue
            is_ready = tuple(value_of(product.arguments["b"]).shape) in self.weights
            if tail := is_ready and next(filter(_is_swiglu, tails_of(product)), None):
                with adding_before(end := tail.nodes[-1]):
                    end.replace_all_uses_with(
                        product.add_call(product.arguments | {"activation": "swiglu"}, tail.nodes)
                    )
                for unused in reversed(tail.nodes):
                    graph.erase_node(unused)

    def uuid(self) -> str:
        key: str = self.hash_dict({"sources": _hash_of_package(), "earlier": self.earlier and self.earlier.uuid()})
        return key


def _is_swiglu(tail: Tail) -> bool:
    product, dtype, activations = tail.nodes[0], value_of(tail.nodes[0]).dtype, activations_in(tail)

    def source(node: Any) -> Any:
        """Inductor's own code skips these roundings too."""
        while node in tail.behind and (passes_on(node) or (name_of(node) in CASTS and value_of(node).dtype == dtype)):
            node = node.args[0]
        return node

    def half(node: Any) -> str | None:
        if (node := source(node)) not in tail.behind or not half_taken_by(node):
            return None
        whole = node.args[0].args[0] if node.target is getitem else node.args[0]
        return half_taken_by(node) if source(whole) is product else None

    end = source(tail.nodes[-1])
    if value_of(tail.nodes[-1]).dtype != dtype or name_of(end) != "mul":
        return False
    for activated, up in permutations(end.args):
        name, gate = activations.get(source(activated), ("", None))
        if (name, half(gate), half(up)) == ("silu", "first", "second"):
            return True
    return False


@cache
def _hash_of_package() -> str:
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    key: str = InductorPass.hash_source(*(path.read_text(encoding="utf-8") for path in sources))
    return key
