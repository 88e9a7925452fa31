"""The processes of a local job, which all end when the job does or when its parent dies."""

import contextlib
import os
import secrets
import signal
from collections.abc import Mapping, Sequence

# They would tell a rank that it belongs to the job that launched this one.
_OTHER_LAUNCHERS = frozenset(
    (
        *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
        *("ROLE_RANK", "ROLE_WORLD_SIZE", "TORCHELASTIC_RUN_ID", "PMI_RANK", "PMI_SIZE", "PMIX_RANK"),
        *("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "SLURM_PROCID", "SLURM_LOCALID"),
    )
)
# It leads the job's process group, and kills that group when the parent's end of its pipe closes for any reason.
_GUARDIAN = "trap '' HUP INT QUIT TERM USR1 USR2; read line; kill -s KILL 0"


def environments(size: int, inherited: Mapping[str, str] = os.environ) -> list[dict[str, str]]:
    """Each rank's environment, from which covey.init() finds the others."""
    common = {
        name: value
        for name, value in inherited.items()
        if name not in _OTHER_LAUNCHERS and not name.startswith("OMPI_COMM_WORLD_")
    }
    common |= {"COVEY_SIZE": str(size), "COVEY_ID": secrets.token_hex(128)}  # with no address, so no port
    common.setdefault("PYTHONUNBUFFERED", "1")  # or a rank that is killed takes its last lines with it
    common.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // size)))
    return [common | {"COVEY_RANK": str(rank)} for rank in range(size)]


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


class Job:
    """Nothing here forks the interpreter, so it is safe beside threads and after CUDA has been used."""

    def __init__(self) -> None:
        self._processes: list[int] = []
        self.codes: dict[int, int] = {}  # of the ranks that have ended, in the order seen; negative for a signal
        watched, self._lifeline = os.pipe()
        try:
            self._group = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _GUARDIAN],
                {},
                file_actions=[(os.POSIX_SPAWN_DUP2, watched, 0)],
                setpgroup=0,
            )
        except BaseException:
            os.close(self._lifeline)
            raise
        finally:
            os.close(watched)

    def start(self, command: Sequence[str], environment: Mapping[str, str], descriptors: Mapping[int, int]) -> None:
        """Starts the next rank. `descriptors` maps its numbers to ours; its input is empty unless they give one."""
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, ours, its) for its, ours in descriptors.items()]
        if 0 not in descriptors:
            actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        self._processes.append(
            os.posix_spawnp(
                command[0],
                list(command),
                environment,
                file_actions=actions,
                setpgroup=self._group,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these
            )
        )

    @property
    def processes(self) -> list[int]:
        return list(self._processes)

    def poll(self) -> bool:
        """Updates `codes`, and tells whether all ranks have ended."""
        for rank in range(len(self._processes)):
            self._reap(rank, os.WNOHANG)
        return len(self.codes) == len(self._processes)

    def all_stopped(self) -> list[int]:
        """The ranks that have not ended, if a signal has stopped every one of them; otherwise none."""
        remaining = [rank for rank in range(len(self._processes)) if rank not in self.codes]
        peek = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        with contextlib.suppress(ChildProcessError):
            if all(os.waitid(os.P_PID, self._processes[rank], peek) for rank in remaining):
                return remaining
        return []

    def _reap(self, rank: int, options: int) -> None:
        if rank in self.codes:
            return
        try:
            process, status = os.waitpid(self._processes[rank], options)
        except ChildProcessError:  # SIGCHLD is ignored, so the code is lost
            process, status = self._processes[rank], 0
        if process:
            self.codes[rank] = os.waitstatus_to_exitcode(status)

    def send_signal(self, number: int) -> None:
        """Signals the ranks and their descendants, and any rank that has left the group."""
        for rank, process in enumerate(self._processes):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if rank not in self.codes and os.getpgid(process) != self._group:
                    os.kill(process, number)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._group, number)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.send_signal(signal.SIGKILL)
        os.close(self._lifeline)
        for rank in range(len(self._processes)):
            self._reap(rank, 0)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._group, 0)
