"""What the ranks' flight recorders say of their communicators. Reading those needs nothing of their interpreters."""

import enum
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from covey import _status
from covey._errors import Error

_LONG = 0.3  # seconds, after which a wait for a rank that has finished is no accident of timing
_LONG_FOR_ANYONE = 1.0  # likewise, where it is not known who is waited for
_LONG_FOR_A_MATCHED_CALL = 2.0
_CLOCK_SLACK = 2.0  # a call is dated by the monitor's look before it
_GLANCE = 1.0  # for the ranks to answer, where they will be asked again
_PATIENCE = 10.0  # and where the answer decides whether a communicator is kept
_TALLY_MODULUS = 1 << 16


class Suspects(enum.Enum):
    """Which long waits count."""

    FOR_FINISHED = enum.auto()
    PERHAPS_FOR_FINISHED = enum.auto()  # also those that name no peer, as for a signal
    ALL = enum.auto()


class Stall(NamedTuple):
    communicator: str
    process: int
    call: str


def _open_communicators(process: int, patience: float) -> list[dict[str, Any]] | None:
    try:
        jobs = _status.describe(process, patience)["jobs"]
    except (Error, ValueError):  # as with COVEY_STATUS=off
        return None
    return [comm for job in jobs for comm in job["communicators"] if comm["state"] == "open"] if jobs else None


def _wait_of(rank: dict[str, Any]) -> tuple[str, float] | None:
    if (gpu := rank.get("gpu")) and gpu["wait"]:
        return gpu["wait"], gpu["seconds"]
    if rank.get("call") or rank.get("has_request"):
        return rank["call"]["text"] if rank["call"] else "a request", rank["seconds"]
    return None


def _is_stalled(rank: dict[str, Any], call: str, seconds: float, gone: list[dict[str, Any]], kind: Suspects) -> bool:
    counts = "host_collectives", "gpu_collectives"
    if any(other.get(count, 0) < rank[count] for other in gone for count in counts):
        return True
    if kind is Suspects.ALL:
        return seconds >= _LONG
    is_for_gone = any(other["rank"] in rank["waits_for"] for other in gone)
    if "#" in call:  # a collective that they have all made, unless a graph replays it: it may only be loading a kernel
        return is_for_gone and seconds >= _LONG_FOR_A_MATCHED_CALL
    if kind is Suspects.PERHAPS_FOR_FINISHED and not rank["waits_for"]:
        return seconds >= _LONG_FOR_ANYONE
    return is_for_gone and seconds >= _LONG


def stalls(running: Collection[int], finished: Collection[int], suspects: Suspects, quiet: float) -> list[Stall]:
    """The waits of the running processes, in the `quiet` seconds since the last of the others finished."""
    found = []
    for comm in _open_communicators(min(running), _GLANCE) or ():
        gone = [rank for rank in comm["ranks"] if rank.get("pid") in finished]
        for rank in comm["ranks"]:
            if rank.get("pid") in running and (wait := _wait_of(rank)):
                call, seconds = wait
                if _is_stalled(rank, call, min(seconds, quiet), gone, suspects):
                    found.append(Stall(comm["name"], rank["pid"], call))
    return found


def _is_in_step(ranks: list[dict[str, Any]], seconds: float) -> bool:
    if any("calls" not in rank or rank["call"] for rank in ranks):
        return False
    if len({(rank["host_collectives"], rank["gpu_collectives"]) for rank in ranks}) > 1:
        return False
    if all(rank["seconds"] > seconds + _CLOCK_SLACK for rank in ranks):  # a message may wait for a later cell
        return True
    return not sum(rank["message_tally"] for rank in ranks) % _TALLY_MODULUS


def out_of_step(process: int, began: float) -> set[str] | None:
    """The communicators on which calls made since `began` are without their match. None if that is not known."""
    comms = _open_communicators(process, _PATIENCE)
    seconds = time.monotonic() - began  # after the answer, so that no call of that time can seem older
    return None if comms is None else {comm["name"] for comm in comms if not _is_in_step(comm["ranks"], seconds)}
