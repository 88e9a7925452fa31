"""Keeps a communicator's programs in order when it passes from one thread to another.

On the CPU, XLA has a queue for each thread and device, and orders only the programs of one queue. (A GPU has one queue,
and so have programs that span several devices of the process.) A turn is a run of programs that one thread starts on
the same communicators. It ends with a marker, for which the next thread to use one of them waits. The marker is placed
before the first thread goes on to other communicators, because their calls may be waiting for the second thread's.
"""

import _thread
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from covey.jax import _markers, _private


class _Turn:
    def __init__(self, keys: frozenset[int], device: Any) -> None:
        self.keys: frozenset[int] | None = keys  # those of all its programs, until they differ or it ends
        self.covered = set(keys)  # those of any, until it ends
        self.device = device
        self.thread = threading.current_thread()
        self.queue = _markers.name_queue(device)
        self._marker: Callable[[], Any] | None = None
        self._array: Any = None
        self._lock = threading.Lock()

    def end(self) -> None:
        """On its thread, or in its queue."""
        with self._lock:
            if self._marker is None and _markers.in_use((self.device,)):
                self._marker = _markers.place((self.device,))
            self.keys, self.covered = None, set()

    def wait(self) -> None:
        if not _markers.in_use((self.device,)):
            return
        with _private.in_queue(self.queue):
            self.end()
        with self._lock:
            if self._array is None and self._marker:
                self._array = self._marker()
        if not self._array.is_deleted():  # as when all of jax.live_arrays() are freed
            self._array.block_until_ready()


class _Mine(threading.local):
    turn: _Turn | None = None


_mine = _Mine()
_other_threads = _thread._count  # all but the main one, and much cheaper to ask than threading.active_count
_latest: dict[int, _Turn] = {}  # by a communicator's key


def in_callback() -> bool:
    """Whether XLA has called this on a thread of its own, where to wait for programs is to wait for the caller."""
    if not isinstance(threading.current_thread(), threading._DummyThread):
        return False
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("jax.")


def wait_for_other_threads(keys: Iterable[int]) -> None:
    for key in keys:
        turn = _latest.get(key)
        if turn and turn is not _mine.turn and turn.queue != _private.get_queue():
            turn.wait()


def wait_for_ended_threads(ranks: Mapping[int, int]) -> None:
    """And for this one. A thread that lives may be another rank, whose programs wait for this thread's next.

    So may one that has ended, which shows in `ranks`: by a communicator's key, its rank in the job.
    """
    latest, me = _latest.copy(), threading.current_thread()
    others = set(threading.enumerate())
    own = {ranks[key] for key, turn in latest.items() if key in ranks and turn.thread is me}
    others |= {turn.thread for key, turn in latest.items() if key in ranks and own - {ranks[key]}}
    for turn in set(latest.values()):
        if turn.thread is me or turn.thread not in others:
            turn.wait()


def _take(keys: frozenset[int], device: Any) -> None:
    turn = _mine.turn
    if turn and turn.covered and turn.device is device and not _other_threads():
        turn.keys = None  # nobody is there to take over, so the cost of a marker is put off
    elif in_callback() or not _markers.in_use((device,)):  # the second after exit has begun
        return
    else:
        if turn:
            turn.end()
        turn = _Turn(keys, device)
    wait_for_other_threads(keys)
    turn.covered |= keys
    for key in keys:
        _latest[key] = turn
    _mine.turn = turn


def before_program(keys: frozenset[int], device: Any) -> Callable[[], None]:
    """What a thread calls each time that it starts a program on these communicators."""
    _markers.expect_programs_on((device,))

    def take_turn() -> None:
        turn = _mine.turn
        if turn is None or not (turn.keys == keys or (keys <= turn.covered and not _other_threads())):
            _take(keys, device)

    return take_turn


def used_keys() -> list[int]:
    return list(_latest)


def forget(key: int) -> None:
    _latest.pop(key, None)
