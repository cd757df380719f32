"""Race torch.matmul on a seeded draw of layouts, batches and types, to find those that cost tgemm far more."""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import torch_gemm
from benchmarks.harness.work import product
from benchmarks.measure import check
from benchmarks.planner.draw import Draw
from benchmarks.report.results import OURS, mean_and_worst
from torch_gemm.tuning.timing import input_sets, race

Make = Callable[[list[int]], Tensor]

MOST_ELEMENTS, MOST_PRODUCTS = 1 << 25, 1 << 34
LOWEST_RATIO = 0.8
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-5, torch.float64: 1e-12}


def heads(make: Make, shape: list[int]) -> Tensor:
    """As attention cuts them from `[..., tokens, heads, width]`."""
    *batch, rows, columns = shape
    return make([*batch[:-1], rows, *batch[-1:], columns]).transpose(-2, -3) if batch else make(shape)


# Each gives a tensor of that shape.
VIEWS: dict[str, Callable[[Make, list[int]], Tensor]] = {
    "contiguous": lambda make, shape: make(shape),
    "transposed": lambda make, shape: make([*shape[:-2], shape[-1], shape[-2]]).mT,
    "first rows": lambda make, shape: make([*shape[:-2], shape[-2] + 7, shape[-1]])[..., : shape[-2], :],
    "a third of the columns": lambda make, shape: make([*shape[:-1], 3 * shape[-1]]).chunk(3, -1)[1],
    "odd pitch": lambda make, shape: make([*shape[:-1], shape[-1] + 1])[..., 1:],
    "every other column": lambda make, shape: make([*shape[:-1], 2 * shape[-1]])[..., ::2],
    "heads": heads,
    "batch last": lambda make, shape: make(shape[::-1]).permute(*reversed(range(len(shape)))),
    "expanded": lambda make, shape: make([1, *shape[1:]]).expand(shape),
}


class Operand(NamedTuple):
    view: str
    shape: list[int]

    def __str__(self) -> str:
        return f"{self.view} {self.shape}"


class Call(NamedTuple):
    dtype: torch.dtype
    a: Operand
    b: Operand

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}: {self.a} @ {self.b}"

    def inputs(self, device: str) -> tuple[Tensor, ...]:
        def make(shape: list[int]) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device=device)

        return tuple(VIEWS[view](make, shape) for view, shape in (self.a, self.b))


def any_call(draw: Draw, most_elements: int) -> Call:
    """The two usual views come up most, and half of all weights have no batch."""
    while True:
        dims = draw.choice([0, 1, 1, 1, 2, 2, 3, 5])
        batch = [draw.size(2, round(8192 ** (1 / dims))) for _ in range(dims)]
        m, (n, k) = draw.size(1, 4096), (draw.size(16, 8192, draw.choice([1, 16, 16, 16])) for _ in "nk")
        of_a, of_b = ([size if draw.random() < 0.8 else 1 for size in batch] for _ in "ab")
        shapes = [*of_a, m, k], [*draw.choice([of_b, []]), k, n]
        matrices = math.prod(batch)
        largest = max(matrices * m * max(n, k), math.prod(shapes[1]))
        if largest <= most_elements and matrices * m * n * k <= MOST_PRODUCTS:
            views = draw.choices(list(VIEWS), [3, 3, *[1] * (len(VIEWS) - 2)], k=2)
            return Call(draw.choice([torch.bfloat16, *TOLERANCES]), *map(Operand, views, shapes))


def draw_calls(seed: int, count: int, most_elements: int = MOST_ELEMENTS) -> list[Call]:
    draw = Draw(f"layouts {seed}")
    return [any_call(draw, most_elements) for _ in range(count)]


def speed_up(call: Call, rounds: int) -> float:
    sets = input_sets(lambda: call.inputs("cuda"))
    check(torch_gemm.gemm(*sets[0]), product(*sets[0]), TOLERANCES[call.dtype])
    times = race({"matmul": torch.matmul, OURS: torch.ops.tgemm.gemm}, sets, rounds, round_microseconds=1000)
    print(f"{call}: matmul {times['matmul']:.1f} | ours {times[OURS]:.1f}", flush=True)
    return times["matmul"] / times[OURS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA GPU, and PyTorch finds none")
    ratios = [(speed_up(call, args.rounds), str(call)) for call in draw_calls(args.seed, args.calls)]
    for ratio, call in sorted(ratios):
        if ratio < LOWEST_RATIO:
            print(f"SHORT x{ratio:.2f} {call}")
    print("geomean x{:.3f}, worst x{:.3f}".format(*mean_and_worst(ratio for ratio, _ in ratios)))


if __name__ == "__main__":
    main()
