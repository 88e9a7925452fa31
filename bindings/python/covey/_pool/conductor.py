"""The thread that owns a pool's processes. No KeyboardInterrupt can strike it, so what it begins it also ends."""

import atexit
import dataclasses
import itertools
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from covey import _rank_process
from covey._errors import Error, StateError
from covey._pool import waits
from covey._pool.crew import Crew
from covey._pool.messages import Order, Reply
from covey._pool.naming import named
from covey._pool.session import Session
from covey._pool.supervision import Errand, StateLost, Supervisor
from covey._pool.transcript import Transcript

_EXIT_GRACE = 5.0  # seconds for idle ranks to exit
_HASTY_EXIT_GRACE = 0.5  # and for those that have lost a peer or their GPU

_alive: set["Conductor"] = set()


def packed(function: Callable[..., Any], *arguments: Any) -> bytes:
    """A call that a rank makes, with its session as the first argument."""
    return _rank_process.CodePickler.dumps((function, arguments))


def _local_id() -> bytes:
    """Unlike covey.unique_id, it leads to no port."""
    from covey.ffi import check, ffi, lib

    made = ffi.new("covey_unique_id *")
    check(lib.covey_unique_id_create_local(made))
    return bytes(ffi.buffer(made))


@dataclasses.dataclass(frozen=True)
class Plan:
    devices: list[int]
    options: dict[str, Any]
    checked: bool


