"""Draws time and bus bandwidth against size."""

import importlib.util
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from covey.bench.results import BenchError, Results, Timing, format_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curves = Mapping[tuple[str, int], list[Timing]]  # by name and number of ranks

SUFFIXES = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Refuses, before anything is measured, a plot that could not be drawn."""
    if path.suffix.lower() not in SUFFIXES:
        raise BenchError(f"the name of a plot must end in {', '.join(SUFFIXES)}, unlike {str(path)!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise BenchError("--plot needs matplotlib: pip install matplotlib")


def curves_of(results: Results) -> Curves:
    curves: dict[tuple[str, int], list[Timing]] = defaultdict(list)
    for run in results.runs:
        for timing in run.timings:
            cell = timing.cell
            if timing.correct and cell.bytes:
                hosts = f", {run.hosts} hosts" * (run.hosts > 1)
                curves[f"{cell.collective} {cell.type} {cell.mode} {cell.buffers}{hosts}", run.ranks].append(timing)
    return curves


def title_of(results: Results) -> str:
    return f"Covey, {results.runs[0].memory} memory: {results.machine}"


def figure_of(curves: Curves, title: str) -> "Figure":
    from matplotlib.figure import Figure  # optional, and slow to import

    if not curves:
        raise BenchError("there is nothing to plot: no collective that moves data was timed")

    figure = Figure(figsize=(12, 4.5 + 0.1 * len(curves)), layout="constrained")
    times, bandwidths = figure.subplots(1, 2)
    for (name, ranks), timings in curves.items():
        sizes = [timing.cell.bytes for timing in timings]
        times.plot(sizes, [timing.seconds * 1e6 for timing in timings], marker="o", label=f"{name}, {ranks} ranks")
        bandwidths.plot(sizes, [timing.bus_bandwidth(ranks) / 1e9 for timing in timings], marker="o")
    ticks = sorted({timing.cell.bytes for timings in curves.values() for timing in timings})
    ticks = ticks[:: len(ticks) // 8 + 1]
    for axes, label in ((times, "time (µs)"), (bandwidths, "bus bandwidth (GB/s)")):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [format_size(size) for size in ticks])
        axes.set(xlabel="size", ylabel=label)
        axes.grid(alpha=0.3)
    times.set_yscale("log")
    bandwidths.set_ylim(bottom=0)
    legend = figure.legend(loc="outside lower center", ncols=2, frameon=False)
    for label_text in legend.get_texts():
        label_text.set_parse_math(False)
    figure.suptitle(title, parse_math=False)
    return figure


def draw(results: Results, path: Path) -> None:
    figure_of(curves_of(results), title_of(results)).savefig(path)
