"""Closes the communicators that a program leaves open, while the interpreter can still free their arrays."""

import atexit
import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterable
from typing import TypeVar

from covey import _core, _log, _plugin_hooks
from covey._errors import Error

_Comm = TypeVar("_Comm", bound=_core.Communicator)

_GRACE = 2.0  # seconds for requests that nobody waited for
_creators: "weakref.WeakKeyDictionary[_core.Communicator, threading.Thread]" = weakref.WeakKeyDictionary()


def track(comm: _Comm) -> _Comm:
    _creators[comm] = threading.current_thread()
    return comm


def open_communicators(creators: Collection[threading.Thread] | None = None) -> list[_core.Communicator]:
    """This process's, newest first; all of them, or those that the given threads created."""
    alive = [comm for reference in reversed(_creators.keyrefs()) if (comm := reference()) is not None]
    return [
        comm
        for comm in alive
        if not comm.closed and not comm._inherited and (not creators or _creators[comm] in creators)
    ]


def abort(comms: Iterable[_core.Communicator]) -> None:
    for comm in comms:
        with contextlib.suppress(Error):
            comm.abort()


def settle(comms: Collection[_core.Communicator]) -> None:
    """Aborts those that might never close: a receive may have no match, or a daemon thread may be inside."""
    abort(comm for comm in comms if comm._in_use)
    deadline = time.monotonic() + _GRACE
    while waiting := _core.communicators_with_requests().intersection(comms) | {each for each in comms if each._in_use}:
        if time.monotonic() > deadline:
            abort(waiting)
            return
        time.sleep(0.002)


# First, so that they run last.
atexit.register(_core.end_log_redirect)
atexit.register(_log.log_to, None)
atexit.register(_plugin_hooks.stop_all)


@atexit.register
def close_all() -> None:
    comms = open_communicators()
    if not comms:
        return
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):  # the script died of an exception
        abort(_core.communicators_with_requests().intersection(comms))
    settle(comms)
    for comm in comms:
        try:
            if not comm._in_use:
                comm._close(unasked=True)
        except Error as error:
            print(f"covey: at exit: {error}", file=sys.stderr)