class Conductor:
    def __init__(self, plan: Plan, transcript: Transcript) -> None:
        self._plan, self._transcript = plan, transcript
        self._crew: Crew | None = None
        self._environment: Mapping[str, str] = {}
        self._numbers = itertools.count(1)
        self._work: queue.SimpleQueue[tuple[Callable[[Errand], None], Errand]] = queue.SimpleQueue()
        self._errand = Errand()
        self._lock = threading.RLock()
        self._process = os.getpid()
        self.closing: Errand | None = None
        self.generation = 0  # how many crews have started
        _alive.add(self)
        threading.Thread(target=self._serve, name="covey pool", daemon=True).start()

    # ---- For any thread ----

    @property
    def processes(self) -> list[int]:
        return list(crew.processes) if (crew := self._crew) else []

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def submit(self, work: Callable[[Errand], None], errand: Errand) -> None:
        if self.is_inherited:
            raise StateError("the pool belongs to the process that this one was forked from")
        with self._lock:
            if self.closing:
                raise StateError("the pool is closed; make another with covey.Pool")
            self._work.put((work, errand))

    def close(self) -> Errand | None:
        """Interrupts what runs, and waits for nothing."""
        if self.is_inherited:
            return None
        with self._lock:
            if not self.closing:
                self.closing = Errand()
                self._errand.interrupts.append(time.monotonic())
                self._work.put((lambda _: self._dismiss(_EXIT_GRACE), self.closing))
        return self.closing

    # ---- Its own thread ----

    def _serve(self) -> None:
        errand = None
        while errand is None or errand is not self.closing:
            work, errand = self._work.get()
            self._errand = errand
            errand.has_begun = True
            try:
                if errand is self.closing or not (self.closing or errand.interrupts):
                    work(errand)
                if self.closing and errand is not self.closing:
                    raise StateError("the pool was closed before this ended")
            except BaseException as error:
                errand.error = error
            self._errand = Errand()
            errand.finish()
            work, errand = self.restart, errand if errand is self.closing else None  # drops what they hold
        _alive.discard(self)

    def _dismiss(self, seconds: float) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.end(seconds)

    def _order(self, errand: Errand, call: bytes, ranks: Collection[int], shows_figures: bool = False) -> Supervisor:
        assert self._crew
        order = Order(next(self._numbers), call, _rank_process.search_path(), shows_figures)
        return Supervisor(self._crew, errand, order, ranks)

    def _meet(self, errand: Errand, call: bytes, is_interruptible: bool) -> dict[int, Reply]:
        meeting = self._order(errand, call, range(len(self._plan.devices)))
        meeting.watch_meeting(is_interruptible)
        for rank, reply in meeting.replies.items():
            if reply.report:
                raise reply.report.failure(rank).error
        return meeting.replies

    def restart(self, errand: Errand, environment: Mapping[str, str] | None = None) -> None:
        """By default in the environment of the last start."""
        self._dismiss(_EXIT_GRACE)
        self._environment = environment or self._environment
        plan = self._plan
        call = packed(Session.start, _rank_process.greeting(), plan.devices, plan.options, plan.checked)
        self._crew = Crew(len(plan.devices), self._transcript, self._environment)
        self.generation += 1
        try:
            self._meet(errand, call, is_interruptible=True)
        except BaseException as error:
            self._dismiss(0)
            if isinstance(error, StateLost):
                raise error.error from None
            raise

    def run(self, errand: Errand, call: bytes, ranks: Collection[int], shows_figures: bool) -> None:
        if not self._crew:
            self.restart(errand)
        assert self._crew
        try:
            if losses := self._crew.losses():
                raise StateLost.of(losses, " before this ran")
            self._run(self._crew, errand, call, ranks, shows_figures)
        except StateLost as loss:
            self._start_over(errand, loss.error)

    def _run(self, crew: Crew, errand: Errand, call: bytes, ranks: Collection[int], shows_figures: bool) -> None:
        began = time.monotonic()
        cell = self._order(errand, call, ranks, shows_figures)
        errand.replies = replies = cell.replies
        cell.watch_cell()
        errand.hint = ""
        has_failed = bool(errand.interrupts) or any(reply.report for reply in replies.values())  # a cell may catch one
        if has_failed:
            crew.abort(waits.out_of_step(crew.processes[0], began))
        is_hurt = any(reply.health.broken or reply.health.has_casualties for reply in replies.values())
        if (has_failed or is_hurt) and not self.closing:
            settling = self._order(errand, packed(Session.settle), crew.ranks, shows_figures)
            settling.watch_gpus()
            errand.failure = max(reply.health.broken or "" for reply in settling.replies.values())
            self._mend(crew, errand, tells_why=not has_failed)

    def _mend(self, crew: Crew, errand: Errand, tells_why: bool) -> None:
        call = packed(Session.mend, _local_id() if errand.failure else None, crew.reserve_port())
        try:
            replies = self._meet(errand, call, is_interruptible=False)
        except StateLost:
            raise
        except Exception as error:
            raise StateLost(Error(f"the ranks could not make a new communicator: {error}")) from None
        if busy := [rank for rank, reply in replies.items() if reply.health.busy]:
            errand.notices.append(
                f"a call that took no interrupt still runs on {named(busy)}. Cells run on another thread there until"
                " it returns; pool.restart() ends it"
            )
        if errand.failure:
            why = f" (the old one: {errand.failure.splitlines()[0]})" * tells_why
            errand.notices.append(f"comm is a new communicator, and the ranks' variables are kept{why}")
        if ended := sorted({name for reply in replies.values() for name in pickle.loads(reply.result or b"")}):
            errand.notices.append(f"a communicator has ended, so make these again: {', '.join(ended)}")

    def _start_over(self, errand: Errand, cause: Error) -> None:
        assert self._crew
        self._crew.abort()  # so that no kernel still waits when its process is killed
        self._dismiss(_HASTY_EXIT_GRACE)
        outcome = "The pool has been restarted, and its state is lost: run the cells that made its variables again"
        errand.hint = f"{cause}; the pool restarts"
        if self.closing:
            outcome = "The pool was closed, and its state is lost"
        else:
            try:
                self.restart(errand)
            except Exception as error:
                outcome = f"The pool's state is lost, and it will be restarted when it is next used ({error})"
        cause.args = (f"{cause}. {outcome}",)
        errand.error = cause


@atexit.register
def _close_all() -> None:
    for errand in filter(None, [conductor.close() for conductor in list(_alive)]):
        errand.wait(_EXIT_GRACE + 1)  # after which the ranks are killed with this process
