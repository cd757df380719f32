"""The docs' tables of results. A page marks a table's place with `<!-- table: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable, Iterator

from benchmarks.speed import HERE, Result, cost_of_invariance, mean_and_worst, of_group, read_rows

Rows = Iterator[list[str]]

INVARIANT_GROUPS = ["large", "mid", "decode", "deep_k"]
HEADLINES = {
    "large": ("bfloat16 and float16, large", "the better of cuBLAS and cuBLASLt"),
    "mid": ("bfloat16, 256 to 1024 rows", "the same"),
    "decode": ("bfloat16, 1 to 64 rows", "the same"),
    "odd": ("bfloat16, unaligned sizes", "the same"),
    "wide": ("TF32, float32 and float64", "the same"),
    "fp8": ("fp8", "`torch._scaled_mm`"),
    "block": ("fp8 with block scales", "the same"),
    "int8": ("int8", "`torch._int_mm`"),
    "fused": ("with activation, and requantisation for 8 bits", "the compiled PyTorch chain or cuBLASLt"),
}
PEERS = {
    "cublas": "cuBLAS",
    "cublaslt": "cuBLASLt",
    "scaled_mm": "`_scaled_mm`",
    "int_mm": "`_int_mm`",
    "compile": "compiled chain",
}
# The H100 lacks these families' instructions for these kinds.
EMULATED = {("sm70", "fp16"), ("sm75", "int4"), ("sm80", "int4"), ("sm80", "fp8_row")}


def headlines(results: list[Result]) -> Rows:
    yield ["Work", "Against", "Speed-up"]
    for group, words in HEADLINES.items():
        yield [*words, f"{mean_and_worst(of_group(results, group))[0]:.2f}×"]


def groups(results: list[Result]) -> Rows:
    def beside(ratio: float, bar: str) -> list[str]:
        return [f"{ratio:.3f}" + (", short" if ratio < float(bar) else ""), bar]

    yield ["Group", "Geometric mean", "Bar", "Worst case", "Bar", "Goal for the mean"]
    for bars in read_rows(HERE / "targets.csv"):
        mean, worst = mean_and_worst(of_group(results, bars["group"]))
        yield [f"`{bars['group']}`", *beside(mean, bars["geomean"]), *beside(worst, bars["worst"]), bars["goal"]]


def families(results: list[Result]) -> Rows:
    yield ["Family", "Kind", "Tera-operations a second", "Against PyTorch", "On the H100"]
    for result in of_group(results, "family"):
        family = result.plan.split(":")[0]
        speed = f"{result.teraflops(result.ours_us):.0f}", f"{result.ratio:.2f}"
        yield [f"`{family}`", result.kind, *speed, "emulated" if (family, result.kind) in EMULATED else "native"]


def invariance(results: list[Result]) -> Rows:
    yield [f"`{group}`" for group in INVARIANT_GROUPS]
    yield [f"{cost_of_invariance(of_group(results, group)):.1%}" for group in INVARIANT_GROUPS]


def cases(results: list[Result]) -> Rows:
    yield ["Group", "Kind", "Shape", "Best peer", "Its time", "tgemm", "Speed-up", "Over the floor"]
    for result in results:
        if result.group in ("family", "sweep"):
            continue
        batch, *sizes = result.shape
        shape = (f"{batch} of " if batch > 1 else "") + "×".join(map(str, sizes))
        times = f"{result.peer_us:.1f}", f"{result.ours_us:.1f}"
        ratios = f"{result.ratio:.2f}", f"{result.ours_us / result.floor_us:.2f}"
        yield [result.group, result.kind, shape, PEERS[result.peer], *times, *ratios]


TABLES: dict[str, Callable[[list[Result]], Rows]] = {
    table.__name__: table for table in (headlines, groups, families, invariance, cases)
}


def with_tables(page: str, results: list[Result]) -> str:
    def filled(place: re.Match[str]) -> str:
        head, *body = TABLES[place[1]](results)
        lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body)]
        return "\n".join([f"<!-- table: {place[1]} -->", *lines, "<!-- end -->"])

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", filled, page, flags=re.DOTALL)
