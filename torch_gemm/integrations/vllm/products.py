"""The calls that a vLLM engine makes of our ops. It needs no vLLM, so the cache can be filled without one."""

from functools import partial

import torch
from torch import Tensor

from torch_gemm.epilogues.tracing import Epilogue
from torch_gemm.formats.base import Format, Weight
from torch_gemm.nn.functional import Activation, Projection, experts, linear, operands
from torch_gemm.ops.calls import SCALE_BLOCK, Arguments, gemm
from torch_gemm.tuning.rehearsal import Run


def _swiglu_of_gpt_oss(y: Tensor) -> Tensor:
    gate, up = y[..., ::2].clamp(max=7.0), y[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


# Of experts, by vLLM's names.
ACTIVATIONS: dict[str, Activation] = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
ACTIVATIONS["swigluoai"] = Epilogue(_swiglu_of_gpt_oss)


def gets_fp8_from_vllm(format: Format, inputs: int) -> bool:
    """Inductor fuses vLLM's quantiser into the norm before it, which saves ours a launch."""
    return format.precision in ("fp8", "fp8_block") and inputs % SCALE_BLOCK == 0


def multiply(
    format: Format,
    weight: Weight,
    a: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    activation: str | None,
    invariant: bool,
) -> Tensor:
    if scale is None:
        # A compiled engine's number of rows is symbolic, and it must find the kernels that were made ready.
        y: Tensor = linear(a, format, weight, bias, activation, invariant, always_quantizes=True)
        return y
    # vLLM's own kernel for scales by row leaves its sums in the tensor cores too.
    options: Arguments = {"fast_accum": format.precision == "fp8", "batch_invariant": invariant, "out_dtype": dtype}
    return gemm(a, scale_a=scale, bias=bias, activation=activation, **operands(format, weight) | options)


def linear_runs(
    format: Format, weight: Weight, bias: Tensor | None, dtype: torch.dtype, gated: bool, invariant: bool
) -> list[Run]:
    inputs, device = format.inputs_of(weight), weight.values.device

    def run(bias: Tensor | None, activation: str | None, tokens: int) -> None:
        x, scale = torch.randn(tokens, inputs, dtype=dtype, device=device), None
        if gets_fp8_from_vllm(format, inputs):
            scales = inputs // SCALE_BLOCK if format.granularity == "block" else 1
            x, scale = x.to(format.input_type), torch.ones(tokens, scales, dtype=torch.float32, device=device)
        multiply(format, weight, x, scale, bias, dtype, activation, invariant)

    # A layer leaves its bias to another rank or to its caller at times, and a compiled graph may fuse its gate.
    biases, activations = [None] if bias is None else [None, bias], [None, "swiglu"] if gated else [None]
    return [partial(run, each, activation) for each in biases for activation in activations]


def experts_run(
    format: Format,
    gate_up: Projection,
    down: Projection,
    activation: Activation,
    top_k: int,
    dtype: torch.dtype,
    invariant: bool,
) -> Run:
    def run(tokens: int) -> None:
        (count, hidden, _), device = down.weight.values.shape, down.weight.values.device
        ids = torch.randint(count, (tokens, top_k), dtype=torch.int32, device=device)
        x = torch.randn(tokens, hidden, dtype=dtype, device=device)
        experts(x, ids, ids.float(), format, gate_up, down, activation, invariant)

    return run
