"""What the parts share: who contends, with what memory, and how a cell is checked and timed."""

import argparse
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import covey.torch
from covey.bench.results import format_size

from ..pytorch import nccl
from ..pytorch.collectives import MOST_CALLS
from ..pytorch.rank import ONE_CORE, Contender, Rank
from ..pytorch.report import COVEY, MIB
from .report import WINDOWS, Row

TYPE = torch.bfloat16
PEER_WINDOWS = "the peer's windows"  # if these fail, new ranks go on with plain buffers
GRANULE = 2 * MIB

Call = Callable[[], object]

_seeds = itertools.count()
_tuned: dict[str, Contender] = {}
_windows: dict[str, list[Any]] = {}  # never freed, since that is collective and slow


@dataclass
class Side:
    """A library at one setting, with one kind of buffer."""

    name: str
    contender: Contender
    has_windows: bool = False

    @property
    def is_covey(self) -> bool:
        return self.name.startswith(COVEY)

    def comm(self, rank: Rank) -> covey.Communicator:
        return covey.torch.communicator(self.contender.group, rank.device)

    def memory(self, rank: Rank, size: int) -> Any:
        """Collective. The bytes are the caller's until its next call."""
        rank.make_way_for(self.contender)
        if not self.has_windows:
            return torch.empty(size, dtype=torch.uint8, device=rank.device)
        made = _windows.setdefault(self.name, [])
        if not made or len(made[-1][1]) < size:
            group, room = self.contender.group, -(-size // GRANULE) * GRANULE
            rank.meet()
            if self.is_covey:
                window = covey.torch.window(room, dtype=torch.uint8, device=rank.device, group=group)
                made.append((window, window.local))
            elif rank.device.type == "cuda":
                made.append((None, nccl.window(group, room)))
            else:
                made.append((None, torch.empty(room, dtype=torch.uint8)))
        return made[-1][1]


def sides(rank: Rank, options: argparse.Namespace, tunes: bool, windows: bool = True) -> list[Side]:
    """The peer at each setting and then Covey, or for tuning Covey at each of its own."""
    *peers, own = (each for each in rank.contenders if each.name != ONE_CORE)
    contenders = [*peers, own]
    if tunes:
        settings = {f"{COVEY}, {blocks} blocks": {"max_blocks": blocks} for blocks in options.blocks}
        settings |= {f"{COVEY}, staging {format_size(size)}": {"gpu_staging": size} for size in options.staging}
        for name, setting in settings.items():
            if name not in _tuned:
                _tuned[name] = Contender(name, rank.new_covey_group(**setting), own.cores)
        contenders = [own, *_tuned.values()]
    found = []
    for each in contenders:
        found.append(Side(each.name, each))
        if windows and found[-1].is_covey:
            found.append(Side(each.name + WINDOWS, each, True))
        elif windows and PEER_WINDOWS not in rank.dropped:
            found.append(Side(each.name + WINDOWS, dataclasses.replace(each, name=PEER_WINDOWS), True))
    return found


def carve(memory: Any, *shapes: Sequence[int]) -> list[Any]:
    """Tensors that lie back to back."""
    counts = [math.prod(shape) for shape in shapes]
    pieces = memory[: sum(counts) * TYPE.itemsize].view(TYPE).split(counts)
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


class Draws:
    """Data that is new each time, and the same on all ranks."""

    def __init__(self, rank: Rank) -> None:
        self._place = {"device": rank.device, "generator": torch.Generator(rank.device).manual_seed(next(_seeds))}

    def whole(self, least: int, most: int, *shape: int) -> Any:
        return torch.randint(least, most + 1, shape, dtype=torch.int8, **self._place).to(TYPE)

    def normal(self, *shape: int) -> Any:
        return torch.randn(shape, **self._place)


class Result(NamedTuple):
    name: str
    found: Any
    expected: Any
    tolerance: float = 0  # relative

    def fault(self) -> str:
        if self.found.shape != self.expected.shape:
            return f"{self.name} has the shape {tuple(self.found.shape)}, and not {tuple(self.expected.shape)}"
        if self.tolerance:
            right = torch.isclose(self.found.float(), self.expected.float(), self.tolerance, 0)
        else:
            right = self.found == self.expected
        if right.all():
            return ""
        first = int(right.flatten().view(torch.uint8).argmin())
        found, expected = (each.flatten()[first].item() for each in (self.found, self.expected))
        return (
            f"{right.numel() - int(right.count_nonzero())} elements of {self.name} {tuple(right.shape)} are wrong; "
            f"element {first} is {found}, and not {expected}"
        )


@dataclass
class Entry:
    """One contender's part in a cell. `trial` makes new input, spoils the output, and makes the call it is given."""

    name: str
    contender: Contender
    call: Call
    trial: Callable[[Draws, Call], Iterable[Result]]
    steps: int = 1  # of the thing measured, in a call


def repeated(rank: Rank, contender: Contender, step: Call, steps: int) -> Call:
    """On a GPU, a graph."""
    if rank.device.type != "cuda":
        return lambda: [step() for _ in range(steps)]
    rank.time(contender, step, 1)  # loads kernels, and connects the ranks
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would empty the allocator's cache each time.
    with torch.cuda.stream(_capturing_stream()):
        graph.capture_begin(capture_error_mode="relaxed")
        for _ in range(steps):
            step()
        graph.capture_end()
    return graph.replay


@functools.cache
def _capturing_stream() -> Any:
    return torch.cuda.Stream()


def _comm_of(rank: Rank, entry: Entry) -> covey.Communicator | None:
    is_covey = entry.name.startswith(COVEY)
    return covey.torch.communicator(entry.contender.group, rank.device) if is_covey else None


def _passes(rank: Rank, entry: Entry) -> bool:
    rank.make_way_for(entry.contender)
    results = entry.trial(Draws(rank), functools.partial(rank.time, entry.contender, entry.call, 1))
    faults = list(filter(None, map(Result.fault, results)))
    for fault in faults:
        print(f"{entry.name}, rank {rank.index}: {fault}", file=sys.stderr, flush=True)
    if comm := _comm_of(rank, entry):
        comm.check()  # a replay raises nothing
    return not faults


def race(rank: Rank, options: argparse.Namespace, row: Row, entries: list[Entry]) -> Row:
    """Fills the row in. Each entry is checked before its turns and after them."""
    turns = {}
    for entry in entries:
        row.correct[entry.name] = _passes(rank, entry)
        if comm := _comm_of(rank, entry):
            row.algorithms[entry.name] = comm.last_algorithm
        (seconds,) = rank.greatest([rank.time(entry.contender, entry.call, 1, lead=True)])
        calls = max(1, min(MOST_CALLS, math.ceil(options.turn / 1000 / seconds)))
        turns[entry.name] = functools.partial(rank.time, entry.contender, entry.call, calls, lead=True)
    medians = rank.take_turns(turns, options.rounds)
    for entry in entries:
        row.seconds[entry.name] = medians[entry.name] / entry.steps
        row.correct[entry.name] &= _passes(rank, entry)
    row.correct = rank.all_agree(row.correct)
    return row
