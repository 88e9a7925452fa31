"""Windows, one-sided calls and kernels, between pretend hosts."""

import math

import numpy as np
import pytest
from harness.placements import placed

import covey

on_gpus = placed(simulator="tcp-shuffled", gpu="tcp-shuffled")
simulated = placed(simulator="tcp-shuffled")

BLOCKS, THREADS = 2, 64
CHUNK = 33_001  # words that a block moves: more than one read of the GPU takes
SUM, MARKS = BLOCKS * CHUNK, BLOCKS * CHUNK + 1
WORLD, NEAR, RAIL = range(3)
DESCRIBE, EXCHANGE, MEET, PUT = range(4)

SOURCE = f"""
#include <covey_device.h>
typedef unsigned long long word;
constexpr word CHUNK = {CHUNK}, SUM = {SUM}, MARKS = {MARKS};
constexpr int DESCRIBE = {DESCRIBE}, EXCHANGE = {EXCHANGE}, MEET = {MEET};
constexpr covey_device_scope BLOCK = COVEY_DEVICE_BLOCK;
constexpr covey_device_order BOTH = COVEY_DEVICE_ACQUIRE_RELEASE;

__device__ word pattern(int rank, word index, int step) {{ return index * 10000 + rank * 100 + step; }}

__device__ void describe(covey_device_comm *comm, covey_device_window *window, word *facts)
{{
    *facts++ = covey_device_rank(comm);
    for (int number = 0; number < 3; number++) {{
        const covey_device_team team = covey_device_team(number);
        *facts++ = covey_device_team_rank(comm, team);
        for (int i = 0; i < covey_device_team_size(comm, team); i++) *facts++ = covey_device_team_peer(comm, team, i);
    }}
    for (int peer = 0; peer < covey_device_size(comm); peer++) {{
        *facts++ = covey_device_window_bytes(window, peer);
        *facts++ = covey_device_window_reaches(window, peer);
    }}
}}

__device__ word exchange(covey_device_comm *comm, covey_device_window *window, word *buffer, int step)
{{
    const int rank = covey_device_rank(comm), size = covey_device_size(comm), block = blockIdx.x;
    const int next = (rank + step) % size, last = (rank + size - step) % size;
    const word first = block * CHUNK, end = first + CHUNK;
    const word *local = (const word *)covey_device_window_local(window, 0);
    word wrong = 0;
    for (word i = first + threadIdx.x; i < end; i += blockDim.x) buffer[i] = pattern(rank, i, step);
    wrong += covey_device_put(window, next, 8 * first, buffer + first, 8 * CHUNK, BLOCK);
    wrong += covey_device_signal(window, next, block, 1, COVEY_DEVICE_SIGNAL_ADD, BLOCK);
    wrong += covey_device_counter_add(window, block, BLOCK);
    wrong += covey_device_counter_wait(window, block, step, BLOCK);
    for (word i = first + threadIdx.x; i < end; i += blockDim.x) buffer[i] = 0;
    wrong += covey_device_signal_wait(window, block, step, BLOCK);
    for (word i = first + threadIdx.x; i < end; i += blockDim.x) wrong += local[i] != pattern(last, i, step);
    wrong += covey_device_get(window, next, 8 * first, buffer + first, 8 * CHUNK, BLOCK);
    if (threadIdx.x == 0) wrong += covey_device_atomic_add(window, 0, 8 * SUM, COVEY_DEVICE_UINT64, rank + 1, nullptr);
    wrong += covey_device_flush(window, BLOCK);
    for (word i = first + threadIdx.x; i < end; i += blockDim.x) wrong += buffer[i] != pattern(rank, i, step);
    return wrong + covey_device_barrier(comm, COVEY_DEVICE_WORLD, block, BOTH, BLOCK);
}}

/* Nothing but the barrier tells that the marks have come. */
__device__ word meet(covey_device_comm *comm, covey_device_window *window, covey_device_team team, int round)
{{
    const int rank = covey_device_rank(comm), members = covey_device_team_size(comm, team);
    const int peer = threadIdx.x < members ? covey_device_team_peer(comm, team, threadIdx.x) : -1;
    const volatile word *marks = (const word *)covey_device_window_local(window, 8 * MARKS);
    word wrong = peer >= 0 && covey_device_put_value(window, peer, 8 * (MARKS + rank), pattern(rank, team, round), 8);
    wrong += covey_device_flush(window, BLOCK);
    wrong += covey_device_barrier(comm, team, 9, BOTH, BLOCK);
    wrong += peer >= 0 && marks[peer] != pattern(peer, team, round);
    wrong += covey_device_barrier_arrive(comm, team, 9, BOTH, BLOCK);
    return wrong + covey_device_barrier_wait(comm, team, 9, BOTH, BLOCK);
}}

extern "C" __global__ void across(covey_device_comm *comm, covey_device_window *window, word *buffer, word *faults,
                                  int mode, int first, int second)
{{
    word wrong = 0;
    if (mode == DESCRIBE) {{
        if (threadIdx.x == 0) describe(comm, window, buffer);
    }} else if (mode == EXCHANGE) {{
        for (int step = first; step <= second; step++) wrong += exchange(comm, window, buffer, step);
    }} else if (mode == MEET) {{
        wrong = meet(comm, window, covey_device_team(first), second);
    }} else {{
        wrong = covey_device_put(window, first, 0, buffer, 8, BLOCK) + covey_device_flush(window, BLOCK);
    }}
    faults[blockIdx.x * blockDim.x + threadIdx.x] += wrong;
}}

extern "C" __global__ void only_meet(covey_device_comm *comm, int team, word *faults)
{{
    faults[threadIdx.x] += covey_device_barrier(comm, covey_device_team(team), 7, BOTH, BLOCK);
}}

extern "C" __global__ void numbered(covey_device_launch launch) {{}}
"""


