"""A million calls leave memory flat."""

import ctypes
import gc

import numpy as np
import pytest
from harness.observe import assert_no_growth, status, usage
from harness.placements import placed
from harness.pool import RUN_LIMITS

CALLS_A_ROUND = 10
COUNTS = (1, 7, 64, 1000)  # and now and then LARGE, which takes the paths for bulk
LARGE = 100_000
# Less than a byte a call, where the smallest block that a call could lose has 32.
MOST_KIB = {"heap": 256, "resident": 900}


class Heap(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def memory_kib():
    gc.collect()
    describe = ctypes.CDLL(None).mallinfo2
    describe.restype = Heap
    heap = describe()
    mapped, in_use = heap.field4, heap.field7
    return {"heap": (mapped + in_use) >> 10, "resident": int(status("RssAnon")) + int(status("RssShmem"))}


def play(me, window, rounds):
    comm, after, before = me.comm, (me.rank + 1) % me.size, (me.rank - 1) % me.size
    everyone = np.arange(me.size)[:, None]
    for index in rounds:
        count = LARGE if index % 101 == 0 else COUNTS[index % len(COUNTS)]
        values = np.arange(count) * (everyone + 1) + index
        x, total, root = values[me.rank], values.sum(axis=0), index % me.size
        assert (comm.all_reduce(x.copy()) == total).all()
        assert (comm.all_gather(x, wait=False).wait() == values.ravel()).all()
        assert (comm.reduce_scatter(values + me.rank) == x * me.size + everyone.sum()).all()
        assert (comm.all_to_all(values + me.rank) == x + everyone).all()
        assert (comm.broadcast(x.copy(), root=root) == values[root]).all()
        received = np.empty_like(x)
        with comm.group():
            comm.send(x, after, tag=index)
            comm.recv(received, before, tag=index)
        window.put(x, after, signal=0)
        window.wait(0, index + 1)
        assert (received == values[before]).all() and (window.local[:count] == received).all()
        comm.barrier()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.timeout(900)
@placed(host="processes threads tcp-apart")
def test_a_million_calls_leave_memory_flat(run, monkeypatch):
    def work(me):
        window = me.comm.window(LARGE, "int64")
        warm = 20_000
        play(me, window, range(warm))
        held, before = usage(me), memory_kib()
        me.meet()
        play(me, window, range(warm, warm + 1_000_000 // CALLS_A_ROUND))
        assert_no_growth(me, held)
        return {name: amount - before[name] for name, amount in memory_kib().items()}

    monkeypatch.setitem(RUN_LIMITS, "host", 800)
    for grown in run(2, work):
        assert all(grown[name] < most for name, most in MOST_KIB.items()), grown
