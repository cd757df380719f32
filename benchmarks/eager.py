"""What a converted model costs the host in eager mode: a layer by itself, and transformers' plain `generate`."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers

import torch_gemm
from benchmarks.workloads.models import LLAMA_3_8B
from torch_gemm.formats import FORMATS

ORIGINAL = "original"
LAYER_CALLS = 100  # too few to fill the launch queue, so the host never waits for the GPU
PROMPT, NEW_TOKENS, BATCHES = 8, 16, (1, 32)


def median_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Until each returns, in turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds + 1):
        for name in list(calls)[:: 1 if turn % 2 else -1]:
            torch.cuda.synchronize()
            start = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(measured[1:]) for name, measured in times.items()}


def report_layers(precisions: list[str | None]) -> None:
    original, x = torch.nn.Linear(4096, 4096, False, "cuda", torch.bfloat16), torch.randn(1, 1, 4096).bfloat16().cuda()
    layers = {ORIGINAL: original} | {str(each): torch_gemm.nn.Linear.from_float(original, each) for each in precisions}

    def repeat(layer: torch.nn.Module) -> None:
        for _ in range(LAYER_CALLS):
            layer(x)

    for name, seconds in median_seconds({name: partial(repeat, layer) for name, layer in layers.items()}, 25).items():
        print(f"a layer's host time  {name:14}{seconds / LAYER_CALLS * 1e6:6.1f} us", flush=True)


def generations(models: dict[str, Any], batch: int) -> dict[str, Callable[[], object]]:
    ids = torch.randint(1000, (batch, PROMPT), device="cuda")
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return {name: partial(model.generate, ids, pad_token_id=0, **options) for name, model in models.items()}


def compile_kernels(models: dict[str, Any]) -> None:
    """In threads, so that they compile at once."""
    with ThreadPoolExecutor(len(models)) as pool:
        for batch in BATCHES:
            list(pool.map(lambda call: call(), generations(models, batch).values()))


def report_generate(models: dict[str, Any], batch: int, rounds: int) -> None:
    times = median_seconds(generations(models, batch), rounds)
    for name, seconds in times.items():
        each, ratio = seconds / NEW_TOKENS * 1e3, times[ORIGINAL] / seconds
        print(f"generate, batch {batch:<4} {name:14}{each:6.2f} ms a token  x{ratio:.3f}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="of generate")
    rounds, precisions = parser.parse_args().rounds, list(FORMATS)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model("llama", **LLAMA_3_8B, vocab_size=128256)
        kinds: Any = transformers.AutoModelForCausalLM
        original = kinds.from_config(config, dtype=torch.bfloat16).eval()
    models = {ORIGINAL: original} | {
        str(each): torch_gemm.convert(copy.deepcopy(original), each) for each in precisions
    }
    compile_kernels(models)
    report_layers(precisions)
    for batch in BATCHES:
        report_generate(models, batch, rounds)


if __name__ == "__main__":
    main()
