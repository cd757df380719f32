"""Importing this teaches Inductor to quantise a tensor once for all the layers that read it, such as q, k and v.

Inductor removes no common subexpressions in inference.
"""

from operator import getitem
from typing import Any

import torch
from torch import fx
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern

_QUANTIZE = [torch.ops.tgemm.quantize.default, torch.ops.tgemm._quantize_by_name.default]


def _only_feeds_products(node: fx.Node) -> bool:
    """Then nothing can write to its results, or hand them to the caller."""
    readers = [reader for result in node.users for reader in result.users]
    return all(result.target is getitem for result in node.users) and all(
        getattr(reader.target, "namespace", None) == "tgemm" for reader in readers
    )


def _reuse_the_first(match: Match, x: fx.Node, *_: Any, **__: Any) -> None:
    node = match.output_node()
    call = node.target, node.args, node.kwargs
    twins = [twin for twin in x.users if (twin.target, twin.args, twin.kwargs) == call and _only_feeds_products(twin)]
    if node in twins and node is not min(twins):
        node.replace_all_uses_with(min(twins))
        match.graph.erase_node(node)


register_graph_pattern(CallFunctionVarArgs(_QUANTIZE), pass_dict=pass_patterns[0])(_reuse_the_first)
