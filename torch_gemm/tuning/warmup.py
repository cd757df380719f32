"""Compiling ahead of time every kernel that a converted model can need."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_gemm.convert.fusion import fused_methods
from torch_gemm.nn import Experts, mlp
from torch_gemm.nn.halves import Half
from torch_gemm.nn.linear import LinearLayer, apply_layer
from torch_gemm.tuning.rehearsal import Run, calls_of, prepare, token_counts

logger = logging.getLogger("torch_gemm")

_MOST_TOP_K = 16


def warmup(model: torch.nn.Module, max_tokens: int, arch: str | None = None) -> None:
    """Compile and load, in parallel, the kernels for calls of 1 to `max_tokens` tokens, batch and sequence together.

    Call it last: with the model on its GPU, in its dtype, calibrated and sharded, and under autocast if requests are.
    With an `arch` such as "sm_90" it fills the disk cache for such a GPU instead, wherever the model is.
    """
    calls = calls_of(runs_of(model))
    if not calls:
        raise ValueError(
            "tgemm: the model has no torch_gemm.nn.Linear or Experts, expected one that went through convert()"
        )
    prepare(calls, token_counts(max_tokens), arch)
    if arch is None and not any(call.device.type == "cuda" for call in calls):
        logger.warning("tgemm: warmup compiled nothing, as no layer is on a GPU. Pass arch='sm_90' to compile for one")


def runs_of(model: torch.nn.Module) -> Iterator[Run]:
    autocast = {torch.get_autocast_dtype("cuda"), torch.float32} if torch.is_autocast_enabled("cuda") else set()
    for call in layer_calls(model):
        yield from (partial(_run_layer, call, dtype) for dtype in {call.module.input_dtype, *autocast})
    for layer in {_form_of(layer): layer for layer in model.modules() if isinstance(layer, Experts)}.values():
        counts = [layer.top_k] if layer.top_k else range(1, _MOST_TOP_K + 1)
        yield from (partial(_run_experts, layer, top_k) for top_k in counts)


def layer_calls(model: torch.nn.Module) -> list[mlp.Call]:
    """How the model calls its layers now. Those of an MLP that has a hook or an adapter run one by one."""
    methods = {method: method.calls() for method in fused_methods(model)}
    calls = [call for each in methods.values() for call in each or () if isinstance(call.module, LinearLayer)]
    # A fed layer is called with the one that feeds it, and halves run only in their MLP's own code.
    covered = {layer for call in calls if call.activation for layer in (call.module, call.second)}
    owners: list[Any] = [method.owner() for method, each in methods.items() if each]
    covered |= {half for owner in owners for half in owner.children() if type(half) is Half}
    rest = [layer for layer in model.modules() if isinstance(layer, (LinearLayer, Half)) and layer not in covered]
    alone = [
        layer.as_layer() if isinstance(layer, Half) else layer
        for layer in rest
        if not (isinstance(layer, Half) and layer.joined.sharded)
    ]
    return [call for call in calls if call.activation] + [
        mlp.Call(layer, layer.activation, layer.fed) for layer in alone
    ]


def _run_layer(call: mlp.Call, dtype: torch.dtype, tokens: int) -> None:
    layer, activation, second = call
    x = torch.zeros(tokens, layer.in_features, dtype=dtype, device=layer.weight.device)
    result = apply_layer(layer, _placed_for(layer, x) if layer.sharded else x, activation, second)
    if second is not None:
        second.forward(result)


def _run_experts(layer: Experts, top_k: int, tokens: int) -> None:
    down = layer.stored("down_proj")[1].values
    ids = torch.zeros(tokens, top_k, dtype=torch.int64, device=down.device)
    layer.forward(torch.zeros(tokens, down.size(1), dtype=layer.input_dtype, device=down.device), ids, ids.float())


def _form_of(layer: Experts) -> tuple[Any, ...]:
    return repr(layer), layer.activation, *((x.shape, x.dtype, x.device) for x in layer.state_dict().values())


def _placed_for(layer: LinearLayer, x: Tensor) -> Tensor:
    """As the layer's style places it: split if the weight's inputs are."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    weight: Any = layer.stored()[1].values
    inputs = weight.dim() - 1
    placements = [Shard(1) if of_weight.is_shard(inputs) else Replicate() for of_weight in weight.placements]
    return distribute_tensor(x, weight.device_mesh, placements, src_data_rank=None)
