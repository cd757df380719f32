"""Our pass over Inductor's graph, after autograd has made it."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from torch_gemm.compile import routing
from torch_gemm.compile.nodes import adding_before, value_of
from torch_gemm.compile.products import Product, product_at
from torch_gemm.compile.steps import keeps_steps
from torch_gemm.compile.tail_programs import arguments_with
from torch_gemm.compile.tails import Tail, tails_of

logger = logging.getLogger("torch_gemm.compile")

# It comes before Inductor's own patterns, some of which take products apart.
HOOK = "post_grad_custom_pre_pass"

Pass = Callable[[fx.Graph], None]


class GemmPass(CustomGraphPass):
    """For Inductor's `post_grad_custom_pre_pass`: moves matrix products, with their pointwise tails, to tgemm.

    Args:
        earlier: A pass to run first, or several.
        devices: Where to do so. The CPU's kernels are a reference, and slower than Inductor's.
    """

    def __init__(self, earlier: Pass | Sequence[Pass] | None = None, devices: Collection[str] = ("cuda",)) -> None:
        self.earlier, self.devices = as_list(earlier), tuple(sorted(devices))

    def __call__(self, graph: fx.Graph) -> None:
        for earlier in self.earlier:
            earlier(graph)
        for node in list(graph.nodes):
            product = product_at(node) if node.users else None
            if isinstance(product, str):
                logger.info("tgemm: %s stays with Inductor, because %s", node.name, product)
            elif product is not None:
                logger.info("tgemm: %s %s", str(product), self._route(product))

    def uuid(self) -> Any:
        """None, which turns Inductor's cache off, if an earlier pass has none."""
        earlier = [getattr(each, "uuid", lambda: None)() for each in self.earlier]
        return None if None in earlier else (_hash_of_sources(), self.devices, *earlier)

    def _route(self, product: Product) -> str:
        """Returns what became of it."""
        if (device := value_of(product.node).device.type) not in self.devices:
            return f"stays as it is, because it runs on the {device}"
        if reason := None if product.is_ours else routing.reason_to_leave(product):
            return f"stays as it is, because {reason}"
        # A rewrite is checked by running it on fake tensors. Whatever fails there is left to Inductor.
        for tail in filter(keeps_steps, tails_of(product)):
            with suppress(Exception):
                outcome = f"runs on tgemm with its tail: {tail}"
                _replace(product, tail)
                return outcome
        try:
            if not product.is_ours:
                _replace(product, Tail([product.node]))
        except Exception as error:
            return f"stays as it is, because the op refuses it: {error}"
        return "runs on tgemm, with no tail that pays"


def as_list(passes: Pass | Sequence[Pass] | None) -> list[Pass]:
    return list(passes) if isinstance(passes, Sequence) else [] if passes is None else [passes]


def _replace(product: Product, tail: Tail) -> None:
    end = tail.nodes[-1]
    with adding_before(end):
        has_tail = end is not product.node
        arguments = arguments_with(product, tail, config.emulate_precision_casts) if has_tail else product.arguments
        call = product.add_call(arguments, tail.nodes)
    end.replace_all_uses_with(call)
    _erase_unused(end)


def _erase_unused(node: fx.Node) -> None:
    """With all that only it needed."""
    unused = [node]
    while unused:
        node = unused.pop()
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        unused += [each for each in inputs if not each.users and not each.is_impure()]


@cache
def _hash_of_sources() -> bytes:
    package = Path(__file__).parents[1]
    return get_hash_for_files(
        tuple(sorted(str(path) for name in ("compile", "epilogues") for path in package.glob(f"{name}/*.py")))
    )
