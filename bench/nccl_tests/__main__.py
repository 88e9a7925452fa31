"""Runs programs of nccl-tests that are already built: `python -m bench.nccl_tests check|time|render`."""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from covey.bench import machine, mps, options
from covey.bench.launch import Launcher
from covey.bench.plan import DEFAULT
from covey.bench.results import BenchError, Run

from . import plans, report
from .jobs import COVEY, PROGRAMS, TYPES, Outcome
from .report import Reference, Report
from .runner import Runner, check_linking

PROGRAM = "bench.nccl_tests"
WAITING_BLOCKS = 64  # of all the ranks under one MPS server; more can keep the verifier's kernels off the GPU
BENCH_MILLISECONDS = 100
NO_SETTINGS = ("NCCL_HOME", "NCCL_VERSION")


def _size(word: str) -> int:
    return options.sizes(word)[-1]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {PROGRAM}", description="Runs nccl-tests on Covey and on NCCL.")
    parts = parser.add_subparsers(dest="part", required=True)
    check = parts.add_parser("check", help="every collective, type and op on Covey; goes on where --json left off")
    timing = parts.add_parser("time", help="Covey beside NCCL, and beside `covey bench`")
    parts.add_parser("render", help="a file of results as Markdown").add_argument("file", type=Path)
    for part, names, largest in ((check, PROGRAMS, plans.CHECK_LAST), (timing, tuple(plans.TIMED), plans.TIME_LAST)):
        part.add_argument("--programs", type=Path, required=True, metavar="FOLDER", help="that holds all_reduce_perf")
        part.add_argument("--covey", type=Path, metavar="LIBRARY", help="by default from `covey path nccl`")
        part.add_argument("--mpirun", metavar="PROGRAM", help="Open MPI's; by default from MPI_HOME or PATH")
        part.add_argument("-c", "--collectives", type=options.names(names), default=names, help=", ".join(names))
        part.add_argument("--largest", type=_size, default=largest, help="size, such as 96K")
        part.add_argument("--timeout", type=options.positive, default=40.0, help="seconds without progress (40)")
        part.add_argument("--deadline", type=options.positive, default=math.inf, help="stop after this many seconds")
        part.add_argument("--json", type=options.output_path, metavar="FILE", help="saved after each launch")
        part.add_argument("--markdown", type=options.output_path, metavar="FILE", help="the tables, also printed")
    check.add_argument("--only", choices=("processes", "threads"), help="threads need no MPI")
    check.add_argument("--type", choices=TYPES, default="all", help="only this one")
    check.add_argument("--slots", type=options.whole_number(32), help="ranks at once; by default the cores, up to 16")
    check.add_argument("--no-mps", action="store_true", help="let processes that share a GPU take turns on it")
    timing.add_argument("--nccl", type=Path, metavar="LIBRARY", help="by default from NCCL_HOME or NVIDIA's wheel")
    timing.add_argument("-n", "--ranks", type=options.rank_counts, default=[2], help="numbers of processes (2)")
    timing.add_argument("--calls", type=options.whole_number(1 << 20), default=200, help="for each size (200)")
    return parser


def _library(given: Path | str | None, option: str) -> Path:
    if not given or not Path(given).is_file():
        raise BenchError(f"{given or 'libnccl.so.2'} was not found: pass its path as {option}")
    return Path(given).absolute()


