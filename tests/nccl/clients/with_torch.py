"""Usage: with_torch.py BACKEND. Collectives and messages, then DDP and FSDP2, which must follow one process."""

import os
import sys
import types
from datetime import timedelta

import torch
import torch.distributed as dist
from client import RANK, SIZE, numbered, report, stacked

backend = sys.argv[1]
device = torch.device("cuda", RANK % torch.cuda.device_count()) if backend == "nccl" else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group(
    backend,
    init_method=f"file://{os.path.abspath('store')}",  # a TCP store would listen on every interface
    rank=RANK,
    world_size=SIZE,
    timeout=timedelta(seconds=80),
    device_id=device if device.type == "cuda" else None,  # with which new_group splits
)


def mine(step, count):
    return torch.from_numpy(numbered(RANK, step, count)).to(device)


def expect(tensor, array):
    assert torch.equal(tensor.cpu(), torch.from_numpy(array))


after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
for step, (group, count) in enumerate([(None, 64 * SIZE), (dist.new_group(list(range(SIZE))), 500_000 * SIZE)]):
    everyone, total, received = stacked(step, count), mine(step, count), torch.zeros(count, device=device)
    dist.all_reduce(total, group=group)
    expect(total, everyone.sum(0))
    dist.all_to_all_single(received, mine(step, count), group=group)
    expect(received, everyone.reshape(SIZE, SIZE, -1)[:, RANK].flatten())
    ring = [dist.P2POp(dist.isend, mine(step, count), after, group), dist.P2POp(dist.irecv, received, before, group)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    expect(received, everyone[before])
dist.barrier()
assert "covey" not in sys.modules

import toy_training as toy  # noqa: E402 - it imports covey, without which the calls above had to find NVRTC

me = types.SimpleNamespace(rank=RANK, size=SIZE, device=device)
for form in "ddp", "fsdp":
    model = toy.spread(me, form)
    toy.train(me, model, range(3))
    toy.assert_trained(me, model, 3)
dist.barrier()
dist.destroy_process_group()
report()
