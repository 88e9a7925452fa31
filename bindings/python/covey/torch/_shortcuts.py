"""The commonest calls, handed to the communicator as they are, which saves a small one some microseconds.

The communicator refuses what it cannot use before it sends anything, and the call then becomes a job. Either way makes
the same call of Covey's, so ranks need not take the same one.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from covey._communicator import Communicator
from covey.torch._calls import OPS

# It takes the communicator, the input, the result, PyTorch's options and Covey's, and returns what the call does.
Shortcut = Callable[[Communicator, Tensor, Tensor, Any, dict[str, Any]], Any]
Direct = tuple[Shortcut, Tensor, Tensor, Any]  # one, with the arguments that come from PyTorch
REFUSALS = (ValueError, TypeError, KeyError)


def all_reduce(comm: Communicator, tensor: Tensor, result: Tensor, given: Any, options: dict[str, Any]) -> Any:
    return comm.all_reduce(tensor, OPS[hash(given.reduceOp)], **options)


def _broadcast(comm: Communicator, tensor: Tensor, result: Tensor, given: Any, options: dict[str, Any]) -> Any:
    return comm.broadcast(tensor, given.rootRank, **options)


def _all_gather(comm: Communicator, tensor: Tensor, result: Tensor, given: Any, options: dict[str, Any]) -> Any:
    return comm.all_gather(tensor, out=result, **options)


def _reduce_scatter(comm: Communicator, tensor: Tensor, result: Tensor, given: Any, options: dict[str, Any]) -> Any:
    return comm.reduce_scatter(tensor, OPS[hash(given.reduceOp)], out=result, **options)


def _all_to_all(comm: Communicator, tensor: Tensor, result: Tensor, given: Any, options: dict[str, Any]) -> Any:
    """Only for even shares."""
    return comm.all_to_all(tensor, out=result, **options)


SHORTCUTS: dict[str, Shortcut] = {
    "allreduce": all_reduce,
    "broadcast": _broadcast,
    "all_gather_single": _all_gather,
    "reduce_scatter_single": _reduce_scatter,
    "all_to_all_single": _all_to_all,
}
