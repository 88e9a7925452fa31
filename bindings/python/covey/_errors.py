"""The exceptions, and which status raises which."""

import builtins
from collections.abc import Iterable


class Error(Exception):
    """A failure of Covey.

    `ranks` are the ranks at fault, where any are known, and `job_ranks` the job's numbers for the first cause. `cause`
    is what was wrong with them: "died", "silent", "left", "absent", "gpu_before", "gpu_inside", "stalled" or None.
    """

    __module__ = "covey"

    def __init__(
        self, message: str = "", ranks: Iterable[int] = (), job_ranks: Iterable[int] = (), cause: str | None = None
    ) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
        self.job_ranks = list(job_ranks)
        self.cause = cause


class MismatchError(Error):
    """Ranks disagree about a call or a setting."""

    __module__ = "covey"


class TimeoutError(Error, builtins.TimeoutError):
    """A deadline passed."""

    __module__ = "covey"


class PeerLostError(Error):
    """A rank died, or closed while it was needed."""

    __module__ = "covey"


class AbortedError(Error):
    """A rank called abort(), or was interrupted."""

    __module__ = "covey"


class RevokedError(Error):
    """A rank called revoke(), or shrink() or grow() replaced the communicator."""

    __module__ = "covey"


class DeadlockError(Error):
    """Messages wait for each other in a cycle."""

    __module__ = "covey"


class StateError(Error, RuntimeError):
    """The call is not allowed now: after close(), from a second thread, in a group, or in a forked child."""

    __module__ = "covey"


class UnavailableError(Error):
    """This machine lacks something: a GPU, a driver or a compiler."""

    __module__ = "covey"


class OutOfMemoryError(Error, MemoryError):
    """Host or GPU memory ran out."""

    __module__ = "covey"


class CudaError(Error):
    """A CUDA call failed."""

    __module__ = "covey"


class CompileError(Error):
    """GPU code does not compile or link. The message holds the compiler's log."""

    __module__ = "covey"


FAILURES = Error, ValueError  # of a communicator, which a checked kernel's bad argument fails
made = 0  # how many the core has raised, by which a pool knows whether a cell has seen a failure

_ARGUMENT = 2
_CLASSES: dict[int, type[Error]] = {
    3: StateError,
    4: MismatchError,
    5: TimeoutError,
    6: PeerLostError,
    7: AbortedError,
    8: DeadlockError,
    9: AbortedError,  # the interrupted thread itself gets its signal handler's exception
    10: UnavailableError,
    11: OutOfMemoryError,
    13: CudaError,
    14: CompileError,
    15: RevokedError,
}


def from_status(
    status: int, message: str, ranks: Iterable[int], job_ranks: Iterable[int] = (), cause: str | None = None
) -> Exception:
    """The exception for a covey_status."""
    global made
    made += 1
    if status == _ARGUMENT:
        return ValueError(message)
    return _CLASSES.get(status, Error)(message, ranks, job_ranks, cause)
