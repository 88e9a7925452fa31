"""The commonest calls, handed to the communicator as they are, which saves a small one some microseconds.

The communicator refuses what it cannot use before it sends anything, and the call then becomes a job. Either way makes
the same call of Covey's, so ranks need not take the same one.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from covey._communicator import Communicator
from covey.torch._calls import OPS

Shortcut = Callable[..., None]
REFUSALS = (ValueError, TypeError, KeyError)


def _all_reduce(comm: Communicator, extra: dict[str, Any], tensors: list[Tensor], options: Any) -> None:
    (tensor,) = tensors
    comm.all_reduce(tensor, OPS[hash(options.reduceOp)], **extra)


def _broadcast(comm: Communicator, extra: dict[str, Any], tensors: list[Tensor], options: Any) -> None:
    (tensor,) = tensors
    comm.broadcast(tensor, options.rootRank, **extra)


def _all_gather(comm: Communicator, extra: dict[str, Any], output: Tensor, tensor: Tensor, options: Any) -> None:
    comm.all_gather(tensor, out=output, **extra)


def _reduce_scatter(comm: Communicator, extra: dict[str, Any], output: Tensor, tensor: Tensor, options: Any) -> None:
    comm.reduce_scatter(tensor, OPS[hash(options.reduceOp)], out=output, **extra)


def _all_to_all(comm: Communicator, extra: dict[str, Any], output: Tensor, tensor: Tensor, *rest: Any) -> None:
    """Only for even shares."""
    comm.all_to_all(tensor, out=output, **extra)


SHORTCUTS: dict[str, Shortcut] = {
    "allreduce": _all_reduce,
    "broadcast": _broadcast,
    "all_gather_single": _all_gather,
    "reduce_scatter_single": _reduce_scatter,
    "all_to_all_single": _all_to_all,
}
