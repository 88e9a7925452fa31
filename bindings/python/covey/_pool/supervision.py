"""Sees one order through on the ranks: it ends the waits that a failure has made endless, and passes interrupts on."""

import contextlib
import math
import queue
import time
from collections.abc import Collection

from covey import _outcome
from covey._errors import CudaError, Error, PeerLostError
from covey._pool import waits
from covey._pool.crew import Crew
from covey._pool.messages import Order, Reply, Stop
from covey._pool.naming import named
from covey._pool.transcript import fold

_TICK = 0.05  # all in seconds
_BETWEEN_LOOKS = 0.2
_BETWEEN_HINTS = 2.0
_BETWEEN_STOPS = 0.5
_UNTIL_WARNING = 3.0
_UNTIL_RESTART = 10.0


class StateLost(Exception):
    """Only new processes can go on."""

    def __init__(self, error: Error) -> None:
        self.error = error

    @staticmethod
    def of(losses: dict[int, str], when: str = "") -> "StateLost":
        groups = fold(losses)
        fates = (f"{named(ranks)} {fate.replace('was ', 'were ') if ranks[1:] else fate}" for ranks, fate in groups)
        return StateLost(PeerLostError(", and ".join(fates) + when, sorted(losses), sorted(losses), "died"))


class Errand:
    """One call of the pool, as its caller and the conductor's thread share it."""

    def __init__(self) -> None:
        self.has_begun = self.is_done = False
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, no interrupt can leave it locked
        self.interrupts: list[float] = []  # when each came
        self.running: list[int] = []
        self.hint = ""  # why it goes on
        self.replies: dict[int, Reply] = {}
        self.notices: list[str] = []
        self.failure = ""  # of the communicator that was replaced
        self.error: BaseException | None = None  # that outranks the replies'

    def finish(self) -> None:
        self.is_done = True
        self._bell.put(None)

    def wait(self, seconds: float) -> bool:
        with contextlib.suppress(queue.Empty):
            if not self.is_done:
                self._bell.get(timeout=seconds)
        return self.is_done


class Supervisor:
    def __init__(self, crew: Crew, errand: Errand, order: Order, ranks: Collection[int]) -> None:
        self._crew, self._errand, self._number = crew, errand, order.number
        self._running = set(ranks)
        self.replies: dict[int, Reply] = {}
        self._began = self._looked = self._replied = time.monotonic()
        self._stopped = -math.inf
        crew.send(ranks, order)

    def _goes_on(self) -> bool:
        self._errand.running = sorted(self._running)
        received = self._crew.receive(_TICK)
        if received and received[1].number == self._number and received[0] in self._running:
            self._running.remove(received[0])
            self._replied = time.monotonic()
            self.replies[received[0]] = received[1]
            if fatal := received[1].health.fatal:
                rank = received[0]
                raise StateLost(CudaError(f"rank {rank} had a fatal CUDA error: {fatal}", [rank], [rank]))
        if losses := self._crew.losses():
            raise StateLost.of(losses)
        return bool(self._running)

    def _stalls(self, kind: waits.Suspects) -> list[waits.Stall]:
        processes = self._crew.processes
        running = {processes[rank] for rank in self._running}
        found = waits.stalls(running, set(processes) - running, kind, time.monotonic() - self._replied)
        self._looked = time.monotonic()
        return found

    def _end_stalls(self) -> bool:
        if time.monotonic() < self._looked + _BETWEEN_LOOKS:
            return False
        stalls = self._stalls(waits.Suspects.ALL if self._errand.interrupts else waits.Suspects.PERHAPS_FOR_FINISHED)
        if stalls:
            self._crew.abort(stall.communicator for stall in stalls)
        return bool(stalls)

    def _stop(self) -> None:
        # A rank's listener may not get the GIL, so the first signal comes from here.
        if self._stopped == -math.inf and self._errand.interrupts:
            self._crew.interrupt_all()
        elif self._stopped == -math.inf:
            self._crew.interrupt(self._running)
        if time.monotonic() > self._stopped + _BETWEEN_STOPS:
            self._stopped = time.monotonic()
            self._crew.send(self._running, Stop(self._number))

    def _run_out_of_patience(self, what: str) -> None:
        """Only an interrupt may cost the state. One that comes after the warning does so at once."""
        interrupts = self._errand.interrupts
        if not interrupts:
            return
        since = max(interrupts[0], self._began)
        if time.monotonic() > since + _UNTIL_RESTART or interrupts[-1] > since + _UNTIL_WARNING:
            raise StateLost(Error(f"the interrupt did not stop {what} {named(self._running)}", sorted(self._running)))
        if time.monotonic() > since + _UNTIL_WARNING:
            self._errand.hint = (
                f"the interrupt has not stopped {what} {named(self._running)}; the pool restarts and loses its state"
                f" {_UNTIL_RESTART:g} s after it, or at the next one"
            )

    def _give_hint(self) -> None:
        if len(self._running) == len(self._crew.ranks) or time.monotonic() < self._looked + _BETWEEN_HINTS:
            return
        if not (stalls := self._stalls(waits.Suspects.FOR_FINISHED)):
            self._errand.hint = ""
        else:
            waiting = {self._crew.processes.index(stall.process) for stall in stalls}
            absent = named(set(self._crew.ranks) - self._running)
            self._errand.hint = (
                f"{stalls[0].call} waits on {named(waiting)}, but the cell is not running on {absent};"
                " an interrupt ends the wait"
            )

    def watch_cell(self) -> None:
        """After a rank's failure the others may finish, so that a mistake that all make costs no communicator."""
        failed, is_stopping = math.inf, False
        while self._goes_on():
            if failed == math.inf and (faults := {rank: r.report for rank, r in self.replies.items() if r.report}):
                failed = self._looked = time.monotonic()
                [(rank, report)] = faults.items()
                self._errand.hint = "" if self._errand.interrupts else f"rank {rank} raised {report.summary[:200]}"
            if failed == math.inf and not self._errand.interrupts:
                self._give_hint()
                continue
            if is_stopping or self._errand.interrupts or time.monotonic() > failed + _outcome.GRACE:
                self._stop()
            is_stopping |= self._end_stalls()
            self._run_out_of_patience("the cell on")

    def watch_gpus(self) -> None:
        """Waits for the GPU work that a failed cell has left, which may itself wait for what will never come."""
        has_aborted = False
        while self._goes_on():
            self._end_stalls()
            if not has_aborted and time.monotonic() > self._began + _outcome.GRACE:
                self._crew.abort()
                self._errand.hint = f"the cell has ended, but not its work on the GPU of {named(self._running)}"
                has_aborted = True
            self._run_out_of_patience("the GPU of")

    def watch_meeting(self, is_interruptible: bool) -> None:
        """Of all ranks in a new communicator. It ends with the first failure, since the others cannot succeed."""
        interrupts = len(self._errand.interrupts)
        while self._goes_on() and not any(reply.report for reply in self.replies.values()):
            if is_interruptible and len(self._errand.interrupts) > interrupts:
                raise StateLost(Error("the ranks were interrupted as they started"))
            if not is_interruptible:
                self._run_out_of_patience("the recovery of")
