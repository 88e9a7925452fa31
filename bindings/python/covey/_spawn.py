"""Runs a function on local ranks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from covey import _connect, _core, _devices

_T = TypeVar("_T")


def spawn(
    fn: Callable[..., _T],
    n: int,
    *,
    args: tuple[Any, ...] | list[Any] = (),
    threads: bool = False,
    timeout: float | None = None,
    connect_timeout: float | None = None,
    device: _devices.Device | Sequence[_devices.Device] = None,
) -> list[_T]:
    """Calls fn(comm, *args) on `n` ranks, and returns their results in rank order.

    The ranks are new processes, to which `fn` and `args` are pickled by value where they cannot be imported; or with
    `threads` they are threads of this one. If a rank fails, the others are ended, and the exception that came first is
    raised here. `device` is one for all ranks, one for each, or "cuda" to deal out the GPUs in turn.
    """
    if not callable(fn):
        raise TypeError(f"spawn takes a function and then a number of ranks, not a {type(fn).__name__} first")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; for one argument, write args=(value,)")
    size = _connect.checked_size(n)
    if threads:
        from covey import _spawn_threads

        comms = _connect.create_all(size, timeout=timeout, connect_timeout=connect_timeout, device=device)
        return _spawn_threads.run(fn, tuple(args), comms)
    from covey import _spawn_processes

    options = {"timeout": timeout, "connect_timeout": connect_timeout}
    _core.Config(timeout=timeout, connect_timeout=connect_timeout)  # refuses bad values before anything starts
    return _spawn_processes.run(fn, tuple(args), _devices.of_ranks(device, size), options)
