"""covey run: starts a program once for each rank, and labels what the ranks print."""

import argparse
import contextlib
import os
import selectors
import signal
import sys
import time

from covey import _connect, _job, _nccl

_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_REPORT_GRACE = 1.0  # seconds for the other ranks to print their own errors
_KILL_GRACE = 5.0  # seconds from a request to end until SIGKILL
_LONGEST_LINE = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--ranks", type=int, help="how many ranks to start")
    parser.add_argument(
        "--nccl",
        action="store_true",
        help="put Covey in NCCL's place; without -n, run the program once, as it is: it may be a launcher, or a rank",
    )
    parser.add_argument("--no-label", action="store_true", help="do not start each line of output with its rank")
    parser.add_argument("--keep-going", action="store_true", help="when a rank fails, let the others run on")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a command, or a Python script, with its arguments")


class _Output:
    """One stream of one rank, passed on in whole lines so that ranks do not mix."""

    def __init__(self, target: int, label: bytes) -> None:
        self._target = target
        self._label = label
        self._rest = b""

    def feed(self, data: bytes) -> None:
        """Empty data ends the stream."""
        lines = (self._rest + data).splitlines(keepends=True)
        whole = not lines or lines[-1].endswith(b"\n") or (lines[-1].endswith(b"\r") and len(lines) == 1)
        self._rest = b"" if whole else lines.pop()
        if self._rest and (not data or len(self._rest) > _LONGEST_LINE):
            lines.append(self._rest + b"\n" if self._label else self._rest)
            self._rest = b""
        pending = memoryview(b"".join(self._label + line for line in lines))
        while pending:
            try:
                pending = pending[os.write(self._target, pending) :]
            except BlockingIOError:
                time.sleep(0.005)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"covey run: {message}", file=sys.stderr, flush=True)


def _environments(size: int, has_nccl: bool) -> list[dict[str, str]]:
    if not has_nccl:
        return _job.environments(size)
    return _nccl.with_torchrun_variables(_job.environments(size, _nccl.environment(os.environ)))


def _start(
    job: _job.Job,
    outputs: selectors.BaseSelector,
    command: list[str],
    environments: list[dict[str, str]],
    labelled: bool,
) -> None:
    for rank, environment in enumerate(environments):
        label = f"[{rank:>{len(str(len(environments) - 1))}}] ".encode() if labelled else b""
        descriptors = {}
        for target in (1, 2):
            ours, descriptors[target] = os.pipe()
            outputs.register(ours, selectors.EVENT_READ, _Output(target, label))
        # The ranks are not the terminal's foreground group, so reading it would stop them.
        given = {0: 0} if rank == 0 and sys.stdin is not None and not os.isatty(0) else {}
        try:
            job.start(command, environment, descriptors | given)
        finally:
            for theirs in descriptors.values():
                os.close(theirs)


def _pass_on(outputs: selectors.BaseSelector, timeout: float) -> bool:
    """Tells whether there was any output."""
    events = outputs.select(timeout)
    for key, _ in events:
        data = os.read(key.fd, 1 << 16)
        try:
            key.data.feed(data)
        except OSError:  # our reader has gone, so the rank finds its own pipe closed too
            data = b""
        if not data:
            outputs.unregister(key.fd)
            os.close(key.fd)
    return bool(events)


def _suspend(job: _job.Job) -> None:
    """Ctrl-Z reaches only the terminal's foreground group, which the ranks are not in."""
    job.send_signal(signal.SIGSTOP)
    signal.raise_signal(signal.SIGSTOP)
    job.send_signal(signal.SIGCONT)


def _code_of(status: int) -> int:
    return status if status > 0 else 128 - status


