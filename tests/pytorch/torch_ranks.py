"""Ranks for PyTorch's tests. Importing PyTorch takes seconds, so one process does, and every rank is a fork of it.

from torch_ranks import dist, torch  # imported only where they are used

def test_sum(ranks, device):
    def work(me):
        x = torch.ones(4, device=me.device)
        dist.all_reduce(x)
        return x.tolist()

    assert ranks.run(work, 2, device) == [[2] * 4] * 2
"""

import contextlib
import dataclasses
import faulthandler
import gc
import importlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path

import cloudpickle
import pytest

TIME_SCALE = int(os.environ.get("CHECK_TIME_SCALE", "1"))
CALL_TIMEOUT = 40 * TIME_SCALE
RUN_LIMIT = 100 * TIME_SCALE
GRACE = 3  # seconds in which the other ranks may report, once one has failed


class Lazy:
    def __init__(self, name):
        self.__name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest looks for marks and fixtures
            sys.modules.get(self.__name) or object.__getattribute__(self, attribute)
        return getattr(importlib.import_module(self.__name), attribute)

    def __reduce__(self):
        return importlib.import_module, (self.__name,)


torch, dist = Lazy("torch"), Lazy("torch.distributed")


@dataclasses.dataclass
class Me:
    rank: int
    size: int
    device: object  # a torch.device
    folder: Path  # which all the ranks share

    def init(self, backend="covey", timeout=CALL_TIMEOUT, store=None, **options):
        store = store or dist.FileStore(str(self.folder / "store"), -1)
        timeout = timedelta(seconds=timeout)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout, **options)


@dataclasses.dataclass
class Outcome:
    value: object = None  # what the work returned
    error: str = ""  # the traceback of what it raised
    status: int | None = None  # the process's exit code, or minus its signal
    output: str = ""


@dataclasses.dataclass
class Rank:
    pid: int
    channel: Connection
    output: object
    shown: int = 0

    def new_output(self):
        data = os.pread(self.output.fileno(), 1 << 20, self.shown)
        self.shown += len(data)
        return data.decode(errors="replace")


