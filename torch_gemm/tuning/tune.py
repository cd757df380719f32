"""Measuring a call's candidate plans on the user's GPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm.auto import tqdm

from torch_gemm.nn.functional import products_in_steps
from torch_gemm.ops.calls import Arguments, arguments_by_name, gemm, grouped_gemm
from torch_gemm.ops.dtensors import is_dtensor
from torch_gemm.tuning.plans import candidates
from torch_gemm.tuning.timing import STEADY_ROUNDS, Backlog, Contender, Inputs, input_sets, race
from torch_gemm.tuning.tuning_file import check_plans_can_be_saved, save_plans

_ops = torch.ops.tgemm

# Without a quantising epilogue, and with one.
_DENSE = _ops._gemm_results.default, _ops.gemm_quant.default
_GROUPED = _ops.grouped_gemm.default, _ops._grouped_gemm_quant.default

_MOST_CANDIDATES = 24
_FINALISTS = 3
_OVERRULING = ("plan", "split_k", "split_k_mode", "batch_invariant")


@dataclass(frozen=True)
class Tuned:
    """The fastest plan for one problem, beside the time of the planner's choice."""

    problem: str
    plan: str
    microseconds: float
    untuned_microseconds: float

    def __str__(self) -> str:
        return f"{self.problem}: {self.untuned_microseconds:.1f} -> {self.microseconds:.1f} us with {self.plan}"


def tune(what: Tensor | Callable[..., object], /, *inputs: Any, **options: Any) -> list[Tuned]:
    """Time the candidate plans, and save the winners for this process and later ones.

    `tune(a, b, ...)` takes `gemm`'s arguments, or with `offsets=` `grouped_gemm`'s.
    `tune(model, *inputs, **options)` runs a converted model, or any function, once, and tunes the calls that it makes.
    A winner serves its exact sizes alone, and a grouped one about as many rows.
    """
    check_plans_can_be_saved()
    with torch.no_grad(), products_in_steps(), _Recorder() as recorder:
        if isinstance(what, Tensor):
            (grouped_gemm if "offsets" in options else gemm)(what, *inputs, **options)
        else:
            what(*inputs, **options)
    if not recorder.calls:
        raise ValueError(
            f"tgemm: tune saw no call to tune, expected one on CUDA tensors and without {', '.join(_OVERRULING)}"
        )
    results = []
    for (gpu, problem), arguments in tqdm(recorder.calls.items(), desc="Tuning"):
        results.append(_tune_call(arguments))
        save_plans(gpu, {problem: results[-1].plan})
    return results


def contenders_for(arguments: Arguments, plans: list[str]) -> dict[str, Contender]:
    """For each plan, the call as a function of `a` and `b`, compiled."""
    rest = {name: value for name, value in arguments.items() if name not in ("a", "b", "block_quantized")}
    quantizes = bool(arguments.get("block_quantized"))
    op: Contender = (_GROUPED if "offsets" in arguments else _DENSE)[quantizes]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda plan: _ops._compile(**arguments | {"plan": plan}), plans))
    return {plan: partial(op, **rest | {"plan": plan}) for plan in plans}


def _tune_call(arguments: Arguments) -> Tuned:
    problem, modelled = candidates(arguments)
    plans = list(modelled)[:_MOST_CANDIDATES]
    with torch.no_grad(), torch.autocast("cuda", enabled=False), torch.cuda.device(arguments["a"].device):
        contenders = contenders_for(arguments, plans)
        sets = input_sets(partial(_operands_like, arguments))
        heats = race(contenders, sets, rounds=3, round_microseconds=1500, timer=Backlog)
        # The fastest of many short races owes part of its lead to luck.
        finalists = [plans[0], *sorted(heats, key=heats.__getitem__)[:_FINALISTS]]
        times = race({plan: contenders[plan] for plan in finalists}, sets, STEADY_ROUNDS, timer=Backlog)
    winner = min(times, key=times.__getitem__)
    return Tuned(problem, winner, times[winner], times[plans[0]])


def _operands_like(arguments: Arguments) -> Inputs:
    return _copy_of(arguments["a"]), _copy_of(arguments["b"])


def _copy_of(x: Tensor) -> Tensor:
    """With the same layout, but for the gaps in a slice of a larger tensor."""
    if x.dim() == 2 and x.stride(0) == 1 and len(x) < x.stride(1) < len(x) + 16:  # a weight's rows, padded to align
        return x.new_empty_strided(x.shape, x.stride()).copy_(x)
    stored = x[tuple(slice(1 if stride == 0 else None) for stride in x.stride())]
    return stored.clone().expand_as(x)


class _Recorder(TorchDispatchMode):
    """Notes one call for each problem."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: dict[tuple[str, str], Arguments] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_dtensor, types)):
            return NotImplemented  # a DTensor comes back here as its local shard
        result = op(*args, **kwargs)
        if op in (*_DENSE, *_GROUPED, _ops.gemm.default, _ops.gemm_out.default):
            self._note(arguments_by_name(op, args, kwargs) | {"block_quantized": op in (_DENSE[1], _GROUPED[1])})
        return result

    def _note(self, arguments: Arguments) -> None:
        if "out" in arguments:
            arguments["out_dtype"] = arguments.pop("out").dtype
        a, b = arguments["a"], arguments["b"]
        if a.is_cuda and a.numel() and b.numel() and not any(map(arguments.get, _OVERRULING)):
            self.calls.setdefault((torch.cuda.get_device_name(a.device), candidates(arguments)[0]), arguments)
