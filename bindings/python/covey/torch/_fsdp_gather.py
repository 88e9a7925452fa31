"""FSDP2's all-gather, from the shards straight into the unsharded parameters.

FSDP2 allocates those on the stream that computes, once the data has come. Here they must exist when the gather starts,
and PyTorch hands a stream's freed memory out again at once, so a gather into the compute stream's memory would have to
wait for all that is queued there. Instead the memory belongs to one of two *home* streams, in turn, which run nothing.
When FSDP2 frees it, its home waits for its readers, and the next gather into that home waits for the home. So a gather
waits for the block before last, and overlaps the last.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_collectives import AllGatherResult
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState

from covey.torch import _lists

# After these, FSDP2 may have freed the unsharded parameters, or dropped a gather that it did not need.
_ENDINGS = ("_to_sharded", "_to_sharded_post_forward", "finalize_backward")


class Gathered(AllGatherResult):  # type: ignore[misc]
    """There is nothing to copy out of it."""


class Homes:
    """A model's home streams."""

    def __init__(self) -> None:
        self._turns: dict[Any, Iterator[Any]] = {}

    def next(self, device: Any, handle: Any) -> Any:
        if device not in self._turns:
            place = {} if device.type == "cpu" else {"device": device}
            self._turns[device] = itertools.cycle([handle.Stream(**place), handle.Stream(**place)])
        return next(self._turns[device])


def _is_served(parameter: Any) -> bool:
    """It depends only on what all ranks have alike."""
    shard, dtype = parameter._sharded_param_data, parameter.param_dtype
    return (
        type(shard) is Tensor
        and parameter.sharded_state is ShardedState.SHARDED
        and parameter.fsdp_placement.dim == 0
        and not parameter.offload_to_cpu
        and _lists.converts(shard.dtype, dtype or shard.dtype)
        and not hasattr(parameter._sharded_local_tensor, "fsdp_pre_all_gather")
    )


class Gatherer:
    """For one of FSDP2's groups of parameters."""

    def __init__(self, owner: Any, homes: Homes) -> None:
        self.owner, self._homes, self._handle = owner, homes, owner.device_handle
        self._nothing = torch.empty(0, device=owner.device)
        self._home: Any = None  # while the unsharded parameters have memory from here
        self._reader: Any = None
        for name in _ENDINGS:
            setattr(owner, name, self._then_settle(getattr(owner, name)))

    def _then_settle(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def ending(*arguments: Any, **named: Any) -> Any:
            try:
                return method(*arguments, **named)
            finally:
                self._settle()

        return ending

    def _settle(self) -> None:
        owner, home = self.owner, self._home
        if home is None or owner.is_unsharded or owner._all_gather_result is not None:
            return
        current = self._handle.current_stream()  # FSDP2 has made it wait for the gather
        if current != home:
            home.wait_stream(current)
        if self._reader is None:
            for parameter in owner.fsdp_params:
                parameter.free_unsharded_param()
        elif self._reader != current and self._reader != home:
            home.wait_stream(self._reader)
        self._home = self._reader = None

    def _allocate(self, parameters: list[Any], size: int, device: Any) -> list[Tensor]:
        for parameter in parameters:
            if not parameter.all_gather_outputs:
                shard = parameter._sharded_param_data
                parameter.init_all_gather_outputs([shard.numel()], [parameter.param_dtype or shard.dtype], size, device)
            parameter.alloc_all_gather_outputs()
        return [parameter.all_gather_outputs[0] for parameter in parameters]

    def start(self, parameters: list[Any], group: Any, is_async: bool, stream: Any, device: Any) -> Gathered | None:
        """None leaves the gather to FSDP2."""
        self._settle()
        if not all(map(_is_served, parameters)):
            return None
        handle = self._handle
        shards = [parameter._sharded_param_data for parameter in parameters]
        shards = [shard.detach() if shard.requires_grad else shard for shard in shards]
        self._home = current = handle.current_stream()
        if stream == current:
            outputs = self._allocate(parameters, group.size(), device)
            work = _lists.gather(group, outputs, shards, is_async)
        else:
            # A graph must own what is allocated in its capture, which the homes are no part of.
            if device.type == "cpu" or not torch.cuda.is_current_stream_capturing():
                self._home = self._homes.next(device, handle)
            with handle.stream(self._home):
                outputs = self._allocate(parameters, group.size(), device)
            stream.wait_stream(self._home)
            with handle.stream(stream):
                work = _lists.gather(group, outputs, shards, is_async)
        return Gathered(self._nothing, stream.record_event(), work if is_async else None, [], [], [])

    def finish(self, result: Gathered) -> None:
        self._reader = self._handle.current_stream()
        if result.all_gather_event is not None:
            self._reader.wait_event(result.all_gather_event)
        if isinstance(result.all_gather_work, dist.Work):
            result.all_gather_work.wait()