class _Survivors:
    """With --keep-going: tells of each failure, and decides when the job has ended and whether it succeeded."""

    def __init__(self, job: _job.Job) -> None:
        self._job = job
        self._told = 0
        self._active_at = time.monotonic()
        self._has_outlived = False  # whether a rank has succeeded since the last failure
        self._left_behind: list[int] = []  # the remaining ranks, if all were stopped when the last other one ended

    def outcome(self, ended: bool) -> int | None:
        codes = list(self._job.codes.items())
        news, self._told = codes[self._told :], len(codes)
        for rank, status in news:
            if status:
                _say(f"rank {rank} {_job.describe_exit(status)}{'' if ended else '; the other ranks go on'}")
        if news:
            self._has_outlived = any(status == 0 for _, status in news)
            self._left_behind = self._job.all_stopped()
        if not ended and not self._only_stopped_ranks_remain():
            return None
        failures = [status for _, status in codes if status]
        return _code_of(failures[0]) if failures and not self._has_outlived else 0

    def _only_stopped_ranks_remain(self) -> bool:
        """The others have gone on without those, so nothing would ever end them."""
        stopped = self._job.all_stopped() if self._has_outlived or self._left_behind else []
        if not stopped:
            self._left_behind = []
            self._active_at = time.monotonic()
            return False
        if time.monotonic() < self._active_at + _REPORT_GRACE:
            return False
        for rank in stopped:
            _say(f"rank {rank} is still stopped, and the others have ended; killing it")
        return True


def _supervise(job: _job.Job, outputs: selectors.BaseSelector, signals: list[int], keep_going: bool) -> int:
    survivors = _Survivors(job) if keep_going else None
    code = 0
    next_signal, due = signal.SIGTERM, float("inf")
    while True:
        _pass_on(outputs, 0.02)
        while signals:
            number = signals.pop(0)
            if number == signal.SIGTSTP:
                _suspend(job)
                continue
            job.send_signal(number)
            if number in _ENDING:
                again = next_signal == signal.SIGKILL and number == signal.SIGINT
                next_signal, due = signal.SIGKILL, min(due, time.monotonic() + (0 if again else _KILL_GRACE))
                code = code or 128 + number
        ended = job.poll()
        if survivors and not code:
            if (outcome := survivors.outcome(ended)) is not None:
                return outcome
            continue
        failed = [rank for rank, status in job.codes.items() if status]
        if failed and not code:
            rank = min(failed, key=lambda rank: job.codes[rank] > 0)  # of those seen together, a signal is the cause
            status = job.codes[rank]
            _say(f"rank {rank} {_job.describe_exit(status)}{'' if ended else '; ending the other ranks'}")
            code, due = _code_of(status), time.monotonic() + _REPORT_GRACE
        if ended:
            return code
        if time.monotonic() >= due:
            job.send_signal(next_signal)
            next_signal, due = signal.SIGKILL, time.monotonic() + _KILL_GRACE


def _report_not_started(program: str, error: OSError) -> int:
    is_here = isinstance(error, FileNotFoundError) and "/" not in program and os.path.isfile(program)
    _say(f"cannot start {program!r}: {f'it is not on PATH; write ./{program}' if is_here else error.strerror}")
    return 127 if isinstance(error, FileNotFoundError) else 126


def _become(command: list[str]) -> int:
    """The program keeps this process's id, terminal and descriptors, and so its place in a launcher's job."""
    environment = _nccl.environment(os.environ)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        return _report_not_started(command[0], error)


def main(arguments: argparse.Namespace) -> int:
    command = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    is_once = arguments.nccl and arguments.ranks is None
    if is_once and not command:
        raise ValueError("it takes a program: covey run --nccl PROGRAM")
    if not command or (not is_once and (arguments.ranks or 0) < 1):
        raise ValueError("it takes at least one rank, and a program: covey run -n 4 PROGRAM")
    if command[0].endswith(".py") and os.path.isfile(command[0]):
        command = [sys.executable, *command]
    if is_once:
        if arguments.keep_going:
            raise ValueError("--keep-going needs -n, since without it covey run starts no ranks")
        return _become(command)
    _connect.checked_size(arguments.ranks)
    environments = _environments(arguments.ranks, arguments.nccl)
    signals: list[int] = []
    for number in (*_FORWARDED, *_ENDING, signal.SIGTSTP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: signals.append(number))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with selectors.DefaultSelector() as outputs:
        with _job.Job() as job:
            try:
                _start(job, outputs, command, environments, not arguments.no_label)
            except OSError as error:
                return _report_not_started(command[0], error)
            code = _supervise(job, outputs, signals, arguments.keep_going)
        # A daemon that a rank started may hold its pipe, and write to it, for ever.
        deadline = time.monotonic() + _KILL_GRACE
        while outputs.get_map() and _pass_on(outputs, 0.05) and time.monotonic() < deadline:
            pass
    return code
