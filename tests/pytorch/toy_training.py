"""A small model, the ways to spread it over ranks, and what one process computes with it. Only ranks import this."""

import contextlib
import json
import re
import tempfile
from pathlib import Path

import torch
import torch._dynamo  # optimizers load it on first use, which would cost each rank two seconds
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import covey
from covey import _driver
from covey.torch import _segments

ROWS = 12  # of a batch
LARGE = {"cpu": 64 << 10, "cuda": 3 << 20}  # from these bytes on, a call of two ranks stages plain buffers
WIDTHS = {"cpu": 48, "cuda": 384}  # so that a block's parameters are large


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


def make_model(me, blocks=2, widening=4, seed=0):
    torch.manual_seed(seed)
    width = WIDTHS[me.device.type]
    return nn.Sequential(*(Block(width, widening * width) for _ in range(blocks))).to(me.device)


def make_batch(me, step):
    x = torch.randn(ROWS, WIDTHS[me.device.type], generator=torch.Generator().manual_seed(step))
    return x.to(me.device), x.roll(1, 1).to(me.device)


def make_optimizer(model):
    """Unlike Adam, it shows a gradient of the wrong scale."""
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5, foreach=False)


def make_mesh(me, *shape):
    names = ("outer", "inner") if len(shape) == 2 else None
    return init_device_mesh(me.device.type, shape or (me.size,), mesh_dim_names=names)


def replicate(model, **options):
    return DistributedDataParallel(model, **options)


def shard(model, mesh, **options):
    for block in model:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def split(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def spread(me, form, model=None, **options):
    model = make_model(me) if model is None else model
    return replicate(model, **options) if form == "ddp" else shard(model, make_mesh(me), **options)


def train(me, model, steps, part=None, optimizer=None):
    """`part` is which piece of each batch this rank takes, and of how many: by default its rank and the size."""
    index, count = part or (me.rank, me.size)
    optimizer = optimizer or make_optimizer(model)
    for step in steps:
        x, y = (each.chunk(count)[index] for each in make_batch(me, step))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return optimizer


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_parameters(model, expected):
    for actual, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(whole(actual.detach()), whole(wanted.detach()), rtol=0, atol=2e-6)


def assert_trained(me, model, steps):
    """Its parameters are those that one process reaches in these steps."""
    alone = make_model(me)
    train(me, alone, range(steps), (0, 1))
    assert_same_parameters(model, alone)


def await_mappings():
    """Until the peers have mapped every segment that a call has been handed, which calls on a GPU do not wait for."""
    dist.barrier()
    for sharing in list(_segments._table.sharings):
        with contextlib.suppress(covey.StateError):  # its group is gone
            sharing.settle(30)
    dist.barrier()  # a rank whose GPU waits in its next call maps nothing


@contextlib.contextmanager
def large_calls(me):
    """Gives a set, which afterwards holds the name of each large collective in the trace, and whether it was direct."""
    await_mappings()
    found = set()
    with tempfile.TemporaryDirectory() as folder:
        covey.trace_start(folder)
        try:
            yield found
        finally:
            dropped = covey.trace_stop()
        lines = [json.loads(line) for path in Path(folder).iterdir() for line in path.read_text().splitlines()]
    assert not dropped
    shapes = {line["shape"]: line for line in lines if line["kind"] == "shape"}
    for shape in (shapes[line["shape"]] for line in lines if line["kind"] == "call"):
        if shape["bytes"] >= LARGE[me.device.type]:
            found.add((shape["name"], shape["algorithm"] in ("direct", "host_direct")))


def pooled(values):
    return covey.torch.empty(values.shape, dtype=values.dtype, device=values.device).copy_(values)


def is_mapped(address, device):
    if device.type == "cpu":
        spans = re.findall(r"^(\w+)-(\w+) .*covey-memory", Path("/proc/self/maps").read_text(), re.MULTILINE)
        return any(int(start, 16) <= address < int(end, 16) for start, end in spans)
    try:
        return _driver.device_of(address) == device.index
    except ValueError:
        return False


def numbered(me, rank, step=0, count=None):
    """A large tensor whose values depend on the rank, the position and the step, and add up exactly."""
    count = count or LARGE[me.device.type] // 2
    return ((torch.arange(count, device=me.device) * (rank + 1) + step) % 1021).float()


def summed(me, step=0, count=None):
    return sum(numbered(me, rank, step, count) for rank in range(me.size))
