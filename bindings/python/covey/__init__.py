"""Collective communication on GPU and host memory.

def work(comm):
    return comm.all_reduce(np.full(4, comm.rank + 1, np.float32))

covey.spawn(work, 4)
"""

from typing import TYPE_CHECKING, Any

from covey import _core, _library
from covey._array import GpuArray, Stream, zeros
from covey._communicator import Communicator, group
from covey._connect import connect, create_all, init, join
from covey._core import Flow, Group, Request, trace_start, trace_stop, unique_id
from covey._devices import gpu_count
from covey._errors import (
    AbortedError,
    CompileError,
    CudaError,
    DeadlockError,
    Error,
    MismatchError,
    OutOfMemoryError,
    PeerLostError,
    RevokedError,
    StateError,
    TimeoutError,
    UnavailableError,
)
from covey._experts import Dispatched, Routing
from covey._kernel import Kernel
from covey._library import include_dir, library_path
from covey._log import LogRecord, log_to
from covey._memory_stats import MemoryStats
from covey._op import Op
from covey._settings import Setting, get_setting, set_setting
from covey._sharding import Sharding
from covey._spawn import spawn
from covey._tags import tag
from covey._window import Registration, Window

if TYPE_CHECKING:
    from covey._pool.pool import Pool

__version__ = _core.version()
_C_API = _core.make_capsule()

__all__ = [
    "AbortedError",
    "Communicator",
    "CompileError",
    "CudaError",
    "DeadlockError",
    "Dispatched",
    "Error",
    "Flow",
    "GpuArray",
    "Group",
    "Kernel",
    "LogRecord",
    "MemoryStats",
    "MismatchError",
    "Op",
    "OutOfMemoryError",
    "PeerLostError",
    "Pool",
    "Registration",
    "Request",
    "RevokedError",
    "Routing",
    "Setting",
    "Sharding",
    "StateError",
    "Stream",
    "TimeoutError",
    "UnavailableError",
    "Window",
    "connect",
    "create_all",
    "get_setting",
    "gpu_count",
    "group",
    "include_dir",
    "init",
    "join",
    "library_path",
    "log_to",
    "set_setting",
    "spawn",
    "tag",
    "trace_start",
    "trace_stop",
    "unique_id",
    "zeros",
]

_library.announce_nvidia_wheels()
_library.warn_of_another_core()


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext covey` calls. Making a Pool does the same."""
    from covey._pool import magic

    magic.register(shell)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    if name == "Pool":
        from covey._pool.pool import Pool

        return Pool
    if name in ("bench", "ffi", "jax", "numba", "plugins"):
        import importlib

        return importlib.import_module(f"covey.{name}")
    raise AttributeError(f"module 'covey' has no attribute {name!r}")
