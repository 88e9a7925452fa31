"""Times a rank's own all-reduces, for Pool.compare."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from covey import _array, _driver
from covey._communicator import Communicator
from covey._pool import cells
from covey._pool.session import Session
from covey.bench.results import Cell, Timing, format_size

_BATCHES = 5
_BATCH_SECONDS = 0.02
_MOST_CALLS = 1000  # in a batch


def _seconds_each(comm: Communicator, call: Callable[[], object], calls: int, device: int | None) -> float:
    """On the slowest rank."""
    comm.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        call()
    if device is not None:
        _driver.synchronize(device)
    return float(comm.all_reduce((time.perf_counter() - began) / calls, "max"))


def _time(comm: Communicator, name: str, function: Callable[[Any], object], size: int, device: int | None) -> Timing:
    count = max(1, size // 4)
    x = _array.zeros(count, "float32", device)
    fill = functools.partial(np.copyto, x) if device is None else x.copy_from
    call = functools.partial(function, x)
    for turn in range(2):  # small whole numbers, whose sum is exact in any order
        pattern = ((np.arange(count) + turn) % 251 + 1).astype(np.float32)
        fill(pattern * (comm.rank % 8 + 1))
        _seconds_each(comm, call, 1, device)
        got, wanted = x if device is None else x.to_numpy(), pattern * sum(rank % 8 + 1 for rank in range(comm.size))
        if len(wrong := np.flatnonzero(got != wanted)):
            at = wrong[0]
            raise ValueError(f"{name} is wrong for {format_size(size)}: x[{at}] became {got[at]}, and not {wanted[at]}")
    fill(np.float32(0))  # which stays finite however often it is summed
    calls = max(1, min(_MOST_CALLS, int(_BATCH_SECONDS / _seconds_each(comm, call, 2, device))))
    times = [_seconds_each(comm, call, calls, device) for _ in range(_BATCHES)]
    cell = Cell("all_reduce", "float32", size, "eager", "plain")
    return Timing(cell, 4 * count, statistics.median(times), min(times), max(times), calls, _BATCHES, correct=True)


def measure(session: Session, named: Mapping[str, cells.Cell], sizes: list[int]) -> dict[str, list[Timing]]:
    functions = {name: session.evaluate(cell) for name, cell in named.items()}
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function of an array, not {type(function).__name__}")
    comm, device = session.comm, session.device
    return {name: [_time(comm, name, each, size, device) for size in sizes] for name, each in functions.items()}
