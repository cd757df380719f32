"""The docs' tables of results. A page marks a table's place with `<!-- table: NAME -->` and `<!-- end -->`."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from benchmarks.harness.cases import BARS
from benchmarks.report.results import Result, by_group, cost_of_invariance, mean_and_worst

Groups = dict[str, list[Result]]
Rows = Iterator[list[str]]

INVARIANT_GROUPS = ["large", "mid", "decode", "deep_k"]
CUBLAS, GROUPED_MM = "the better of cuBLAS and cuBLASLt", "`torch._grouped_mm`, in a compiled chain"
# What a group's work is, and PyTorch's route to it.
WORK = {
    "large": ("bfloat16 and float16, large", CUBLAS),
    "batched": ("bfloat16, batches", CUBLAS),
    "mid": ("bfloat16, 256 to 1024 rows", CUBLAS),
    "decode": ("bfloat16, 1 to 64 rows", CUBLAS),
    "deep_k": ("a small output with a deep K", CUBLAS),
    "ragged": ("bfloat16, sizes that fit no tile", CUBLAS),
    "odd": ("bfloat16, unaligned sizes", CUBLAS),
    "wide": ("TF32 and float64", CUBLAS),
    "fp32": ("float32, with no TF32", CUBLAS),
    "thin": ("few rows, long dots, tiny matrices", CUBLAS),
    "fp8": ("fp8", "`torch._scaled_mm`"),
    "block": ("fp8 with block scales", "`torch._scaled_mm`"),
    "int8": ("int8", "`torch._int_mm`"),
    "w8a8": ("int8 and fp8 with scales", "`torch._scaled_mm`, or `torch._int_mm` in a compiled chain"),
    "fused": ("with activation, and requantisation for 8 bits", "the compiled chain or cuBLASLt"),
    "weight_few": ("4- and 8-bit weights, 1 to 64 rows", "tinygemm, or cuBLAS on the unquantised weights"),
    "weight_many": ("4- and 8-bit weights, from 256 rows", "cuBLAS on the unquantised weights"),
    "serving": ("a server's batches, 80 to 448 rows", "cuBLAS on the unquantised weights, or `torch._scaled_mm`"),
    "fp12": ("bfloat16 weights in 12 bits, 1 to 64 rows", "cuBLAS in bfloat16"),
    "fp12_many": ("bfloat16 weights in 12 bits, many rows", "cuBLAS in bfloat16"),
    "fp4_fp8": ("MXFP4 against fp8 inputs, dense and as experts", "cuBLAS or `torch._grouped_mm`, in bfloat16"),
    "every_batch": ("4-bit weights, 8 to 512 rows", "cuBLAS on the unquantised weights"),
    "sm80": ("int4 on the kernel of other GPUs", "none: Marlin stands in"),
    "dense_sm80": ("bfloat16 on the kernel of other GPUs", "cuBLAS, with its `wgmma`"),
    "mlp": ("a SwiGLU MLP in fp8 with block scales", "the compiled chain"),
    "grouped": ("grouped products, bfloat16 and fp8", "`torch._grouped_mm`, in bfloat16"),
    "moe": ("layers of experts, bfloat16 and fp8", GROUPED_MM),
    "moe_4bit": ("layers of experts, 4-bit weights", GROUPED_MM),
    "tail": ("with a pointwise tail, under `torch.compile`", "Inductor"),
    "layer": ("a decoder layer without its attention, under `torch.compile`", "Inductor"),
    "reduced": ("with a reduction along the rows, under `torch.compile`", "Inductor"),
    "odd_head": ("a head of 50,257 tokens and its loss, under `torch.compile`", "Inductor"),
}
HEADLINES = ["large", "decode", "block", "weight_few", "serving", "fp12", "moe", "tail"]
VARIANTS = {"zero_points": "Zero points", "float16": "float16 inputs and scales", "groups_of_32": "Groups of 32"}
LOW_BIT_GROUPS = ["weight_few", "weight_many"]
LOW_BIT_CONTENDERS = ["cublas", "tinygemm", "marlin", "machete", "humming"]
NAMES = {
    "cublas": "cuBLAS",
    "cublaslt": "cuBLASLt",
    "scaled_mm": "`_scaled_mm`",
    "int_mm": "`_int_mm`",
    "compile": "compiled chain",
    "tinygemm": "tinygemm",
    "deepgemm": "DeepGEMM",
    "vllm": "vLLM",
    "grouped_mm": "`_grouped_mm`",
    "marlin": "Marlin",
    "machete": "Machete",
    "humming": "Humming",
}
# The H100 lacks these families' instructions for these kinds.
EMULATED = {("sm70", "fp16"), ("sm75", "int4"), ("sm80", "int4"), ("sm80", "fp8_row")}


def strongest_in(results: list[Result]) -> str:
    """The contender, of PyTorch's or a rival, that is fastest on the most cases."""
    times = [result.peers | result.rivals for result in results]
    wins = Counter(NAMES[min(each, key=each.__getitem__).replace("cublaslt", "cublas")] for each in times)
    return wins.most_common(1)[0][0]


