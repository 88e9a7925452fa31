"""Starts the programs on the chosen library, several at once, and outlives their failures."""

import contextlib
import math
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from covey.bench import machine, mps
from covey.bench.results import BenchError, Machine

from .jobs import COVEY, Job, Outcome, judge
from .plans import nccl_environment

SONAME = "libnccl.so.2"
POLL_SECONDS = 0.02
GRACE_SECONDS = 3
LOG_LINES = 6
COMPLAINT = re.compile(r"NCCL WARN|Test (CUDA|NCCL) failure|^invalid")
# MPI only starts the ranks and passes them the unique id.
MPI_ENVIRONMENT = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}


def _search_path(library: Path) -> dict[str, str]:
    return {"LD_LIBRARY_PATH": ":".join(filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")]))}


def check_linking(program: Path, library: Path, is_covey: bool, needs_mpi: bool) -> None:
    """Both libraries give the same version, so only the loader can tell which one a program will run on."""
    if not os.access(program, os.X_OK):
        raise BenchError(f"{program} is missing: --programs takes the folder in which nccl-tests was built")
    environment = os.environ | _search_path(library)
    listing = subprocess.run(["ldd", program], env=environment, capture_output=True, text=True, check=False).stdout
    found = dict(re.findall(r"^\s*(\S+) => (.*?)(?: \(0x\w+\))?$", listing, re.MULTILINE))
    if SONAME not in found:
        raise BenchError(f"{program} is not linked to a shared {SONAME}")
    if missing := [name for name, path in found.items() if path == "not found"]:
        raise BenchError(f"{program} needs {', '.join(missing)}: add the folder to LD_LIBRARY_PATH")
    if not Path(found[SONAME]).samefile(library):
        raise BenchError(f"{program} loads {found[SONAME]}, not {library}: link it without an RPATH")
    if any(name.startswith("libcovey") for name in found) != is_covey:
        raise BenchError(f"{library} is {'not ' * is_covey}Covey's: see --covey and --nccl")
    if needs_mpi and not any(name.startswith("libmpi") for name in found):
        raise BenchError(f"{program} was built without MPI: build it with MPI=1")


def build_sharing(folder: Path) -> Path:
    source, library = Path(__file__).with_name("share_gpus.c"), folder / "share_gpus.so"
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", str(source), "-o", str(library), "-ldl"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchError(f"cannot compile {source}: {done.stderr.strip()}")
    return library


class _Launch:
    def __init__(self, job: Job, command: list[str], environment: dict[str, str], folder: Path) -> None:
        self.job = job
        self._output, self._errors = folder / "output", folder / "errors"
        self._start = self._heard = time.monotonic()
        self._length = 0
        with self._output.open("wb") as output, self._errors.open("wb") as errors:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=environment
            )

    def stop(self) -> None:
        """Asks first, so that mpirun ends its ranks. A process that is stuck in the driver cannot even be killed."""
        for end in (self._process.terminate, self._process.kill):
            end()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)

    def poll(self, timeout: float) -> Outcome | None:
        status = self._process.poll()
        if status is None:
            if (length := self._output.stat().st_size) != self._length:
                self._length, self._heard = length, time.monotonic()
            if time.monotonic() - self._heard < timeout:
                return None
            self.stop()
            ending = f"no progress for {timeout:g} s; if it is only slow, raise --timeout"
        elif status < 0:
            ending = f"it was killed ({signal.strsignal(-status)})"
        else:
            ending = f"it exited with status {status}" if status else ""
        output = self._output.read_text(errors="replace")
        outcome = judge(self.job, output, ending)
        outcome.seconds = time.monotonic() - self._start
        if outcome.failure:
            lines = [line for line in output.splitlines() if COMPLAINT.search(line)]
            lines += self._errors.read_text(errors="replace").splitlines()
            telling = [line.strip() for line in dict.fromkeys(lines) if line.strip(" -")]
            outcome.failure = "\n    ".join([outcome.failure, *telling[:LOG_LINES]])
        return outcome


