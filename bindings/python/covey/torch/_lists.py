"""All-gather and reduce-scatter over lists of tensors: as custom ops, and as calls of a group for FSDP2."""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from covey._communicator import Communicator
from covey.torch import _custom
from covey.torch._job import NATIVE_TYPES, Job

_Model = TypeVar("_Model")
_CONVERSIONS = frozenset(
    [(dtype, dtype) for dtype in NATIVE_TYPES]
    + [pair for half in (torch.bfloat16, torch.float16) for pair in ((torch.float32, half), (half, torch.float32))]
)


def converts(source: Any, target: Any) -> bool:
    return (source, target) in _CONVERSIONS


def _run(group: Any, method: Any, outputs: Sequence[Tensor], inputs: list[Tensor], is_async: bool, **rest: Any) -> Any:
    """A job with no buffers, since peers never use these tensors where they lie, and FSDP2 keeps them alive."""
    job = Job()
    job.device = inputs[0].device
    job.steps.append((method, (inputs,), {"out": outputs, **rest}))
    return group.channel_of(job.device).run(job, group.default_options, is_async)


def gather(group: Any, outputs: Sequence[Tensor], inputs: list[Tensor], is_async: bool) -> Any:
    return _run(group, Communicator.all_gather_list, outputs, inputs, is_async)


def reduce(group: Any, outputs: Sequence[Tensor], inputs: list[Tensor], op: str, scalar: float | None) -> None:
    _run(group, Communicator.reduce_scatter_list, outputs, inputs, False, op=op, scalar=scalar)


def _call(group: str, method: Any, outputs: list[Tensor], inputs: list[Tensor], *rest: Any) -> None:
    given = [tensor.detach().contiguous() for tensor in inputs]
    _custom.call(group, outputs[:1], method, given, *rest, out=[tensor.detach() for tensor in outputs])


@torch.library.custom_op("covey::all_gather_list", mutates_args=("outputs",))  # type: ignore[untyped-decorator]
def _all_gather_list(outputs: list[Tensor], inputs: list[Tensor], group: str) -> None:
    _call(group, Communicator.all_gather_list, outputs, inputs)


@torch.library.custom_op("covey::reduce_scatter_list", mutates_args=("outputs",))  # type: ignore[untyped-decorator]
def _reduce_scatter_list(outputs: list[Tensor], inputs: list[Tensor], op: str, group: str) -> None:
    _call(group, Communicator.reduce_scatter_list, outputs, inputs, op)


def _have_work(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    if isinstance(outputs, Tensor) or isinstance(inputs, Tensor):
        raise TypeError("outputs and inputs must be lists of tensors")
    if len(outputs) != len(inputs):
        raise ValueError(f"there must be an output for each input, but there are {len(outputs)} for {len(inputs)}")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*outputs, *inputs)):
        raise ValueError("the calls on lists have no gradient; detach the tensors, or use torch.no_grad()")
    return len(inputs) != 0


def all_gather_list(outputs: Sequence[Tensor], inputs: Sequence[Tensor], group: Any = None) -> None:
    """Fills each output with all ranks' pieces of it along axis 0, converted to its type."""
    if _have_work(outputs, inputs):
        _all_gather_list(list(outputs), list(inputs), _custom.name_of(group))


def reduce_scatter_list(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: str = "sum", group: Any = None
) -> None:
    """Fills each output with this rank's piece of the reduction of an input, in the outputs' type."""
    if _have_work(outputs, inputs):
        _reduce_scatter_list(list(outputs), list(inputs), op, _custom.name_of(group))


def fsdp_in_place(model: _Model) -> _Model:
    """Makes the FSDP2 modules in `model` gather and reduce with no copy in or out, and returns it.

    All ranks call it, after fully_shard and outside a training step.
    """
    fsdp_module = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    sharded = [module for module in modules if isinstance(module, fsdp_module)]
    if not sharded:
        raise TypeError(f"fsdp_in_place found no FSDP2 module in the {type(model).__name__}; call fully_shard first")
    from covey.torch import _fsdp  # it imports FSDP2, which takes time

    _fsdp.turn_on(sharded)
    return model
