"""FSDP2's unshard of one transformer block: in place on Covey, against stock FSDP2 on the peer."""

import argparse
import gc
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo  # or fully_shard imports it in every rank
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import covey.torch

from ..pytorch import gpt2
from ..pytorch.rank import Rank
from .race import TYPE, Call, Draws, Entry, Result, Side, race, sides
from .report import STOCK, Row

WIDTHS = {"cuda": (1024, 4096), "cpu": (32,)}
SHARD_TYPES = ("float32", "bfloat16")


def objection(ranks: int) -> str:
    return "there is nothing to gather" if ranks < 2 else ""


def _new_block(width: int, dtype: Any) -> Any:
    with torch.device("meta"):
        return gpt2.Block(gpt2.Shape(layers=1, width=width, heads=1, vocabulary=0, context=0)).to(dtype)


def _entry(rank: Rank, side: Side, width: int, dtype: Any, is_stock: bool) -> Entry:
    rank.make_way_for(side.contender)
    block = _new_block(width, dtype).to_empty(device=rank.device)
    mesh = DeviceMesh.from_group(side.contender.group, rank.device.type, mesh_dim_names=(side.name,))
    fully_shard(block, mesh=mesh, mp_policy=MixedPrecisionPolicy(TYPE))
    if not is_stock:
        covey.torch.fsdp_in_place(block)

    def step() -> None:
        block.reshard()  # which only frees memory
        block.unshard()

    @torch.no_grad()
    def trial(draws: Draws, run: Call) -> list[Result]:
        block.reshard()
        expected = {}
        for name, parameter in block.named_parameters():
            whole, shard = draws.normal(*parameter.shape).to(dtype), parameter.to_local()
            shard.copy_(whole[rank.index * -(-len(whole) // rank.size) :][: len(shard)])
            expected[name] = whole.to(TYPE)
        run()
        return [Result(name, parameter, expected[name]) for name, parameter in block.named_parameters()]

    return Entry(side.name + STOCK * (is_stock and side.is_covey), side.contender, step, trial)


def measure(tunes: bool, rank: Rank, options: argparse.Namespace) -> Iterator[Row]:
    contending = sides(rank, options, tunes, windows=False)
    for width, name in itertools.product(WIDTHS[rank.device.type], SHARD_TYPES):
        dtype = getattr(torch, name)
        entries = [_entry(rank, side, width, dtype, is_stock=not side.is_covey) for side in contending]
        if not tunes:
            entries.append(_entry(rank, contending[-1], width, dtype, is_stock=True))
        size = sum(parameter.nbytes for parameter in _new_block(width, TYPE).parameters())
        yield race(
            rank, options, Row("unshard", rank.size, f"width {width}, {name} shards", size, tunes=tunes), entries
        )
        del entries
        gc.collect()  # FSDP2's modules are in cycles
