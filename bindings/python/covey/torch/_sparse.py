"""All-reduce of sparse tensors: every rank gathers all the entries, and sums them in rank order."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from covey._communicator import Communicator
from covey._errors import MismatchError
from covey.torch._channels import Channel, Options
from covey.torch._job import Job
from covey.torch._work import Work

_MOST_AXES = 14


def _gather(channel: Channel, options: Options, rows: Tensor, counts: list[int]) -> Tensor:
    job = Job()
    whole = rows.new_empty((sum(counts), *rows.shape[1:]))
    row = whole[:1].numel()
    rest = {"out": job.write(whole), "counts": [count * row for count in counts]}
    job.steps.append((Communicator.all_gather, (job.read(rows),), rest))
    channel.run(job, options, False)
    return whole


def all_reduce(channel: Channel, options: Options, tensor: Tensor, op: Any) -> Work:
    """It blocks, since the sizes must be known first."""
    if op.op != ReduceOp.SUM:
        raise ValueError(f"sparse tensors can only be summed, and the op is {op.op}")
    if tensor.dim() > _MOST_AXES:
        raise ValueError(f"a sparse tensor may have {_MOST_AXES} axes, and this one has {tensor.dim()}")
    mine, roster = tensor.detach().coalesce(), channel.roster
    facts = [mine._nnz(), mine.sparse_dim(), *mine.shape] + [-1] * (_MOST_AXES - mine.dim())
    with channel.lock:
        everyone = _gather(channel, options, torch.tensor([facts], device=mine.device), [1] * roster.size).tolist()
        odd = [rank for rank, theirs in enumerate(everyone) if theirs[1:] != everyone[0][1:]]
        if odd:
            first, other = ([extent for extent in everyone[rank][2:] if extent >= 0] for rank in (0, odd[0]))
            text = (
                f"a sparse all_reduce disagrees: rank 0 passed shape {first} with {everyone[0][1]} sparse axes, rank "
                f"{odd[0]} passed shape {other} with {everyone[odd[0]][1]}"
            )
            raise roster.translate(MismatchError(text, odd))
        counts = [theirs[0] for theirs in everyone]
        indices = _gather(channel, options, mine.indices().t(), counts).t()
        values = _gather(channel, options, mine.values(), counts)
    layout = {"dtype": mine.dtype, "layout": mine.layout, "device": mine.device}
    axes = mine.sparse_dim(), mine.dense_dim(), mine.shape
    # Unlike torch.sparse_coo_tensor, this does not warn that the indices go unchecked.
    entries = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(*axes, indices.contiguous(), values, **layout)
    with torch.no_grad():
        tensor.copy_(entries.coalesce())
    return Work([tensor])
