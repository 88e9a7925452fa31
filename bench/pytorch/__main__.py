"""Times Covey's PyTorch backend beside the NCCL and Gloo backends, in the same processes, and checks the results.

python -m bench.pytorch [--parts cuda,train,host] [--nccl LIBRARY] [--json FILE] [--markdown FILE]
"""

import argparse
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from covey.bench import options
from covey.bench.results import Machine

from . import session
from .report import Report

if TYPE_CHECKING:
    from .launch import Launch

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
    session.add_arguments(parser)
    return parser.parse_args()


def plan(arguments: argparse.Namespace, computer: Machine, notes: list[str]) -> Iterator["Launch"]:
    """One set of ranks does all that it can, since starting NCCL takes seconds."""
    from . import collectives, training
    from .launch import Job, Launch

    partial = functools.partial
    jobs = [("cuda", "cuda", Job("plain tensors", collectives.on_plain_cuda))]
    jobs += [("train", arguments.train_on, Job(way, partial(training.measure, way))) for way in ("DDP", "FSDP2")]
    jobs += [("cuda", "cuda", Job("the pool", collectives.on_pooled_cuda))]
    jobs += [("host", "cpu", Job(name, partial(collectives.on_host, name))) for name in arguments.collectives]
    for device in ("cuda", "cpu"):
        for ranks in arguments.ranks or sorted(set().union(*RANKS.values())):
            parts = [part for part in arguments.parts if ranks in (arguments.ranks or RANKS[part])]
            chosen = [job for part, place, job in jobs if part in parts and place == device]
            if chosen and session.can_launch(device, ranks, computer, notes):
                yield Launch(device, ranks, chosen, computer, arguments)


def main() -> int:
    arguments = parse_arguments()
    needs_gpu = "cuda" in arguments.parts or ("train" in arguments.parts and arguments.train_on == "cuda")
    return session.run(arguments, plan, Report, needs_gpu)


if __name__ == "__main__":
    sys.exit(options.guarded("bench.pytorch", main))
