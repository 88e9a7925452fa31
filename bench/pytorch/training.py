"""Times a training step with DDP and FSDP2. Each contender trains its own copy of one model on the same data."""

import argparse
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.nn.parallel import DistributedDataParallel

import covey.torch
from covey.bench.plan import BUDGET_BLOCKS
from covey.torch._blocks import most_waiting

from . import gpt2
from .rank import ONE_CORE, Contender, Rank
from .report import COVEY, POOL, SILENT, Row, is_peer

WARM_UP_STEPS = 3  # which leave the weights as they are; DDP makes its lasting buckets in the second
DDP_WARM_UP_STEPS = 11  # on a GPU, where DDP times its first ten steps, and makes the host wait for each
LEARNING_RATE = 1e-4
STEPS_A_TURN = 3
GRADIENT_TOLERANCE = 0.03  # of a gradient's norm; bfloat16 kernels differ from run to run
LOSS_TOLERANCE = 0.01


class _KeepOwnPiece(DefaultReduceScatter):
    """The fake group leaves its output as it is, and a GPU multiplies garbage at another speed."""

    def __call__(self, output_tensor: Any, input_tensor: Any, group: Any, op: Any, async_op: bool = False) -> None:
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])


def _shard(model: gpt2.Decoder, contender: Contender, device: torch.device) -> gpt2.Decoder:
    mesh = DeviceMesh.from_group(contender.group, device.type, mesh_dim_names=(contender.name,))
    precision = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, torch.float32)
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision)
        if contender.name == SILENT:
            module.set_custom_reduce_scatter(_KeepOwnPiece())
    return model


def _warm_up_steps(method: str, device: torch.device) -> int:
    return DDP_WARM_UP_STEPS if method == "DDP" and device.type == "cuda" else WARM_UP_STEPS


class Trainer:
    def __init__(self, rank: Rank, contender: Contender, method: str, shape: gpt2.Shape, batches: Any) -> None:
        rank.make_way_for(contender)
        torch.manual_seed(0)
        with rank.device:
            model = gpt2.Decoder(shape)
        if method == "FSDP2":
            self._model = _shard(model, contender, rank.device)
        else:
            self._model = DistributedDataParallel(model, process_group=contender.group, gradient_as_bucket_view=True)
            if contender.name == SILENT:
                self._model.register_comm_hook(None, noop_hook)
        if contender.name == POOL:
            covey.torch.zero_copy(self._model)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=0, fused=True)
        self._device, self._batches = rank.device, iter(batches)
        self._autocast = method == "DDP" and rank.device.type == "cuda"
        self._warm_up = _warm_up_steps(method, rank.device)
        self.losses: list[Any] = []

    def step(self) -> None:
        if len(self.losses) == self._warm_up:
            self._optimizer.param_groups[0]["lr"] = LEARNING_RATE
        self._optimizer.zero_grad()
        with torch.autocast(self._device.type, torch.bfloat16, self._autocast):
            loss = self._model(next(self._batches))
        loss.backward()
        self._optimizer.step()
        self.losses.append(loss.detach())

    def gradients(self) -> list[Any]:
        """This rank's part of them."""
        gradients = [parameter.grad for parameter in self._model.parameters()]
        return [each.to_local() if hasattr(each, "to_local") else each for each in gradients]


def _are_close(gradients: list[Any], reference: list[Any]) -> bool:
    pairs = zip(gradients, reference, strict=True)
    return bool(torch.stack([(a - b).norm() <= GRADIENT_TOLERANCE * b.norm() for a, b in pairs]).all())


def _race(method: str, rank: Rank, options: argparse.Namespace) -> Row:
    shape = gpt2.SHAPES[options.model]
    sequences = max(
        1, options.sequences // (rank.machine.sharers(rank.size) if rank.device.type == "cuda" else rank.size)
    )
    warm_up = _warm_up_steps(method, rank.device)
    steps = warm_up + options.rounds * STEPS_A_TURN
    # Low numbers are the likelier, so that there is something to learn.
    draws = torch.rand(steps, sequences, shape.context + 1, generator=torch.Generator().manual_seed(rank.index))
    batches = (shape.vocabulary**draws - 1).long().to(rank.device)
    contenders = [each for each in rank.contenders if each.name != ONE_CORE]
    if rank.device.type == "cuda":
        waiting = rank.machine.sharers(rank.size) - 1
        most = most_waiting(torch.cuda.get_device_properties(rank.device).multi_processor_count)
        contenders = [each for each in contenders if each.blocks <= BUDGET_BLOCKS or waiting * each.blocks <= most]
        if not any(is_peer(each.name) for each in contenders):
            raise RuntimeError("the only setting of NCCL's that can train here has failed")
    own = next(each for each in contenders if each.name == COVEY)
    contenders += [Contender(POOL, own.group, own.cores), Contender(SILENT, dist.new_group(backend="fake"), own.cores)]
    for blocks in options.blocks:
        contenders.append(Contender(f"{COVEY}, {blocks} blocks", rank.new_covey_group(max_blocks=blocks), own.cores))
    trainers = {each.name: Trainer(rank, each, method, shape, batches) for each in contenders}
    for each in contenders:
        rank.time(each, trainers[each.name].step, warm_up)
    reference = trainers[contenders[0].name]
    correct = {name: _are_close(trainer.gradients(), reference.gradients()) for name, trainer in trainers.items()}
    turns = {
        each.name: functools.partial(rank.time, each, trainers[each.name].step, STEPS_A_TURN) for each in contenders
    }
    seconds = rank.take_turns(turns, options.rounds)
    for name, trainer in trainers.items():
        correct[name] &= torch.allclose(torch.stack(trainer.losses), torch.stack(reference.losses), LOSS_TOLERANCE)
    name = f"{method} {options.model} {rank.device.type}"
    return Row("train", rank.size, name, 0, seconds, rank.all_agree(correct))


def measure(method: str, rank: Rank, options: argparse.Namespace) -> Iterator[Row]:
    yield _race(method, rank, options)
    gc.collect()
    covey.torch.empty_cache()
