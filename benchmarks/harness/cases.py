"""The cases of the speed suite, and the bars of their groups."""

import csv
from pathlib import Path
from typing import NamedTuple

from torch_gemm.tuning.timing import STEADY_ROUNDS

HERE = Path(__file__).parents[1]
SUITE, EXTRAS = HERE / "suite.csv", HERE / "extras.csv"

# These show the planner or a family beside PyTorch, so a rival's time would not be used.
WITHOUT_RIVALS = {"dense_sm80", "family", "sweep"}


class Shape(NamedTuple):
    batch: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


class Case(NamedTuple):
    group: str
    kind: str
    shape: Shape
    plan: str | None = None
    rounds: int = STEADY_ROUNDS

    def __str__(self) -> str:
        return f"{self.group:13}{self.kind:18}{self.shape!s:20}"


class Bars(NamedTuple):
    """For the best other contender's time over ours."""

    mean: float
    worst: float
    goal: float | None


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def read_cases(*paths: Path) -> list[Case]:
    """The columns `plan` and `rounds` are optional."""

    def case(row: dict[str, str]) -> Case:
        shape = Shape(*(int(row[size]) for size in Shape._fields))
        return Case(row["group"], row["kind"], shape, row.get("plan") or None, int(row.get("rounds") or STEADY_ROUNDS))

    return [case(row) for path in paths for row in read_rows(path)]


BARS = {
    row["group"]: Bars(float(row["geomean"]), float(row["worst"]), float(row["goal"]) if row["goal"] else None)
    for row in read_rows(HERE / "targets.csv")
}
