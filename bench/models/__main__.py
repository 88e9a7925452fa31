"""Times the collectives for models beside what they replace, in the same processes, and checks every result.

python -m bench.models [--nccl LIBRARY] [--json FILE] [--markdown FILE]
"""

import argparse
import contextlib
import functools
import gc
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from covey.bench import options
from covey.bench.results import Machine

from ..pytorch import session
from .report import Report

if TYPE_CHECKING:
    from ..pytorch.launch import Launch

PARTS = ("norm", "experts", "unshard", "reshard")  # each is a module, with `measure` and `objection`
ROOT = Path(__file__).resolve().parents[2]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--parts", type=options.names(PARTS), default=PARTS, help=", ".join(PARTS))
    add("-n", "--ranks", type=options.rank_counts, default=[4, 2], help="numbers of ranks")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries it out: tiny sizes, against Gloo")
    add("--blocks", type=options.rank_counts, default=[], help="afterwards, times Covey with each as max_blocks")
    add("--staging", type=options.sizes, default=[], help="and with each as COVEY_GPU_STAGING")
    add("--tune", type=options.names(PARTS), default=PARTS, help="the parts that --blocks and --staging concern")
    add("--apart", action="store_true", help="also times Covey's dispatch alone, and its combine")
    session.add_arguments(parser)
    parser.set_defaults(timeout=20, turn=2)
    return parser.parse_args()


def plan(
    compiler: "subprocess.Popen[bytes] | None", arguments: argparse.Namespace, computer: Machine, notes: list[str]
) -> Iterator["Launch"]:
    """One set of ranks does all parts, since starting NCCL takes seconds."""
    from ..pytorch.launch import Job, Launch

    parts = {name: importlib.import_module(f".{name}", __package__) for name in arguments.parts}
    gc.freeze()  # so that no collection in a rank passes over PyTorch
    tuned = arguments.tune if arguments.blocks or arguments.staging else []
    if compiler and compiler.wait():
        notes.append("Not all kernels could be compiled ahead.")
    for ranks in arguments.ranks:
        objections = {name: part.objection(ranks) for name, part in parts.items()}
        notes += [f"Skipped {name} on {ranks} ranks: {reason}." for name, reason in objections.items() if reason]
        jobs = [
            Job(name + " at other settings" * tunes, functools.partial(part.measure, tunes))
            for tunes in (False, True)
            for name, part in parts.items()
            if not objections[name] and (not tunes or name in tuned)
        ]
        if jobs and session.can_launch(arguments.device, ranks, computer, notes):
            yield Launch(arguments.device, ranks, jobs, computer, arguments)


def main() -> int:
    arguments = parse_arguments()
    on_gpu = arguments.device == "cuda"
    # It makes NCCL's graphs faster, and is allowed because none runs beside another call.
    os.environ.setdefault("NCCL_GRAPH_MIXING_SUPPORT", "0")
    with contextlib.ExitStack() as stack:
        stack.callback(gc.unfreeze)
        compiler = None
        if on_gpu and not arguments.render:  # while PyTorch is imported
            command = [sys.executable, "-m", f"{__package__}.kernels"]
            compiler = stack.enter_context(subprocess.Popen(command, cwd=ROOT))
            stack.callback(compiler.kill)
        return session.run(arguments, functools.partial(plan, compiler), Report, on_gpu)


if __name__ == "__main__":
    sys.exit(options.guarded("bench.models", main))
