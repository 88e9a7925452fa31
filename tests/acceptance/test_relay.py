"""One-sided calls where loads, stores or atomics do not reach, so that each rank's relay thread carries them."""

import contextlib
import time
from pathlib import Path

import numpy as np
import pytest
from harness.placements import placed

import covey

unmapped_gpus = {"simulator": "own-unlinked unmapped-threads", "gpu": "unmapped-mps unmapped-turns unmapped-threads"}
one_way = placed(simulator="own-unlinked", gpu="unmapped-mps")

BLOCKS, THREADS = 4, 64
CHUNK = 40_001  # words that a block moves: more than one read of the GPU takes
VALUES = 5  # that a thread puts; together they go round the kernels' queue
DRAWS = 3
SUM, MARKS = BLOCKS * CHUNK, BLOCKS * CHUNK + 1
WORDS = MARKS + BLOCKS * THREADS * VALUES
EXCHANGE, FLOOD, STRAY = range(3)

SOURCE = f"""
#include <covey_device.h>
typedef unsigned long long word;
constexpr word CHUNK = {CHUNK}, VALUES = {VALUES}, DRAWS = {DRAWS}, SUM = {SUM}, MARKS = {MARKS}, WORDS = {WORDS};
constexpr int FLOOD = {FLOOD}, STRAY = {STRAY};
constexpr covey_device_scope BLOCK = COVEY_DEVICE_BLOCK;

__device__ word pattern(int rank, word index, int round) {{ return index * 1000 + rank * 10 + round; }}

extern "C" __global__ void relayed(covey_device_window *window, word *buffer, word *faults, word *tickets, int mode,
                                   int round)
{{
    covey_device_comm *comm = covey_device_window_comm(window);
    const int rank = covey_device_rank(comm), size = covey_device_size(comm);
    const int next = (rank + 1) % size, last = (rank + size - 1) % size;
    const word first = blockIdx.x * CHUNK, end = first + CHUNK, thread = blockIdx.x * blockDim.x + threadIdx.x;
    if (mode == STRAY) {{
        covey_device_put(window, next, 8 * WORDS - 4, buffer, 8, BLOCK);
        covey_device_flush(window, BLOCK);
        return;
    }}
    if (mode == FLOOD) {{
        while (covey_device_put_value(window, next, 8 * thread, 1, 8) == COVEY_DEVICE_OK) {{
        }}
        faults[thread] = 1;
        return;
    }}
    const word *local = (const word *)covey_device_window_local(window, 0);
    word wrong = 0;
    for (word i = first + threadIdx.x; i < end; i += blockDim.x) buffer[i] = pattern(rank, i, round);
    wrong += covey_device_put(window, next, 8 * first, buffer + first, 8 * CHUNK, BLOCK);
    wrong += covey_device_counter_add(window, blockIdx.x, BLOCK);
    wrong += covey_device_counter_wait(window, blockIdx.x, round + 1, BLOCK);
    for (word i = first + threadIdx.x; i < end; i += blockDim.x) buffer[i] = 0;
    for (word i = thread * VALUES; i < (thread + 1) * VALUES; i++) {{
        wrong += covey_device_put_value(window, next, 8 * (MARKS + i), pattern(rank, i, round), 8);
    }}
    wrong += covey_device_signal(window, next, blockIdx.x, round + 1, COVEY_DEVICE_SIGNAL_SET, BLOCK);
    wrong += covey_device_signal_wait(window, blockIdx.x, round + 1, BLOCK);
    for (word i = first + threadIdx.x; i < end; i += blockDim.x) wrong += local[i] != pattern(last, i, round);
    for (word i = thread * VALUES; i < (thread + 1) * VALUES; i++) wrong += local[MARKS + i] != pattern(last, i, round);

    wrong += covey_device_get(window, next, 8 * first, buffer + first, 8 * CHUNK, BLOCK);
    if (threadIdx.x < DRAWS) {{
        word ticket = ~0ull;
        wrong += covey_device_atomic_add(window, 0, 8 * SUM, COVEY_DEVICE_UINT64, 1, &ticket);
        tickets[blockIdx.x * DRAWS + threadIdx.x] = ticket;
    }}
    wrong += covey_device_flush(window, BLOCK);
    for (word i = first + threadIdx.x; i < end; i += blockDim.x) wrong += buffer[i] != pattern(rank, i, round);
    faults[thread] = wrong;
}}
"""


def relay_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has ended meanwhile
            names.append((task / "comm").read_text().strip())
    return names.count("covey-relay")


def values_of(rank, count, turn):
    return np.arange(count, dtype=np.int32) * 7 + rank * 1000 + turn


