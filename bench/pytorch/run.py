"""Times Covey's PyTorch backend beside the NCCL and Gloo backends, in the same processes, and checks the results.

python bench/pytorch/run.py [--parts cuda,train,host] [--nccl LIBRARY] [--json FILE] [--markdown FILE]
"""

import argparse
import functools
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import nccl
from report import Report, Row, is_peer

import covey
from covey.bench import machine, mps, options
from covey.bench.results import BenchError, Machine

if TYPE_CHECKING:
    from launch import Launch

RANKS = {"cuda": (2, 4, 8), "train": (2, 4), "host": (2, 8)}
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
TYPES = ("float32", "bfloat16")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--parts", type=options.names(list(RANKS)), default=list(RANKS), help="cuda, train, host")
    add("-n", "--ranks", type=options.rank_counts, help="numbers of ranks")
    add("-c", "--collectives", type=options.names(COLLECTIVES), default=COLLECTIVES, help="of the part host")
    add("-s", "--sizes", type=options.sizes, help="of the whole buffer, as in 128,64K")
    add("-t", "--types", type=options.names(TYPES), default=TYPES, help=", ".join(TYPES))
    add("--model", choices=("gpt2", "tiny"), default="gpt2")
    add("--sequences", type=options.whole_number(1024), default=8, help="that a GPU trains on in a step")
    add("--train-on", choices=("cuda", "cpu"), default="cuda", help="on the CPU the peer is Gloo")
    add("--blocks", type=options.rank_counts, default=[], help="also trains with each as COVEY_MAX_BLOCKS")
    add("--nccl", metavar="LIBRARY", help="a libnccl.so.2 in place of PyTorch's; ranks that share a GPU need 2.32")
    add("--rounds", type=options.whole_number(1000), default=5, help="turns that each contender takes at a cell")
    add("--turn", type=options.positive, default=5, help="milliseconds of collectives in a turn")
    add(
        "--timeout", type=options.positive, default=60, help="seconds without a result, after which ranks count as hung"
    )
    add("--deadline", type=options.positive, default=math.inf, help="seconds in all")
    add("--json", type=options.output_path, help="saved after each result")
    add("--markdown", type=options.output_path)
    add("--render", nargs="+", type=Path, metavar="FILE", help="times nothing, and prints the tables of these files")
    return parser.parse_args()


def plan(arguments: argparse.Namespace, computer: Machine, notes: list[str]) -> Iterator["Launch"]:
    """One set of ranks does all that it can, since starting NCCL takes seconds."""
    import collectives
    import training
    from launch import Job, Launch

    partial = functools.partial
    jobs = [("cuda", "cuda", Job("plain tensors", collectives.on_plain_cuda))]
    jobs += [("train", arguments.train_on, Job(way, partial(training.measure, way))) for way in ("DDP", "FSDP2")]
    jobs += [("cuda", "cuda", Job("the pool", collectives.on_pooled_cuda))]
    jobs += [("host", "cpu", Job(name, partial(collectives.on_host, name))) for name in arguments.collectives]
    for device in ("cuda", "cpu"):
        for ranks in arguments.ranks or sorted(set().union(*RANKS.values())):
            parts = [part for part in arguments.parts if ranks in (arguments.ranks or RANKS[part])]
            chosen = [job for part, place, job in jobs if part in parts and place == device]
            if not chosen:
                continue
            if device == "cuda" and not computer.gpus:
                notes.append(f"Skipped what needs a GPU: {computer.no_gpu_reason}")
            elif device == "cuda" and computer.sharers(ranks) > 1 and not mps.is_installed():
                notes.append(f"Skipped {ranks} ranks on GPUs: they would share one, and {mps.CONTROL} is not installed")
            else:
                if device == "cuda" and computer.sharers(ranks) > 1:
                    notes.append("Ranks share a GPU, under MPS.")
                yield Launch(device, ranks, chosen, computer, arguments)


def measure(launch: "Launch", report: Report, arguments: argparse.Namespace, deadline: float) -> None:
    """After a failure, new ranks go on without the peer's setting that failed, or else with the next job."""
    from launch import JobError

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


def main() -> int:
    arguments = parse_arguments()
    if arguments.render:
        print(Report.load(arguments.render).markdown(), end="")
        return 0
    deadline = time.monotonic() + arguments.deadline
    if arguments.nccl:
        nccl.preload(arguments.nccl)
    try:
        import torch
    except ImportError as error:
        raise BenchError(f"cannot import PyTorch: {error}") from error
    needs_gpu = "cuda" in arguments.parts or ("train" in arguments.parts and arguments.train_on == "cuda")
    found = machine.new_results(look_for_gpu=needs_gpu)
    report = Report(f"{found.date}. {found.machine}. Covey {covey.__version__}, PyTorch {torch.__version__}.")
    for launch in plan(arguments, found.machine, report.notes):
        measure(launch, report, arguments, deadline)
    report.notes = list(dict.fromkeys(report.notes))
    print(f"\n{report.markdown()}", end="")
    if arguments.json:
        report.save(arguments.json)
    if arguments.markdown:
        arguments.markdown.write_text(report.markdown())
    return bool(report.failures or not report.rows)


if __name__ == "__main__":
    sys.exit(options.guarded("bench/pytorch/run.py", main))
