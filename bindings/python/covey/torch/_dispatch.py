"""Serves the calls that reach a group through PyTorch's dispatcher: those of C++, of traced graphs, of dispatch modes
and of tensor subclasses.

The dispatcher's own kernels look for a C++ backend, which Python cannot make. So while a group of Covey's exists, each
`c10d` operator has a kernel at the last key before those. It takes Covey's groups, and passes all others on.
"""

import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from covey.torch._compiler import untraced

# The group's call for each operator.
_OPERATORS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "reduce_": "reduce",
    "broadcast_": "broadcast",
    "allgather_": "allgather",
    "allgather_coalesced_": "allgather_coalesced",
    "_allgather_base_": "all_gather_single",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "gather_": "gather",
    "gather_into_tensor_": "gather_single",
    "scatter_": "scatter",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
    "barrier": "barrier",
    "monitored_barrier_": "monitored_barrier",
}
_LATER_KEYS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

_groups: "weakref.WeakSet[Any]" = weakref.WeakSet()
_library: Any = None
_lock = threading.Lock()


class _Passage(threading.local):
    """What a call that starts in Python would lose on its way through C++."""

    is_open = False
    op: Any = None
    work: Any = None


passage = _Passage()


class _Holder(dist.ProcessGroup):  # type: ignore[misc]
    """C++ keeps a Python work object alive only if a group's method has returned it."""

    def barrier(self, options: Any) -> Any:
        return passage.work


_holder = _Holder(0, 1)


def _boxed(work: Any) -> Any:
    passage.work = work
    try:
        return dist.ProcessGroup.barrier(_holder, dist.BarrierOptions()).boxed()
    finally:
        if not passage.is_open:
            passage.work = None


def _reduce_op(boxed: Any) -> Any:
    if hasattr(dist.ReduceOp, "unbox"):
        return dist.ReduceOp.unbox(boxed)
    kind = dist.ReduceOp.RedOpType(boxed.op())
    if kind != dist.ReduceOp.RedOpType.PREMUL_SUM:
        return dist.ReduceOp(kind)
    if passage.op is None:
        raise ValueError("this PyTorch does not tell a Python backend the factor of such a PREMUL_SUM; scale the input")
    return passage.op


def _arguments(call: str, given: dict[str, Any], device: Any) -> list[Any]:
    """As the group's method takes them."""
    values = list(given.values())
    tensors = values[: list(given).index("process_group")]
    if call in ("send", "recv", "recv_anysource"):
        return [values[0], *values[2:]]
    timeout = timedelta(milliseconds=given.get("timeout", -1))
    options = SimpleNamespace(
        asyncOp=given.get("async_op", True),
        timeout=timeout,
        rootRank=given.get("root_rank"),
        reduceOp=_reduce_op(given["reduce_op"]) if "reduce_op" in given else None,
        device=device,
    )
    if call == "all_to_all_single":
        return [*tensors, given["output_split_sizes"], given["input_split_sizes"], options]
    return [options] if call == "barrier" else [*tensors, options]


def _device_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.device
    return next(filter(None, map(_device_of, value)), None) if isinstance(value, list | tuple) else None


def _kernel(operator: Any, call: str) -> Callable[..., Any]:
    parameters = operator._schema.arguments
    names = [parameter.name for parameter in parameters]
    group_at = names.index("process_group")
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    returns = len(operator._schema.returns)

    @untraced
    def kernel(keys: Any, *arguments: Any) -> Any:
        group = dist.ProcessGroup.unbox(arguments[group_at])
        device = _device_of(arguments[:group_at]) if group in _groups else None
        if device is None or device.type not in group.kinds:
            return operator.redispatch(keys & _LATER_KEYS, *arguments)
        given = defaults | dict(zip(names, arguments, strict=False))
        if call == "monitored_barrier":
            return group.monitored_barrier(timedelta(milliseconds=given["timeout"]), given["wait_all_ranks"])
        work = _boxed(group.serve(call, _arguments(call, given, device)))
        return work if returns == 1 else (arguments[0], work)

    return kernel


def enrol(group: Any) -> None:
    global _library
    with _lock:
        _groups.add(group)
        if _library is None:
            _library = torch.library.Library("c10d", "IMPL")
            for name, call in _OPERATORS.items():
                if hasattr(torch.ops.c10d, name):
                    kernel = _kernel(getattr(torch.ops.c10d, name).default, call)
                    _library.impl(name, kernel, "BackendSelect", with_keyset=True)


def withdraw(group: Any) -> None:
    global _library
    with _lock:
        _groups.discard(group)
        if not _groups and _library is not None:
            _library._destroy()
            _library = None