class Ranks:
    def __init__(self, folder):
        self.folder = folder
        self.numbers = itertools.count()
        self.teams = {}
        self.channel, theirs = Pipe()
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        with theirs:
            self.parent = subprocess.Popen(
                [sys.executable, "-c", f"import torch_ranks; torch_ranks.fork_ranks({theirs.fileno()})"],
                env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def ask(self, *request, descriptors=()):
        self.channel.send(request)
        if descriptors:
            with socket.socket(fileno=os.dup(self.channel.fileno())) as line:
                sendfds(line, descriptors)
        return self.channel.recv()

    def preload(self, *modules):
        """Imports them once, for all the ranks that start from now on. They must not start CUDA."""
        self.ask("import", modules)

    def start(self, size, device, environment, init):
        folder = self.folder / str(next(self.numbers))
        folder.mkdir()
        team = []
        for rank in range(size):
            (ours, theirs), output = Pipe(), tempfile.TemporaryFile()  # noqa: SIM115
            with theirs:
                request = "fork", Me(rank, size, device, folder), environment, init
                team.append(Rank(self.ask(*request, descriptors=[theirs.fileno(), output.fileno()]), ours, output))
        return team

    def end(self, team, seconds):
        """Returns each rank's exit status and output."""
        deadline, ends = time.monotonic() + seconds, []
        for rank in team:
            rank.channel.close()
        for rank in team:
            ends.append((self.ask("reap", rank.pid, deadline), rank.new_output()))
            rank.output.close()
        return ends

    def run(self, work, size=2, device="cpu"):
        """Returns work(me) of each rank. The ranks have a default group, and are kept for later tests."""
        team = self.teams.pop((size, device), None) or self.start(size, device, {}, True)
        try:
            outcomes = collect(team, work, stop_early=True)
            failures = [f"on rank {rank}: {each.error}" for rank, each in enumerate(outcomes) if each.error]
            if failures:
                pytest.fail("\n".join(failures), pytrace=False)
        except BaseException:
            print(*(output for _, output in self.end(team, 0)), sep="", end="")
            raise
        print(*(rank.new_output() for rank in team), sep="", end="")
        self.teams[size, device] = team
        return [each.value for each in outcomes]

    def launch(self, work, size=2, device="cpu", *, environment=None, init=True, exit_in_full=False):
        """Runs work(me) in new processes, which may fail or die, and returns their Outcomes.

        Without `init` the work calls me.init(). With `exit_in_full` they end as a script does, which takes a second.
        """
        team = self.start(size, device, environment or {}, init)
        try:
            outcomes = collect(team, work, then="exit" if exit_in_full else "leave")
        except BaseException:
            self.end(team, 0)
            raise
        for rank, (outcome, end) in enumerate(zip(outcomes, self.end(team, CALL_TIMEOUT), strict=True)):
            outcome.status, outcome.output = end
            print(f"rank {rank} ended with {outcome.status}\n{outcome.output}{outcome.error}", end="")
        return outcomes

    def fresh(self, work, size=2, device="cpu", **options):
        """As launch, but all must succeed, and it returns their values."""
        outcomes = self.launch(work, size, device, **options)
        failures = [
            f"on rank {rank}: {each.error or each.status}"
            for rank, each in enumerate(outcomes)
            if each.error or each.status
        ]
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return [each.value for each in outcomes]

    def leave_gpu(self):
        for size, device in list(self.teams):
            if device == "cuda":
                self.end(self.teams.pop((size, device)), 10)

    def close(self):
        for team in self.teams.values():
            self.end(team, 10)
        self.channel.close()
        self.parent.wait()


def collect(team, work, then="stay", stop_early=False):
    task = cloudpickle.dumps(work)
    outcomes = [Outcome() for _ in team]
    waiting = {rank.channel: index for index, rank in enumerate(team)}
    for rank in team:
        with contextlib.suppress(OSError):  # its death shows when the channel is read
            rank.channel.send((task, then))
    deadline = time.monotonic() + RUN_LIMIT
    while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
        for channel in ready:
            outcome = outcomes[waiting.pop(channel)]
            try:
                outcome.value, outcome.error = cloudpickle.loads(channel.recv())
            except (EOFError, OSError):
                outcome.error = "it died\n"
            if outcome.error and stop_early:
                deadline = min(deadline, time.monotonic() + GRACE)
    for index in waiting.values():
        outcomes[index].error = "it did not end; its stack is in the output\n"
        os.kill(team[index].pid, signal.SIGUSR1)
    if waiting:
        wait(waiting, 0.5)
        for index in waiting.values():
            os.kill(team[index].pid, signal.SIGKILL)
    return outcomes


def serve(channel, me, init):
    """A rank's life. It returns only if it is to exit in full."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    then = "stay"
    while then == "stay":
        try:
            task, then = channel.recv()
        except EOFError:
            break
        try:
            if isinstance(me.device, str):
                me.device = torch.device("cuda", 0) if me.device == "cuda" else torch.device("cpu")
                if me.device.type == "cuda":
                    me.device = torch.device("cuda", me.rank % torch.cuda.device_count())
                    torch.cuda.set_device(me.device)
                if init:
                    me.init()
            reply = cloudpickle.dumps((cloudpickle.loads(task)(me), ""))
        except BaseException:
            reply = cloudpickle.dumps((None, traceback.format_exc()))
        sys.stdout.flush()
        channel.send(reply)
    if then != "exit":
        with contextlib.suppress(Exception):
            dist.destroy_process_group()
        os._exit(0)


def reap(pid, deadline):
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    return os.waitstatus_to_exitcode(ended[1])


def fork_ranks(descriptor):
    importlib.import_module("covey.torch")
    channel = Connection(descriptor)
    while True:
        try:
            kind, *request = channel.recv()
        except EOFError:
            os.killpg(0, signal.SIGKILL)  # itself, and any rank that is left
        if kind == "import":
            channel.send([importlib.import_module(name).__name__ for name in request[0]])
        elif kind == "reap":
            channel.send(reap(*request))
        else:
            with socket.socket(fileno=os.dup(descriptor)) as line:
                theirs, output = recvfds(line, 2)
            gc.freeze()  # a collection would copy every page
            if not (pid := os.fork()):
                break
            os.close(theirs)
            os.close(output)
            channel.send(pid)
    channel.close()
    me, environment, init = request
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(environment)
    serve(Connection(theirs), me, init)
