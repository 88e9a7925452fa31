"""Forked ranks that run one of PyTorch's tests after another, each with a new default group, until one fails."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import types
import unittest
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from adapt import Test

GRACE_SECONDS = 0.5  # after one rank has failed, for the others to say what they saw
REASON_CHARACTERS = 300
LOG_CHARACTERS = 30000


@dataclass
class Result:
    name: str
    outcome: str  # passed, failed, timed out or skipped
    reason: str = ""
    detail: str = ""
    seconds: float = 0


def _run(module: types.ModuleType, test: Test, rank: int, folder: Path, timeout: float) -> None:
    """What the tests' own base class does for a rank, less its demand for a GPU each."""
    from torch.testing._internal.common_utils import set_rng_seed

    module.INIT_METHOD = f"file://{folder}/init_dir/store"
    os.environ |= {"WORLD_SIZE": str(test.ranks), "TEMP_DIR": str(folder), "INIT_METHOD": module.INIT_METHOD}
    module.Barrier.barrier_id = 0
    case = type("Case", (module.TestDistBackend, module.DistributedTest._DistTestBase), {})(test.name)
    case.rank, case.file_name = rank, str(folder / "store")
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # makes the context, which can outlast a test's short timeouts
    seconds = module.CUSTOM_PG_TIMEOUT.get(test.name, module.default_pg_timeout)
    dist.init_process_group(
        module.BACKEND, case.init_method, timedelta(seconds=seconds), world_size=test.ranks, rank=rank
    )
    case._barrier(timeout=timeout)
    set_rng_seed()
    getattr(case, test.name)()
    case._barrier(timeout=timeout)
    dist.destroy_process_group()


def _reason(error: BaseException, test_file: str) -> str:
    """With the test's own line, since an assertion may say no more than "False is not true"."""
    lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if frame.filename == test_file]
    text = " ".join(f"{type(error).__name__}: {error}".split())[:REASON_CHARACTERS]
    return f"{text}, at `{lines[-1]}`" if lines else text


def _serve(module: types.ModuleType, rank: int, parent: Connection, log: Path) -> None:
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(output)
    faulthandler.register(signal.SIGUSR1, output)
    torch.set_num_threads(1)
    environment = dict(os.environ)
    server = os.getppid()
    while os.getppid() == server:
        if not parent.poll(1):
            continue
        try:
            _run(module, *parent.recv())
            parent.send(("passed", "", ""))
        except unittest.SkipTest as skip:
            parent.send(("skipped", str(skip), ""))
        except BaseException as error:
            parent.send(("failed", _reason(error, module.__file__), f"rank {rank}: {traceback.format_exc()}"))
        os.environ.clear()
        os.environ |= environment
        dist.set_debug_level_from_env()


class Crew:
    def __init__(self, module: types.ModuleType, timeout: float) -> None:
        self._module, self._timeout = module, timeout
        self._folder = tempfile.TemporaryDirectory(prefix="covey-upstream-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self._ranks: list[tuple[multiprocessing.Process, Connection]] = []
        self.waiting: dict[Connection, int] = {}
        self.test: Test | None = None

    def start(self, test: Test) -> None:
        self._log.write_text("")
        while len(self._ranks) < test.ranks:
            ours, theirs = multiprocessing.Pipe()
            arguments = (self._module, len(self._ranks), theirs, self._log)
            process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        for name in ("barrier", "test_dir", "init_dir"):
            (folder / name).mkdir()
        self.waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._ranks[: test.ranks])}
        for pipe, rank in self.waiting.items():
            with contextlib.suppress(ConnectionError):  # poll reports a rank that has ended
                pipe.send((test, rank, folder, self._timeout))
        self.test, self._result = test, Result(test.name, "passed")
        self._started = time.monotonic()
        self._deadline = self._started + self._timeout

    def poll(self) -> Result | None:
        """Gives the result once the test has ended. The first rank that does not pass gives the reason."""
        result = self._result
        for pipe in [pipe for pipe in self.waiting if pipe.poll()]:
            outcome, reason, detail = self._answer(pipe, self.waiting.pop(pipe))
            result.detail += detail
            if result.outcome == "passed" and outcome != "passed":
                result.outcome, result.reason = outcome, reason
                self._deadline = time.monotonic() + GRACE_SECONDS
        if self.waiting and time.monotonic() < self._deadline:
            return None
        if self.waiting and result.outcome == "passed":
            result.outcome, result.reason = "timed out", f"ranks {sorted(self.waiting.values())} did not finish"
            for rank in self.waiting.values():
                os.kill(self._ranks[rank][0].pid, signal.SIGUSR1)
                time.sleep(0.05)  # keeps the ranks' stacks apart in the log
        if result.outcome != "passed":
            result.detail += self._log.read_text(errors="replace")[:LOG_CHARACTERS]
            self._dismiss()
        result.seconds = round(time.monotonic() - self._started, 1)
        self.test, self.waiting = None, {}
        return result

    def _answer(self, pipe: Connection, rank: int) -> tuple[str, str, str]:
        try:
            return pipe.recv()
        except (EOFError, ConnectionError):
            process = self._ranks[rank][0]
            process.join(GRACE_SECONDS)
            return "failed", f"rank {rank} ended with status {process.exitcode}", ""

    def _dismiss(self) -> None:
        for process, pipe in self._ranks:
            process.kill()
            pipe.close()
        self._ranks = []

    def close(self) -> None:
        self._dismiss()
        self._folder.cleanup()
