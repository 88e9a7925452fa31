"""Each of PyTorch's calls as the steps of a job. They check their arguments, and send nothing.

Which of Covey's calls serves must depend only on what all ranks know, never on how one rank's tensors lie in memory.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from covey._communicator import Communicator
from covey.torch._failures import Roster
from covey.torch._job import NATIVE_TYPES, Job

Tensors = Sequence[Tensor]

_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "product", "MIN": "min", "MAX": "max"}
_NAMES |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
# A ReduceOp's hash is its kind's number, and is quicker to get than that.
OPS = {hash(ReduceOp(getattr(ReduceOp, theirs))): ours for theirs, ours in _NAMES.items()}
_PREMUL_SUM = ReduceOp.RedOpType.PREMUL_SUM


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"a rank passes one tensor to this call, not {len(items)}; use its coalesced form")
    return items[0]


def _pairs(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[tuple[Any, Any]]:
    if len(outputs) != len(inputs):
        raise ValueError(f"a coalesced call needs an output for each input, but has {len(outputs)} for {len(inputs)}")
    return list(zip(outputs, inputs, strict=True))


def _one_each(tensors: Tensors, roster: Roster) -> Tensors:
    if len(tensors) != roster.size:
        raise ValueError(f"the list needs a tensor for each of the {roster.size} ranks, but has {len(tensors)}")
    return tensors


def _require_like(tensor: Tensor, listed: Tensors) -> None:
    for other in listed:
        if other.numel() != tensor.numel():
            raise ValueError(f"a tensor in the list has {other.numel()} elements, but must have {tensor.numel()}")


def _require_whole(whole: Tensor, piece: Tensor, roster: Roster, names: tuple[str, str]) -> None:
    if whole.dtype != piece.dtype:
        raise TypeError(f"the {names[0]} is {whole.dtype}, but the {names[1]} is {piece.dtype}")
    if whole.numel() != piece.numel() * roster.size:
        raise ValueError(
            f"the {names[0]} has {whole.numel()} elements, but must have {roster.size} times the {names[1]}'s "
            f"{piece.numel()}"
        )


def _if_uneven(counts: list[int]) -> list[int] | None:
    return None if len(set(counts)) == 1 else counts


def _reduction(job: Job, op: Any, tensor: Tensor) -> dict[str, Any]:
    if tensor.dtype not in NATIVE_TYPES:
        raise TypeError(f"Covey moves {tensor.dtype}, but cannot reduce it; convert it to a wider type")
    name = OPS.get(hash(op))
    if name is not None:
        return {"op": name}
    if op.op != _PREMUL_SUM:
        raise ValueError(f"{op.op} is no reduction")
    factor = op.__getstate__()[1]
    if isinstance(factor, Tensor):
        factor = job.read(factor.to(job.device, tensor.dtype))
    return {"op": "premul_sum", "scalar": factor}


def all_reduce(job: Job, roster: Roster, tensors: Tensors, options: Any) -> None:
    tensor = only(tensors)
    job.steps.append((Communicator.all_reduce, (job.write(tensor, True),), _reduction(job, options.reduceOp, tensor)))


def all_reduce_coalesced(job: Job, roster: Roster, tensors: Tensors, options: Any) -> None:
    for tensor in tensors:
        all_reduce(job, roster, [tensor], options)


def reduce(job: Job, roster: Roster, tensors: Tensors, options: Any) -> None:
    tensor, root = only(tensors), options.rootRank
    flat = job.write(tensor, True) if root == roster.rank else job.read(tensor)
    job.results = [tensor]
    job.steps.append((Communicator.reduce, (flat,), {"root": root, **_reduction(job, options.reduceOp, tensor)}))


def broadcast(job: Job, roster: Roster, tensors: Tensors, options: Any) -> None:
    tensor, root = only(tensors), options.rootRank
    flat = job.read(tensor) if root == roster.rank else job.write(tensor)
    job.results = [tensor]
    job.steps.append((Communicator.broadcast, (flat, root), {}))


def all_gather(job: Job, roster: Roster, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> None:
    listed, tensor = _one_each(only(outputs), roster), only(inputs)
    _require_like(tensor, [listed[roster.rank]])
    source = job.read(tensor)
    whole, counts = job.write_joined(listed, tensor)
    job.steps.append((Communicator.all_gather, (source,), {"out": whole, "counts": _if_uneven(counts)}))


def all_gather_coalesced(job: Job, roster: Roster, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> None:
    """Here the outer list has an entry for each rank."""
    for of_rank in _one_each(outputs, roster):
        _pairs(of_rank, inputs)
    for index, tensor in enumerate(inputs):
        all_gather(job, roster, [[of_rank[index] for of_rank in outputs]], [tensor], options)


def all_gather_single(job: Job, roster: Roster, output: Tensor, tensor: Tensor, options: Any) -> None:
    source, target = job.read(tensor), job.write(output)
    _require_whole(output, tensor, roster, ("output", "input"))
    source = job.apart(source, target, roster.rank * source.nbytes)
    job.steps.append((Communicator.all_gather, (source,), {"out": target}))


def all_gather_single_coalesced(job: Job, roster: Roster, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    for output, tensor in _pairs(outputs, inputs):
        all_gather_single(job, roster, output, tensor, options)


def reduce_scatter(job: Job, roster: Roster, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> None:
    output, listed = only(outputs), _one_each(only(inputs), roster)
    _require_like(output, [listed[roster.rank]])
    whole, counts = job.read_joined(listed, output)
    rest = {"out": job.write(output), "counts": _if_uneven(counts), **_reduction(job, options.reduceOp, output)}
    job.steps.append((Communicator.reduce_scatter, (whole,), rest))


def reduce_scatter_single(job: Job, roster: Roster, output: Tensor, tensor: Tensor, options: Any) -> None:
    source, target = job.read(tensor), job.write(output)
    _require_whole(tensor, output, roster, ("input", "output"))
    source = job.apart(source, target, -roster.rank * target.nbytes)
    rest = {"out": target, **_reduction(job, options.reduceOp, output)}
    job.steps.append((Communicator.reduce_scatter, (source,), rest))


def reduce_scatter_single_coalesced(job: Job, roster: Roster, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    for output, tensor in _pairs(outputs, inputs):
        reduce_scatter_single(job, roster, output, tensor, options)


def gather(job: Job, roster: Roster, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> None:
    tensor, root, whole = only(inputs), options.rootRank, None
    source = job.read(tensor)
    if root == roster.rank:
        _require_like(tensor, _one_each(only(outputs), roster))
        whole = job.write_joined(outputs[0], tensor)[0]
    job.steps.append((Communicator.gather, (source, root), {"out": whole}))


def gather_single(job: Job, roster: Roster, output: Tensor, tensor: Tensor, options: Any) -> None:
    source, root, whole = job.read(tensor), options.rootRank, None
    if root == roster.rank:
        _require_whole(output, tensor, roster, ("output", "input"))
        whole = job.write(output)
        source = job.apart(source, whole, root * source.nbytes)
    job.steps.append((Communicator.gather, (source, root), {"out": whole}))


def scatter(job: Job, roster: Roster, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> None:
    output, root, whole = only(outputs), options.rootRank, None
    target = job.write(output)
    if root == roster.rank:
        _require_like(output, _one_each(only(inputs), roster))
        whole = job.read_joined(inputs[0], output)[0]
    job.steps.append((Communicator.scatter, (whole, root), {"out": target}))


def all_to_all(job: Job, roster: Roster, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    like = _one_each(inputs, roster)[0]
    source, sent = job.read_joined(inputs, like)
    target, received = job.write_joined(_one_each(outputs, roster), like)
    rest = {"out": target, "send_counts": sent, "recv_counts": received}
    job.steps.append((Communicator.all_to_all, (source,), rest))


def _split_counts(tensor: Tensor, flat: Tensor, splits: Sequence[int], roster: Roster, name: str) -> list[int]:
    rows = len(tensor) if tensor.dim() else 1
    splits = [operator.index(split) for split in splits]  # they may come as an array or a tensor
    if not splits and rows % roster.size:
        raise ValueError(f"the {name}'s {rows} rows do not divide among {roster.size} ranks; pass {name}_split_sizes")
    splits = splits or [rows // roster.size] * roster.size
    if len(splits) != roster.size or sum(splits) != rows or min(splits) < 0:
        raise ValueError(f"{name}_split_sizes is {splits}, but must share {rows} rows among {roster.size} ranks")
    row = flat.numel() // max(rows, 1)
    return [split * row for split in splits]


def all_to_all_single(
    job: Job,
    roster: Roster,
    output: Tensor,
    tensor: Tensor,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
    options: Any,
) -> None:
    is_uneven = len(input_splits) + len(output_splits) > 0
    source, target = job.read(tensor), job.write(output)
    source = job.apart(source, target, None if is_uneven else 0)
    sent = _split_counts(tensor, source, input_splits, roster, "input")
    received = _split_counts(output, target, output_splits, roster, "output")
    uneven = {"send_counts": sent, "recv_counts": received} if is_uneven else {}
    job.steps.append((Communicator.all_to_all, (source,), {"out": target, **uneven}))


def send(job: Job, roster: Roster, tensors: Tensors, peer: int, tag: int) -> None:
    job.results.append(only(tensors))
    job.steps.append((Communicator.send, (job.read(tensors[0]), peer, tag), {}))


def recv(job: Job, roster: Roster, tensors: Tensors, peer: int, tag: int) -> None:
    job.steps.append((Communicator.recv, (job.write(only(tensors)), peer, tag), {}))