def teams_of(me):
    def place(rank):
        return me.hosts[:rank].count(me.hosts[rank])

    ranks = range(me.size)
    near = [rank for rank in ranks if me.hosts[rank] == me.hosts[me.rank]]
    return list(ranks), near, [rank for rank in ranks if place(rank) == place(me.rank)]


def values_of(rank, count, step):
    return np.arange(count, dtype=np.int32) * 7 + rank * 1000 + step


class Rig:
    """All that a kernel needs. It is made first, because allocating and loading can hold the relay's copies up."""

    def __init__(self, me, name="across", **options):
        self.me = me
        self.buffer = me.empty(BLOCKS * CHUNK, np.uint64)
        self.faults = me.put(np.zeros(BLOCKS * THREADS, np.uint64))
        self.kernel = covey.Kernel(SOURCE, name)
        self.kernel.load(me.device)
        self.comm = me.connect(device=me.device, **options) if options else me.comm
        self.window = self.comm.window(MARKS + me.size + me.rank, "uint64", me.device) if name == "across" else None
        me.meet()

    def launch(self, mode, first=0, second=0, grid=1):
        arguments = self.comm, self.window, self.buffer, self.faults, mode, first, second
        self.kernel.launch(*arguments, grid=grid, block=THREADS, **self.me.on)

    def only_meet(self, team):
        self.kernel.launch(self.comm, team, self.faults, block=THREADS, **self.me.on)

    def finish(self):
        self.me.finish(self.comm)
        assert not self.me.get(self.faults).any()
        self.me.meet()


@placed(host="tcp-shuffled tls-even tcp-threads", simulator="tcp-shuffled", gpu="tcp-shuffled")
def test_a_windows_calls_reach_ranks_on_this_host_and_on_others(run):
    def work(me):
        count, near = 70_001, teams_of(me)[NEAR]
        window = me.comm.window(count + 1 + me.rank, "int32", me.device)
        part, fetched = me.adopt(window.local), me.empty(count, np.int32)
        sent = {step: me.put(values_of(me.rank, count, step)) for step in (1, 2)}
        term = me.put(np.array([me.rank + 1], np.int32))
        for peer in range(me.size):
            assert window.shape_of(peer) == (count + 1 + peer,) and window.reaches(peer) == (peer in near)
            if peer not in near:
                with pytest.raises(covey.UnavailableError, match="another host"):
                    window.peer(peer)
        window.flush(**me.on)  # loads the kernel, while none waits
        me.finish()
        me.meet()
        for step, values in sent.items():
            window.put(values, (me.rank + step) % me.size, 1, signal=3, **me.on)
            window.wait(3, step, **me.on)
            window.get(fetched, (me.rank + step) % me.size, 1, **me.on)
            me.finish()
            assert np.array_equal(me.get(part)[1 : 1 + count], values_of((me.rank - step) % me.size, count, step))
            assert np.array_equal(me.get(fetched), values_of(me.rank, count, step))
            me.meet()
        window.atomic_add(term, 0, 0, **me.on)
        window.signal(0, 9, me.rank + 1, **me.on)
        window.flush(**me.on)
        me.finish()
        me.meet()
        assert window.read_signal(9) == me.get(part)[0] == (10 if me.rank == 0 else 0)
        assert me.get(me.adopt(window.peer(near[0])))[0] == (10 if near[0] == 0 else 0)
        window.free()

    run(4, work)


