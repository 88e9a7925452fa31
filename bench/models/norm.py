"""All-reduce, residual and RMSNorm, against the peer's all-reduce and then one kernel. Both run in graphs."""

import argparse
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..pytorch import nccl
from ..pytorch.rank import Rank
from . import kernels
from .race import TYPE, Call, Draws, Entry, Result, Side, carve, race, repeated, sides
from .report import Row

TOKENS = {"cuda": (1, 4, 16, 64, 256), "cpu": (1, 3)}
HIDDEN = {"cuda": (4096, 8192), "cpu": (256,)}
STEPS = {"cuda": 50, "cpu": 2}  # in a graph
EPS = 1e-6
TOLERANCE = 2**-7  # twice the error of rounding to bfloat16


def objection(ranks: int) -> str:
    return "their sums would not be exact in bfloat16" if ranks > 256 else ""


def _normalize(residual: Any, weight: Any) -> Any:
    wide = residual.float()
    return wide * weight.float() * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()


def _peer(group: Any, x: Any, residual: Any, weight: Any, out: Any) -> Call:
    def on_host() -> None:
        dist.all_reduce(out.copy_(x), group=group)
        out.copy_(_normalize(residual.add_(out), weight))

    if not x.is_cuda:
        return on_host
    all_reduce = nccl.bind_sum(group, x, out)

    def on_gpu() -> None:
        all_reduce()
        kernels.add_and_norm(out, residual, weight, EPS)

    return on_gpu


def _entry(rank: Rank, side: Side, memory: Any, tokens: int, hidden: int) -> Entry:
    x, out = carve(memory, (tokens, hidden), (tokens, hidden))
    residual, weight = x.new_zeros(x.shape), x.new_zeros(hidden)
    steps = STEPS[rank.device.type]
    if side.is_covey:
        step: Call = functools.partial(side.comm(rank).all_reduce_rms_norm, x, residual, weight, eps=EPS, out=out)
    else:
        step = _peer(side.contender.group, x, residual, weight, out)

    def trial(draws: Draws, run: Call) -> list[Result]:
        """The residual gains the sum at each step of a graph, so it shows all of them."""
        most = min(8, 256 // rank.size)
        inputs = draws.whole(-most, most, rank.size, tokens, hidden)
        total, expected = inputs.sum(0), (draws.normal(tokens, hidden) * 100).to(TYPE)
        x.copy_(inputs[rank.index])
        residual.copy_(expected)
        weight.copy_(draws.normal(hidden))
        out.fill_(torch.nan)
        run()
        for _ in range(steps):
            expected += total
        return [Result("residual", residual, expected), Result("out", out, _normalize(expected, weight), TOLERANCE)]

    return Entry(side.name, side.contender, repeated(rank, side.contender, step, steps), trial, steps)


def measure(tunes: bool, rank: Rank, options: argparse.Namespace) -> Iterator[Row]:
    counts, widths = TOKENS[rank.device.type], HIDDEN[rank.device.type]
    room = 2 * max(counts) * max(widths) * TYPE.itemsize
    places = [(side, side.memory(rank, room)) for side in sides(rank, options, tunes)]
    for tokens, hidden in itertools.product(counts, widths):
        row = Row("norm", rank.size, f"hidden {hidden}", tokens * hidden * TYPE.itemsize, tokens=tokens, tunes=tunes)
        yield race(rank, options, row, [_entry(rank, side, memory, tokens, hidden) for side, memory in places])