def against_pytorch(results: list[Result]) -> float:
    return mean_and_worst(result.against_pytorch for result in results)[0]


def against_best(results: list[Result]) -> tuple[float, float]:
    return mean_and_worst(result.against_best for result in results)


def shape_of(result: Result) -> str:
    batch, *sizes = result.shape
    return (f"{batch} of " if batch > 1 else "") + "×".join(map(str, sizes))


def headlines(raced: Groups) -> Rows:
    yield ["Work", "PyTorch's route", "Speed-up over it", "Over the best library", "Strongest contender"]
    for group in HEADLINES:
        if results := raced.get(group):
            best = [f"{against_best(results)[0]:.2f}×", strongest_in(results)]
            has_rivals = any(result.rivals for result in results)
            yield [*WORK[group], f"{against_pytorch(results):.2f}×", *(best if has_rivals else ["no rival raced", ""])]


def groups(raced: Groups) -> Rows:
    yield [
        "Group",
        "Work",
        "PyTorch's route",
        "Against PyTorch",
        "Against the best",
        "Worst case",
        "Strongest contender",
    ]
    for group in BARS:
        if group not in VARIANTS and (results := raced.get(group)):
            ratios = against_pytorch(results), *against_best(results)
            yield [
                f"`{group}`",
                *WORK[group],
                *(f"{ratio:.3f}" for ratio in ratios),
                strongest_in(results),
            ]


def ratios_alone(raced: Groups) -> Rows:
    yield ["Group", "Against PyTorch", "Against the best", "Worst case", "Strongest contender"]
    for group, _, _, *figures in islice(groups(raced), 1, None):
        yield [group, *figures]


def low_bit(raced: Groups) -> Rows:
    yield ["Kind", "Shape", *map(NAMES.__getitem__, LOW_BIT_CONTENDERS), "tgemm", "Against the best"]
    for result in (result for group in LOW_BIT_GROUPS for result in raced.get(group, [])):
        times = dict.fromkeys(result.failures, "failed")
        times |= {name: f"{time:.1f}" for name, time in (result.peers | result.rivals).items()}
        others = [times.get(name, "") for name in LOW_BIT_CONTENDERS]
        yield [result.kind, shape_of(result), *others, f"{result.ours_us:.1f}", f"{result.against_best:.2f}"]


def variants(raced: Groups) -> Rows:
    yield ["Variant", "Geometric mean", "Worst case"]
    for group, words in VARIANTS.items():
        if results := raced.get(group):
            yield [words, *(f"{1 / ratio - 1:.1%}" for ratio in against_best(results))]


def families(raced: Groups) -> Rows:
    yield ["Family", "Kind", "Tera-operations a second", "Against PyTorch", "On the H100"]
    for result in raced.get("family", []):
        speed = f"{result.teraflops(result.ours_us):.0f}", f"{result.against_pytorch:.2f}"
        instructions = "emulated" if (result.hint, result.kind) in EMULATED else "native"
        yield [f"`{result.hint}`", result.kind, *speed, instructions]


def invariance(raced: Groups) -> Rows:
    timed = [group for group in INVARIANT_GROUPS if group in raced and all(each.invariant_us for each in raced[group])]
    yield [f"`{group}`" for group in timed]
    yield [f"{cost_of_invariance(raced[group]):.1%}" for group in timed]


def cases(raced: Groups) -> Rows:
    def fastest(times: dict[str, float]) -> str:
        name = min(times, key=times.__getitem__, default="")
        return name and f"{NAMES[name]} {times[name]:.1f}"

    yield ["Group", "Kind", "Shape", "PyTorch's best", "Best rival", "tgemm", "Against the best", "Over the floor"]
    for group, results in raced.items():
        for result in [] if group in ("family", "sweep", "every_batch", *LOW_BIT_GROUPS, *VARIANTS) else results:
            failed = [f"{NAMES[name]} failed" for name in result.failures if name in NAMES]
            times = fastest(result.peers), ", ".join(filter(None, [fastest(result.rivals), *failed]))
            floor = f"{result.ours_us / result.floor_us:.2f}" if result.floor_us else ""
            yield [
                group,
                result.kind,
                shape_of(result),
                *times,
                f"{result.ours_us:.1f}",
                f"{result.against_best:.2f}",
                floor,
            ]


def suite_tables(results: list[Result]) -> dict[str, Rows]:
    tables = headlines, groups, low_bit, variants, families, invariance, cases
    return {table.__name__: table(by_group(results)) for table in tables}


def with_tables(page: str, tables: dict[str, Rows]) -> str:
    def filled(place: re.Match[str]) -> str:
        head, *body = tables[place[1]]
        lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body)]
        return "\n".join([f"<!-- table: {place[1]} -->", *lines, "<!-- end -->"])

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", filled, page, flags=re.DOTALL)
