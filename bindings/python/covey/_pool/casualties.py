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
_UNHELD = {POOLS_NAME: "the splits of comm", "": "other communicators"}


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


def _torch_channels() -> list[Any]:
    """Those of the process groups, each of which has a communicator."""
    if "covey.torch" not in sys.modules:
        return []
    groups = list(sys.modules["torch"].distributed.distributed_c10d._world.pg_map)
    return [channel for group in groups for channel in getattr(group, "channels", ())]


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
            if channel := next((each for each in _torch_channels() if each.comm is comm), None):
                channel.is_reported = True  # or destroy_process_group would raise the failure, and stop half-way
                names.append("the process group (after destroy_process_group)")
            elif all(id(comm) != held for _, held in ended):
                names.append(_UNHELD.get(comm.name, f"the communicator {comm.name!r}"))
        return names
