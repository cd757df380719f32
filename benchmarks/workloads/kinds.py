"""Each kind of work: its inputs, PyTorch's routes, the rivals, the tgemm call and a float64 answer."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_gemm
from benchmarks.harness.cases import Shape
from benchmarks.harness.work import (
    BF16,
    FP8,
    Call,
    Function,
    Kind,
    Prepared,
    Route,
    Work,
    compiled,
    matmul_from,
    product,
    rand,
    scales,
)
from benchmarks.rivals import dense as rivals
from benchmarks.workloads import experts, layers, low_bit, tails
from torch_gemm.tuning.timing import Inputs


def layer(shape: Shape, dtype: torch.dtype = BF16, weight_scale: float = 1.0) -> Inputs:
    return rand(shape.m, shape.k, dtype=dtype), rand(shape.n, shape.k, dtype=dtype, scale=weight_scale).T


def dense(dtype: torch.dtype, layout: str = "nt", tf32: bool = False) -> Kind:
    def build(shape: Shape) -> Work:
        batch, m, n, k = shape
        lead = (batch,) if batch > 1 else ()
        torch.backends.cuda.matmul.allow_tf32 = tf32

        def make() -> Inputs:
            a = rand(*lead, m, k, dtype=dtype) if layout[0] == "n" else rand(*lead, k, m, dtype=dtype).mT
            b = rand(*lead, k, n, dtype=dtype) if layout[1] == "n" else rand(*lead, n, k, dtype=dtype).mT
            return a, b

        tolerance = {torch.float32: 2e-3 if tf32 else 1e-5, torch.float64: 1e-12}.get(dtype, 4e-3)
        work = Work(make, {library: matmul_from(library) for library in ("cublas", "cublaslt")}, product, tolerance)
        if (dtype, layout, batch) == (BF16, "nt", 1) and n % 8 == k % 8 == 0:
            work.rivals["deepgemm"] = rivals.deepgemm_bf16
        return work

    return build


def scaled_product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return product(a, b) * scale_a * scale_b


def fp8(rowwise: bool, fast: bool) -> Kind:
    def build(shape: Shape) -> Work:
        rows, columns = (shape.m, shape.n) if rowwise else (1, 1)
        return Work(
            lambda: (*layer(shape, FP8), scales(rows, 1), scales(1, columns)),
            {"scaled_mm": partial(torch._scaled_mm, out_dtype=BF16, use_fast_accum=fast)},
            scaled_product,
            1e-2 if fast else 4e-3,
            ("scale_a", "scale_b"),
            {"out_dtype": BF16, "fast_accum": fast},
            {"vllm": rivals.vllm_cutlass} if fast else {},
        )

    return build


def block_product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return product(a.double() * scale_a.repeat_interleave(128, 1), b.double() * scale_b)


def fp8_block(shape: Shape) -> Work:
    _, m, n, k = shape
    return Work(
        lambda: (*layer(shape, FP8), scales(k // 128, m).T, scales(n // 128, k // 128).T),
        {"scaled_mm": partial(torch._scaled_mm, out_dtype=BF16)},
        block_product,
        4e-3,
        ("scale_a", "scale_b"),
        {"scale_block": 128, "out_dtype": BF16},
        {"deepgemm": rivals.deepgemm_block, "vllm": rivals.vllm_cutlass, "humming": Prepared(rivals.humming_block)},
    )


class BlockMlp(Work):
    """From bfloat16 to bfloat16, through a SwiGLU MLP with block scales. Its plan is that of the first product."""

    def arguments(self, *inputs: Tensor) -> dict[str, Any]:
        x, gate_up, scale_b = inputs[:3]
        a, scale_a = torch_gemm.quantize(x, FP8, "block")
        return {"a": a, "b": gate_up, "scale_a": scale_a, "scale_b": scale_b, "block_quantized": True} | self.options

    def ours(self, **options: Any) -> Route:
        return partial(self.forward, **options)

    def forward(self, *inputs: Tensor, **options: Any) -> Tensor:
        first = {name: value for name, value in self.arguments(*inputs).items() if name != "block_quantized"}
        hidden, scale_a = torch_gemm.gemm_quant(**first, **options)
        down, scale_b = inputs[3:]
        return torch_gemm.gemm(hidden, down, scale_a=scale_a, scale_b=scale_b, scale_block=128, **options)


def fp8_block_mlp(shape: Shape) -> Work:
    _, m, n, k = shape

    def weight(outputs: int, inputs: int) -> Inputs:
        return rand(outputs, inputs, dtype=FP8).T, scales(outputs // 128, inputs // 128, size=inputs**-0.5).T

    def linear(multiply: Function, x: Tensor, b: Tensor, scale_b: Tensor) -> Tensor:
        blocks = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(1, (-1, 128))
        scale_a = (blocks.abs().amax(2).clamp(min=1e-12) / 448).float()
        a = (blocks / scale_a[..., None]).flatten(1).float().to(FP8)
        return multiply(a, b, scale_a.T.contiguous().T, scale_b)

    def chain(multiply: Function, x: Tensor, *weights: Tensor) -> Tensor:
        gate, up = linear(multiply, x, *weights[:2]).chunk(2, -1)
        return linear(multiply, F.silu(gate) * up, *weights[2:])

    return BlockMlp(
        lambda: (rand(m, k), *weight(2 * n, k), *weight(k, n)),
        compiled(lambda *inputs: chain(partial(torch._scaled_mm, out_dtype=BF16), *inputs)),
        lambda x, *weights: chain(block_product, x.double(), *weights),
        1e-2,
        options={"scale_block": 128, "activation": "swiglu"},
        products=3,
        is_one_gemm=False,
    )


def int_mm(a: Tensor, b: Tensor) -> Tensor:
    m = a.shape[0]  # torch._int_mm refuses M <= 16
    return torch._int_mm(a, b) if m > 16 else torch._int_mm(F.pad(a, (0, 0, 0, 32 - m)), b)[:m]


def int8(shape: Shape) -> Work:
    return Work(lambda: layer(shape, torch.int8), {"int_mm": int_mm}, product, 0.0)


def int8_scaled(shape: Shape) -> Work:
    return Work(
        lambda: (*layer(shape, torch.int8), scales(shape.m, 1), scales(1, shape.n)),
        compiled(lambda a, b, scale_a, scale_b: (int_mm(a, b) * scale_a * scale_b).to(BF16)),
        scaled_product,
        4e-3,
        ("scale_a", "scale_b"),
        rivals={"vllm": rivals.vllm_cutlass},
    )


def int4(shape: Shape) -> Work:
    """PyTorch has no such product, so the peer multiplies the same values in int8."""

    def unpacked(a: Tensor, b: Tensor) -> Inputs:
        return torch_gemm.unpack_int4(a, "int4"), torch_gemm.unpack_int4(b.T, "int4").T

    def in_int8(a: Tensor, b: Tensor) -> Call:
        return partial(int_mm, *unpacked(a, b))

    return Work(
        lambda: layer(shape._replace(k=shape.k // 2), torch.uint8),
        {"int_mm": Prepared(in_int8)},
        lambda a, b: product(*unpacked(a, b)),
        0.0,
        options={"a_format": "int4", "b_format": "int4"},
    )


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


REQUANTISING = ("scale_a", "scale_b", "bias", "out_scale")


def int8_gelu_int8(shape: Shape) -> Work:
    _, m, n, k = shape

    def make() -> Inputs:
        terms = scales(m, 1, size=1 / 73), scales(1, n, size=k**-0.5 / 73), rand(n, dtype=torch.float32)
        return *layer(shape, torch.int8), *terms, scales(1, 1, size=0.04)

    def finish(sums: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor, out_scale: Tensor) -> Tensor:
        return (gelu(sums * scale_a * scale_b + bias) / out_scale).round().clamp(-128, 127)

    return Work(
        make,
        compiled(lambda a, b, *terms: finish(int_mm(a, b), *terms).to(torch.int8)),
        lambda a, b, *terms: finish(product(a, b), *terms),
        1e-2,
        REQUANTISING,
        {"activation": "gelu_tanh", "out_dtype": torch.int8},
    )


def fp8_gelu_fp8(shape: Shape) -> Work:
    _, m, n, k = shape

    def finish(x: Tensor, out_scale: Tensor) -> Tensor:
        return (gelu(x) / out_scale).clamp(-448, 448)

    def chain(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor, out_scale: Tensor) -> Tensor:
        return finish(torch._scaled_mm(a, b, scale_a, scale_b, bias=bias, out_dtype=BF16).float(), out_scale).to(FP8)

    return Work(
        lambda: (*layer(shape, FP8), scales(m, 1), scales(1, n, size=k**-0.5), rand(n), scales(1, 1, size=0.02)),
        compiled(chain),
        lambda a, b, scale_a, scale_b, bias, out_scale: finish(product(a, b) * scale_a * scale_b + bias, out_scale),
        4e-2,
        REQUANTISING,
        {"activation": "gelu_tanh", "out_dtype": FP8},
    )


def bias_gelu(shape: Shape) -> Work:
    peers = compiled(lambda a, b, bias: gelu(torch.addmm(bias, a, b)))
    peers["cublaslt"] = lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=True)
    return Work(
        lambda: (*layer(shape, weight_scale=shape.k**-0.5), rand(shape.n)),
        peers,
        lambda a, b, bias: gelu(product(a, b) + bias),
        4e-3,
        ("bias",),
        {"activation": "gelu_tanh"},
    )


def residual(shape: Shape) -> Work:
    return Work(
        lambda: (*layer(shape, weight_scale=shape.k**-0.5), rand(shape.m, shape.n), rand(shape.n)),
        compiled(lambda a, b, c, bias: torch.addmm(bias, a, b) + c),
        lambda a, b, c, bias: product(a, b) + bias + c,
        4e-3,
        ("c", "bias"),
    )


def swiglu(shape: Shape) -> Work:
    def chain(a: Tensor, b: Tensor) -> Tensor:
        gate, up = (a @ b).chunk(2, -1)
        return F.silu(gate) * up

    return Work(
        lambda: layer(shape, weight_scale=shape.k**-0.5),
        compiled(chain),
        lambda a, b: chain(a.double(), b.double()),
        4e-3,
        options={"activation": "swiglu"},
    )


KINDS: dict[str, Kind] = {
    "bf16": dense(BF16),
    "bf16_nn": dense(BF16, "nn"),
    "bf16_tn": dense(BF16, "tn"),
    "fp16": dense(torch.float16),
    "tf32": dense(torch.float32, tf32=True),
    "tf32_nn": dense(torch.float32, "nn", tf32=True),
    "fp32": dense(torch.float32),
    "fp32_nn": dense(torch.float32, "nn"),
    "fp64": dense(torch.float64),
    "fp8_row": fp8(rowwise=True, fast=False),
    "fp8_row_fast": fp8(rowwise=True, fast=True),
    "fp8_tensor_fast": fp8(rowwise=False, fast=True),
    "fp8_block": fp8_block,
    "fp8_block_mlp": fp8_block_mlp,
    "int8": int8,
    "int8_scaled": int8_scaled,
    "int4": int4,
    "int8_gelu_int8": int8_gelu_int8,
    "fp8_gelu_fp8": fp8_gelu_fp8,
    "bias_gelu": bias_gelu,
    "residual": residual,
    "swiglu": swiglu,
    **low_bit.KINDS,
    **experts.KINDS,
    **tails.KINDS,
    **layers.KINDS,
}
