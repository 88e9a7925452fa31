"""What covey.spawn and covey.Pool share: how a rank's interpreter starts, and how code and exceptions travel.

A rank is a fresh interpreter that never imports the parent's __main__, and talks to the parent over one socket.
"""

import contextlib
import io
import linecache
import marshal
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from multiprocessing.connection import Connection, Pipe
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

from covey import _core, _job, _outcome, _settings
from covey._errors import Error

_CHANNEL = 3


class RankTraceback(Exception):
    """The traceback of an exception in another process, attached as its cause."""

    __module__ = "covey"


class Report(NamedTuple):
    """An exception on its way to the parent."""

    time: float
    consequence: bool
    pickled: bytes | None
    summary: str
    trace: str

    @staticmethod
    def of(error: BaseException) -> "Report":
        failure = _outcome.Failure.now(error)
        pickled = None
        if not isinstance(error, SystemExit):  # it would end the parent in silence
            with contextlib.suppress(Exception):
                pickled = cloudpickle.dumps(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return Report(failure.time, failure.consequence, pickled, summary, "".join(traceback.format_exception(error)))

    def failure(self, rank: int) -> _outcome.Failure:
        error: BaseException = Error(f"rank {rank} raised {self.summary}", [rank])
        with contextlib.suppress(Exception):  # not every exception survives pickling
            error = pickle.loads(self.pickled) if self.pickled else error
        error.__cause__ = RankTraceback(f"on rank {rank}\n{self.trace.rstrip()}")
        return _outcome.Failure(error, self.time, self.consequence)


def _load_code(marshalled: bytes, source: Any) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if source:
        linecache.cache.setdefault(code.co_filename, source)
    return code


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps what tracebacks need: code's file name, which cloudpickle drops, and a notebook's source."""

    @classmethod
    def dumps(cls, value: object) -> bytes:
        written = io.BytesIO()
        cls(written).dump(value)
        return written.getvalue()

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        source = linecache.cache.get(value.co_filename, ())
        return _load_code, (marshal.dumps(value), source if source[1:2] == (None,) else None)


def search_path() -> list[str]:
    return list(map(os.path.abspath, sys.path))


def start(
    job: _job.Job, main: Callable[[], None], environment: Mapping[str, str], outputs: Mapping[int, int] | None = None
) -> Connection:
    """Starts the job's next rank, which calls `main`, and is killed when the calling thread ends."""
    program = f"import sys; sys.path[:] = sys.argv[2:]; from {main.__module__} import {main.__name__} as main; main()"
    command = [sys.executable, "-c", program, str(os.getpid()), *search_path()]
    ours, theirs = Pipe()
    with theirs:
        try:
            job.start(command, environment, {**(outputs or {}), _CHANNEL: theirs.fileno()})
        except BaseException:
            ours.close()
            raise
    return ours


def greeting() -> tuple[list[str], dict[str, str | None]]:
    """What a rank takes over from this process."""
    return sys.argv, dict(_settings.given)


def take_over(argv: list[str], settings: dict[str, str | None]) -> None:
    sys.argv = argv
    for name, value in settings.items():
        _settings.set_setting(name, value)


def await_exit(job: _job.Job, seconds: float, any_of: Collection[int] = ()) -> None:
    """Waits for all ranks, or for one of those given."""
    deadline = time.monotonic() + seconds
    while not job.poll() and job.codes.keys().isdisjoint(any_of) and time.monotonic() < deadline:
        time.sleep(0.002)


def attach() -> Connection:
    """A rank's first step. It gives the channel to the parent."""
    # The job's guardian cannot notice the parent's death while a forked child of that parent lives.
    _core.set_parent_death_signal(signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):
        sys.exit()
    os.set_inheritable(_CHANNEL, False)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)  # so that ranks mix only whole lines
    return Connection(_CHANNEL)