@on_gpus
def test_a_kernel_knows_the_job_and_puts_signals_and_meets_across_hosts(run):
    def work(me):
        rig, teams = Rig(me), teams_of(me)
        rig.launch(DESCRIBE)
        expected = [me.rank, *(fact for team in teams for fact in (team.index(me.rank), *team))]
        expected += [fact for peer in teams[WORLD] for fact in (8 * (MARKS + me.size + peer), peer in teams[NEAR])]
        assert me.get(rig.buffer)[: len(expected)].tolist() == expected
        rig.launch(EXCHANGE, 1, 2, grid=BLOCKS)
        rig.finish()
        assert me.get(me.adopt(rig.window.local))[SUM] == (2 * BLOCKS * 10 if me.rank == 0 else 0)
        for team in WORLD, RAIL, NEAR:
            rig.launch(MEET, team, 1)
            rig.finish()
        with me.capture() as graph:
            rig.launch(MEET, WORLD, 2)
        for _ in range(2):
            graph.replay()
        rig.finish()
        with pytest.raises(covey.UnavailableError, match="covey_device_launch"):
            covey.Kernel(SOURCE, "numbered").launch(me.comm, **me.on)
        rig.window.free()

    run(4, work)


@simulated
def test_a_barrier_of_several_rounds_holds_every_rank(run):
    def work(me):
        rig = Rig(me)
        for turn in range(2):
            rig.launch(MEET, WORLD, turn)
        rig.finish()

    run(10, work)


@simulated
def test_tables_of_addresses_go_by_the_jobs_ranks(run):
    def work(me):
        rig = Rig(me)
        parts, signals = (me.get(me.adopt(table)) for table in (rig.window.pointers, rig.window.signal_pointers))
        assert parts.nonzero()[0].tolist() == teams_of(me)[NEAR] and signals.nonzero()[0].tolist() == [me.rank]
        assert parts[me.rank] == rig.window.local.address
        rig.launch(MEET, WORLD)
        rig.finish()

    run(3, work)


@pytest.mark.parametrize(("team", "waiter", "absent"), [(RAIL, 2, 4), (NEAR, 4, 1)])
@simulated
def test_a_barrier_needs_no_window_and_its_timeout_names_the_jobs_ranks(run, team, waiter, absent):
    def work(me):
        Rig(me, "only_meet").only_meet(WORLD)  # builds all kernels, under the long timeout
        me.finish()
        rig = Rig(me, "only_meet", timeout=1.5 if me.rank == waiter else math.inf)
        rig.only_meet(team)
        rig.finish()
        if me.rank != absent and waiter in teams_of(me)[team]:
            rig.only_meet(team)
        me.drain()
        me.meet()
        with pytest.raises(covey.TimeoutError, match=f"of rank {waiter}, .* rank {absent} at barrier 7") as caught:
            rig.comm.barrier()
        assert caught.value.ranks == [absent]

    run(5, work)


@simulated
def test_a_barrier_ends_when_a_rank_on_another_host_closes(run):
    def work(me):
        rig = Rig(me, "only_meet", timeout=math.inf)
        rig.only_meet(WORLD)
        rig.finish()
        if me.rank == 1:
            rig.comm.close()
            return
        rig.only_meet(WORLD)
        with pytest.raises(covey.PeerLostError) as caught:
            me.finish(rig.comm)
        assert caught.value.ranks == [1]

    run(2, work)


@pytest.mark.parametrize("peers", ["rail", "4, 7-9"])
@simulated
def test_kernels_reach_only_the_peers_that_they_are_connected_to(run, peers):
    def work(me):
        rig = Rig(me)
        rig.launch(MEET, NEAR)
        if me.rank == 2:
            rig.launch(PUT, 4)
            with pytest.raises(ValueError, match="rank 3 is on another host, and COVEY_KERNEL_PEERS"):
                rig.window.signal(3, 0, **me.on)
        rig.finish()
        if me.rank == 2:
            rig.launch(PUT, 3)
        me.drain()
        me.meet()
        with pytest.raises((ValueError, covey.Error), match="does not connect the kernels of rank 2"):
            me.comm.barrier()

    run(5, work, environment={"COVEY_KERNEL_PEERS": peers})
