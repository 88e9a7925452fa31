"""Tensors that collectives use where they lie: those of the pool, and those of windows."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch

from covey import _core
from covey._errors import StateError, UnavailableError
from covey._window import Window
from covey.torch import _segments
from covey.torch._host_pool import HostPool


@functools.cache
def _gpu_allocator() -> Any:
    return torch.cuda.memory.CUDAPluggableAllocator(_core.__file__, "covey_segment_allocate", "covey_segment_retire")


class MemPool(torch.cuda.MemPool):  # type: ignore[misc]
    """A pool on the current GPU, for torch.cuda.use_mem_pool, whose tensors every Covey group uses where they lie.

    It takes the options of torch.cuda.MemPool. Once it and its tensors are gone, empty_cache() frees its memory.
    """

    __module__ = "covey.torch"

    def __init__(self, **options: bool) -> None:
        _require_gpu()
        torch.cuda.init()
        super().__init__(_gpu_allocator().allocator(), **options)
        _segments.in_use = True


class _Pools:
    def __init__(self) -> None:
        self.host = HostPool()
        self.gpus: dict[int, MemPool] = {}
        self.gpu_lock = threading.Lock()  # PyTorch routes one thread at a time to a pool


_pools = _Pools()
_inherited: list[_Pools] = []  # destroying a pool calls CUDA, which a forked child may not


def _forget_in_child() -> None:
    global _pools
    _inherited.append(_pools)
    _pools = _Pools()


os.register_at_fork(after_in_child=_forget_in_child)


def _require_gpu() -> None:
    if not torch.cuda.is_available():
        raise UnavailableError("PyTorch sees no GPU; for host memory, use covey.torch.empty(..., device='cpu')")


def _place(device: Any) -> Any:
    """The host, or a GPU with its ordinal."""
    place = torch.get_default_device() if device is None else torch.device(device)
    if place.type == "cpu":
        return torch.device("cpu")
    if place.type != "cuda":
        raise ValueError(f"device is {str(place)!r}, but must be 'cpu' or a CUDA device")
    _require_gpu()
    return torch.device("cuda", torch.cuda.current_device() if place.index is None else place.index)


def _empty_on_gpu(size: Sequence[Any], dtype: Any, place: Any) -> Any:
    index = place.index  # PyTorch takes microseconds to read any other form of a device
    with torch.cuda.device(index):
        # A graph must own what is allocated in its capture. This pool would hand that out again between replays.
        if torch.cuda.is_current_stream_capturing():
            return torch.empty(*size, dtype=dtype, device=place)
        with _pools.gpu_lock:
            if index not in _pools.gpus:
                _pools.gpus[index] = MemPool()
            with torch.cuda.use_mem_pool(_pools.gpus[index], index):
                return torch.empty(*size, dtype=dtype, device=place)


def empty(*size: int | Sequence[int], dtype: Any = None, device: Any = None) -> Any:
    """As torch.empty, from Covey's pool: any Covey group uses the tensor where it lies. It is not collective."""
    place = _place(device)
    if place.type == "cuda":
        return _empty_on_gpu(size, dtype, place)
    layout = torch.empty(*size, dtype=dtype, device="meta")
    if layout.numel() == 0:
        return torch.empty(*size, dtype=dtype, device=place)
    _segments.in_use = True
    storage = _pools.host.allocate(layout.nbytes).untyped_storage()
    return torch.empty(0, dtype=layout.dtype, device=place).set_(storage, 0, layout.shape)


def zeros(*size: int | Sequence[int], dtype: Any = None, device: Any = None) -> Any:
    """As `empty`, filled with zeros."""
    return empty(*size, dtype=dtype, device=device).zero_()


def empty_cache() -> None:
    """Frees the pool's memory that no tensor uses, and PyTorch's too. It is not collective.

    It first waits for this rank's GPU work, and for its calls in the groups that have used that memory.
    """
    if torch.cuda.is_initialized():
        if torch.cuda.is_current_stream_capturing():
            raise StateError("empty_cache waits for the GPU, so it cannot be in a graph capture; call it afterwards")
        with _pools.gpu_lock:
            _pools.gpus.clear()  # PyTorch frees nothing of a pool that lives
            torch.cuda.empty_cache()
    _pools.host.retire_unused()
    _segments.release()


def window(*size: int | Sequence[int], dtype: Any = None, device: Any = None, group: Any = None) -> Window:
    """Collective. A zeroed covey.Window on the group's ranks, whose `local` and `peer(rank)` are tensors."""
    from covey.torch import communicator

    place = _place(device)
    layout = torch.empty(*size, dtype=dtype, device="meta")
    comm = communicator(group, place)
    if place.type == "cuda":  # a group's barriers wait for the GPU only once it has been handed a CUDA tensor
        torch.distributed.all_reduce(torch.zeros(1, device=place), group=group)
    return comm.window(tuple(layout.shape), layout.dtype, place)
