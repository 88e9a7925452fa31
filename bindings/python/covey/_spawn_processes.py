"""covey.spawn with a process for each rank: the parent's half, and then the rank's.

A rank gets its task, and sends back one report. It reports a failure before it aborts, so a cause is on its way before
any consequence exists.
"""

import contextlib
import os
import pickle
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from covey import _connect, _devices, _job, _lifetime, _outcome, _rank_process
from covey._errors import PeerLostError
from covey._rank_process import await_exit

_EXIT_GRACE = 30.0  # seconds for a rank to exit after it has returned


def _death(rank: int, code: int, when: str) -> _outcome.Failure:
    return _outcome.Failure(PeerLostError(f"rank {rank} {_job.describe_exit(code)} {when}", [rank]), 0.0, False)


def _collect(job: _job.Job, channels: list[Connection]) -> list[Any]:
    results: list[Any] = [None] * len(channels)
    failures: dict[int, _outcome.Failure] = {}
    running = set(range(len(channels)))
    hung_up: set[int] = set()
    while not _outcome.is_settled(failures, running):
        job.poll()  # first, so that whatever a dead rank wrote is read before it is blamed
        ready = wait([channels[rank] for rank in running - hung_up], 0.005 if running & hung_up else 0.1)
        for rank in sorted(running):
            report = None
            if channels[rank] in ready:
                try:
                    report = channels[rank].recv()
                except (EOFError, OSError):
                    hung_up.add(rank)
            if report is None and rank not in job.codes:
                continue
            running.remove(rank)
            if report is None:
                failures[rank] = _death(rank, job.codes[rank], "before its function returned")
            elif isinstance(report, bytes):
                results[rank] = pickle.loads(report)
            else:
                failures[rank] = report.failure(rank)
    if failures:
        raise _outcome.first_cause(failures, len(channels))
    return results


def run(fn: Callable[..., Any], args: tuple[Any, ...], devices: list[int], options: dict[str, Any]) -> list[Any]:
    task = _rank_process.CodePickler.dumps((fn, args))
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(_job.Job())
        channels = [
            stack.enter_context(_rank_process.start(job, be_rank, environment))
            for environment in _job.environments(len(devices))
        ]
        for channel, device in zip(channels, devices, strict=True):
            with contextlib.suppress(OSError):  # it died, which is reported below
                channel.send((_rank_process.greeting(), device, options))
                channel.send_bytes(task)
        try:
            results = _collect(job, channels)
        except BaseException:
            # The others have been aborted, and most end by themselves, which lets their own clean-up run.
            await_exit(job, 0.5)
            job.send_signal(signal.SIGTERM)
            await_exit(job, _outcome.GRACE)
            raise
        await_exit(job, _EXIT_GRACE)
        for rank, code in job.codes.items():
            if code:
                raise _death(rank, code, "after its function returned").error
    return results


def be_rank() -> None:
    process = os.getpid()
    with _rank_process.attach() as channel:
        greeting, device, options = channel.recv()
        try:
            _rank_process.take_over(*greeting)
            fn, args = pickle.loads(channel.recv_bytes())
            comm = _connect.init(device=_devices.of_rank(device, int(os.environ["COVEY_RANK"])), **options)
            result = cloudpickle.dumps(_outcome.result_of(fn, comm, *args))
            comm.close()
        except BaseException as error:
            if os.getpid() != process:  # a forked child is on its own way out
                raise
            channel.send(_rank_process.Report.of(error))
            _lifetime.abort(_lifetime.open_communicators())
        else:
            channel.send(result)
