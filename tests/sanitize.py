"""Runs every family, split mode and pass under each tool of compute-sanitizer: `make sanitize`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._pytree import tree_map_only

import torch_gemm

TOOLS = ["memcheck", "racecheck", "synccheck", "initcheck"]
F16, F32, FP8, I8 = torch.float16, torch.float32, torch.float8_e4m3fn, torch.int8
FAMILIES = {"simt": F32, "dp4a": I8, "wmma": F16, "sm70": F16, "sm75": I8, "sm80": F16, "sm90": F16, "thin": F32}


def whole(*shape, dtype=F32):
    return torch.randint(1, 3, shape).to(dtype)


def halved(y, tile, row):
    return (y[..., ::2] - y[..., 1::2]) * row + tile


def reduced(y):
    return y, -y, y.max(-1), y.sum(-1)


def experts(x, ids, weights, gate_up, down):
    return torch_gemm.nn.Experts.from_float(gate_up, down, activation=lambda y: y[..., ::2].clamp(max=1))(
        x, ids, weights
    )


def calls(tool):
    gemm = torch_gemm.gemm
    # initcheck does not see a store by TMA, and reports each later read. An odd N keeps TMA from the output.
    tma_stores = tool != "initcheck"
    hidden, n, wide = (64, 136, 2056) if tma_stores else (65, 137, 2057)

    def layer(dtype, m=70, n=n, k=400):
        return {"a": whole(m, k, dtype=dtype), "b": whole(n, k, dtype=dtype).t()}

    terms = {"c": whole(70, n), "bias": whole(n), "scale_a": whole(70), "out_dtype": F32}
    for family, dtype in FAMILIES.items():
        yield gemm, layer(dtype) | terms | {"plan": f"{family}:tile=64x64", "split_k": 1}
    for plan in ("sm80:tile=16x32", "sm90:tile=64x64"):
        for mode in ("serial", "batched", "cluster"):
            if not tma_stores and plan.startswith("sm90") and mode == "batched":
                continue  # TMA always stores these splits
            yield gemm, layer(F16) | terms | {"plan": plan, "split_k": 3, "split_k_mode": mode}
    # Enough tiles that a CTA takes several, and enough k-tiles to go round the pipeline.
    swapped = ("sm90:tile=208x192,swap=1", "sm90:tile=136x192,swap=1")
    for plan in ("sm90:tile=128x128,schedule=pingpong", "sm90:tile=128x64,cluster=2x2", *swapped):
        yield gemm, layer(F16, 1500, 1537, 200) | {"plan": f"{plan},tail_split=3"}
        yield gemm, layer(F16, 2200, wide, 128) | {"bias": whole(wide), "plan": plan, "split_k": 1}
    yield gemm, layer(I8, 70, 131, 1301) | {"zero_a": whole(1, dtype=torch.int32), "split_k": 1}
    yield gemm, layer(torch.uint8) | {"a_format": "int4", "b_format": "int4", "out_format": "int4", "split_k": 1}
    yield gemm, {"a": whole(4, 70, 32, dtype=I8), "b": whole(4, 96, 32, dtype=I8), "interleave": 32, "split_k": 1}
    for plan in ("sm80:tile=32x64", "sm90:tile=16x64,slices=4", "sm90:tile=128x128", "sm90:tile=64x64,split_k=2"):
        groups = {"scale_b": whole(n, 4, dtype=F16).t(), "zero_b": whole(n, 4, dtype=I8).t(), "scale_block": 128}
        weight = {"b": whole(n, 200, dtype=torch.uint8).t(), "b_format": "int4", "plan": plan}
        yield gemm, layer(F16) | groups | weight
        codes, scale = torch_gemm.pack_fp12(whole(n, 400))
        yield gemm, layer(F16) | {"b": codes.t(), "scale_b": scale.t(), "b_format": "fp12", "plan": plan}
        # synccheck miscounts the arrivals of a warp that gathers scales, so there their rows can be copied whole.
        blocks = 16 if tool == "synccheck" else 13
        mx = {"b": whole(n, 16 * blocks - 8, dtype=torch.uint8).t(), "b_format": "fp4", "scale_block": 32, "plan": plan}
        yield gemm, layer(FP8, k=32 * blocks - 16) | mx | {"scale_b": whole(n, blocks, dtype=torch.float8_e8m0fnu).t()}
    hopper = [("64x128", 3), ("64x128", 11), ("128x256", 3), ("128x128", 11)]
    for plan, k_tiles in [("sm80", 11), *((f"sm90:tile={tile}", k_tiles) for tile, k_tiles in hopper)]:
        if tool == "racecheck" and plan.startswith("sm90") and k_tiles > 3:
            continue  # it does not follow one lane that arrives at a barrier for its whole warp
        blocks = {"scale_a": whole(70, k_tiles), "scale_b": whole(k_tiles, 2), "scale_block": 128, "split_k": 1}
        yield torch_gemm.gemm_quant, layer(I8, k=128 * k_tiles - 112) | blocks | {"plan": plan}
    for plan in ("thin:tile=1x4,slices=128,split_k=3", "thin:tile=16x4,slices=8,split_k=1"):
        yield gemm, {"a": whole(3, 5, 1301, dtype=F16), "b": whole(1301, 77, dtype=F16), "plan": plan, "out_dtype": F32}
    for plan in ("sm90:tile=128x128", "sm90:tile=64x128,swap=1", "sm80:tile=64x64"):
        program = {"epilogue": halved, "epilogue_args": (whole(70, n), whole(70, 1)), "out_dtype": F32}
        yield gemm, layer(F16, n=2 * n) | program | {"plan": plan, "split_k": 1}
        for epilogue in (reduced, lambda y: y.argmin(-1)):
            yield gemm, layer(F16) | {"epilogue": epilogue, "plan": plan, "split_k": 1}
        groups = {"b": whole(4, n, 400, dtype=F16).mT, "offsets": torch.tensor([0, 131, 132, 190], dtype=torch.int32)}
        yield torch_gemm.grouped_gemm, layer(F16, 200) | groups | {"plan": plan}
        yield torch_gemm.grouped_gemm, layer(F16) | groups | {"a_rows": torch.randint(-1, 71, (200,)), "plan": plan}
    for plan in ("sm90:tile=128x128", "sm90:tile=32x64,swap=1"):
        others = [whole(n, 400, dtype=F16).t() for _ in range(2)]
        yield torch.ops.tgemm._gemm_results, layer(F16) | {"other_weights": others, "plan": plan}
        gated = {"other_weights": others[:1], "epilogue": "v1;y;first 0;second 0;sub 1 2", "plan": plan}
        yield torch.ops.tgemm._gemm_results, layer(F16) | gated
    for plan in ("sm90:tile=128x128", "sm90:tile=32x64,slices=3"):
        in_terms = layer(F32) | {"plan": plan, "split_k": 1}
        in_terms["a"][3, 40] = in_terms["b"][300, 7] = 2.0**-100  # outside the range of terms
        in_terms["a"][5, 64] = 1024  # its run is wide
        yield gemm, in_terms
    # The row of a pair without an expert is never written, yet it is loaded, and then dropped.
    ids = (0, 8) if tool == "initcheck" else (-1, 9)
    for tokens in (1, 90):
        routing = {"ids": torch.randint(*ids, (tokens, 2)), "weights": whole(tokens, 2)}
        weights = {"gate_up": whole(8, 2 * n, hidden, dtype=F16), "down": whole(8, hidden, n, dtype=F16)}
        yield experts, {"x": whole(tokens, hidden, dtype=F16)} | routing | weights
    for granularity in ("tensor", "row", "block", "tile"):
        yield torch_gemm.quantize, {"x": whole(130, 1100), "dtype": FP8, "granularity": granularity}
    for length in (70, 140001):
        yield torch_gemm.quantize, {"x": whole(3, length), "dtype": FP8}


def run_calls(tool):
    for op, arguments in calls(tool):
        on_gpu = tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments)
        torch.testing.assert_close(op(**on_gpu), op(**arguments), rtol=0, atol=0, check_device=False)


def sanitize(tool):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode=1", sys.executable, "-m", __spec__.name, tool]
    # Each tensor in an allocation of its own, so that its bounds are known.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"{tool}:\n{run.stdout}", flush=True)
    return run.returncode


if __name__ == "__main__":
    if sys.argv[1:]:
        run_calls(sys.argv[1])
    else:
        with ThreadPoolExecutor() as pool:
            sys.exit(any(list(pool.map(sanitize, TOOLS))))
