"""Starts the ranks' processes, and keeps them from test to test, since a CUDA context takes a second to make."""

import contextlib
import functools
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Pipe, wait
from pathlib import Path

import cloudpickle
import pytest

from covey.bench import mps
from harness.placements import SIMULATED_GPUS

TESTS = Path(__file__).resolve().parents[1]
MOST_IDLE = 24
MOST_CONTEXTS = 10  # on a real GPU, idle or not; each takes 0.6 GiB
TIME_SCALE = int(os.environ.get("CHECK_TIME_SCALE", "1"))  # for an emulated machine
GRACE = 2  # seconds in which the other ranks may report, once one has failed

# Ranks that wait for a busy CPU, or for a compiler, must not look stuck.
CALL_TIMEOUTS = {"host": 20 * TIME_SCALE, "simulator": 40, "gpu": 8}
RUN_LIMITS = {"host": 100 * TIME_SCALE, "simulator": 200, "gpu": 90}


def simulator_environment():
    folder = Path(os.environ.get("SIMULATOR_DIR") or TESTS.parents[1] / "build/core/simulator").resolve()
    if not (folder / "libcuda.so.1").exists():
        stop = pytest.fail if os.environ.get("SIMULATOR_DIR") else pytest.skip
        stop(f"the GPU simulator is not in {folder}; run make test, or set SIMULATOR_DIR")
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "COVEY_CUDA_LIBRARY_PATH": str(folder),
        "COVEY_CACHE_DIR": str(folder / "cache"),
        "COVEY_CACHE_PATH": "",
        "SIMULATOR_GPUS": str(SIMULATED_GPUS),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(SIMULATED_GPUS))),
    }


