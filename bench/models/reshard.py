"""Resharding from the first four ranks to the last two, against an all-gather and then a broadcast."""

import argparse
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import covey.torch

from ..pytorch import nccl
from ..pytorch.rank import Contender, Rank
from .race import TYPE, Call, Draws, Entry, Result, Side, carve, race, sides
from .report import BY_COVEY, GATHER, WINDOWS, Row

SENDERS, RECEIVERS, ROOT = 4, 2, 0
SHAPES = {"cuda": ((8192, 4096), (16384, 8192)), "cpu": ((24, 10),)}
CUTS = {"rows": 0, "columns": 1}


def objection(ranks: int) -> str:
    return f"it needs {SENDERS}" if ranks < SENDERS else ""


class Cell:
    """The senders have the tensor by rows, and the receivers want it cut along `dimension`."""

    def __init__(self, rank: Rank, shape: tuple[int, int], dimension: int) -> None:
        self.rank, self.shape, self._dimension = rank, shape, dimension
        self.source = covey.Sharding(list(range(SENDERS)), [0])
        self.target = covey.Sharding(_receivers(rank), [dimension])
        self.sends, self.receives = rank.index < SENDERS, rank.index in _receivers(rank)
        self.held = (shape[0] // SENDERS, shape[1])
        self.wanted = tuple(extent // RECEIVERS if axis == dimension else extent for axis, extent in enumerate(shape))

    def part_of(self, whole: Any) -> Any:
        return whole.chunk(RECEIVERS, self._dimension)[_receivers(self.rank).index(self.rank.index)]

    def trial(self, x: Any, out: Any, draws: Draws, run: Call) -> list[Result]:
        whole = draws.normal(*self.shape).to(TYPE)
        if self.sends:
            x.copy_(whole.chunk(SENDERS)[self.rank.index])
        out.fill_(torch.nan)
        run()
        return [Result("out", out, self.part_of(whole))] if self.receives else []


def _receivers(rank: Rank) -> list[int]:
    return list(range(rank.size - RECEIVERS, rank.size))


class Relay(NamedTuple):
    """A library's groups for the two steps, which are None on the ranks outside them, and room for the whole tensor."""

    name: str
    contender: Contender
    gathering: Any
    broadcasting: Any
    memory: Any


def _groups(rank: Rank, whole: Any, new_group: Callable[[list[int]], Any]) -> tuple[Any, Any]:
    gathering = whole if rank.size == SENDERS else new_group(list(range(SENDERS)))
    rank.meet()
    return gathering, new_group([ROOT, *_receivers(rank)])


def _peer_relays(rank: Rank, peers: list[Side], size: int) -> Iterator[Relay]:
    groups: dict[Any, tuple[Any, Any]] = {}
    for side in peers:
        whole, memory = side.contender.group, side.memory(rank, size)
        if whole not in groups:
            groups[whole] = _groups(rank, whole, functools.partial(rank.new_peer_group, blocks=side.contender.blocks))
        for group in groups[whole] if side.has_windows and rank.device.type == "cuda" else ():
            if group is not None and group is not whole:
                nccl.register(group, memory)
        yield Relay(side.name, side.contender, *groups[whole], memory)


def _covey_relays(rank: Rank, own: Contender, size: int) -> Iterator[Relay]:
    rank.make_way_for(own)
    groups = _groups(rank, own.group, rank.new_covey_group)
    for suffix, empty in (("", torch.empty), (WINDOWS, covey.torch.empty)):
        yield Relay(BY_COVEY + suffix, own, *groups, empty(size, dtype=torch.uint8, device=rank.device))


def _relay_entries(cell: Cell, relay: Relay) -> list[Entry]:
    """A sender's shard already lies in its place in the whole, so nothing is copied in."""
    rank = cell.rank
    (whole,) = carve(relay.memory, cell.shape)
    x, out = whole.chunk(SENDERS)[rank.index % SENDERS], whole.new_empty(cell.wanted)

    def step(broadcasts: bool) -> None:
        if cell.sends:
            dist.all_gather_into_tensor(whole, x, group=relay.gathering)
        if broadcasts and relay.broadcasting is not None:
            dist.broadcast(whole, ROOT, group=relay.broadcasting)
        if cell.receives:
            out.copy_(cell.part_of(whole))

    trial = functools.partial(cell.trial, x, out)
    entries = [Entry(relay.name, relay.contender, functools.partial(step, True), trial)]
    if rank.size == SENDERS:  # the receivers take part in the all-gather, so they could do with that alone
        entries.append(Entry(GATHER + relay.name, relay.contender, functools.partial(step, False), trial))
    return entries


def _covey_entry(cell: Cell, side: Side, memory: Any) -> Entry:
    x, out = carve(memory, cell.held, cell.wanted)
    reshard = side.comm(cell.rank).reshard
    step = functools.partial(reshard, x, cell.source, cell.target, shape=cell.shape, out=out if cell.receives else None)
    return Entry(side.name, side.contender, step, functools.partial(cell.trial, x, out))


def measure(tunes: bool, rank: Rank, options: argparse.Namespace) -> Iterator[Row]:
    shapes = SHAPES[rank.device.type]
    room = max(map(math.prod, shapes)) * TYPE.itemsize
    contending = sides(rank, options, tunes)
    places = [(side, side.memory(rank, room)) for side in contending if side.is_covey]
    relays = list(_peer_relays(rank, [side for side in contending if not side.is_covey], room))
    if not tunes:
        relays += _covey_relays(rank, places[0][0].contender, room)
    for shape, (cut, dimension) in itertools.product(shapes, CUTS.items()):
        cell = Cell(rank, shape, dimension)
        entries = [entry for relay in relays for entry in _relay_entries(cell, relay)]
        entries += [_covey_entry(cell, side, memory) for side, memory in places]
        size = math.prod(shape) * TYPE.itemsize
        yield race(rank, options, Row("reshard", rank.size, f"rows to {cut}", size, tunes=tunes), entries)
