"""Times collectives as a script calls them, through torch.distributed, and checks every byte of their results."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from covey.bench.plan import GPU_SIZES, HOST_SIZES

from . import nccl
from .rank import ONE_CORE, Contender, Rank
from .report import COVEY, MIB, Row

PERIOD = 4093
POISON = -1
MOST_CALLS = 2000
FEW_ROUNDS = 3  # for calls that outlast a turn


def _call(collective: str, source: Any, result: Any, group: Any) -> Callable[[], object]:
    """PyTorch reduces and broadcasts in place, so there the source is the result."""
    calls = {
        "all_reduce": lambda: dist.all_reduce(result, group=group),
        "async all_reduce": lambda: dist.all_reduce(result, group=group, async_op=True).wait(),
        "broadcast": lambda: dist.broadcast(result, 0, group=group),
        "all_gather": lambda: dist.all_gather_into_tensor(result, source, group=group),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(result, source, group=group),
        "all_to_all": lambda: dist.all_to_all_single(result, source, group=group),
    }
    return calls[collective]


class Data:
    """A source, and the result that it must give. A buffer has a piece for each rank, and is whole numbers that
    depend on rank, piece, position and iteration, and whose sum is exact in bfloat16."""

    def __init__(self, rank: Rank, collective: str, dtype: torch.dtype, size: int, iteration: int) -> None:
        everyone, me = range(rank.size), rank.index
        count = max(1, size // dtype.itemsize // rank.size)
        draws = torch.Generator().manual_seed(iteration)
        pieces = torch.randint(max(2, 256 // rank.size), (rank.size, rank.size, PERIOD), generator=draws)
        source, result = {
            "all_reduce": (pieces[me], pieces.sum(0)),
            "broadcast": (pieces[me], pieces[0]),
            "all_gather": (pieces[me, :1], pieces[everyone, 0]),
            "reduce_scatter": (pieces[me], pieces.sum(0)[me : me + 1]),
            "all_to_all": (pieces[me], pieces[everyone, me]),
        }[collective.removeprefix("async ")]
        self.source, self.result = (_repeat(periods.to(rank.device, dtype), count) for periods in (source, result))


def _repeat(periods: Any, count: int) -> Any:
    whole, rest = divmod(count, PERIOD)
    pieces = periods.new_empty(len(periods), count)
    pieces[:, : whole * PERIOD].unflatten(1, (whole, PERIOD)).copy_(periods[:, None])
    pieces[:, whole * PERIOD :] = periods[:, :rest]
    return pieces.flatten()


def _equal(a: Any, b: Any) -> bool:
    """On the host NumPy compares several times faster than PyTorch."""
    a, b = a.view(torch.int16), b.view(torch.int16)
    return torch.equal(a, b) if a.is_cuda else np.array_equal(a.numpy(), b.numpy())


class Entry:
    """One contender's part in a cell."""

    def __init__(self, rank: Rank, contender: Contender, collective: str, data: Data, memory: Any) -> None:
        self._rank, self._contender = rank, contender
        self._result = memory[: data.result.nbytes].view(data.result.dtype)
        self._source = self._result
        if collective in ("all_gather", "reduce_scatter", "all_to_all"):
            self._source = memory[len(memory) // 2 :][: data.source.nbytes].view(data.source.dtype)
        self._call = _call(collective, self._source, self._result, contender.group)
        self.correct, self.calls = True, 1

    def check(self, data: Data) -> float:
        """Gives the seconds that the call took."""
        if self._source is not self._result:
            self._result.fill_(POISON)
        self._source.copy_(data.source)
        seconds = self._rank.time(self._contender, self._call, 1)
        self.correct &= _equal(self._result, data.result)
        return seconds

    def warm_up(self, data: Data, turn: float) -> None:
        """Finds how many calls fill a turn."""
        (seconds,) = self._rank.greatest([self.check(data)])
        if seconds < 4 * turn or self._result.is_cuda:
            (seconds,) = self._rank.greatest([self._rank.time(self._contender, self._call, 2, lead=True)])
        self.calls = max(1, min(MOST_CALLS, round(turn / seconds)))

    def take_turn(self) -> float:
        return self._rank.time(self._contender, self._call, self.calls, lead=self.calls > 1)


def _cells(
    rank: Rank, options: argparse.Namespace, collective: str, memory: dict[str, Any], sizes: list[int], suffix: str = ""
) -> Iterator[Row]:
    part = "cuda" if rank.device.type == "cuda" else "host"
    for type_name in options.types:
        for size in sizes:
            first, last = (Data(rank, collective, getattr(torch, type_name), size, iteration) for iteration in (0, 1))
            # At large sizes Gloo's threads have work for more than one core.
            contenders = [each for each in rank.contenders if each.name != ONE_CORE or size <= MIB]
            entries = {each.name: Entry(rank, each, collective, first, memory[each.name]) for each in contenders}
            for entry in entries.values():
                entry.warm_up(first, options.turn / 1000)
            rounds = options.rounds if any(entry.calls > 1 for entry in entries.values()) else FEW_ROUNDS
            seconds = rank.take_turns({name: entry.take_turn for name, entry in entries.items()}, rounds)
            for entry in entries.values():
                entry.check(last)
            correct = rank.all_agree({name: entry.correct for name, entry in entries.items()})
            yield Row(part, rank.size, f"{collective} {type_name}{suffix}", size, seconds, correct)


def _room(rank: Rank, sizes: list[int]) -> int:
    """Bytes for a source or a result."""
    return -(-max(*sizes, 4 * rank.size) // (2 * MIB)) * 2 * MIB


def on_host(collective: str, rank: Rank, options: argparse.Namespace) -> Iterator[Row]:
    sizes = options.sizes or HOST_SIZES
    memory = torch.zeros(2 * _room(rank, sizes), dtype=torch.uint8)
    return _cells(rank, options, collective, {each.name: memory for each in rank.contenders}, sizes)


def on_plain_cuda(rank: Rank, options: argparse.Namespace) -> Iterator[Row]:
    sizes = options.sizes or GPU_SIZES
    memory = torch.empty(_room(rank, sizes), dtype=torch.uint8, device=rank.device)
    for collective in ("all_reduce", "async all_reduce"):
        yield from _cells(rank, options, collective, {each.name: memory for each in rank.contenders}, sizes, " plain")


def on_pooled_cuda(rank: Rank, options: argparse.Namespace) -> Iterator[Row]:
    """Covey's pool against NCCL's symmetric windows."""
    import covey.torch

    sizes = options.sizes or GPU_SIZES
    from_pool = functools.partial(covey.torch.empty, dtype=torch.uint8, device=rank.device)
    room = _room(rank, sizes)
    memory = {
        each.name: from_pool(room) if each.name == COVEY else nccl.window(each.group, room) for each in rank.contenders
    }
    return _cells(rank, options, "all_reduce", memory, sizes, " pool")
