"""A private MPS server, under which processes that share a GPU run side by side."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from covey.bench.results import BenchError

CONTROL = "nvidia-cuda-mps-control"
CONTROL_SECONDS = 5


def is_installed() -> bool:
    return shutil.which(CONTROL) is not None


def absent(directory: Path) -> dict[str, str]:
    """The environment in which a client finds no server, even if the machine runs one."""
    return {"CUDA_MPS_PIPE_DIRECTORY": str(directory), "CUDA_MPS_LOG_DIRECTORY": str(directory)}


def _control(directory: Path, arguments: list[str], command: str) -> bool:
    # Output goes to a file, because the daemon would hold a pipe open.
    with (directory / "mps.out").open("ab") as output:
        try:
            subprocess.run(
                [CONTROL, *arguments],
                input=command.encode(),
                stdout=output,
                stderr=output,
                env=os.environ | absent(directory),
                timeout=CONTROL_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError:
            return False
    return True


def _is_running(pid: int) -> bool:
    try:
        return CONTROL.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def _stop(directory: Path) -> None:
    """Waits until the daemon is gone, so that the next launch has the GPU to itself."""
    try:
        daemon = int((directory / f"{CONTROL}.pid").read_text())
    except (OSError, ValueError):
        daemon = 0
    if not _control(directory, [], "quit\n"):
        _control(directory, [], "quit -t 1\n")
    deadline = time.monotonic() + CONTROL_SECONDS
    while _is_running(daemon):
        if time.monotonic() > deadline:
            os.kill(daemon, signal.SIGKILL)
            return
        time.sleep(0.02)


@contextlib.contextmanager
def server(directory: Path) -> Iterator[dict[str, str]]:
    """Gives the clients' environment. Use one for each launch: after a client is killed it refuses the next ones."""
    if not _control(directory, ["-d"], ""):
        raise BenchError(f"MPS did not start: {(directory / 'mps.out').read_text(errors='replace').strip()}")
    try:
        yield absent(directory)
    finally:
        _stop(directory)
