"""Messages on the host, with receives from any source.

Covey's receives name their peer. So one from any source first listens: it probes each peer in turn, and becomes an
ordinary receive once a message has come. Those with one tag are served in the order in which they were made.
"""

import threading
import time
from typing import Any

from torch import Tensor

from covey import _errors
from covey._communicator import Communicator
from covey.torch import _futures
from covey.torch._channels import Channel, Options
from covey.torch._compiler import untraced
from covey.torch._failures import Roster
from covey.torch._job import Job
from covey.torch._work import Timeout, Work, seconds_of, timed_out

_LONGEST_NAP = 0.01


@untraced
class Listener(Work):
    def __init__(self, job: Job, target: Tensor, tag: int, options: Options, timeout: float) -> None:
        Work.__init__(self, job.results)
        self.job, self.target, self.tag, self.options, self.seconds = job, target, tag, options, timeout
        self.since = time.monotonic()
        self._settled = threading.Event()
        self._outcome_of_match: Any = None  # the receive's work, or an exception

    def settle(self, outcome: Work | Exception) -> None:
        self._outcome_of_match = outcome
        self._settled.set()

    def _receive(self, timeout: Timeout = None) -> Any:
        if not self._settled.wait(seconds_of(timeout) or None):
            raise timed_out(timeout)
        if isinstance(self._outcome_of_match, Exception):
            raise self._outcome_of_match
        return self._outcome_of_match

    def wait(self, timeout: Timeout = None) -> bool:
        return bool(self._receive(timeout).wait(timeout))

    def is_completed(self) -> bool:
        outcome = self._outcome_of_match
        return outcome is not None and (isinstance(outcome, Exception) or outcome.is_completed())

    def exception(self) -> Exception | None:
        outcome = self._outcome_of_match
        return outcome if outcome is None or isinstance(outcome, Exception) else outcome.exception()

    def source_rank(self) -> int:
        return int(self._receive().source_rank())

    _source_rank = source_rank

    def get_future(self) -> Any:
        outcome = self._outcome_of_match
        return outcome.get_future() if isinstance(outcome, Work) else _futures.after(self._value)


class MessageChannel(Channel):
    def __init__(self, comm: Communicator, roster: Roster) -> None:
        super().__init__(comm, roster)
        self._listeners: list[Listener] = []
        self._is_polled = False
        self._last_source = -1  # the search starts after it, so that no peer is starved

    def start(self, job: Job, options: Options, source: int | None = None) -> Work:
        if self._listeners and source is not None:
            self._match_all()  # they were first
        return super().start(job, options, source)

    def listen(self, job: Job, target: Tensor, tag: int, options: Options, timeout: float) -> Work:
        listener = Listener(job, target, tag, options, timeout)
        with self.lock:
            self._listeners.append(listener)
            self._match_all()
            if self._listeners and not self._is_polled:
                self._is_polled = True
                _futures.start(self._poll)
        return listener

    def _find_source(self, listener: Listener) -> int | None:
        size, gone = self.roster.size, []
        for step in range(1, size + 1):
            peer = (self._last_source + step) % size
            try:
                if self.comm.probe(peer, listener.tag):
                    return peer
            except _errors.PeerLostError:
                self.comm.check()  # a peer that has only left is no failure
                gone.append(peer)
        if gone and len(gone) == size - 1:
            raise _errors.PeerLostError("a receive from any source cannot finish: all others have left", sorted(gone))
        if time.monotonic() - listener.since > listener.seconds:
            text = f"a receive from any source with tag {listener.tag} timed out after {listener.seconds:g} s"
            raise _errors.TimeoutError(text)
        return None

    def _match(self, listener: Listener) -> bool:
        try:
            source = self._find_source(listener)
            if source is None:
                return False
            self._last_source = source
            listener.job.steps.append((Communicator.recv, (listener.target, source, listener.tag), {}))
            listener.settle(super().start(listener.job, listener.options, source))
        except _errors.Error as error:
            listener.settle(self.report(error))
        except Exception as error:  # its waiter must not wait for ever
            listener.settle(error)
        return True

    def _match_all(self) -> None:
        with self.lock:
            unmatched: list[Listener] = []
            for listener in self._listeners:
                if any(earlier.tag == listener.tag for earlier in unmatched) or not self._match(listener):
                    unmatched.append(listener)
            self._listeners = unmatched

    def _poll(self) -> None:
        while True:
            with self.lock:
                self._match_all()
                self._is_polled = bool(self._listeners)
                if not self._is_polled:
                    return
                waited = time.monotonic() - self._listeners[-1].since
            time.sleep(min(waited / 16, _LONGEST_NAP))
