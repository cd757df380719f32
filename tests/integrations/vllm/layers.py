"""Compares each product of a loaded model with the checkpoint's values. `python -m` runs it as one of two ranks."""

import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.integrations.vllm.cases import CHECKPOINTS
from tests.integrations.vllm.hopper import config_of, loaded
from tests.support import BF16

# isort: split
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def products_of(model):
    """All but routers, which vLLM builds without asking a quantisation config."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, (LinearBase, RoutedExperts))}
    return {name: layer for name, layer in layers.items() if not name.endswith(("gate", "router"))}


def precisions_of(model):
    methods = [layer.quant_method for layer in products_of(model).values()]
    return {method.format.precision if hasattr(method, "engine") else "vllm" for method in methods}


def error_of(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.float() - expected).norm() / expected.norm())


def linear_error(name, layer, values):
    group, (parent, _, own) = get_tp_group(), name.rpartition(".")
    parts = [f"{parent}.{part}" for part in PARTS.get(own, (own,))]
    x = torch.randn(5, layer.input_size, dtype=BF16)
    whole = [F.linear(x.float(), values[f"{part}.weight"], values.get(f"{part}.bias")) for part in parts]
    if isinstance(layer, RowParallelLinear):
        y = layer(x.chunk(group.world_size, 1)[group.rank_in_group])
        y = y[0] if isinstance(y, tuple) else y
        return error_of(y if layer.reduce_results else group.all_reduce(y), whole[0])
    y = layer(x)
    shard = torch.cat([part.chunk(group.world_size, 1)[group.rank_in_group] for part in whole], 1)
    return error_of(y[0] if isinstance(y, tuple) else y, shard)


def expert_output(values, index, x):
    def tensor(pattern):
        (found,) = [value for name, value in values.items() if re.search(pattern + "$", name)]
        return found

    if any(name.endswith("experts.gate_up_proj") for name in values):  # gpt-oss
        y = x @ tensor("gate_up_proj")[index] + tensor("gate_up_proj_bias")[index]
        gate, up = y[::2].clamp(max=7), y[1::2].clamp(-7, 7)
        inner = (up + 1) * gate * torch.sigmoid(1.702 * gate)
        return inner @ tensor("down_proj")[index] + tensor("down_proj_bias")[index]
    gate, up, down = (
        tensor(rf"\.{index}\.({names})\.weight") for names in ("gate_proj|w1", "up_proj|w3", "down_proj|w2")
    )
    return down @ (F.silu(gate @ x) * (up @ x))


def experts_error(layer, values):
    x, weights = torch.randn(7, layer.hidden_size, dtype=BF16), torch.rand(7, 2)
    ids = torch.rand(7, 4).argsort()[:, :2].int()
    ids[-1, 0] = -1  # padding
    expected = torch.zeros(x.shape)
    for token, slot in (ids >= 0).nonzero().tolist():
        expected[token] += weights[token, slot] * expert_output(values, int(ids[token, slot]), x[token].float())
    y = layer.forward_modular(x=x, topk_weights=weights, topk_ids=ids)
    return error_of(get_tp_group().all_reduce(y.float()), expected)


def check(model, folder, tolerance=None):
    """By default the tolerance is that of rounding the inputs, since a checkpoint's weights are kept."""
    torch.manual_seed(0)
    values = torch.load(folder / "values.pt")
    for name, layer in products_of(model).items():
        name = name[name.index("model.layers") :].replace(".attn.", ".self_attn.")
        name = re.sub(r"experts\._shared_experts\..*\.", "shared_expert.", name)
        error = experts_error(layer, values) if isinstance(layer, RoutedExperts) else linear_error(name, layer, values)
        method = layer.quant_method
        assert error < (tolerance or (0.06 if method.format.granularity else 0.01)), (folder.name, name, error)


def check_as_a_rank(rank, store, *cases):
    for case in cases:
        name, quantization, by_experts = case.split(",")
        config = config_of(
            CHECKPOINTS / name, quantization, tensor_parallel_size=2, enable_expert_parallel=bool(by_experts)
        )
        with loaded(config, int(rank), Path(store, case)) as model:
            check(model, CHECKPOINTS / name)
        print(case)


if __name__ == "__main__":
    check_as_a_rank(*sys.argv[1:])
