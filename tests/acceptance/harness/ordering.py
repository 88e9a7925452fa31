"""Ways to put events in order that hold however long a thread goes without the CPU."""

import contextlib
import ctypes
import os
import threading
import time
from pathlib import Path

from covey._status import describe
from harness import cuda

PATIENCE = 20  # seconds, for what is sure to happen


@contextlib.contextmanager
def held_up(me, stream=None):
    """What the block queues on a stream runs only once the block has ended."""
    stream = me.stream if stream is None else stream
    library, semaphore = ctypes.CDLL(None), (ctypes.c_uint64 * 8)()
    library.sem_init(semaphore, 0, 0)
    me.cleanup.callback(lambda _: me.drain(stream), semaphore)  # the stream still needs it after the block
    cuda.call("cuLaunchHostFunc", stream, library.sem_wait, semaphore)
    try:
        yield
    finally:
        library.sem_post(semaphore)


def wait_until(holds, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, f"{holds} never came to hold"
        time.sleep(0.01)


def when(holds, action, *arguments):
    """Acts on a new thread, which it returns."""
    thread = threading.Thread(target=lambda: (wait_until(holds), action(*arguments)))
    thread.start()
    return thread


def state_of(thread):
    """S if it sleeps and T if it is stopped, but R if it has only lost the CPU."""
    return Path(f"/proc/{thread}/stat").read_text().rpartition(")")[2].split()[0]


def wait_until_stopped(process):
    wait_until(lambda: state_of(process) == "T")


def is_running(process):
    try:
        return state_of(process) != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_gone(processes):
    assert processes and is_running(os.getpid())
    wait_until(lambda: not any(map(is_running, processes)))


def status_rows(name=None):
    """A row for each rank of each communicator of this job, or of those with that name."""
    comms = [comm for job in describe(os.getpid(), PATIENCE)["jobs"] for comm in job["communicators"]]
    return [row for comm in comms if name in (None, comm["name"]) for row in comm["ranks"]]


def is_waiting(row):
    """Of a rank in a status report: whether its GPU waits, or its call waits for a peer."""
    return (row.get("gpu") or {}).get("wait") or ((row.get("call") or row.get("has_request")) and row["waits_for"])


def waits_for(peer):
    return lambda row: peer in row.get("waits_for", ())


def wait_for_ranks(*job_ranks, holds=is_waiting, name=None):
    """Until each is so in some communicator, or one of that name. Meet first, so that their earlier calls are over.

    A deadline blames every rank that is late, so a test starts a short one only once the innocent are in their calls.
    """
    wait_until(lambda: {row["job_rank"] for row in status_rows(name) if holds(row)} >= set(job_ranks))
