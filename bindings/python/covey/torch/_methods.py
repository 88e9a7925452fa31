"""The group's methods for collectives and messages, under the names that this PyTorch has for them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from covey.torch import _calls, _dispatch
from covey.torch._compiler import untraced
from covey.torch._job import ForeignTensorError, tensors_in
from covey.torch._shortcuts import SHORTCUTS
from covey.torch._work import RegisteredWork

# Each collective's steps, how many arguments it has, and the class of the last.
COLLECTIVES: dict[str, tuple[Callable[..., None], int, Any]] = {
    "allreduce": (_calls.all_reduce, 2, c10d.AllreduceOptions),
    "allreduce_coalesced": (_calls.all_reduce_coalesced, 2, c10d.AllreduceCoalescedOptions),
    "reduce": (_calls.reduce, 2, c10d.ReduceOptions),
    "broadcast": (_calls.broadcast, 2, c10d.BroadcastOptions),
    "allgather": (_calls.all_gather, 3, c10d.AllgatherOptions),
    "allgather_coalesced": (_calls.all_gather_coalesced, 3, c10d.AllgatherOptions),
    "all_gather_single": (_calls.all_gather_single, 3, c10d.AllgatherOptions),
    "all_gather_single_coalesced": (_calls.all_gather_single_coalesced, 3, c10d.AllgatherOptions),
    "reduce_scatter": (_calls.reduce_scatter, 3, c10d.ReduceScatterOptions),
    "reduce_scatter_single": (_calls.reduce_scatter_single, 3, c10d.ReduceScatterOptions),
    "reduce_scatter_single_coalesced": (_calls.reduce_scatter_single_coalesced, 3, c10d.ReduceScatterOptions),
    "gather": (_calls.gather, 3, c10d.GatherOptions),
    "gather_single": (_calls.gather_single, 3, c10d.GatherOptions),
    "scatter": (_calls.scatter, 3, c10d.ScatterOptions),
    "alltoall": (_calls.all_to_all, 3, c10d.AllToAllOptions),
    "all_to_all_single": (_calls.all_to_all_single, 5, c10d.AllToAllOptions),
}
_MESSAGES = {"send": 3, "recv": 3, "recv_anysource": 2}
_OLDER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}

_count_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active  # only the dispatcher can unwrap torch.func's tensors
_registers_work = c10d._allow_inflight_collective_as_graph_input  # which the inherited methods do


def _method(call: str, name: str, count: int, last: type) -> Callable[..., Any]:
    """All but the usual form of the call goes to the inherited method, and comes back through the dispatcher."""
    inherited = getattr(dist.ProcessGroup, name)

    shortcut = SHORTCUTS.get(call)

    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        is_usual = len(arguments) == count and type(arguments[-1]) is last and not named
        if is_usual and not _count_modes() and not _is_transformed() and not _registers_work():
            if shortcut is not None and (work := self.try_shortcut(shortcut, arguments)) is not None:
                return work
            try:
                return self.serve(call, arguments)
            except ForeignTensorError:
                pass
        passage = _dispatch.passage
        passage.is_open = True
        given = (getattr(each, "reduceOp", each) for each in (*arguments, *named.values()))
        passage.op = next((each for each in given if type(each) is dist.ReduceOp), None)
        try:
            work = inherited(self, *arguments, **named)
            if passage.work and _registers_work():
                return RegisteredWork(passage.work, tensors_in([*arguments, *named.values()][0]))
            return passage.work or work
        finally:
            passage.is_open, passage.work, passage.op = False, None, None

    # pybind11 knows by the frame's name that the inherited method is meant, and not this one again.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__ = method.__qualname__ = name
    return untraced(method)


def add_to(group: type) -> None:
    forms = {call: entry[1:] for call, entry in COLLECTIVES.items()}
    forms |= {call: (count, int) for call, count in _MESSAGES.items()}
    for call, (count, last) in forms.items():
        name = call if hasattr(dist.ProcessGroup, call) else _OLDER_NAMES.get(call)
        if name is not None:
            setattr(group, name, _method(call, name, count, last))
