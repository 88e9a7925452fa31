"""Creates a group's communicators through PyTorch's store.

A store can outlive the ranks: torchrun keeps it over restarts, and a script may reuse it after destroying its groups.
So no key is trusted to be fresh. Rank 0 names a random round, and the others post their offers under whichever round
is named now. Each accepts only an answer that holds its own offer, which is random too.
"""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

from covey import _connect, _errors, _settings
from covey._communicator import Communicator
from covey.torch._failures import Roster

_ROUND = "covey/round"
_LONGEST_NAP = 0.05
_SETTING_OF = {"NCCL_SOCKET_IFNAME": "interface", "GLOO_SOCKET_IFNAME": "interface", "NCCL_IB_HCA": "verbs_devices"}

_settings_lock = threading.Lock()


@contextlib.contextmanager
def _network_settings() -> Iterator[None]:
    """Where Covey's own settings say nothing, NCCL's and Gloo's variables choose, and errors name them."""
    taken = {}
    try:
        with _settings_lock:
            for variable, name in _SETTING_OF.items():
                if os.environ.get(variable) and not _settings.get_setting(name).value:
                    _settings.set_setting(name, os.environ[variable])
                    taken[name] = variable
        yield
    except _errors.Error as error:
        for name, variable in taken.items():
            error.args = (str(error).replace(f"COVEY_{name.upper()}", variable),)
        raise
    finally:
        for name in taken:
            _settings.set_setting(name, None)


class _Exchange:
    """One all-gather of bytes."""

    def __init__(self, store: Any, roster: Roster, timeout: float) -> None:
        self._store = store
        self._roster = roster
        self._timeout = timeout
        self._round = ""

    def _key(self, name: int | str) -> str:
        return f"covey/{self._round}/{name}"

    def _looks(self) -> Iterator[None]:
        """A wait in the store could be neither interrupted nor told that the round has changed."""
        start = time.monotonic()
        yield
        while (waited := time.monotonic() - start) < self._timeout:
            time.sleep(min(0.0002 + waited / 8, _LONGEST_NAP))
            yield

    def _timed_out(self, ranks: list[int]) -> _errors.Error:
        text = f"creation timed out after {self._timeout:g} s; every rank of a group must create it, in the same order"
        return _errors.TimeoutError(text, ranks, cause="absent")

    def _absent(self) -> list[int]:
        return [rank for rank in range(1, self._roster.size) if not self._store.check([self._key(rank)])]

    def _lead(self, mine: bytes) -> bytes:
        self._round = secrets.token_hex(8)
        self._store.set(_ROUND, self._round)
        keys = [self._key(rank) for rank in range(1, self._roster.size)]
        if not any(self._store.check(keys) for _ in self._looks()):
            raise self._timed_out(self._absent())
        answer = mine + b"".join(self._store.get(key) for key in keys)
        self._store.set(self._key("all"), answer)
        return answer

    def _follow(self, mine: bytes) -> bytes:
        is_stale = False
        for _ in self._looks():
            named = self._store.get(_ROUND).decode() if self._store.check([_ROUND]) else ""
            if named and named != self._round:
                self._round, is_stale = named, False
                self._store.set(self._key(self._roster.rank), mine)
            if named and not is_stale and self._store.check([self._key("all")]):
                answer: bytes = self._store.get(self._key("all"))
                if mine in answer:
                    return answer
                is_stale = True
        raise self._timed_out([0] if is_stale or not self._round else self._absent() or [0])

    def __call__(self, mine: bytes) -> list[bytes]:
        if self._roster.size == 1:
            return [mine]
        answer = self._follow(mine) if self._roster.rank else self._lead(mine)
        return [answer[at : at + len(mine)] for at in range(0, len(answer), len(mine))]

    def erase(self) -> None:
        """The offers hold secrets, which nobody needs once all have joined."""
        if self._roster.rank == 0 and self._round:
            with contextlib.suppress(RuntimeError):  # not every store can delete
                for key in (_ROUND, self._key("all"), *map(self._key, range(1, self._roster.size))):
                    self._store.delete_key(key)


def connect(store: Any, roster: Roster, timeout: float, purposes: list[str]) -> list[Communicator]:
    """Collective. One communicator for each purpose, which goes into its name."""
    exchange = _Exchange(store, roster, timeout)
    first, *others = (f"{roster.name}:{purpose}" for purpose in purposes)
    limits: dict[str, Any] = {"timeout": timeout, "connect_timeout": timeout}
    try:
        with _network_settings(), contextlib.ExitStack() as stack:
            comms = [stack.enter_context(_connect.connect(exchange, roster.rank, roster.size, name=first, **limits))]
            exchange.erase()  # before the splits, which keep the others from returning and from ending the store
            comms += [stack.enter_context(comms[0].split(0, name=name, **limits)) for name in others]
            stack.pop_all()
    except _errors.Error as error:
        raise roster.translate(error) from error
    return comms