class Process:
    def __init__(self, environment, wrapper):
        self.environment = environment
        self.channel, theirs = Pipe()
        path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self.shown = 0
        with theirs:
            self.child = subprocess.Popen(
                [*wrapper, sys.executable, "-m", "harness.worker", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"} | environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=self.output,
                start_new_session=True,
            )

    @property
    def is_on_gpu(self):
        """A real one, for which it is always told where to look for MPS."""
        return "CUDA_MPS_PIPE_DIRECTORY" in self.environment

    def send(self, rank, content):
        with contextlib.suppress(OSError):  # its death shows when the channel is read
            self.channel.send((rank, content))

    def new_output(self):
        data = os.pread(self.output.fileno(), 1 << 20, self.shown)
        self.shown += len(data)
        return data.decode(errors="replace")

    def end(self, deadline):
        """Returns whether it went by itself, and cleanly."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(max(0, deadline - time.monotonic()))
        if self.child.poll() is None:
            os.killpg(self.child.pid, signal.SIGKILL)
        return self.child.wait() == 0


class Pool:
    def __init__(self, folder):
        self.folder = folder
        self.idle = []
        self.server = None
        self.output = ""  # what the ranks of the latest run printed

    @functools.cached_property
    def real_gpus(self):
        """Counts them, and compiles every kernel, so that no test waits for the compiler."""
        program = "from harness import cuda; print(cuda.make('cuDeviceGetCount'), cuda.architecture(0))"
        environment = os.environ | mps.absent(self.folder)
        found = subprocess.check_output([sys.executable, "-c", program], cwd=TESTS, env=environment, text=True).split()
        subprocess.run([sys.executable, "-m", "covey", "precompile", "--arch", found[1]], check=True)
        return int(found[0])

    def mps_environment(self):
        if not mps.is_installed():
            pytest.skip(f"needs {mps.CONTROL}")
        if self.server is None:
            stack = contextlib.ExitStack()
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.server = stack, stack.enter_context(mps.server(folder))
        return self.server[1]

    def environment(self, placement):
        """What a process in that placement starts with."""
        if placement.backend == "host":
            return {}
        if placement.backend == "simulator":
            machine = {"SIMULATOR_MPS": str(int(placement.mps)), "SIMULATOR_PEER_ACCESS": str(int(placement.linked))}
            return simulator_environment() | machine
        if self.real_gpus < 2 and placement.devices != "one":
            pytest.skip("needs several GPUs")
        return self.mps_environment() if placement.mps else mps.absent(self.folder)

    def seats(self, placement, size):
        """For each process, its environment and its ranks' devices."""
        common = self.environment(placement)
        gpus = self.real_gpus if placement.backend == "gpu" else SIMULATED_GPUS
        for first in range(0, size, placement.per_process):
            ranks = range(first, min(size, first + placement.per_process))
            devices = {rank: placement.gpu_of(rank, gpus) for rank in ranks}
            if placement.devices != "visible":
                yield common, devices
                continue
            listed = (os.environ | common).get("CUDA_VISIBLE_DEVICES")
            name = listed.split(",")[devices[first]] if listed else str(devices[first])
            yield common | {"CUDA_VISIBLE_DEVICES": name}, {first: 0}

    def take(self, environment):
        for process in reversed(self.idle):
            if process.environment == environment:
                self.idle.remove(process)
                return process
        return Process(environment, ())

    def retire(self, processes, patience=GRACE):
        for process in processes:
            process.send(None, None)
        deadline = time.monotonic() + patience
        unclean = [process for process in processes if not process.end(deadline)]
        for process in processes:
            self.output += process.new_output()
            process.channel.close()
            process.output.close()
        if any(map(self.uses_server, unclean)):
            self.stop_server()  # it refuses new clients once one has been killed
        return unclean

    def dismiss(self, processes):
        self.idle = [process for process in self.idle if process not in processes]
        self.retire(processes, 10)

    def make_room(self, placement, size, reuses):
        """Ends the longest idle of the ranks that a run will not take, until its own fit on the GPU."""
        needed = math.ceil(size / placement.per_process)
        idle, environment = [each for each in self.idle if each.is_on_gpu], self.environment(placement)
        taken = [each for each in idle if reuses and each.environment == environment][-needed:]
        spare = [each for each in idle if each not in taken]
        self.dismiss(spare[: max(0, len(spare) + needed - MOST_CONTEXTS)])

    def leave_gpu(self):
        self.dismiss([each for each in self.idle if each.is_on_gpu])
        self.stop_server()

    def uses_server(self, process):
        return self.server is not None and self.server[1].items() <= process.environment.items()

    def stop_server(self):
        clients = list(filter(self.uses_server, self.idle))
        self.idle = [process for process in self.idle if process not in clients]
        server, self.server = self.server, None
        self.retire(clients)
        if server:
            server[0].close()

    def close(self):
        idle, self.idle = self.idle, []
        self.retire(idle, 10)
        self.stop_server()

    def run(self, placement, size, work, settings=None, *, timeout=None, connect=True, dying=(), **start):
        """Returns work(me) of each rank, or None for those in `dying`, whose processes must die.

        With `environment=`, `wrapper=` (a command to run them under) or `fresh=True`, it starts processes of its own.
        """
        settings = placement.settings(size) | (settings or {})
        task = cloudpickle.dumps((work, placement, size, timeout or CALL_TIMEOUTS[placement.backend], connect))
        if placement.backend == "gpu":
            self.make_room(placement, size, reuses=not start)
        self.output = ""
        homes = {}
        for environment, devices in self.seats(placement, size):
            environment = environment | start.get("environment", {})
            process = Process(environment, start.get("wrapper", ())) if start else self.take(environment)
            process.send(None, (task, devices, settings))
            homes |= dict.fromkeys(devices, process)
        processes = list(dict.fromkeys(homes.values()))
        try:
            results = collect(homes, set(dying), RUN_LIMITS[placement.backend])
        except BaseException:
            self.retire(processes)
            raise
        else:
            dead = {homes[rank] for rank in dying}
            living = [process for process in processes if process not in dead]
            self.retire(dead)
            if start:
                assert not self.retire(living, 30), "a rank's process did not exit cleanly"
            else:
                self.output += "".join(process.new_output() for process in living)
                self.idle += living
        finally:
            print(self.output, end="")
        self.dismiss(self.idle[:-MOST_IDLE])
        return results


def collect(homes, dying, limit):
    """Serves the ranks' exchanges until all have ended."""
    results, failures, offers = dict.fromkeys(homes), [], {}
    unfinished, working = set(homes), set(homes)
    deadline = time.monotonic() + limit
    while unfinished:
        channels = {homes[rank].channel for rank in unfinished}
        ready = wait(channels, max(0, deadline - time.monotonic()))
        if not ready:
            failures.append(f"ranks {sorted(unfinished)} did not end; their stacks are in the output")
            for process in {homes[rank] for rank in unfinished}:
                process.child.send_signal(signal.SIGUSR1)
            break
        for channel in ready:
            try:
                kind, rank, content = channel.recv()
            except (EOFError, OSError):
                dead = {rank for rank in unfinished if homes[rank].channel is channel}
                failures += [f"rank {rank} died with status {homes[rank].child.wait()}" for rank in dead - dying]
                unfinished, working, dying = unfinished - dead, working - dead, dying - dead
                continue
            if kind == "exchange":
                offers[rank] = content
                continue
            working.discard(rank)
            if kind == "done":
                results[rank] = content
            if kind == "failed":
                failures.append(f"on rank {rank}: {content}")
            if kind != "returned":
                unfinished.discard(rank)
        if failures:
            deadline = min(deadline, time.monotonic() + GRACE)
        elif offers and working <= offers.keys():
            for rank in offers:
                homes[rank].send(rank, [offers.get(each) for each in sorted(homes)])
            offers = {}
    if failures or dying:
        pytest.fail("\n".join(failures[:4]) or f"ranks {sorted(dying)} did not die", pytrace=False)
    return [results[rank] for rank in sorted(homes)]