class Rig:
    """All that the kernel needs. It is made first, because allocating and loading can hold the relay's copies up."""

    def __init__(self, me):
        self.me = me
        self.window = me.comm.window(WORDS, "uint64", me.device)
        self.buffer = me.empty(BLOCKS * CHUNK, np.uint64)
        self.faults = me.put(np.full(BLOCKS * THREADS, 99, np.uint64))
        self.tickets = me.empty(BLOCKS * DRAWS, np.uint64)
        self.kernel = covey.Kernel(SOURCE, "relayed")
        self.kernel.load(me.device)
        me.meet()

    def launch(self, mode, turn=0, grid=BLOCKS):
        arguments = self.window, self.buffer, self.faults, self.tickets, mode, turn
        self.kernel.launch(*arguments, grid=grid, block=THREADS, **self.me.on)

    def exchange(self):
        me, drawn = self.me, []
        for turn in range(2):
            self.launch(EXCHANGE, turn)
            me.finish()
            me.meet()
            assert not me.get(self.faults).any()
            drawn += me.get(self.tickets).tolist()
            me.meet()
        assert sorted(ticket for each in me.exchange(drawn) for ticket in each) == list(range(me.size * len(drawn)))
        assert relay_threads() > 0


@placed(host="processes mixed", **unmapped_gpus)
def test_host_calls_reach_a_window_that_is_not_shared(run):
    def work(me):
        most, after, before = 300_001, (me.rank + 1) % me.size, (me.rank - 1) % me.size
        part = me.put(np.zeros(most + 8, np.int32))
        window = me.comm.register_window(part)
        assert not window.shared and not window.reaches(after)
        counts = 1, 9000, most
        sent = [me.put(values_of(me.rank, count, turn)) for turn, count in enumerate(counts)]
        fetched = [me.empty(count, np.int32) for count in counts]
        terms, olds = me.put(values_of(me.rank, 3, 0)), me.empty(3, np.int32)
        window.flush(**me.on)  # loads the kernel, while none waits
        me.finish()
        me.meet()
        for turn, count in enumerate(counts):
            window.put(sent[turn], after, 5, signal=3, **me.on)
            window.wait(3, turn + 1, **me.on)
            window.get(fetched[turn], after, 5, **me.on)
            me.finish()
            me.meet()
            assert np.array_equal(me.get(part)[5 : 5 + count], values_of(before, count, turn))
            assert np.array_equal(me.get(fetched[turn]), values_of(me.rank, count, turn))
            me.meet()
        window.atomic_add(terms, after, 1, **me.on)
        window.atomic_add(terms, after, 1, fetch=olds, **me.on)
        window.signal(0, 9, me.rank + 1, **me.on)
        window.flush(**me.on)
        me.finish()
        me.meet()
        assert np.array_equal(me.get(olds), values_of(me.rank, 3, 0))
        assert me.get(part)[:5].tolist() == [0, *(2 * values_of(before, 3, 0)), 0]
        assert window.read_signal(9) == (6 if me.rank == 0 else 0)
        window.free()

    run(3, work)


@placed(**unmapped_gpus)
def test_a_kernel_reaches_a_window_that_is_not_shared(run):
    def work(me):
        rig = Rig(me)
        assert not rig.window.shared
        rig.exchange()
        rig.window.free()

    run(2, work)


@placed(simulator="own")
def test_gpus_without_atomics_between_them_relay_signals_and_additions(run):
    def work(me):
        rig = Rig(me)
        assert rig.window.shared
        rig.exchange()

    run(3, work, environment={"SIMULATOR_ATOMICS": "0"})


@placed(host="processes", simulator="own", gpu="mps")
def test_a_shared_window_needs_no_relay(run):
    def work(me):
        assert me.comm.window(4, "int32", me.device).shared
        assert relay_threads() == 0

    run(2, work)


@one_way
def test_abort_ends_threads_that_wait_for_room_in_the_queue(run):
    def work(me):
        rig = Rig(me)
        if me.rank == 0:
            rig.launch(FLOOD)
        else:
            while not me.get(me.adopt(rig.window.local))[: BLOCKS * THREADS].any():
                time.sleep(0.01)
            me.comm.abort()
        me.drain()
        me.meet()
        with pytest.raises(covey.Error, match="rank 1 aborted"):
            me.comm.check()
        assert me.rank != 0 or (me.get(rig.faults) == 1).all()

    run(2, work)


@one_way
def test_the_target_refuses_a_kernel_that_puts_outside_its_part(run):
    def work(me):
        rig = Rig(me)
        me.write(rig.buffer, np.full(BLOCKS * CHUNK, 2**64 - 1, np.uint64))
        me.meet()
        if me.rank == 0:
            rig.launch(STRAY, grid=1)
        me.drain()
        me.meet()
        with pytest.raises(covey.Error, match=f"8 bytes at offset {8 * WORDS - 4} lie outside") as caught:
            me.comm.check()
        assert list(caught.value.ranks) == [0]
        assert not me.get(me.adopt(rig.window.local)).any()

    run(2, work)
