"""Finding the kernels that some code needs for any number of tokens, and compiling them in parallel.

The code's calls of our ops are recorded, and then rehearsed: on meta tensors they go their whole way on the host.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from tqdm.auto import tqdm

from torch_gemm.formats.inputs import FEW_ROWS
from torch_gemm.ops.calls import Arguments, arguments_by_name
from torch_gemm.ops.dtensors import is_dtensor

# It calls our ops for that many tokens.
Run = Callable[[int], object]

_ops = torch.ops.tgemm
_FURTHEST, _SAMPLES = 16, 512
_SHARES = 4  # more threads would only queue for the GIL


class Call(NamedTuple):
    """Of an op, on meta tensors. `for_two` has its arguments for 2 tokens, and `for_three` those that differ for 3."""

    op: Any
    device: torch.device
    for_two: Arguments
    for_three: Arguments
    is_for_few_rows: bool = False

    def arguments(self, tokens: int) -> Arguments:
        return _with_more_tokens(self.for_two, self.for_three, tokens - 2)


def calls_of(runs: Iterable[Run]) -> list[Call]:
    """The distinct ones. A layer may treat few rows in its own way, but not where their number is symbolic."""
    calls: dict[object, Call] = {}
    for tokens, run in product((FEW_ROWS + 1, 2), list(runs)):
        for (op, device, first), (_, _, second) in zip(recorded(run, tokens), recorded(run, tokens + 1), strict=True):
            grown = {name: x for name, x in second.items() if isinstance(x, Tensor) and x.shape != first[name].shape}
            two, three = (_with_more_tokens(first, grown, count - tokens) for count in (2, 3))
            form = tree_map_only(Tensor, lambda x: (x.shape, x.stride(), x.storage_offset(), x.dtype), two)
            call = Call(op, device, two, {name: three[name] for name in grown}, tokens <= FEW_ROWS)
            calls.setdefault((op, device, repr(form)), call)
    return list(calls.values())


def _with_more_tokens(arguments: Arguments, with_one_more: Arguments, more: int) -> Arguments:
    grown = dict(arguments)
    for name, later in with_one_more.items():
        sizes = zip(arguments[name].shape, later.shape, strict=True)
        grown[name] = later.new_empty([size + (next_size - size) * more for size, next_size in sizes])
    return grown


def token_counts(max_tokens: int, beyond: bool = False) -> list[int]:
    """All up to `max_tokens`. `beyond` adds a sample of larger ones, for layers that see patches or a whole context."""
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise ValueError(f"tgemm: max_tokens is {max_tokens!r}, expected a whole number from 1")
    larger = range(max_tokens + 1, _FURTHEST * max_tokens, _FURTHEST * max_tokens // _SAMPLES | 1)
    return [*range(1, max_tokens + 1), *(larger if beyond else ())]


def prepare(calls: list[Call], counts: list[int], arch: str | None = None, shows_progress: bool = True) -> int:
    """Compiles and loads what calls on a GPU lack, or with an `arch` compiles what any need. Gives how many kernels."""
    total = 0
    for index in [-1] if arch else {call.device.index for call in calls if call.device.type == "cuda"}:
        own = [call for call in calls if arch or call.device == torch.device("cuda", index)]
        shares = [(call, counts[first::_SHARES]) for call in own for first in range(_SHARES)]
        # The ops release the GIL. Each GPU has new threads, since a thread keeps its first context.
        with ThreadPoolExecutor(_SHARES) as planning, ThreadPoolExecutor() as compiling:
            added = planning.map(partial(_rehearse, index, arch), shares)
            count = sum(tqdm(added, desc="Planning", total=len(shares), disable=not shows_progress))
            jobs = compiling.map(lambda _: _ops._prepare_kernel(), range(count))
            list(tqdm(jobs, desc="Compiling", total=count, disable=not shows_progress))
        total += count
    return total


def _rehearse(device: int, arch: str | None, share: tuple[Call, list[int]]) -> int:
    """Gives how many kernels it added to those that wait."""
    call, counts = share
    _ops._start_rehearsal(device, arch)
    try:
        with torch.inference_mode():
            for tokens in counts:
                if tokens <= FEW_ROWS or not call.is_for_few_rows:
                    call.op(**call.arguments(tokens))
    finally:
        count: int = _ops._end_rehearsal()
    return count


def recorded(run: Run, tokens: int) -> list[tuple[Any, torch.device, Arguments]]:
    recorder = _Recorder()
    with torch.no_grad(), recorder:
        run(tokens)
    # DTensor learns a result's shape from a call on meta tensors.
    return [call for call in recorder.calls if call[1].type != "meta"] or recorder.calls


def on_meta(tensor: Tensor) -> Tensor:
    """With the same strides and alignment."""
    storage = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Recorder(TorchDispatchMode):
    """Notes the calls of our ops, and answers them with zeros so that nothing compiles yet."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, torch.device, Arguments]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_dtensor, types)):
            return NotImplemented  # a DTensor comes back here as its local shard
        if op.namespace != "tgemm" or op is _ops._slice_inputs.default or isinstance(args[0], FakeTensor):
            return op(*args, **kwargs)
        device, arguments = args[0].device, tree_map_only(Tensor, on_meta, arguments_by_name(op, args, kwargs))
        self.calls.append((op, device, arguments))
        return tree_map_only(Tensor, lambda x: torch.zeros_like(x, device=device), op(**arguments))
