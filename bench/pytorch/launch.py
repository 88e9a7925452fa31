"""Forks the ranks from this process, which has imported PyTorch and never uses CUDA, and outlives their failures."""

import argparse
import contextlib
import ctypes
import faulthandler
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from covey.bench import mps
from covey.bench.plan import NCCL_ENVIRONMENT, RESIDENT_BLOCKS
from covey.bench.results import Machine

from .rank import Rank
from .report import Row

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
PR_SET_PDEATHSIG = 1
EXIT_SECONDS = 3
# For all clients. Each gets two by default, and streams that fall on one queue do not overlap. With 128, clients fail.
MPS_QUEUES = 64


@dataclass
class Job:
    name: str
    measure: Callable[[Rank, argparse.Namespace], Iterator[Row]]


class JobError(Exception):
    contender = ""  # the last to run


def _favour_gloo() -> None:
    """Gloo allocates in each call, so malloc keeps its memory; and its threads do not preempt each other."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@dataclass
class Launch:
    """A set of ranks, and the jobs that they do one after another."""

    device: str
    ranks: int
    jobs: list[Job]
    machine: Machine
    options: argparse.Namespace
    dropped: set[str] = field(default_factory=set)

    def leave_job(self) -> None:
        """The next job has the peer at all its settings again."""
        self.jobs.pop(0)
        self.dropped.clear()

    def run(self, deadline: float) -> Iterator[Row | str]:
        """Gives rows and notes, and takes each job off the list when it is done."""
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="covey-bench-")))
            environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
            if self.device == "cuda":
                del environment["CUDA_VISIBLE_DEVICES"]
                environment |= NCCL_ENVIRONMENT
                if (sharers := self.machine.sharers(self.ranks)) > 1:
                    environment["NCCL_SYM_CTAS"] = str(max(1, RESIDENT_BLOCKS // sharers))
                    environment["CUDA_DEVICE_MAX_CONNECTIONS"] = str(max(2, MPS_QUEUES // sharers))
                    environment |= stack.enter_context(mps.server(folder))
            reader, writer = multiprocessing.Pipe(duplex=False)
            processes: list[multiprocessing.Process] = []
            stack.callback(_stop, processes)
            for index in range(self.ranks):
                arguments = (index, folder, environment, writer)
                process = multiprocessing.get_context("fork").Process(target=self._serve, args=arguments)
                process.start()
                processes.append(process)
            try:
                yield from self._listen(reader, processes, deadline)
            except JobError as error:
                if (folder / "turn").exists():
                    error.contender = (folder / "turn").read_text()
                raise

    def _listen(
        self, reader: multiprocessing.connection.Connection, processes: list[multiprocessing.Process], deadline: float
    ) -> Iterator[Row | str]:
        while self.jobs:
            patience = max(0, min(self.options.timeout, deadline - time.monotonic()))
            running = [process.sentinel for process in processes if process.exitcode != 0]
            ready = multiprocessing.connection.wait([reader, *running], patience)
            if reader in ready:
                if (message := reader.recv()) is None:
                    lacks_a_setting = bool(self.dropped)
                    self.leave_job()
                    if lacks_a_setting:  # so the next job needs new ranks
                        return
                else:
                    yield message
            elif failed := [index for index, process in enumerate(processes) if process.exitcode]:
                raise JobError(f"rank {failed[0]} ended with status {processes[failed[0]].exitcode}")
            elif not ready and patience < self.options.timeout:
                raise JobError("stopped at the deadline")
            elif not ready:
                for index, process in enumerate(processes):
                    print(f"Rank {index}:", file=sys.stderr, flush=True)
                    os.kill(process.pid, signal.SIGUSR1)
                    process.join(0.05)
                raise JobError(f"no result for {patience:g} s; if it is only slow, raise --timeout")

    def _serve(
        self, index: int, folder: Path, environment: dict[str, str], parent: multiprocessing.connection.Connection
    ) -> None:
        """Ends without closing the groups, which takes NCCL seconds. The GPU is idle by then."""
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        if "CUDA_MPS_PIPE_DIRECTORY" in environment:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # the server applies it, and renumbers the GPUs
        os.environ.update(environment)
        tell = parent.send if index == 0 else lambda message: None
        try:
            rank = self._join(index, folder, tell)
            for job in self.jobs[:1] if self.dropped else self.jobs:
                for row in job.measure(rank, self.options):
                    tell(row)
                rank.meet()
                tell(None)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _join(self, index: int, folder: Path, say: Callable[[str], None]) -> Rank:
        torch.set_num_threads(1)
        if self.device == "cuda":
            device = torch.device("cuda", index % self.machine.gpus)
            torch.cuda.set_device(device)
        else:
            device = torch.device("cpu")
            _favour_gloo()
        timeout = timedelta(seconds=self.options.timeout)
        store = dist.FileStore(str(folder / "store"), self.ranks)
        dist.init_process_group("gloo", store=store, rank=index, world_size=self.ranks, timeout=timeout)
        # A contender's own deadline comes first, so that it can say what it was waiting for.
        return Rank(index, self.ranks, device, self.machine, timeout / 2, say, folder / "turn", self.dropped)


def _stop(processes: list[multiprocessing.Process]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join(EXIT_SECONDS)
