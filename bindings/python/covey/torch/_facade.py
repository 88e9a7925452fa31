"""What `_get_backend` gives: a group, as PyTorch's Python code sees the backend of one device."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, ErrorType

import _covey_torch
from covey import _errors

if TYPE_CHECKING:
    from covey.torch._group import Group


class _Anchor(Backend):  # type: ignore[misc]
    def getBackendName(self) -> str:
        return _covey_torch.NAME


def anchor(rank: int, size: int) -> Any:
    """Newer releases want a C++ backend in every group, for their hooks. It is never called. Older ones give None."""
    try:
        return _Anchor(rank, size)
    except TypeError:
        return None


class Facade:
    supports_splitting = True
    supports_time_estimate = False
    supports_shrinking = False
    options = None

    def __init__(self, group: "Group", kind: str) -> None:
        self._group = group
        self.supports_coalescing = kind == "cuda"  # as with NCCL and Gloo, whose batches differ in what they return

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def name(self) -> str:
        return _covey_torch.NAME

    def eager_connect_single_device(self, device: Any) -> None:
        """The first call on a GPU waits on the host for all ranks, so it is made now."""
        options = dist.AllreduceOptions()
        options.asyncOp = False
        self._group.allreduce([torch.zeros(1, device=device)], options)

    def perform_nocolor_split(self, device: Any) -> None:
        """A new group needs nothing of the ranks that it leaves out."""

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    def supports_tensor_alloc(self, device: Any) -> bool:
        return True

    def allocate_tensor(self, size: int, *, dtype: Any, device: Any) -> Any:
        from covey.torch._memory import empty  # which needs the group's module

        return empty(size, dtype=dtype, device=device)

    def get_error(self) -> Any:
        for channel in self._group.channels:
            try:
                channel.comm.check()
            except _errors.Error as error:
                channel.report(error)
                return ErrorType.TIMEOUT if isinstance(error, TimeoutError) else ErrorType.COMM_ERROR
        return ErrorType.SUCCESS
