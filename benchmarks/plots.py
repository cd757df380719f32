"""The docs' plots of results."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.speed import HERE, Result, of_group, read_rows

OURS, PEER = "#0b6fc2", "#e07b1a"
SWEEPS = {
    "bf16": ("bfloat16", "best of cuBLAS, cuBLASLt"),
    "fp8_row": ("fp8, scaled by row", "torch._scaled_mm"),
    "int8": ("int8", "torch._int_mm"),
}


def speed_against_m(device: str, results: list[Result]) -> Figure:
    sweeps = of_group(results, "sweep")
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    figure.suptitle(f"M × {sweeps[0].shape.n} × {sweeps[0].shape.k} on an {device}, with the speed-up at each M")
    for axes, (kind, (title, peer)) in zip(figure.subplots(1, len(SWEEPS)), SWEEPS.items(), strict=True):
        own = [result for result in sweeps if result.kind == kind]
        places = range(len(own))
        ours = [result.teraflops(result.ours_us) for result in own]
        axes.plot(places, [result.teraflops(result.peer_us) for result in own], "o-", color=PEER, ms=3, label=peer)
        axes.plot(places, ours, "o-", color=OURS, ms=3, label="tgemm")
        for place, speed, result in zip(places, ours, own, strict=True):
            label = f"{result.ratio:.2f}"
            axes.annotate(label, (place, speed), (-7, 6), textcoords="offset points", ha="center", size=7, color=OURS)
        axes.set_xticks(places, [str(result.shape.m) for result in own], size=7)
        axes.set(title=title, xlabel="M", xlim=(-1, len(own) - 0.5), ylim=(0, 1.15 * max(ours)))
        axes.legend(loc="lower right", fontsize=7, frameon=False)
    figure.axes[0].set_ylabel("tera-operations a second")
    return figure


def distance_from_floor(device: str, results: list[Result]) -> Figure:
    groups = [bars["group"] for bars in read_rows(HERE / "targets.csv") if bars["goal"]]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, group in enumerate(groups):
        own = of_group(results, group)
        places = [place + 0.7 * ((i + 0.5) / len(own) - 0.5) for i in range(len(own))]
        peers, ours = [each.peer_us / each.floor_us for each in own], [each.ours_us / each.floor_us for each in own]
        axes.vlines(places, ours, peers, color="0.8", linewidth=1)
        axes.plot(places, peers, "o", color=PEER, ms=3, label=None if place else "PyTorch's best")
        axes.plot(places, ours, "o", color=OURS, ms=3, label=None if place else "tgemm")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title=f"Each case's distance from its floor, on an {device}", ylabel="time over the floor", yscale="log")
    axes.set_xticks(range(len(groups)), groups)
    axes.set_yticks(ticks := [1, 1.5, 2, 3, 5, 10], map(str, ticks))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.legend(frameon=False)
    return figure


def draw_plots(folder: Path, device: str, results: list[Result]) -> None:
    # Equal results give equal files.
    matplotlib.rcParams.update({"svg.hashsalt": "tgemm", "svg.fonttype": "none", "font.size": 9})
    for plot in (speed_against_m, distance_from_floor):
        plot(device, results).savefig(folder / f"{plot.__name__}.svg", metadata={"Date": None})
