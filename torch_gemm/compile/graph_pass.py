"""Our pass over Inductor's graph, after autograd has made it."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from torch_gemm.compile import routing
from torch_gemm.compile.joins import join_calls, joined, later_readers
from torch_gemm.compile.nodes import adding_before, replace, same, value_of
from torch_gemm.compile.norms import fold_norm, norm_behind
from torch_gemm.compile.products import Product, product_at
from torch_gemm.compile.reductions import fuse_reductions
from torch_gemm.compile.steps import keeps_steps
from torch_gemm.compile.tail_programs import arguments_with
from torch_gemm.compile.tails import Tail, tails_of
from torch_gemm.ops.calls import Arguments

logger = logging.getLogger("torch_gemm.compile")

# It comes before Inductor's own patterns, some of which take products apart.
HOOK = "post_grad_custom_pre_pass"

# Of the products of one input, a gate's up layer is among the next few.
_MOST_SIBLINGS = 3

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
        router = _Router(self.devices)
        for node in list(graph.nodes):
            product = router.product_at(node) if node.users else None
            if isinstance(product, str):
                logger.info("tgemm: %s stays with Inductor, because %s", node.name, product)
            elif product is not None:
                logger.info("tgemm: %s %s", str(product), router.route(product))
        for names in join_calls(graph, self.devices):
            logger.info("tgemm: %s are one launch", ", ".join(names))

    def uuid(self) -> Any:
        """None, which turns Inductor's cache off, if an earlier pass has none."""
        earlier = [getattr(each, "uuid", lambda: None)() for each in self.earlier]
        return None if None in earlier else (_hash_of_sources(), self.devices, *earlier)


class _Router:
    """Rewrites one graph's products, in its order."""

    def __init__(self, devices: Collection[str]) -> None:
        self.devices = devices
        # For the readers of a folded norm, until their turn.
        self.folded: dict[fx.Node, Arguments] = {}

    def product_at(self, node: fx.Node) -> Product | str | None:
        product = product_at(node)
        if isinstance(product, Product):
            product.arguments |= self.folded.get(node, {})
        return product

    def route(self, product: Product) -> str:
        """Returns what became of it."""
        if reason := self._reason_to_leave(product):
            return f"stays as it is, because {reason}"
        tails, alone = list(filter(keeps_steps, tails_of(product))), Tail([product.node])
        rewrites: list[Callable[[], str | None]] = []
        if not routing.is_on_another_gpu(value_of(product.node)):
            rewrites += [partial(self._with_norm, product, tail) for tail in [*tails, alone] if product.takes_tail]
            rewrites += [partial(fuse_reductions, product, config.emulate_precision_casts)]
            rewrites += [partial(self._with_up_layer, product, node) for node in self._siblings(product)]
        rewrites += [partial(_replace, product, tail) for tail in tails]
        # A rewrite is checked by running it on fake tensors. Whatever fails there is left to Inductor.
        for rewrite in rewrites:
            with suppress(Exception):
                if (fused := rewrite()) is not None:
                    return f"runs on tgemm with its tail: {fused}"
        try:
            if not product.is_ours or product.node in self.folded:
                _replace(product, alone)
        except Exception as error:
            return f"stays as it is, because the op refuses it: {error}"
        return "runs on tgemm, with no tail that pays"

    def _reason_to_leave(self, product: Product) -> str | None:
        if (device := value_of(product.node).device.type) not in self.devices:
            return f"it runs on the {device}"
        return None if product.is_ours else routing.reason_to_leave(product)

    def _routed_at(self, node: fx.Node) -> Product | None:
        product = self.product_at(node)
        return product if isinstance(product, Product) and not self._reason_to_leave(product) else None

    def _siblings(self, product: Product) -> list[fx.Node]:
        shape = value_of(product.node).shape
        readers = map(self._routed_at, later_readers(product.node))
        return [each.node for each in readers if each and same(value_of(each.node).shape, shape)][:_MOST_SIBLINGS]

    def _with_norm(self, product: Product, tail: Tail) -> str | None:
        if config.emulate_precision_casts or "offsets" in product.arguments:
            return None
        norm, outcome = norm_behind(tail.nodes[-1], self._routed_at), f"{tail}, RMSNorm".removeprefix(", ")
        if norm is None:
            return None
        self.folded |= fold_norm(product, tail, norm)
        return outcome

    def _with_up_layer(self, gate: Product, node: fx.Node) -> str | None:
        up: Any = self._routed_at(node)
        tail = next(filter(keeps_steps, tails_of(gate, up)), None)
        both = tail and not gate.arguments.get("activation") and joined(gate.arguments, up.arguments)
        if not tail or not both:
            return None
        return f"{node.name}, " + _replace(Product(gate.node, both), tail, [gate.arguments, up.arguments])


def as_list(passes: Pass | Sequence[Pass] | None) -> list[Pass]:
    return list(passes) if isinstance(passes, Sequence) else [] if passes is None else [passes]


def _replace(product: Product, tail: Tail, apart: list[Arguments] | None = None) -> str:
    """`apart` are calls that do the same, of which the new one must be the quicker."""
    end, outcome = tail.nodes[-1], str(tail)
    with adding_before(end):
        arguments = arguments_with(product, tail, config.emulate_precision_casts) if tail.behind else product.arguments
        if apart:
            routing.require_quicker(arguments | {"out_dtype": value_of(end).dtype}, apart, [product.node] * 2)
        padding = {"pads_rows": True} if routing.wants_padded_rows(product, end) else {}
        call = product.add_call(arguments | padding, tail.nodes)
    replace(end, call)
    return outcome


@cache
def _hash_of_sources() -> bytes:
    package = Path(__file__).parents[1]
    return get_hash_for_files(
        tuple(sorted(str(path) for name in ("compile", "epilogues") for path in package.glob(f"{name}/*.py")))
    )
