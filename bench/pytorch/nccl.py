"""Puts a chosen NCCL under PyTorch's NCCL backend, and gives it buffers that are registered as symmetric windows."""

import ctypes
import types
from typing import Any

from covey.bench.results import BenchError

SONAME = "libnccl.so.2"
SYMMETRIC = 1  # NCCL_WIN_COLL_SYMMETRIC


def preload(path: str) -> None:
    """Before PyTorch is imported. The loader then takes this library for the one that PyTorch names."""
    try:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise BenchError(f"cannot load --nccl: {error}") from error


def window(group: Any, size: int) -> Any:
    """Collective. PyTorch's own pool for this, `mem_allocator`, is refused on a GPU without multicast."""
    import torch

    library = ctypes.CDLL(SONAME)
    comm = ctypes.c_void_p(group._get_backend(torch.device("cuda"))._comm_ptr())
    address, handle, length = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(size)
    status = library.ncclMemAlloc(ctypes.byref(address), length)
    status = status or library.ncclCommWindowRegister(comm, address, length, ctypes.byref(handle), SYMMETRIC)
    if status:
        raise BenchError(f"NCCL could not make a window: status {status}")
    interface = {"shape": (size,), "typestr": "|u1", "data": (address.value, False), "version": 2}
    tensor = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    assert tensor.data_ptr() == address.value
    return tensor
