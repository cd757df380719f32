"""Race the plug-in against vLLM's own kernels, in whole engines at full depth, on random weights.

Each engine has a process of its own. Those of one command start at once and share the GPU's memory, and are then
timed in turns.
"""

import argparse
import json
import os
import random
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.kernels import longest_kernels
from benchmarks.workloads.engines import MODELS, QUANTIZATIONS, config_of, offline_engine, random_tensors

BATCHES, PROMPT, PREFILL, ROUNDS = (1, 16, 64, 160), 64, 4096, 3
# A step's time is the difference between generations of these lengths.
SHORT, LONG = 8, 48
WORKS = [*(f"step {batch}" for batch in BATCHES), "prefill"]
# vLLM's own kernels, and then the values of --quantization. `marlin` is vLLM without Machete, its choice on an H100.
CONTENDERS = {
    "llama-w4a16": ["vllm", "marlin", "tgemm"],
    "qwen-w4a16": ["vllm", "tgemm"],
    "llama-bf16": ["vllm", "tgemm", "tgemm_fp12_weight"],
    "llama-fp8": ["vllm", "tgemm"],
}


class Engine:
    """The one in this process."""

    llm: Any

    @classmethod
    def start(cls, case: str, contender: str, layers: int | None, folder: str) -> dict[str, Any]:
        began, (model, format) = time.monotonic(), case.split("-")
        if contender == "marlin":
            os.environ["VLLM_DISABLED_KERNELS"] = "MacheteLinearKernel"
        config = config_of(MODELS[model], QUANTIZATIONS[format], layers)
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "config.json").write_text(json.dumps(config))
        _register_random_loader(config)
        tokens = max(BATCHES) * (PROMPT + LONG + 2)
        cache = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * tokens
        cls.llm = offline_engine(
            folder,
            cache,
            quantization=contender if contender.startswith("tgemm") else None,
            load_format="random",
            max_model_len=PREFILL + 16,
            max_num_batched_tokens=PREFILL,
            max_num_seqs=max(BATCHES),
            compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        )
        seconds = time.monotonic() - began
        torch.cuda.reset_peak_memory_stats()
        first = [cls.generate(batch, PROMPT, SHORT)[1] for batch in BATCHES][-1]
        cls.generate(1, PREFILL, 1)
        torch.cuda.empty_cache()
        return {"start-up, s": seconds, "GiB": (torch.cuda.max_memory_allocated() - cache) / 2**30, "first": first}

    @classmethod
    def generate(cls, batch: int, length: int, tokens: int) -> tuple[float, list[int]]:
        """Gives the microseconds, and each request's first token."""
        from vllm import SamplingParams

        draw = random.Random(0)
        prompts = [{"prompt_token_ids": draw.choices(range(1000), k=length)} for _ in range(batch)]
        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        replies = cls.llm.generate(prompts, greedy, use_tqdm=False)
        return 1e6 * (time.perf_counter() - start), [reply.outputs[0].token_ids[0] for reply in replies]

    @classmethod
    def microseconds(cls) -> list[float]:
        def least(*work: int) -> float:
            return min(cls.generate(*work)[0] for _ in range(ROUNDS))

        steps = [(least(batch, PROMPT, LONG) - least(batch, PROMPT, SHORT)) / (LONG - SHORT) for batch in BATCHES]
        return [*steps, least(1, PREFILL, 1)]

    @classmethod
    def kernels(cls, batch: int) -> str:
        return longest_kernels(lambda: cls.generate(batch, 1, SHORT), SHORT)


def _register_random_loader(config: dict[str, Any]) -> None:
    from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

    class RandomLoader(DefaultModelLoader):  # type: ignore[misc]
        def get_all_weights(self, *_: Any) -> Iterator[tuple[str, Tensor]]:
            self.counter_before_loading_weights = time.perf_counter()
            return random_tensors(config)

    register_model_loader("random")(RandomLoader)


def report(case: str, workers: dict[str, ProcessPoolExecutor], started: dict[str, dict[str, Any]]) -> None:
    times = {name: worker.submit(Engine.microseconds).result() for name, worker in workers.items()}
    best = [min(each) for each in zip(*(times[name] for name in times if not name.startswith("tgemm")), strict=True)]
    for name, own in times.items():
        figures = [
            f"{work} {ours:.0f} us x{theirs / ours:.3f}" for work, ours, theirs in zip(WORKS, own, best, strict=True)
        ]
        same = sum(a == b for a, b in zip(started[name]["first"], started["vllm"]["first"], strict=True))
        figures += [
            f"ready after {started[name]['start-up, s']:.0f} s",
            f"{started[name]['GiB']:.2f} GiB without its KV cache",
        ]
        print(f"{case} {name}:", *figures, f"{same} of {max(BATCHES)} first tokens are vLLM's", sep="\n  ", flush=True)


def restart(case: str, layers: int | None, root: str) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as worker:
        seconds = worker.submit(Engine.start, case, "tgemm", layers, f"{root}/{case}-tgemm").result()["start-up, s"]
        print(f"{case} tgemm with warm caches: ready after {seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CONTENDERS, help="as many as the GPU has memory for")
    parser.add_argument("--layers", type=int, help="fewer keep the tokens comparable, and leave the host as the limit")
    parser.add_argument("--profile", type=int, nargs="+", default=[], metavar="BATCH", help="list a step's kernels")
    parser.add_argument("--restart", action="store_true", help="then start the first case's tgemm with warm caches")
    args = parser.parse_args()
    workers = {
        case: {name: ProcessPoolExecutor(1, get_context("spawn")) for name in CONTENDERS[case]} for case in args.cases
    }
    with tempfile.TemporaryDirectory() as root:
        pending = {
            case: {
                name: worker.submit(Engine.start, case, name, args.layers, f"{root}/{case}-{name}")
                for name, worker in workers[case].items()
            }
            for case in workers
        }
        # A case whose engine fails does not cost the others their start.
        failures = {case: error for case in pending for each in pending[case].values() if (error := each.exception())}
        for case in [case for case in workers if case not in failures]:
            report(case, workers[case], {name: each.result() for name, each in pending[case].items()})
        if failures:
            for error in failures.values():
                traceback.print_exception(error)
            raise SystemExit(f"{', '.join(failures)} did not start")
        for batch in args.profile:
            lists = {
                (case, name): each.submit(Engine.kernels, batch)
                for case in workers
                for name, each in workers[case].items()
            }
            for (case, name), kernels in lists.items():
                print(f"{case} {name}, batch {batch}", kernels.result(), sep="\n", flush=True)
        if args.restart:
            for worker in (worker for each in workers.values() for worker in each.values()):
                worker.shutdown(wait=False)
            restart(args.cases[0], args.layers, root)


if __name__ == "__main__":
    main()