def _installed_layer() -> str:
    command = [sys.executable, "-m", "covey", "path", "nccl"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _plan(arguments: argparse.Namespace, runner: Runner, date: str) -> Report:
    here = runner.machine
    if arguments.largest < plans.TIME_FIRST * plans.TIME_FACTOR:
        raise BenchError("--largest must be 4K or more")
    if arguments.part == "time":
        if min(arguments.ranks) < 2:
            raise BenchError("--ranks must be 2 or more")
        if max(arguments.ranks) > here.gpus and not runner.use_mps:
            raise BenchError(f"ranks that share a GPU are timed only under MPS, and {mps.CONTROL} is not on PATH")
        runner.pins = True
        runner.nccl = _library(arguments.nccl or machine.find_nccl(), "--nccl")
        # Cut to the last size of the sweep, at which nccl-tests then uses one buffer again and again.
        powers = (arguments.largest // plans.TIME_FIRST).bit_length() - 1
        last = plans.TIME_FIRST * plans.TIME_FACTOR ** (powers // (plans.TIME_FACTOR.bit_length() - 1))
        return Report(
            "time", here, [date], plans.timings(arguments.collectives, arguments.ranks, last, arguments.calls)
        )

    runner.use_mps = runner.use_mps and not arguments.no_mps
    runner.slots = arguments.slots or min(16, len(here.cores))
    runner.covey_environment = {"COVEY_MAX_BLOCKS": str(WAITING_BLOCKS // max(4, runner.slots))}
    jobs = plans.checks(arguments.collectives, here.gpus, arguments.largest, arguments.type)
    if arguments.only:
        jobs = [job for job in jobs if (job.ranks.processes > 1) == (arguments.only == "processes")]
    found = Report("check", here, [date], jobs)
    if arguments.json and arguments.json.exists():
        earlier = report.load(arguments.json)
        if (earlier.part, earlier.machine.gpu) != ("check", here.gpu):
            raise BenchError(f"{arguments.json} holds no checks on this kind of GPU: name another file")
        found.dates, found.outcomes = [*earlier.dates, date], earlier.outcomes
    return found


def _time_references(found: Report, runner: Runner) -> None:
    """Through the harness and the budget of `covey bench`."""
    launcher = Launcher(runner.machine, BENCH_MILLISECONDS, runner.timeout, runner.deadline)
    for ranks in dict.fromkeys(job.ranks.size for job in found.planned):
        cells = {report.cell_of(job) for job in found.planned if job.ranks.size == ranks}
        run = Run("bench", COVEY, DEFAULT, "gpu", ranks)
        ordered = sorted(cells, key=lambda cell: (cell.mode, cell.buffers, cell))
        launcher.measure(run, ordered, ranks > runner.machine.gpus, lambda timing: None)
        found.references += [Reference(ranks, timing.cell, timing.seconds) for timing in run.timings if timing.correct]
        found.failures += [f"covey bench x{ranks}: {failure}" for failure in run.failures]
        print(f"covey bench x{ranks}: {len(run.timings)} of {len(cells)} cells", *run.failures, sep="\n", flush=True)


def _run(arguments: argparse.Namespace, scratch: Path) -> Report:
    deadline = time.monotonic() + arguments.deadline
    layer = _library(arguments.covey or _installed_layer(), "--covey")
    started = machine.new_results(look_for_gpu=True)
    if not started.machine.gpus:
        raise BenchError(f"there is no usable GPU: {started.machine.no_gpu_reason}")
    runner = Runner(arguments.programs.absolute(), layer, started.machine, scratch, arguments.timeout, deadline)
    runner.mpirun = shutil.which(arguments.mpirun) if arguments.mpirun else machine.find_mpirun()
    runner.use_mps = mps.is_installed()
    found = _plan(arguments, runner, started.date)
    settings = [name for name in sorted(os.environ) if name.startswith("NCCL_") and name not in NO_SETTINGS]
    found.inherited = [f"{name}={os.environ[name]}" for name in settings]
    needs_mpi = any(job.ranks.processes > 1 for job in found.planned)
    if needs_mpi and not runner.mpirun:
        raise BenchError("Open MPI's mpirun was not found: install it, or pass --mpirun")
    for name in arguments.collectives:
        for library in filter(None, (layer, runner.nccl)):
            check_linking(runner.programs / f"{name}_perf", library, library is layer, needs_mpi)

    def take(outcome: Outcome) -> None:
        found.outcomes[outcome.job] = outcome
        times = " ".join(f"{row.seconds * 1e6:.2f}" for row in outcome.rows)
        good = f"ok, {times} us" if found.part == "time" else f"ok, {len(outcome.rows)} rows"
        verdict = f"FAILED: {outcome.failure}" if outcome.failure else good
        print(f"[{outcome.seconds:4.1f} s] {outcome.job}: {verdict}", flush=True)
        if arguments.json:
            report.save(found, arguments.json)

    if found.part == "time":
        _time_references(found, runner)
    waiting = [job for job in found.planned if not found.has_passed(job)]
    if found.part == "check":
        waiting.sort(key=lambda job: job.op != "all")  # the long ones first
    runner.run(sorted(waiting, key=lambda job: job in found.outcomes), take)  # what failed before goes last
    if arguments.json:
        report.save(found, arguments.json)
    return found


def _main(arguments: argparse.Namespace) -> int:
    if arguments.part == "render":
        print(report.render(report.load(arguments.file)), end="")
        return 0
    with tempfile.TemporaryDirectory(prefix="covey-", ignore_cleanup_errors=True) as scratch:
        found = _run(arguments, Path(scratch))
    text = report.render(found)
    print(f"\n{text}", end="")
    if arguments.markdown:
        arguments.markdown.write_text(text)
    return int(not found.is_good)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a launch failed or is left to do, or a target was missed, and 2 if the request was refused."""
    arguments = _parser().parse_args(argv)
    return options.guarded(PROGRAM, lambda: _main(arguments))


if __name__ == "__main__":
    sys.exit(main())
