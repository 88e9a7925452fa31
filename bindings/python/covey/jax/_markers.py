"""A marker is a tiny program that, like any, ends only after the earlier ones in its queue."""

import os
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy

from covey.jax import _private

Devices = tuple[Any, ...]

_compiled: dict[Devices, tuple[Any, Any]] = {}
_process = os.getpid()


def _compile(devices: Devices) -> tuple[Any, Any]:
    everywhere = jax.NamedSharding(jax.sharding.Mesh(numpy.array(devices), "devices"), jax.P())
    x = jax.device_put(numpy.int32(0), everywhere)
    with jax.disable_jit(False):
        return jax.jit(jax.lax.neg).lower(x).compile(), x


def expect_programs_on(devices: Devices) -> None:
    if devices not in _compiled or _compiled[devices][1].is_deleted():  # as when all of jax.live_arrays() are freed
        _compiled[devices] = _private.outside_contexts(lambda: _compile(devices))


def in_use(devices: Devices) -> bool:
    return os.getpid() == _process and devices in _compiled


def place(devices: Devices, after: Any = None) -> Callable[[], Any]:
    """Starts one in this thread's queue, at the least cost. The result, to be called once, gives its array."""
    expect_programs_on(devices)
    marker, x = _compiled[devices]
    results = marker.runtime_executable().execute_sharded([x if after is None else after])
    return lambda: results.disassemble_into_single_device_arrays()[0][0]


def name_queue(device: Any) -> int:
    """This thread's queue on the CPU, by a name that other threads can use. That of its default one is XLA's secret, so
    it moves to another, which starts where the first ends. XLA's own collectives need that on every device."""
    if not _private.get_queue():
        devices = jax.local_devices(backend="cpu") if _private.distributed_job() else [device]
        ends = [place((each,))() for each in devices]
        _private.set_queue(threading.get_native_id())
        for each, end in zip(devices, ends, strict=True):
            place((each,), end)
    return int(_private.get_queue())


def wait_on(devices: Devices) -> None:
    if in_use(devices):
        expect_programs_on(devices)
        marker, x = _compiled[devices]
        with jax.disable_jit(False):
            marker(x).block_until_ready()


def wait_on_all() -> None:
    for devices in list(_compiled):
        wait_on(devices)


def forget() -> None:
    _compiled.clear()
