"""What a pool and its ranks say to each other, and the line that carries it."""

import contextlib
import os
import queue
import socket
import threading
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from covey._display import Table
from covey._rank_process import Report

Bundle = dict[str, Any]  # a value's forms, by MIME type
Shown = Bundle | Table


class Order(NamedTuple):
    number: int
    call: bytes  # a pickled function of the rank's session, and its other arguments
    search_path: list[str]
    shows_figures: bool


class Stop(NamedTuple):
    """Interrupts an order. It is repeated for as long as that goes on."""

    number: int


class Abort(NamedTuple):
    names: frozenset[str] | None  # of the communicators; None is all


class Health(NamedTuple):
    """Of a rank, once its GPU has finished its work."""

    fatal: str | None = None  # the CUDA error that has ruined its context
    broken: str | None = None  # why the pool's communicator cannot be used
    fault: Report | None = None  # that failure, unless the program asked for it
    saw_error: bool = False  # the order met an error of Covey's, and so has had its chance to handle the fault
    has_casualties: bool = False  # another communicator has failed
    busy: bool = False  # an earlier order still runs


class Reply(NamedTuple):
    """To an order: a result and the health, or else a report."""

    number: int
    result: bytes | None = None
    health: Health = Health()
    report: Report | None = None
    unfetched: Report | None = None  # in place of a result that cannot be pickled; the order itself has succeeded


class Display(NamedTuple):
    """The rank then waits for Displayed, so that its place among the rank's other output is known."""

    number: int
    shown: Shown


class Displayed(NamedTuple):
    number: int


class Quit(NamedTuple):
    pass


class Line:
    """A channel that is written by a thread of its own, so that no sender waits and no interrupt tears a message."""

    def __init__(self, channel: Connection) -> None:
        self.channel = channel
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="covey pool writer", daemon=True)
        self._writer.start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def receive(self) -> Any:
        """None once the other end has gone."""
        try:
            return self.channel.recv()
        except (EOFError, OSError):
            return None

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self.channel.send(message)
                del message  # which may be large

    def hang_up(self) -> None:
        """Ends both directions, even if a forked child still holds the other end."""
        with socket.socket(fileno=os.dup(self.channel.fileno())) as end:
            end.setblocking(True)  # a default timeout would have changed the descriptor that this shares
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self._outbox.put(None)
        self._writer.join()
