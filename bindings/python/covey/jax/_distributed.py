"""From jax.distributed to a communicator, and back."""

import itertools
import re
import socket
import time
from typing import Any

import jax

from covey import _connect, _devices, _errors, _settings
from covey._communicator import Communicator
from covey.jax import _arguments, _private

_creations = itertools.count()
_POLL_MS = 500  # between looks at the deadline, and at signals
_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600}


def _connect_seconds() -> float:
    setting = _settings.get_setting("connect_timeout").value
    parts = re.fullmatch(rf"(.*?)({'|'.join(_UNITS)})", setting)
    return float(parts[1]) * _UNITS[parts[2]] if parts else float(setting)


class Meeting:
    """An all-gather through the key-value store of jax.distributed. `place` is never used again."""

    def __init__(self, place: str, rank: int, processes: list[int], timeout: Any = None) -> None:
        job = _private.distributed_job()
        if job is None:
            raise _errors.StateError("the devices are in several processes, but jax.distributed is not running")
        self._store, self._place, self._rank, self._processes = job[0], place, rank, processes
        self._rounds = itertools.count()
        self._timeout = _connect_seconds() if timeout is None else _arguments.seconds(timeout)

    def __call__(self, mine: bytes) -> list[bytes]:
        folder = f"covey/{self._place}/{next(self._rounds)}"
        self._store.key_value_set_bytes(f"{folder}/{self._rank}", bytes(mine))
        deadline = time.monotonic() + self._timeout
        ranks = range(len(self._processes))
        return [bytes(mine) if rank == self._rank else self._await(folder, rank, deadline) for rank in ranks]

    def _await(self, folder: str, rank: int, deadline: float) -> bytes:
        while True:
            try:
                return bytes(self._store.blocking_key_value_get_bytes(f"{folder}/{rank}", _POLL_MS))
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            if time.monotonic() > deadline:
                raise _errors.TimeoutError(
                    f"rank {rank}, in JAX's process {self._processes[rank]}, did not come to create the communicator "
                    f"within {self._timeout:g} s; all processes must make the same calls",
                    [rank],
                    [self._processes[rank]],
                    "absent",
                )


def init(**options: Any) -> Communicator:
    """A rank for each process: those of jax.distributed if it is running, and otherwise the launcher's.

    It is collective, and takes the options of covey.init.
    """
    job = _private.distributed_job()
    if job is None:
        return _connect.init(**options)
    _, rank, size = job
    meeting = Meeting(f"init/{next(_creations)}", rank, list(range(size)), options.get("connect_timeout"))
    return _connect.connect(meeting, rank, size, **options)


def init_distributed(comm: Communicator, *, host: str | None = None, **options: Any) -> None:
    """Starts jax.distributed with a process for each rank, so that a mesh can span them. It is collective.

    On one host JAX's coordinator listens on loopback; otherwise the others reach rank 0 at `host`, by default its name.
    Ranks that share a host get a GPU each. `options` are for jax.distributed.initialize.
    """
    alone = comm.host_count == 1
    if comm.local_size > 1 and "local_device_ids" not in options and jax.config.jax_platforms != "cpu":
        if comm.device is not None:
            options["local_device_ids"] = [comm.device]
        elif _devices.gpu_count():
            options["local_device_ids"] = [_devices.in_turn(comm.local_rank)]
    with socket.socket() as reservation:  # holds the port until gRPC, which also shares ports, listens on it
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if comm.rank == 0:
            reservation.bind(("127.0.0.1" if alone else "", 0))
        port = reservation.getsockname()[1]
        address = comm.broadcast_object(f"{host or ('127.0.0.1' if alone else socket.gethostname())}:{port}")
        if alone:
            options.setdefault("coordinator_bind_address", address)
        options.setdefault("cluster_detection_method", "deactivate")
        jax.distributed.initialize(address, comm.size, comm.rank, **options)
