"""SwiGLU under vLLM's own compiler back end, on the CPU."""

import torch
from torch._inductor.utils import fresh_cache

from tests.integrations.vllm.cases import CHECKPOINTS, needs_checkpoints
from tests.integrations.vllm.hopper import config_of, loaded
from tests.integrations.vllm.layers import error_of
from tests.support import BF16, each
from torch_gemm.integrations.vllm import engine, fusion
from torch_gemm.ops.calls import arguments_by_name
from torch_gemm.tuning.rehearsal import calls_of

# isort: split
from vllm.compilation.decorators import support_torch_compile
from vllm.forward_context import set_forward_context

pytestmark = needs_checkpoints


def compiled_calls(name, function, monkeypatch, quantization="tgemm"):
    """The products that `function(mlp, x)` has once compiled, and those that were warmed up, without their tensors."""
    warmed, compiled, fuse = [], [], fusion.SwigluPass.__call__

    def watched(self, graph):
        fuse(self, graph)
        nodes = graph.find_nodes(op="call_function", target=torch.ops.tgemm.gemm.default)
        for arguments in (arguments_by_name(node.target, node.args, node.kwargs) for node in nodes):
            compiled.append(
                (arguments["b"].meta["val"].shape, arguments.get("activation"), arguments.get("fast_accum", False))
            )

    monkeypatch.setattr(fusion.SwigluPass, "__call__", watched)
    monkeypatch.setattr(engine.Engine, "warm_up", lambda self, form, runs: warmed.extend(calls_of(runs)))
    config = config_of(CHECKPOINTS / name, quantization)
    # Inductor runs no pass on a graph that an earlier run left in its cache.
    with fresh_cache(), loaded(config) as model:
        mlp = next(module for path, module in model.named_modules() if path.endswith(".mlp"))

        @support_torch_compile
        class Block(torch.nn.Module):
            def __init__(self, *, vllm_config, prefix=""):
                super().__init__()
                self.mlp = mlp

            def forward(self, x: torch.Tensor):
                return function(self.mlp, x)

        torch.compiler.reset()
        block = Block(vllm_config=config)
        for tokens in (8, 1, 33):
            x = torch.randn(tokens, 256, dtype=BF16)
            with set_forward_context(None, config):
                assert error_of(block(x), function(mlp, x).float()) < (0.06 if "8" in name else 0.01)
    ready = {
        (call.for_two["b"].shape, call.for_two.get("activation"), call.for_two.get("fast_accum", False))
        for call in warmed
        if "b" in call.for_two
    }
    assert set(compiled) <= ready
    return [activation for _, activation, _ in compiled]


@each("name", ["llama-floats", "llama-awq", "llama-mxfp4", "llama-fp8", "llama-fp8_block", "llama-w8a8"])
def test_swiglu_is_fused_into_a_kernel_that_is_ready(name, monkeypatch):
    assert compiled_calls(name, lambda mlp, x: mlp(x), monkeypatch) == ["swiglu", None]


def product(mlp, x):
    y = mlp.gate_up_proj(x)
    return y[0] if isinstance(y, tuple) else y


def gated(gate, up):
    return torch.nn.functional.silu(gate) * up


NOT_SWIGLU = {
    "an adapter adds to the product": lambda mlp, x: gated(*(product(mlp, x) + x.repeat(1, 4)).chunk(2, -1)),
    "the second half is the gate": lambda mlp, x: gated(*product(mlp, x).chunk(2, -1)[::-1]),
    "the halves alternate": lambda mlp, x: gated((y := product(mlp, x))[:, ::2], y[:, 1::2]),
    "the gate is clamped": lambda mlp, x: gated((y := product(mlp, x))[:, :512].clamp(max=0.1), y[:, 512:]),
    "the product is read again": lambda mlp, x: torch.cat([gated(*(y := product(mlp, x)).chunk(2, -1)), y], 1),
}


@each("case", NOT_SWIGLU)
def test_anything_else_is_left(case, monkeypatch):
    assert compiled_calls("llama-floats", NOT_SWIGLU[case], monkeypatch) == [None]


def test_the_compile_cache_s_key_has_our_sources(monkeypatch):
    keys = []
    for sources in ("before", "before", "after"):
        monkeypatch.setattr(fusion, "_hash_of_package", lambda sources=sources: sources)
        config = config_of(CHECKPOINTS / "llama-floats")
        with loaded(config):
            keys.append(config.compute_hash() if hasattr(config, "compute_hash") else repr(config.compile_factors()))
    assert keys[0] == keys[1] != keys[2]
