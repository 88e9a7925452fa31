"""What a rank has lost with its failed communicators, so that the pool can say what to make again."""

import sys
import weakref
from collections.abc import Mapping
from typing import Any

from covey import _core, _lifetime
from covey._communicator import Communicator
from covey._errors import FAILURES
from covey._window import Window

POOLS_NAME = "pool"  # of its communicator, which splits inherit


def failure_of(value: Any) -> Exception | None:
    """None unless it is a communicator that has failed or been closed."""
    try:
        if issubclass(type(value), Communicator):  # isinstance would wake a lazy proxy
            value.check()
    except FAILURES as error:
        return error
    return None


def _has_ended(value: Any) -> bool:
    if issubclass(type(value), Window):
        return failure_of(value._comm) is not None
    if type(value) is _core.Flow:
        try:
            _ = value.device_handle
        except FAILURES:
            return True
    return failure_of(value) is not None and not value.closed


def _described(comm: _core.Communicator) -> str:
    """For one that no variable holds."""
    if comm.name == POOLS_NAME:
        return "the splits of comm"
    if "covey.torch" in sys.modules and sys.modules["torch"].distributed.is_initialized():
        return "the process group (after destroy_process_group)"
    return f"the communicator {comm.name!r}" if comm.name else "other communicators"


class Casualties:
    """Each is told of once."""

    def __init__(self) -> None:
        self._told_communicators: weakref.WeakSet[_core.Communicator] = weakref.WeakSet()
        self._told_variables: set[tuple[str, int]] = set()

    def untold_communicators(self) -> list[_core.Communicator]:
        untold = (comm for comm in _lifetime.open_communicators() if comm not in self._told_communicators)
        return [comm for comm in untold if failure_of(comm)]

    def tell(self, variables: Mapping[str, Any]) -> list[str]:
        ended = {(name, id(value)) for name, value in list(variables.items()) if _has_ended(value)}
        names = [name for name, _ in ended - self._told_variables]
        self._told_variables = ended
        for comm in self.untold_communicators():
            self._told_communicators.add(comm)
            if all(id(comm) != held for _, held in ended):
                names.append(_described(comm))
        # Or destroy_process_group would raise the failure once more, and stop half-way.
        for channel in list(getattr(sys.modules.get("covey.torch._watchdog"), "_watched", ())):
            channel.is_reported |= channel.comm in self._told_communicators
        return names
