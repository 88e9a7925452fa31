"""Puts a chosen NCCL under PyTorch's NCCL backend, and gives it buffers that are registered as symmetric windows."""

import ctypes
import types
from collections.abc import Callable
from typing import Any

from covey.bench.results import BenchError

SONAME = "libnccl.so.2"
SYMMETRIC = 1  # NCCL_WIN_COLL_SYMMETRIC
BFLOAT16, SUM = 9, 0


def preload(path: str) -> None:
    """Before PyTorch is imported. The loader then takes this library for the one that PyTorch names."""
    try:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise BenchError(f"cannot load --nccl: {error}") from error


def _comm_of(group: Any) -> ctypes.c_void_p:
    import torch

    return ctypes.c_void_p(group._get_backend(torch.device("cuda"))._comm_ptr())


def _require(status: int, what: str) -> None:
    if status:
        last_error = ctypes.CDLL(SONAME).ncclGetLastError
        last_error.restype = ctypes.c_char_p
        raise BenchError(f"NCCL could not {what}: status {status}. {last_error(None).decode(errors='replace')}")


def register(group: Any, memory: Any) -> None:
    """Collective. Makes what `window` gave a window of this group too."""
    address, length, handle = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(memory.nbytes), ctypes.c_void_p()
    library = ctypes.CDLL(SONAME)
    status = library.ncclCommWindowRegister(_comm_of(group), address, length, ctypes.byref(handle), SYMMETRIC)
    _require(status, "make a window")


def window(group: Any, size: int) -> Any:
    """Collective. PyTorch's own pool for this, `mem_allocator`, is refused on a GPU without multicast."""
    import torch

    address = ctypes.c_void_p()
    _require(ctypes.CDLL(SONAME).ncclMemAlloc(ctypes.byref(address), ctypes.c_size_t(size)), "allocate")
    interface = {"shape": (size,), "typestr": "|u1", "data": (address.value, False), "version": 2}
    tensor = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    assert tensor.data_ptr() == address.value
    register(group, tensor)
    return tensor


def bind_sum(group: Any, source: Any, result: Any) -> Callable[[], None]:
    """An all-reduce of bfloat16 on the current stream. PyTorch offers none that leaves its input as it is."""
    import torch

    function, comm = ctypes.CDLL(SONAME).ncclAllReduce, _comm_of(group)
    buffers = ctypes.c_void_p(source.data_ptr()), ctypes.c_void_p(result.data_ptr()), ctypes.c_size_t(source.numel())

    def call() -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        _require(function(*buffers, BFLOAT16, SUM, comm, stream), "all-reduce")

    return call
