"""covey.spawn with a thread for each rank."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from covey import _lifetime, _outcome
from covey._communicator import Communicator
from covey._errors import Error


def run(fn: Callable[..., Any], args: tuple[Any, ...], comms: list[Communicator]) -> list[Any]:
    results: list[Any] = [None] * len(comms)
    reports: queue.SimpleQueue[tuple[int, _outcome.Failure | None]] = queue.SimpleQueue()

    def be_rank(comm: Communicator) -> None:
        try:
            results[comm.rank] = _outcome.result_of(fn, comm, *args)
            comm.close()
        except BaseException as error:
            reports.put((comm.rank, _outcome.Failure.now(error)))
            _lifetime.abort([comm])
            with contextlib.suppress(Error):
                comm.close()
        else:
            reports.put((comm.rank, None))

    threads = [
        threading.Thread(target=be_rank, args=(comm,), name=f"covey rank {comm.rank}", daemon=True) for comm in comms
    ]
    running = set(range(len(comms)))
    failures: dict[int, _outcome.Failure] = {}
    try:
        for thread in threads:
            thread.start()
        while not _outcome.is_settled(failures, running):
            with contextlib.suppress(queue.Empty):
                rank, failure = reports.get(timeout=0.1)
                running.remove(rank)
                if failure:
                    failures[rank] = failure
    finally:
        if running or failures:
            _lifetime.abort([*comms, *_lifetime.open_communicators(threads)])
        # A thread cannot be killed, so one that is busy outside Covey is left to finish by itself.
        deadline = time.monotonic() + _outcome.GRACE
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, deadline - time.monotonic()))
    if failures:
        raise _outcome.first_cause(failures, len(comms))
    return results