@dataclass
class Runner:
    programs: Path
    covey: Path
    machine: Machine
    scratch: Path
    timeout: float  # seconds without output, after which a program counts as hung
    deadline: float = math.inf  # on the monotonic clock
    nccl: Path | None = None
    mpirun: str | None = None
    use_mps: bool = False  # for processes that share a GPU, in one job or in several
    pins: bool = False  # each process to a core, as `covey bench` does
    slots: int = 1  # the ranks that may run at once; a larger job runs alone
    covey_environment: dict[str, str] = field(default_factory=dict)

    def run(self, jobs: list[Job], on_outcome: Callable[[Outcome], None]) -> None:
        """Jobs that the deadline stops or leaves out have no outcome."""
        for under_mps in (True, False):
            waiting = [job for job in jobs if self._takes_mps(job) == under_mps]
            while waiting and time.monotonic() < self.deadline:
                with self._server(under_mps) as environment:
                    self._run_until_failure(waiting, environment, under_mps, on_outcome)

    def _takes_mps(self, job: Job) -> bool:
        return self.use_mps and (self.slots > 1 or job.ranks.processes > self.machine.gpus)

    @contextlib.contextmanager
    def _server(self, under_mps: bool) -> Iterator[dict[str, str]]:
        # nccl-tests hides ncclGetLastError behind a stub of its own, so only the log gives a failure's cause.
        environment = {"NCCL_DEBUG": "WARN"} | machine.environment()
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        if under_mps:
            environment.pop("CUDA_VISIBLE_DEVICES", None)  # the server applies it, and renumbers the GPUs
            with mps.server(folder) as clients:
                yield environment | clients
        else:
            yield environment | mps.absent(folder)

    def _run_until_failure(
        self, waiting: list[Job], environment: dict[str, str], under_mps: bool, on_outcome: Callable[[Outcome], None]
    ) -> None:
        """An MPS server refuses new clients after one has died, so then the running jobs are its last."""
        running: list[_Launch] = []
        spoiled = False
        try:
            while (running or (waiting and not spoiled)) and time.monotonic() < self.deadline:
                taken = sum(launch.job.ranks.size for launch in running)
                if waiting and not spoiled and (not running or taken + waiting[0].ranks.size <= self.slots):
                    running.append(self._start(waiting.pop(0), environment))
                    continue
                time.sleep(POLL_SECONDS)
                for launch in list(running):
                    if outcome := launch.poll(self.timeout):
                        running.remove(launch)
                        spoiled = spoiled or (under_mps and bool(outcome.failure))
                        on_outcome(outcome)
        finally:
            for launch in running:
                launch.stop()

    def _placed(self, command: list[str], processes: int) -> list[str]:
        if not self.pins or processes > len(self.machine.cores):
            return ["-n", str(processes), *command]
        each = [[":", "-n", "1", "taskset", "-c", str(core), *command] for core in self.machine.cores[:processes]]
        return [word for words in each for word in words][1:]

    def _start(self, job: Job, environment: dict[str, str]) -> _Launch:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        if job.library == COVEY:
            # Covey's deadline comes first, because it names the rank at fault and ends its kernels cleanly.
            own = _search_path(self.covey) | {"COVEY_TIMEOUT": f"{self.timeout * 0.7:.3f}"} | self.covey_environment
        else:
            assert self.nccl
            own = _search_path(self.nccl) | nccl_environment(job.library, self.machine.sharers(job.ranks.size))
        if self.machine.gpus == 1 and job.ranks.size == job.ranks.processes:
            own["NCCL_TESTS_DEVICE"] = "0"
        elif job.ranks.size > self.machine.gpus:
            sharing = self.scratch / "share_gpus.so"
            own["LD_PRELOAD"] = str(sharing if sharing.exists() else build_sharing(self.scratch))
        command = ["env", *(f"{name}={value}" for name, value in own.items())]
        command += [str(self.programs / f"{job.program}_perf"), *job.arguments]
        if job.ranks.processes > 1:
            assert self.mpirun
            mpirun = [self.mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
            command = [*mpirun, *self._placed(command, job.ranks.processes)]
        # Open MPI's launches race for one session folder, unless each has its own.
        return _Launch(job, command, MPI_ENVIRONMENT | environment | {"TMPDIR": str(folder)}, folder)
