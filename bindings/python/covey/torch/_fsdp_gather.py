"""FSDP2's all-gather, from the shards straight into the unsharded parameters.

FSDP2 allocates those on the stream that computes, once the data has come. Here they must exist when the gather starts,
and PyTorch hands a stream's freed memory out again at once, so a gather into the compute stream's memory would have to
wait for all that is queued there. Instead the memory belongs to one of two *home* streams, in turn, which run nothing.
When FSDP2 frees it, its home waits for its readers, and the next gather into that home waits for the home. So a gather
waits for the block before last, and overlaps the last.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_collectives import AllGatherResult

from covey.torch import _lists

# After these, FSDP2 may have freed the unsharded parameters, or dropped a gather that it did not need.
_ENDINGS = ("_to_sharded", "_to_sharded_post_forward", "finalize_backward")


class Gathered(AllGatherResult):  # type: ignore[misc]
    """There is nothing to copy out of it."""


def _next_home(owner: Any) -> Any:
    """All modules under one root share the homes, as they do FSDP2's streams, since each home keeps its own cache."""
    shared = owner.comm_ctx
    if not hasattr(shared, "_covey_homes"):
        place = {} if owner.device.type == "cpu" else {"device": owner.device}
        shared._covey_homes = itertools.cycle([owner.device_handle.Stream(**place) for _ in range(2)])
    return next(shared._covey_homes)


def _is_capturing(device: Any) -> bool:
    return device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())


def _is_served(parameter: Any) -> bool:
    """It depends only on what all ranks have alike."""
    shard, dtype = parameter._sharded_param_data, parameter.param_dtype
    return (
        type(shard) is Tensor
        and parameter.fsdp_placement.dim == 0
        and not parameter.offload_to_cpu
        and _lists.converts(shard.dtype, dtype or shard.dtype)
        and not hasattr(parameter._sharded_local_tensor, "fsdp_pre_all_gather")
    )


def _allocate(parameters: list[Any], size: int, device: Any) -> list[Tensor]:
    """The unsharded parameters, with memory of the current stream's."""
    outputs = []
    for parameter in parameters:
        if not parameter.all_gather_outputs:
            shard = parameter._sharded_param_data
            parameter.init_all_gather_outputs([shard.numel()], [parameter.param_dtype or shard.dtype], size, device)
        output = parameter.all_gather_outputs[0]
        storage = output.untyped_storage()
        if not storage.nbytes():
            storage.resize_(output.nbytes)
        outputs.append(output)
    return outputs


class Gatherer:
    """For one of FSDP2's groups of parameters."""

    def __init__(self, owner: Any) -> None:
        self.owner, self._handle = owner, owner.device_handle
        # Without an index, PyTorch takes longer to find the device than the stream.
        self._current_stream = functools.partial(self._handle.current_stream, owner.device.index)
        self._kinds: list[Any] = []  # of the shards, when it was last decided whether they are served
        self._serves = False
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
        # FSDP2 has made the current stream wait for the gather. A home that waited in a capture would be drawn into it.
        current, reader = self._current_stream(), self._reader
        for stream in (current,) if reader is None or reader == current else (current, reader):
            if stream != home and not _is_capturing(owner.device):
                home.wait_stream(stream)
        if reader is None:
            for parameter in owner.fsdp_params:
                parameter.free_unsharded_param()
        self._home = self._reader = None

    def _shards(self, parameters: list[Any]) -> list[Tensor] | None:
        """None if they are not served. They are not kept, since moving or loading the model replaces them."""
        shards = [parameter._sharded_param_data for parameter in parameters]
        kinds = [(type(shard), shard.dtype) for shard in shards]
        if kinds != self._kinds:
            self._kinds, self._serves = kinds, all(map(_is_served, parameters))
        if not self._serves or not self.owner.is_sharded:
            return None
        return [shard.detach() if shard.requires_grad else shard for shard in shards]

    def start(self, parameters: list[Any], group: Any, is_async: bool, stream: Any, device: Any) -> Gathered | None:
        """None leaves the gather to FSDP2. `stream` is None for the current one."""
        self._settle()
        shards = self._shards(parameters)
        if shards is None:
            return None
        self._home, event = self._current_stream(), None
        if stream is None:  # FSDP2 then either waits for the work, or goes straight on to read on this stream
            work = _lists.gather(group, _allocate(parameters, group.size(), device), shards, is_async)
        else:
            # A graph must own what is allocated in its capture, which the homes are no part of.
            if not _is_capturing(device):
                self._home = _next_home(self.owner)
            with self._handle.stream(self._home):
                outputs = _allocate(parameters, group.size(), device)
            stream.wait_stream(self._home)
            with self._handle.stream(stream):
                work = _lists.gather(group, outputs, shards, is_async)
            event = stream.record_event()
        return Gathered(self._nothing, event, work if is_async else None, [], [], [])

    def finish(self, result: Gathered) -> None:
        self._reader = self._current_stream()
        if result.all_gather_event is not None:
            self._reader.wait_event(result.all_gather_event)
        if result.all_gather_work is not None:
            result.all_gather_work.wait()
