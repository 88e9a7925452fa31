"""A run of a benchmark, from its options to its report. PyTorch is imported only after NCCL has been chosen."""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import covey
from covey.bench import machine, mps, options
from covey.bench.results import BenchError, Machine

from . import nccl
from .report import Report, Row, is_peer

if TYPE_CHECKING:
    from .launch import Launch

Plan = Callable[[argparse.Namespace, Machine, list[str]], Iterator["Launch"]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nccl", metavar="LIBRARY", help="a libnccl.so.2 in place of PyTorch's; ranks that share a GPU need 2.32")
    add("--rounds", type=options.whole_number(1000), default=5, help="turns that each contender takes at a cell")
    add("--turn", type=options.positive, default=5, help="milliseconds of calls in a turn")
    add(
        "--timeout", type=options.positive, default=60, help="seconds without a result, after which ranks count as hung"
    )
    add("--deadline", type=options.positive, default=math.inf, help="seconds in all")
    add("--json", type=options.output_path, help="saved after each result")
    add("--markdown", type=options.output_path)
    add("--render", nargs="+", type=Path, metavar="FILE", help="times nothing, and prints the tables of these files")


def can_launch(device: str, ranks: int, computer: Machine, notes: list[str]) -> bool:
    if device != "cuda":
        return True
    if not computer.gpus:
        notes.append(f"Skipped what needs a GPU: {computer.no_gpu_reason}")
        return False
    if computer.sharers(ranks) > 1:
        if not mps.is_installed():
            notes.append(f"Skipped {ranks} ranks on GPUs: they would share one, and {mps.CONTROL} is not installed")
            return False
        notes.append("Ranks share a GPU, under MPS.")
    return True


def _measure(launch: "Launch", report: Report, arguments: argparse.Namespace, deadline: float) -> None:
    """After a failure, new ranks go on without the peer's setting that failed, or else with the next job."""
    from .launch import JobError

    while launch.jobs:
        try:
            if time.monotonic() > deadline:
                raise JobError("not begun before the deadline")
            for message in launch.run(deadline):
                print(message, flush=True)
                if isinstance(message, Row):
                    report.add(message)
                    report.failures += [f"{message}"] * bool(message.wrong)
                else:
                    report.notes.append(message)
                if arguments.json:
                    report.save(arguments.json)
        except JobError as error:
            who = f" (last to run: {error.contender})" if error.contender else ""
            report.failures.append(f"{launch.jobs[0].name}, {launch.ranks} ranks, {launch.device}: {error}{who}")
            print(f"FAILED: {report.failures[-1]}", flush=True)
            if error.contender and is_peer(error.contender) and not launch.dropped and time.monotonic() < deadline:
                launch.dropped.add(error.contender)
            else:
                launch.leave_job()


def run(arguments: argparse.Namespace, plan: Plan, kind: type[Report], needs_gpu: bool) -> int:
    """Gives the exit status."""
    if arguments.render:
        print(kind.load(arguments.render).markdown(), end="")
        return 0
    deadline = time.monotonic() + arguments.deadline
    if arguments.nccl:
        nccl.preload(arguments.nccl)
    try:
        import torch
    except ImportError as error:
        raise BenchError(f"cannot import PyTorch: {error}") from error
    found = machine.new_results(look_for_gpu=needs_gpu)
    report = kind(f"{found.date}. {found.machine}. Covey {covey.__version__}, PyTorch {torch.__version__}.")
    for launch in plan(arguments, found.machine, report.notes):
        _measure(launch, report, arguments, deadline)
    report.notes = list(dict.fromkeys(report.notes))
    print(f"\n{report.markdown()}", end="")
    if arguments.json:
        report.save(arguments.json)
    if arguments.markdown:
        arguments.markdown.write_text(report.markdown())
    return bool(report.failures or not report.rows)
