"""Completes the futures of work that only a blocking wait can follow.

Whoever completes a future runs its callbacks, which may start more work and wait for its future. So each pending one
has a thread of its own. Threads are reused, and end when they have been idle for a while.
"""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch

_IDLE_SECONDS = 10

Task = Callable[[], None]


class _Crew:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[queue.SimpleQueue[Task]] = []
        self._busy = 0
        self._quiet = threading.Condition(self._lock)

    def start(self, task: Task) -> None:
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
            self._busy += 1
        if inbox is None:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name="covey-future", daemon=True).start()
        inbox.put(task)

    def _serve(self, inbox: "queue.SimpleQueue[Task]") -> None:
        while True:
            try:
                task = inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle:
                        return self._idle.remove(inbox)
                continue
            try:
                task()
            finally:
                del task
                with self._lock:
                    self._busy -= 1
                    self._quiet.notify_all()
            with self._lock:
                self._idle.append(inbox)

    def settle(self, seconds: float) -> None:
        with self._lock:
            self._quiet.wait_for(lambda: self._busy == 0, seconds)


_crew = _Crew()
os.register_at_fork(after_in_child=_crew.__init__)  # type: ignore[misc]


def start(task: Task) -> None:
    _crew.start(task)


def settle(seconds: float) -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    _crew.settle(seconds)


def _new(device: Any) -> Any:
    return torch.futures.Future(devices=[device] if device is not None and device.type == "cuda" else None)


def completed(value: Any, device: Any = None) -> Any:
    """For CUDA tensors, its users' streams wait for what the current stream holds now."""
    future = _new(device)
    future.set_result(value)
    return future


def after(wait: Callable[[], Any], device: Any = None) -> Any:
    """The future of what `wait` returns or raises."""
    # set_exception is invisible to C++, which would take the exception for a value. A callback that raises is not.
    source = _new(device)
    future = source.then(lambda done: done.value())

    def run() -> None:
        try:
            value = wait()
        except Exception as error:
            source.set_exception(error)
        else:
            source.set_result(value)

    _crew.start(run)
    return future
