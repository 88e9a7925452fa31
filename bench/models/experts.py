"""Dispatch and combine, against PyTorch's permutations and all_to_all_single, and against the copy limit."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

import covey

from ..pytorch.rank import Contender, Rank
from .race import TYPE, Call, Draws, Entry, Result, Side, carve, race, sides
from .report import COMBINE, DISPATCH, LIMIT, ROUTED_LIMIT, Row

EXPERTS, TOP_K = 256, 8
TOKENS = {"cuda": (128, 4096), "cpu": (5, 32)}  # of each rank
HIDDEN = {"cuda": 7168, "cpu": 64}


def objection(ranks: int) -> str:
    return f"they cannot share {EXPERTS} experts evenly" if EXPERTS % ranks else ""


class Layer:
    """A rank's tensors, which all contenders use. The experts read `grouped`, and have written `computed`."""

    def __init__(self, rank: Rank, tokens: int) -> None:
        self.rank, self.tokens, self.hidden = rank, tokens, HIDDEN[rank.device.type]
        self.local = local = EXPERTS // rank.size
        scores = torch.rand(rank.size, tokens, EXPERTS, generator=torch.Generator().manual_seed(tokens))
        chosen = scores.topk(TOP_K).indices
        ids = chosen.flatten().to(torch.uint8).numpy()
        order = torch.from_numpy(ids.argsort(kind="stable"))
        counts = chosen.flatten().bincount(minlength=EXPERTS).view(rank.size, local)
        own = order.split(counts.sum(1).tolist())[rank.index]
        factors = torch.tensor([1, -2, 2, -1, -1, 1, 2], dtype=TYPE)[chosen % 7]  # what each expert multiplies by

        self.experts = chosen[rank.index].to(rank.device)
        self.received, self.capacity = len(own), int(counts.sum(1).max())
        self._sources, self._counts = (own // TOP_K).to(rank.device), counts[rank.index].to(rank.device)
        self._row_factors = factors.flatten()[own, None].to(rank.device)
        self._choice_factors = factors[rank.index].to(rank.device)

        new = functools.partial(torch.zeros, dtype=TYPE, device=rank.device)
        self.x, self.y = new(tokens, self.hidden), new(tokens, self.hidden)
        self.grouped, self.computed = new(self.capacity, self.hidden), new(self.capacity, self.hidden)
        self.weights, self.counts = new(tokens, TOP_K, dtype=torch.float32), new(local, dtype=torch.int32)

    def trial(self, draws: Draws, run: Call, dispatches: bool = True, combines: bool = True) -> list[Result]:
        """Every partial sum is exact in bfloat16."""
        inputs = draws.whole(-4, 4, self.rank.size, self.tokens, self.hidden)
        self.x.copy_(inputs[self.rank.index])
        self.weights.copy_(draws.whole(1, 4, self.rank.size, self.tokens, TOP_K)[self.rank.index] / 16)
        rows = inputs.flatten(0, 1).index_select(0, self._sources)
        torch.mul(rows, self._row_factors, out=self.computed[: self.received])
        for output in (self.grouped, self.y):
            output.fill_(torch.nan)
        self.counts.fill_(-1)
        run()
        sent = [Result("the rows", self.grouped[: self.received], rows), Result("counts", self.counts, self._counts)]
        gain = (self.weights * self._choice_factors).sum(1, keepdim=True).to(TYPE)
        return sent * dispatches + [Result("the sums", self.y, self.x * gain)] * combines


def _inverse(permutation: Any, places: Any) -> Any:
    return torch.empty_like(permutation).scatter_(0, permutation, places[: len(permutation)])


def _peer(side: Side, layer: Layer, memory: Any) -> Entry:
    """It waits for the host once, allocates no rows to send, and passes over the rows once for each permutation."""
    group, size, device = side.contender.group, layer.rank.size, layer.rank.device
    sent, received = carve(memory, (layer.tokens * TOP_K, layer.hidden), (layer.received, layer.hidden))
    grouped, computed = layer.grouped[: layer.received], layer.computed[: layer.received]
    places = torch.arange(max(len(sent), len(received)), device=device)
    ones = torch.ones(len(sent), dtype=torch.int64, device=device)
    labels = torch.arange(layer.local, dtype=torch.uint8, device=device).repeat(size)

    def step() -> None:
        ids = layer.experts.flatten()
        counts = ids.new_zeros(2, EXPERTS)
        dist.all_to_all_single(counts[1], counts[0].scatter_add_(0, ids, ones), group=group)
        order = ids.to(torch.uint8).argsort(stable=True)
        torch.index_select(layer.x, 0, order // TOP_K, out=sent)
        outgoing, incoming = counts.view(2, size, layer.local).sum(2).tolist()
        dist.all_to_all_single(received, sent, incoming, outgoing, group=group)
        by_expert = labels.repeat_interleave(counts[1], output_size=sum(incoming)).argsort(stable=True)
        torch.index_select(received, 0, by_expert, out=grouped)
        layer.counts.copy_(counts[1].view(size, layer.local).sum(0))

        torch.index_select(computed, 0, _inverse(by_expert, places), out=received)
        dist.all_to_all_single(sent, received, outgoing, incoming, group=group)
        choices = _inverse(order, places).view(layer.tokens, TOP_K)
        layer.y = functional.embedding_bag(choices, sent, mode="sum", per_sample_weights=layer.weights.to(TYPE))

    return Entry(side.name, side.contender, step, layer.trial)


def _covey(side: Side, layer: Layer, apart: bool) -> list[Entry]:
    comm, rank = side.comm(layer.rank), layer.rank
    rows = torch.empty(rank.size, layer.tokens, TOP_K, dtype=torch.int32, device=rank.device)

    def dispatch() -> Any:
        return comm.dispatch(layer.x, layer.experts, EXPERTS, out=layer.grouped, counts=layer.counts, rows=rows).routing

    def combine(routing: Any) -> None:
        comm.combine(layer.computed, routing, layer.weights, out=layer.y)

    entries = [Entry(side.name, side.contender, lambda: combine(dispatch()), layer.trial)]
    if apart:
        routing = covey.Routing(layer.experts, rows, EXPERTS)  # which the first entry fills
        sending, returning = (functools.partial(layer.trial, **{half: False}) for half in ("combines", "dispatches"))
        entries.append(Entry(side.name + DISPATCH, side.contender, dispatch, sending))
        entries.append(Entry(side.name + COMBINE, side.contender, lambda: combine(routing), returning))
    return entries


def _limits(layer: Layer) -> list[Entry]:
    """The first copies as much as the two calls must read and write, and the second what two all-to-alls would. One
    rank copies for all on its GPU, so that no copy waits for another."""
    rank, rows = layer.rank, layer.tokens * TOP_K
    routed = layer.grouped[:rows], layer.computed[:rows]
    times = (rank.machine.sharers(rank.size) if rank.device.type == "cuda" else 1) * (rank.index == 0)

    def copy(*pairs: tuple[Any, Any]) -> None:
        for target, source in pairs * times:
            target.copy_(source)

    copies = {LIMIT: (routed, (layer.y, layer.x)), ROUTED_LIMIT: (routed, routed)}
    return [
        Entry(name, Contender(name, None), functools.partial(copy, *pairs), lambda *_: [])
        for name, pairs in copies.items()
    ]


def measure(tunes: bool, rank: Rank, options: argparse.Namespace) -> Iterator[Row]:
    # Dispatch and combine make no use of windows.
    contending = [side for side in sides(rank, options, tunes) if not (side.is_covey and side.has_windows)]
    for tokens in TOKENS[rank.device.type]:
        layer = Layer(rank, tokens)
        room = (tokens * TOP_K + layer.capacity) * layer.hidden * TYPE.itemsize
        plain = torch.empty(0 if tunes else room, dtype=torch.uint8, device=rank.device)
        entries = []
        for side in contending:
            if side.is_covey:
                entries += _covey(side, layer, options.apart)
            else:
                entries.append(_peer(side, layer, side.memory(rank, room) if side.has_windows else plain))
        row = Row("experts", rank.size, f"hidden {layer.hidden}", layer.x.nbytes, tokens=tokens, tunes=tunes)
        yield race(rank, options, row, entries if tunes else entries + _limits(layer))
