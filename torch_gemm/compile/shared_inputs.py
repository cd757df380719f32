"""Quantises a tensor once for all the layers that read it, such as q, k and v.

Inductor removes no common subexpressions in inference.
"""

from operator import getitem

import torch
from torch import fx

_QUANTIZE = [torch.ops.tgemm.quantize.default, torch.ops.tgemm._quantize_by_name.default]


def share_quantized_inputs(graph: fx.Graph) -> None:
    for target in _QUANTIZE:
        firsts: dict[object, fx.Node] = {}
        for node in filter(_only_feeds_products, graph.find_nodes(op="call_function", target=target)):
            first = firsts.setdefault((node.args, *node.kwargs.items()), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _only_feeds_products(node: fx.Node) -> bool:
    """Then nothing can write to its results, or hand them to the caller."""
    readers = [reader for result in node.users for reader in result.users]
    return all(result.target is getitem for result in node.users) and all(
        getattr(reader.target, "namespace", None) == "tgemm" for reader in readers
    )
