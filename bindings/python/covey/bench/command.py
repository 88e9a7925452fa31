"""`covey bench`: times Covey on this machine, and prints a row for each size."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from covey.bench import machine, mps, options, plot
from covey.bench.launch import Launcher
from covey.bench.results import (
    BenchError,
    Cell,
    Layout,
    Machine,
    Results,
    Run,
    Timing,
    format_figure,
    format_size,
    save,
)

PROGRAM = "covey bench"
QUICK_SIZES = [128, 64 << 10, 1 << 20, 16 << 20]
ROW = "{:>10} {:>11} {:>12} {:>12}  {:<6} {}"


class _Refusing(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BenchError(message)


def _parser(kind: type[argparse.ArgumentParser] = argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser = kind(
        prog=PROGRAM,
        description="Times Covey's collectives, one process a rank, and checks every result. By default: all_reduce "
        "of float32 in plain buffers, on the GPU if there is one.",
    )
    options.add_grid(parser)
    parser.add_argument("--memory", choices=("gpu", "host"), help="where the buffers are")
    parser.add_argument("--quick", action="store_true", help="four sizes, in a few seconds")
    parser.add_argument("--in-place", action="store_true", help="all-reduce with one buffer")
    parser.add_argument("--max-blocks", type=options.whole_number(1 << 20), default=0, help="thread blocks a kernel")
    parser.add_argument("--copy-engine", action="store_true", help="move data with the GPU's copy engines")
    parser.add_argument("--no-mps", action="store_true", help="let ranks that share a GPU take turns on it")
    parser.add_argument("--milliseconds", type=options.positive, default=100.0, help="of timing a row (100)")
    parser.add_argument("--timeout", type=options.positive, default=120.0, help="seconds without progress (120)")
    parser.add_argument("--json", type=options.output_path, metavar="FILE", help="write the results")
    parser.add_argument("--plot", type=options.output_path, metavar="FILE", help="draw them, as .png, .svg or .pdf")
    return parser


class _Table:
    """Prints each row as it arrives, and on a terminal says what is being timed."""

    def __init__(self, ranks: int, cells: list[Cell]) -> None:
        self._ranks = ranks
        self._cells = cells
        self._title = ""

    def show_progress(self, index: int) -> None:
        if sys.stderr.isatty():
            text = f"[{index + 1}/{len(self._cells)}] {self._cells[index]} ..." if index < len(self._cells) else ""
            print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)

    def clear_progress(self) -> None:
        self.show_progress(len(self._cells))

    def add(self, timing: Timing) -> None:
        self.clear_progress()
        cell = timing.cell
        title = f"{cell.collective}, {cell.type}, {cell.mode}, {cell.buffers} buffers"
        if title != self._title:
            self._title = title
            print(f"\n{title}\n" + ROW.format("size", "time (us)", "alg (GB/s)", "bus (GB/s)", "check", "algorithm"))
        figures = (timing.seconds * 1e6, timing.algorithm_bandwidth / 1e9, timing.bus_bandwidth(self._ranks) / 1e9)
        verdict = "ok" if timing.correct else "WRONG"
        print(ROW.format(format_size(timing.used_bytes), *map(format_figure, figures), verdict, timing.algorithm))
        sys.stdout.flush()
        self.show_progress(self._cells.index(cell) + 1)


def _placement(here: Machine, run: Run, use_mps: bool) -> str:
    ranks = f"{run.ranks} rank{'s' * (run.ranks > 1)}" + f" in {run.hosts} pretend hosts," * (run.hosts > 1)
    if run.memory == "host":
        cores = "a core each" if run.ranks <= len(here.cores) else f"sharing {len(here.cores)} cores"
        return f"{ranks} on host memory, {cores} ({here.cpu})"
    if here.sharers(run.ranks) == 1:
        return f"{ranks}, a GPU each ({here.gpu})"
    sharing = f"{ranks} sharing {'one GPU' if here.gpus == 1 else f'{here.gpus} GPUs'} ({here.gpu})"
    if use_mps:
        return f"{sharing}, under a private MPS server"
    return f"{sharing}, taking turns, which is slow" + ("" if mps.is_installed() else f": {mps.CONTROL} is not on PATH")


def _bench(arguments: argparse.Namespace) -> Results:
    if arguments.plot:
        plot.check(arguments.plot)
    results = machine.new_results(look_for_gpu=arguments.memory != "host")
    here = results.machine
    modes = arguments.modes or ["eager"]
    memory = arguments.memory or ("gpu" if here.gpus else "host")
    if memory == "gpu" and not here.gpus:
        raise BenchError(f"there is no usable GPU: {here.no_gpu_reason}")
    if memory == "host" and ("graph" in modes or arguments.max_blocks or arguments.copy_engine):
        raise BenchError("--modes graph, --max-blocks and --copy-engine need GPU memory")

    every_size = [128 << shift for shift in range(0, 22 if memory == "gpu" else 19, 3)]
    cells = options.grid(
        arguments.collectives or ["all_reduce"],
        arguments.types or ["float32"],
        arguments.sizes or (QUICK_SIZES if arguments.quick else every_size),
        modes,
        arguments.buffers or ["plain"],
    )
    usual_ranks = max(2, here.gpus if memory == "gpu" else min(4, len(here.cores)))
    launcher = Launcher(here, arguments.milliseconds, arguments.timeout)
    layouts = [Layout(1, ranks) for ranks in arguments.ranks or [usual_ranks]]
    for hosts, ranks in options.layouts(arguments.hosts, arguments.ranks) if arguments.hosts else layouts:
        run = Run("bench", "covey", "default", memory, ranks, {}, arguments.max_blocks, arguments.copy_engine)
        run.hosts, run.in_place = hosts, arguments.in_place
        use_mps = memory == "gpu" and here.sharers(ranks) > 1 and mps.is_installed() and not arguments.no_mps
        print("\n" * bool(results.runs) + _placement(here, run, use_mps), flush=True)
        results.runs.append(run)
        table = _Table(ranks, cells)
        table.show_progress(0)
        try:
            launcher.measure(run, cells, use_mps, table.add)
        finally:
            table.clear_progress()
            if arguments.json:
                save(results, arguments.json)
        for line in run.failures + run.notes:
            print(f"{PROGRAM}: {line}", file=sys.stderr)
    if results.failed and memory == "gpu" and not any(run.timings for run in results.runs):
        print(f"{PROGRAM}: --memory host needs no GPU, and --no-mps no MPS", file=sys.stderr)
    elif arguments.plot:
        plot.draw(results, arguments.plot)
    return results


def results_of(argv: Sequence[str]) -> Results:
    """As `main`, but a refusal is a BenchError."""
    return _bench(_parser(_Refusing).parse_args(argv))


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if a result was wrong or a run failed, and 2 if the request was refused."""
    arguments = _parser().parse_args(argv)
    return options.guarded(PROGRAM, lambda: int(_bench(arguments).failed))
