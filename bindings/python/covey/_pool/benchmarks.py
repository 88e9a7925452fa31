"""Benchmarks that display as their plot."""

import argparse
import importlib.util
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from covey._display import Table
from covey._frameworks import HOST
from covey._pool import timing, values
from covey._pool.cells import Cell
from covey.bench import command, options, plot
from covey.bench.results import BenchError, format_figure, format_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from covey._pool.pool import Pool


class Benchmark:
    """`curves` has the timings, by name and number of ranks."""

    def __init__(self, curves: plot.Curves, title: str) -> None:
        self.curves, self.title = dict(curves), title

    def __repr__(self) -> str:
        rows = [
            (name, str(ranks), format_size(each.cell.bytes), *map(format_figure, figures))
            for (name, ranks), timings in self.curves.items()
            for each in timings
            for figures in [(each.seconds * 1e6, each.bus_bandwidth(ranks) / 1e9)]
        ]
        return Table(self.title, ("call", "ranks", "size", "time (us)", "bus (GB/s)"), rows).text()

    def figure(self) -> "Figure":
        return plot.figure_of(self.curves, self.title)

    def _repr_png_(self) -> bytes | None:
        return values.png_of(self.figure()) if self.curves and importlib.util.find_spec("matplotlib") else None


def of_command(pool: "Pool", arguments: str) -> Benchmark:
    if not isinstance(arguments, str):
        raise TypeError(f"bench takes the arguments of covey bench as one str, not {type(arguments).__name__}")
    memory = "host" if set(pool._plan.devices) == {HOST} else "gpu"
    try:
        results = command.results_of(["--ranks", str(pool.size), "--memory", memory, *shlex.split(arguments)])
    except BenchError as error:
        raise ValueError(str(error)) from None
    if failures := [failure for run in results.runs for failure in run.failures]:
        raise RuntimeError(f"the benchmark failed: {failures[0]}")
    return Benchmark(plot.curves_of(results), plot.title_of(results))


def of_functions(pool: "Pool", names: Sequence[str], sizes: str) -> Benchmark:
    given: Sequence[Any] = [*names, sizes]
    if not all(isinstance(each, str) for each in given):
        raise TypeError("compare takes the names of the ranks' functions, and sizes such as '1K..1M', each as a str")
    try:
        byte_counts = options.sizes(sizes)
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"sizes: {error}") from None
    cells = {name: Cell(f"<{name}>", name) for name in ("comm.all_reduce", *names)}
    curves = pool._call(None, timing.measure, cells, byte_counts)[0]
    memory = "host" if set(pool._plan.devices) == {HOST} else "GPU"
    title = f"All-reduce of float32 in {memory} memory, called from Python"
    return Benchmark({(name, pool.size): timings for name, timings in curves.items()}, title)
