"""Our passes over Inductor's graph, after autograd has made it."""

import logging
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from torch_gemm.compile import routing
from torch_gemm.compile.nodes import value_of
from torch_gemm.compile.products import Product, product_at
from torch_gemm.compile.shared_inputs import share_quantized_inputs
from torch_gemm.compile.tail_programs import fused
from torch_gemm.compile.tails import tails_of

logger = logging.getLogger("torch_gemm.compile")

# It comes before Inductor's own patterns, some of which take products apart.
HOOK = "post_grad_custom_pre_pass"

Pass = Callable[[fx.Graph], None]


class SharingPass(CustomGraphPass):
    """What a converted model needs under any Inductor. `earlier` runs first."""

    def __init__(self, earlier: Pass | None = None) -> None:
        self.earlier = earlier

    def __call__(self, graph: fx.Graph) -> None:
        if self.earlier is not None:
            self.earlier(graph)
        share_quantized_inputs(graph)

    def uuid(self) -> Any:
        """None, which turns Inductor's cache off, if the earlier pass has none."""
        earlier = "" if self.earlier is None else getattr(self.earlier, "uuid", lambda: None)()
        return None if earlier is None else (type(self).__name__, _hash_of_sources(), earlier)


class GemmPass(SharingPass):
    """For Inductor's `post_grad_custom_pre_pass`: moves matrix products, with their pointwise tails, to tgemm.

    Args:
        earlier: A pass to run first.
        devices: Where to do so. The CPU's kernels are a reference, and slower than Inductor's.
    """

    def __init__(self, earlier: Pass | None = None, devices: Collection[str] = ("cuda",)) -> None:
        super().__init__(earlier)
        self.devices = tuple(sorted(devices))

    def __call__(self, graph: fx.Graph) -> None:
        super().__call__(graph)
        for node in list(graph.nodes):
            product = product_at(node) if node.users else None
            if isinstance(product, str):
                logger.info("tgemm: %s stays with Inductor, because %s", node.name, product)
            elif product is not None:
                self._route(product)

    def uuid(self) -> Any:
        own = super().uuid()
        return own and (*own, self.devices)

    def _route(self, product: Product) -> None:
        if value_of(product.node).device.type not in self.devices:
            reason: str | None = f"it runs on the {value_of(product.node).device.type}"
        else:
            reason = None if product.is_ours else routing.reason_to_leave(product)
        if reason:
            logger.info("tgemm: %s stays as it is, because %s", product, reason)
            return
        for tail in tails_of(product):
            if fused(product, tail, rounds_each_step=config.emulate_precision_casts):
                logger.info("tgemm: %s runs on tgemm with its tail: %s", product, tail)
                return
        if not product.is_ours:
            product.replace(product.node, product.arguments, [product.node])
        logger.info("tgemm: %s runs on tgemm, with no tail that pays", product)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def share_inputs_under_inductor() -> None:
    """A converted layer calls this as it is traced."""
    if not isinstance(getattr(config, HOOK), SharingPass):
        setattr(config, HOOK, SharingPass(getattr(config, HOOK)))


@cache
def _hash_of_sources() -> bytes:
    package = Path(__file__).parents[1]
    return get_hash_for_files(
        tuple(sorted(str(path) for name in ("compile", "epilogues") for path in package.glob(f"{name}/*.py")))
    )
