"""Keeps a script from going on with the output of CUDA work that has failed.

Such work ends, with NaN, long after its call has returned. The group's next call raises the failure. If none comes
soon, a thread ends the process, as TORCH_NCCL_ASYNC_ERROR_HANDLING asks.
"""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from typing import TYPE_CHECKING, NoReturn

from covey import _lifetime
from covey._errors import AbortedError, Error, PeerLostError
from covey.torch import _futures

if TYPE_CHECKING:
    from covey.torch._channels import CudaChannel

_PERIOD = 0.25
_GRACE_LOOKS = 12  # counted, and not timed, so that a process that was stopped still gets its chance

_watched: "weakref.WeakSet[CudaChannel]" = weakref.WeakSet()
_lock = threading.Lock()
_watcher: threading.Thread | None = None
_reported_at = 0.0


def note_report() -> None:
    """The script is being told of some group's failure."""
    global _reported_at
    _reported_at = time.monotonic()


def _variable(name: str) -> tuple[str, str]:
    """Its name and value. The names without TORCH_ are the older ones."""
    name = f"TORCH_{name}" if os.environ.get(f"TORCH_{name}") else name
    return name, os.environ.get(name, "").strip().lower()


def waits_block() -> bool:
    name, value = _variable("NCCL_BLOCKING_WAIT")
    if value not in ("", "0", "n", "no", "f", "false", "1", "y", "yes", "t", "true"):
        raise ValueError(f"{name} is {value!r}, but must be 0 or 1")
    return value[:1] in ("1", "y", "t")


def ends_process() -> bool:
    name, value = _variable("NCCL_ASYNC_ERROR_HANDLING")
    if value not in ("", "0", "1", "2", "3"):
        raise ValueError(f"{name} is {value!r}, but must be 0, 1, 2 or 3")
    return value not in ("0", "2") and not waits_block()


def _unreported(channel: "CudaChannel") -> Error | None:
    """The failure, if it has spoilt work of this rank's and the script has not been told."""
    if channel.device is None or channel.is_reported or channel.comm.closed or channel.comm._inherited:
        return None
    try:
        channel.comm.check()
    except (PeerLostError, AbortedError) as error:
        # One loss fails many groups. A script that has heard of it from any is no longer training in ignorance.
        return None if _reported_at > channel.created_at else error
    except Error as error:
        return error
    return None


def require_sound(channel: "CudaChannel") -> None:
    """Waits for the channel's work, and raises a failure that would otherwise never be seen."""
    if channel.device is None or channel.is_reported:
        return
    with channel.lock, contextlib.suppress(Error):
        channel.comm.synchronize()
    if (error := _unreported(channel)) is not None:
        raise channel.report(error) from error


def _end(failure: Exception) -> NoReturn:
    try:
        print(
            f"torch.distributed.DistBackendError: {failure}\ncovey: ending this process, since the results of its CUDA "
            "work are wrong; with TORCH_NCCL_ASYNC_ERROR_HANDLING=2 only the group's next call reports that",
            file=sys.stderr,
            flush=True,
        )
        sys.stdout.flush()
    finally:
        os._exit(1)


def _look(looks: "weakref.WeakKeyDictionary[CudaChannel, int]") -> bool:
    """Returns whether any channel is left to watch."""
    global _watcher
    with _lock:
        channels = [channel for channel in _watched if not channel.comm.closed]
        if not channels:
            _watcher = None
    for channel in channels:
        if (error := _unreported(channel)) is not None:
            looks[channel] = looks.get(channel, 0) + 1
            if looks[channel] > _GRACE_LOOKS:
                _end(channel.report(error))
    return bool(channels)


def _watch() -> None:
    looks: weakref.WeakKeyDictionary[CudaChannel, int] = weakref.WeakKeyDictionary()
    while _look(looks):
        time.sleep(_PERIOD)


def watch(channel: "CudaChannel") -> None:
    global _watcher
    with _lock:
        _watched.add(channel)
        if _watcher is None or not _watcher.is_alive():
            _watcher = threading.Thread(target=_watch, name="covey-watchdog", daemon=True)
            _watcher.start()


@atexit.register
def at_exit() -> None:
    """Runs before the package closes the communicators that are left."""
    # After an exception the exit already tells of an error, and the work may never end.
    if not hasattr(sys, "last_value") and sys.exc_info()[0] is None:
        for channel in list(_watched):
            if not channel.comm.closed and not channel.comm._inherited:
                _lifetime.settle([channel.comm])
                try:
                    require_sound(channel)
                except RuntimeError as failure:
                    _end(failure)
    _lifetime.close_all()
    _futures.settle(2)


@functools.cache
def prepare_exit(process: int) -> None:
    """A forked worker of multiprocessing skips atexit, and its peers would take its end for a crash."""
    if multiprocessing.parent_process() is not None and multiprocessing.get_start_method(allow_none=True) != "spawn":
        multiprocessing.util.Finalize(None, at_exit, exitpriority=0)
