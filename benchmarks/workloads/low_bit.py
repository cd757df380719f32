"""Layers whose weights have fewer bits than their inputs."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_gemm
from benchmarks.harness.cases import Shape
from benchmarks.harness.weights import WeightFormat, nibbles
from benchmarks.harness.work import BF16, FP8, Call, Kind, Prepared, Route, Work, matmul_from, product, rand
from benchmarks.rivals import dense as rivals

INT4 = WeightFormat("int4", 128)
B_FORMATS = {"int4": "int4", "mxfp4": "fp4"}


def our_layer(weights: WeightFormat, precision: str, x: Tensor, *weight: Tensor, **options: Any) -> Call:
    arguments: dict[str, Any] = weights.published(*weight) | {"precision": precision, "dtype": x.dtype} | options
    return partial(torch_gemm.nn.Linear.from_quantized(**arguments), x)


def answer(weights: WeightFormat, x: Tensor, *weight: Tensor) -> Tensor:
    return product(x, weights.values(*weight).T)


@dataclass
class LowBitLayer(Work):
    weights: WeightFormat = INT4
    precision: str = "int4_weight"
    is_one_gemm: bool = field(default=False, init=False)

    def ours(self, **options: Any) -> Route:
        return Prepared(partial(our_layer, self.weights, self.precision, **options))

    def arguments(self, *inputs: Tensor) -> dict[str, Any]:
        """Of a call with the types and layouts of the layer's product. It is for planning: its values differ."""
        x, codes, scale, *zeros = inputs
        b_format = B_FORMATS.get(self.weights.name)
        arguments = {
            "a": x,
            "b": (codes.view(torch.uint8) if b_format else codes).T,
            "scale_b": (scale.view(torch.float8_e8m0fnu) if b_format == "fp4" else scale).T,
            "b_format": b_format,
            "scale_block": self.weights.group,
        }
        if zeros:
            arguments["zero_b"] = scale.new_zeros(scale.T.shape, dtype=torch.int8)
        if self.precision.endswith("_fp8"):
            arguments |= {"a": x.to(FP8), "scale_a": x.new_ones(len(x), 1, dtype=torch.float32)}
        return arguments


class OnMmaSync(LowBitLayer):
    """The kernel of the GPUs that lack wgmma."""

    def ours(self, **options: Any) -> Route:
        def build(x: Tensor, codes: Tensor, scale: Tensor) -> Call:
            return partial(torch.ops.tgemm.gemm, **self.arguments(x, codes.view(torch.uint8) ^ 0x88, scale) | options)

        return Prepared(build)

    def arguments(self, *inputs: Tensor) -> dict[str, Any]:
        return super().arguments(*inputs) | {"plan": "sm80"}


class TwelveBitLayer(Work):
    """Its inputs are those of the bfloat16 product."""

    def ours(self, **options: Any) -> Route:
        def build(x: Tensor, weight: Tensor) -> Call:
            original = torch.nn.Linear(len(weight), weight.size(1), bias=False, device="meta")
            original.weight = torch.nn.Parameter(weight.T)
            return partial(torch_gemm.nn.Linear.from_float(original, "fp12_weight", **options), x)

        return Prepared(build)

    def arguments(self, *inputs: Tensor) -> dict[str, Any]:
        codes, scale = torch_gemm.pack_fp12(inputs[1].T)
        return {"a": inputs[0], "b": codes.T, "scale_b": scale.T, "b_format": "fp12"}


def twelve_bits(shape: Shape) -> Work:
    peers: dict[str, Route] = {library: matmul_from(library) for library in ("cublas", "cublaslt")}
    return TwelveBitLayer(
        lambda: (rand(shape.m, shape.k), rand(shape.n, shape.k).T),
        peers,
        product,
        4e-3,
        rivals={"deepgemm": rivals.deepgemm_bf16},
        is_one_gemm=False,
    )


def on_mma_sync(shape: Shape) -> Work:
    """Against Marlin alone, which uses the same instructions."""
    work = bare_layer(shape, INT4, "int4_weight", OnMmaSync)
    work.peers["marlin"] = Prepared(rivals.marlin)
    return work


def unquantized(weights: WeightFormat, x: Tensor, *weight: Tensor) -> Call:
    return partial(matmul_from("cublas"), x, weights.values(*weight).to(BF16).T)


def tinygemm(x: Tensor, codes: Tensor, scale: Tensor) -> Call:
    even, odd = nibbles(codes).unflatten(1, (-1, 2)).unbind(2)
    shuffled = torch._convert_weight_to_int4pack(even << 4 | odd, 8)
    scales_and_zeros = torch.stack([scale.T, torch.zeros_like(scale.T)], -1)
    return partial(torch._weight_int4pack_mm, x, shuffled, INT4.group, scales_and_zeros)


def bare_layer(shape: Shape, weights: WeightFormat, precision: str, kind: type[LowBitLayer] = LowBitLayer) -> Work:
    return kind(
        lambda: (rand(shape.m, shape.k, dtype=weights.dtype), *weights.random(shape.n, shape.k)),
        {},
        partial(answer, weights),
        5e-2 if precision.endswith("_fp8") else 5e-3,
        weights=weights,
        precision=precision,
    )


def layer(weights: WeightFormat, precision: str) -> Kind:
    def build(shape: Shape) -> Work:
        work = bare_layer(shape, weights, precision)
        work.peers["cublas"] = Prepared(partial(unquantized, weights))
        work.rivals["humming"] = Prepared(partial(rivals.humming, weights.name, fp8_inputs=precision.endswith("_fp8")))
        if precision == "int4_weight":
            work.rivals |= {"marlin": Prepared(rivals.marlin), "machete": Prepared(rivals.machete)}
            if shape.m <= 64:
                work.peers["tinygemm"] = Prepared(tinygemm)
        return work

    return build


def variant_of_int4(weights: WeightFormat) -> Kind:
    """Its one peer is our own layer of plain int4, on the same codes."""

    def plain(x: Tensor, codes: Tensor, scale: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x.to(BF16), codes, scale[:, :: INT4.group // weights.group].to(BF16).contiguous()

    def build(shape: Shape) -> Work:
        work = bare_layer(shape, weights, "int4_weight")
        work.peers["plain_int4"] = Prepared(lambda *inputs: our_layer(INT4, "int4_weight", *plain(*inputs)))
        work.answers["plain_int4"] = lambda *inputs: answer(INT4, *plain(*inputs))
        return work

    return build


KINDS: dict[str, Kind] = {
    "int4_weight": layer(INT4, "int4_weight"),
    "mxfp4_weight": layer(WeightFormat("mxfp4", 32), "mxfp4_weight"),
    "int8_weight": layer(WeightFormat("int8"), "int8_weight"),
    "fp8_weight": layer(WeightFormat("fp8"), "fp8_weight"),
    "int4_fp8": layer(INT4, "int4_fp8"),
    "mxfp4_fp8": layer(WeightFormat("mxfp4", 32), "mxfp4_fp8"),
    "fp12_weight": twelve_bits,
    "int4_sm80": on_mma_sync,
    "int4_zero_points": variant_of_int4(WeightFormat("int4", 128, zero_points=True)),
    "int4_float16": variant_of_int4(WeightFormat("int4", 128, dtype=torch.float16)),
    "int4_groups_of_32": variant_of_int4(WeightFormat("int4", 32)),
}
