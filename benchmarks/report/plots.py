"""The docs' plots of results."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.harness.cases import BARS
from benchmarks.report.results import Result, Run, by_group
from benchmarks.report.tables import NAMES

OURS, PEER, RIVAL = "#0b6fc2", "#e07b1a", "#3a9a4a"
SWEEPS = {
    "bf16": ("bfloat16", "best of cuBLAS, cuBLASLt"),
    "fp8_row": ("fp8, scaled by row", "torch._scaled_mm"),
    "int8": ("int8", "torch._int_mm"),
}
RIVALS = {"humming": RIVAL, "marlin": "#8e5bb5", "machete": "#c9484d", "vllm": "#c9484d", "tinygemm": PEER}

# The title of each panel, and its cases' kind, batch, N and K
Panels = dict[str, tuple[str, int, int, int]]
FOUR_BIT_PANELS: Panels = {
    f"{n} × {k}": ("int4_weight", 1, n, k) for n, k in [(6144, 4096), (28672, 4096), (4096, 14336)]
}
EXPERT_PANELS: Panels = {
    "Qwen3-30B-A3B's sizes, bfloat16": ("moe_bf16", 128, 768, 2048),
    "The same in int4": ("moe_int4", 128, 768, 2048),
    "gpt-oss-20b's sizes, MXFP4": ("moe_mxfp4", 32, 2880, 2880),
}


def speed_against_m(device: str, results: list[Result]) -> Figure:
    sweeps = by_group(results)["sweep"]
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    figure.suptitle(f"M × {sweeps[0].shape.n} × {sweeps[0].shape.k} on an {device}, with the speed-up at each M")
    for axes, (kind, (title, peer)) in zip(figure.subplots(1, len(SWEEPS)), SWEEPS.items(), strict=True):
        own = [result for result in sweeps if result.kind == kind]
        places = range(len(own))
        ours = [result.teraflops(result.ours_us) for result in own]
        axes.plot(places, [result.teraflops(result.peer_us) for result in own], "o-", color=PEER, ms=3, label=peer)
        axes.plot(places, ours, "o-", color=OURS, ms=3, label="tgemm")
        for place, speed, result in zip(places, ours, own, strict=True):
            label = f"{result.against_pytorch:.2f}"
            axes.annotate(label, (place, speed), (-7, 6), textcoords="offset points", ha="center", size=7, color=OURS)
        axes.set_xticks(places, [str(result.shape.m) for result in own], size=7)
        axes.set(title=title, xlabel="M", xlim=(-1, len(own) - 0.5), ylim=(0, 1.15 * max(ours)))
        axes.legend(loc="lower right", fontsize=7, frameon=False)
    figure.axes[0].set_ylabel("tera-operations a second")
    return figure


def beside_rivals(results: list[Result], panels: Panels, baseline: str, rows: str) -> Figure:
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    for axes, (title, key) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        own = [each for each in results if (each.kind, each.shape.batch, each.shape.n, each.shape.k) == key]
        times = {each.shape.m: each.peers | each.rivals | {"tgemm": each.ours_us} for each in own}
        for name, color in (RIVALS | {"tgemm": OURS}).items():
            if points := sorted((m, each[baseline] / each[name]) for m, each in times.items() if name in each):
                axes.plot(*zip(*points, strict=True), "o-", color=color, ms=3, label=NAMES.get(name, name))
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlabel=rows, xscale="log", ylim=(0, None))
        axes.set_xticks(list(times), map(str, times))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.legend(fontsize=7, frameon=False)
    figure.axes[0].set_ylabel("speed-up")
    return figure


def four_bit_weights(device: str, results: list[Result]) -> Figure:
    figure = beside_rivals(results, FOUR_BIT_PANELS, "cublas", "M")
    figure.suptitle(f"int4 weights of N × K, over cuBLAS in bfloat16, on an {device}")
    return figure


def every_batch(device: str, results: list[Result]) -> Figure:
    sweeps = by_group(results).get("every_batch", [])
    weights = list(dict.fromkeys((result.shape.n, result.shape.k) for result in sweeps))
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    figure.suptitle(f"int4 weights of N × K at every batch size, on an {device}")
    for place, (n, k) in enumerate(weights, 1):
        axes = figure.add_subplot(1, len(weights), place)
        own = [each for each in sweeps if (each.shape.n, each.shape.k) == (n, k)]
        times = {each.shape.m: each.peers | each.rivals | {"tgemm": each.ours_us} for each in own}
        for name, color in (RIVALS | {"cublas": "0.6", "tgemm": OURS}).items():
            if points := [(m, each[name]) for m, each in times.items() if name in each]:
                axes.plot(*zip(*points, strict=True), color=color, label=NAMES.get(name, name))
        axes.set(title=f"{n} × {k}", xlabel="M", ylabel="µs", ylim=(0, 1.5 * max(each.ours_us for each in own)))
        axes.legend(fontsize=7, frameon=False)
    return figure


def experts(device: str, results: list[Result]) -> Figure:
    figure = beside_rivals(results, EXPERT_PANELS, "grouped_mm", "tokens")
    figure.suptitle(f"A layer of experts, over a compiled chain of torch._grouped_mm in bfloat16, on an {device}")
    return figure


def distance_from_floor(device: str, results: list[Result]) -> Figure:
    raced = by_group([result for result in results if result.floor_us])
    groups = [group for group, bars in BARS.items() if bars.goal and group in raced]
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplots()
    placed = [
        (place + 0.7 * ((i + 0.5) / len(raced[group]) - 0.5), result)
        for place, group in enumerate(groups)
        for i, result in enumerate(raced[group])
    ]
    ours = [(place, each.ours_us / each.floor_us) for place, each in placed]
    peers = [(place, each.peer_us / each.floor_us) for place, each in placed]
    rivals = [(place, min(each.rivals.values()) / each.floor_us) for place, each in placed if each.rivals]
    axes.vlines([place for place, _ in ours], [y for _, y in ours], [y for _, y in peers], color="0.8", linewidth=1)
    for points, color, label in (peers, PEER, "PyTorch's best"), (rivals, RIVAL, "best rival"), (ours, OURS, "tgemm"):
        if points:
            axes.plot(*zip(*points, strict=True), "o", color=color, ms=3, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title=f"Each case's distance from its floor, on an {device}", ylabel="time over the floor", yscale="log")
    axes.set_xticks(range(len(groups)), groups, size=7)
    axes.set_yticks(ticks := [1, 1.5, 2, 3, 5, 10], map(str, ticks))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.legend(frameon=False)
    return figure


def draw_plots(folder: Path, run: Run) -> None:
    # Equal results give equal files.
    matplotlib.rcParams.update({"svg.hashsalt": "tgemm", "svg.fonttype": "none", "font.size": 9})
    for plot in (speed_against_m, four_bit_weights, every_batch, experts, distance_from_floor):
        plot(run.device, run.results).savefig(folder / f"{plot.__name__}.svg", metadata={"Date": None})
