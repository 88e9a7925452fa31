"""The communicators that programs use, and waiting for those programs."""

import atexit
import contextlib
import dataclasses
import itertools
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

from covey import _core, _lifetime
from covey._errors import Error, StateError
from covey.jax import _markers, _private, _turns
from covey.jax._native import library


@dataclasses.dataclass
class Entry:
    comm: _core.Communicator  # held until it is closed, since any cached program may run again
    handle: int
    key: int
    job_rank: int
    device: Any = None  # where a caller's communicator runs its programs, once one has been lowered


lock = threading.RLock()
_entries: dict[_core.Communicator, Entry] = {}
_keys = itertools.count(1)  # never reused, so that a closed communicator's programs find no other
_process = os.getpid()


def _forget_closed() -> None:
    with lock:
        for closed in [each for each in _entries if each.closed]:
            entry = _entries.pop(closed)
            library.covey_xla_detach(entry.handle)
            _turns.forget(entry.key)


def close(comms: Iterable[_core.Communicator]) -> None:
    for comm in comms:
        with contextlib.suppress(Error):
            comm.close()
    _forget_closed()


def attach(comm: _core.Communicator, key: int, family: int, ordinal: int) -> Entry:
    with lock:
        _forget_closed()
        entry = Entry(comm, comm.handle_address, key, comm.job_rank)
        if not library.covey_xla_attach(key, family, ordinal, entry.handle):
            raise MemoryError("no memory to register the communicator with XLA's handlers")
        _entries[comm] = entry
        return entry


def key_of(comm: _core.Communicator) -> int:
    """The number by which programs name a caller's communicator."""
    if comm.closed:
        raise StateError("the communicator is closed")
    with lock:
        if comm not in _entries:
            key = next(_keys)
            attach(comm, key, key, 0)
        return _entries[comm].key


def _entries_now() -> list[Entry]:
    with lock:
        return [entry for entry in _entries.values() if not entry.comm.closed]


def communicators() -> list[_core.Communicator]:
    return [entry.comm for entry in _entries_now()]


def entry_of(key: int) -> Entry:
    entry = next((entry for entry in _entries_now() if entry.key == key), None)
    if entry is None:
        raise StateError("the communicator is closed")
    return entry


def bind(key: int, device: Any) -> None:
    """Only one device's programs are in order, so a communicator keeps to the first."""
    entry = entry_of(key)
    if entry.device not in (None, device):
        raise ValueError(
            f"this program is for {device}, but the communicator's programs run on {entry.device}; "
            "move the arrays there, or split off a communicator for each device"
        )
    _markers.expect_programs_on((device,))
    entry.device = device
    entry.comm._before_use = lambda: _wait_before_direct_call(key, device)


def _wait_before_direct_call(key: int, device: Any) -> None:
    if _turns.in_callback():
        return
    if device.platform == "cpu":
        _turns.wait_for_other_threads((key,))
    _markers.wait_on((device,))


def wait_for_programs(at_exit: bool = False) -> None:
    callers = [] if at_exit else [entry for entry in _entries_now() if entry.key > 0]
    _turns.wait_for_ended_threads({entry.key: entry.job_rank for entry in callers})
    _markers.wait_on_all()


@atexit.register
def _finish() -> None:
    """Runs before the exit handlers of JAX and Covey, which were imported first."""
    if os.getpid() != _process:
        return
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):  # the script died of an exception
        _lifetime.abort(communicators())
    try:
        wait_for_programs(at_exit=True)
    except KeyboardInterrupt:
        _lifetime.abort(communicators())
        wait_for_programs(at_exit=True)
    _markers.forget()
    if _private.distributed_job():  # its shutdown waits for all processes, so none may be waiting for this one
        _lifetime.close_all()
