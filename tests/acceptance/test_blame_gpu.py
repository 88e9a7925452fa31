"""A timeout tells a rank that never made a GPU call from one whose GPU has not reached it, or is stuck in it."""

import functools
import time

import numpy as np
import pytest
from harness.cases import LARGE, SMALL, TIGHT, trial
from harness.observe import failure_of, raised, the_one, wait_for_failure
from harness.ordering import held_up, wait_for_ranks
from harness.placements import placed

import covey

TIMEOUT = 0.6
HOLD = {
    "gpu": 2.0,
    "simulator": 3.0,
}  # seconds for which a stream or a kernel is held, past the deadline and its inquiry
LOITER = """
__device__ unsigned long long now()
{
    unsigned long long time;
    CLOCK;
    return time;
}

__device__ float PART(float x, uint64_t i, unsigned long long nanoseconds)
{
    for (const unsigned long long end = now() + nanoseconds; i == 0 && now() < end;) {
        __nanosleep(100000);
    }
    return x;
}
"""
CLOCKS = {"gpu": 'asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time))', "simulator": "time = clock64()"}
# Kernels that share a GPU without MPS meet at gates. With this they poll, as they do on GPUs of their own.
SPIN = {"COVEY_GPU_WAIT": "spin"}

quick = placed(simulator="own", gpu="turns", across=True)
thorough = placed(simulator="own turns own-unlinked", gpu="turns", across=True)


def blame(error):
    return error.ranks, error.job_ranks, error.cause, str(error)


def check_blame(told, rank, cause, words):
    ranks, job_ranks, found, text = the_one(told)
    assert (ranks, job_ranks, found) == ([rank], [rank], cause), text
    assert words in text.splitlines()[0]


def outcome(me, action):
    """The culprit's own calls may end well, so it waits for the news."""

    def act():
        action()
        me.finish()
        wait_for_failure(me.comm)

    return blame(failure_of(me, covey.TimeoutError, act))


@quick
def test_a_rank_that_never_made_the_call(run):
    def work(me):
        again = trial(me).run()
        me.meet()
        if me.rank == 1:
            me.meet()
            return blame(raised(covey.TimeoutError, wait_for_failure, me.comm))
        if me.rank == 2:
            return outcome(me, lambda: (again.call(), me.meet()))
        me.meet()
        wait_for_ranks(2)
        return outcome(me, lambda: again.call(timeout=TIMEOUT))

    check_blame(run(3, work), 1, "absent", "rank 1 did not arrive: it is alive, but has not made the call")


@pytest.mark.parametrize("replays", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "replayed"])
@quick
def test_a_gpu_that_has_not_reached_the_call(run, replays):
    def work(me):
        again = trial(me).run()
        call = functools.partial(again.call, timeout=TIMEOUT if me.rank == 0 else me.timeout)
        if replays:
            with me.capture() as graph:
                call()
            call = graph.replay
        me.meet()
        if me.rank == 2:
            with held_up(me):
                call()
                me.meet()
                return blame(raised(covey.TimeoutError, wait_for_failure, me.comm))
        if me.rank == 1:
            return outcome(me, lambda: (call(), me.meet()))
        me.meet()
        wait_for_ranks(1)
        return outcome(me, call)

    check_blame(run(3, work), 2, "gpu_before", "rank 2 made the call, but its GPU has not reached it")


def get_stuck(me, part, replays):
    """In a prologue, the peers miss it in the same call. After an epilogue, they may miss it only in the next."""
    source = LOITER.replace("PART", part).replace("CLOCK", CLOCKS[me.placement.backend])
    op = covey.Op(**{part: source}, parameters="unsigned long long nanoseconds")
    x = me.put(np.full(SMALL, me.rank, np.float32))
    me.comm.all_reduce(x, op=op, args=(0,), **me.on)
    me.comm.all_reduce(x, **me.on)
    me.finish()

    nanoseconds = int(HOLD[me.placement.backend] * 1e9) * (me.rank == 1)

    def call():
        me.comm.all_reduce(x, op=op, args=(nanoseconds,), timeout=TIMEOUT, **me.on)
        me.comm.all_reduce(x, timeout=TIMEOUT, **me.on)

    if replays:
        with me.capture() as graph:
            call()
    me.meet()
    return outcome(me, graph.replay if replays else call)


@pytest.mark.slow
@pytest.mark.parametrize(("part", "replays"), [("prologue", False), ("epilogue", True)])
@thorough
def test_a_gpu_that_is_stuck_inside_the_kernel(run, part, replays):
    told = run(3, lambda me: get_stuck(me, part, replays))
    check_blame(told, 1, "gpu_inside", "rank 1 has its GPU stuck inside the kernel")


@placed(gpu="turns")
def test_kernels_that_poll_find_one_that_is_stuck(run):
    told = run(3, lambda me: get_stuck(me, "epilogue", replays=True), SPIN)
    check_blame(told, 1, "gpu_inside", "rank 1 has its GPU stuck inside the kernel")


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["absent", "gpu_before"])
@thorough
def test_a_chain_of_messages_leads_to_its_end(run, cause):
    def work(me):
        x = me.put(np.full(LARGE, me.rank, np.float32))

        def pass_down(**options):
            if me.rank < 2:
                me.comm.recv(x, me.rank + 1, **me.on, **options)
            if me.rank > 0:
                me.comm.send(x, me.rank - 1, **me.on)

        pass_down()
        me.finish()
        me.meet()
        if me.rank == 2 and cause == "absent":
            return blame(raised(covey.TimeoutError, wait_for_failure, me.comm))
        if me.rank == 2:
            me.delay(HOLD[me.placement.backend])
        if me.rank == 0:
            wait_for_ranks(1)
        return outcome(me, lambda: pass_down(**({"timeout": TIMEOUT} if me.rank == 0 else {})))

    check_blame(run(3, work, TIGHT), 2, cause, "and others wait in turn")


@pytest.mark.parametrize("has_come", [False, True])
@placed(simulator="own", gpu="turns")
def test_a_first_message_holds_its_rank_up_only_until_the_peer_has_a_gpu(run, has_come):
    def work(me):
        me.comm = me.connect(device=None)
        x = me.put(np.ones(SMALL, np.float32))
        me.meet()
        if me.rank == 2 and has_come:
            time.sleep(0.25)  # long enough for that wait to be noted
            me.comm.recv(x, 1, **me.on)

        def act():
            if me.rank == 1:
                me.comm.send(x, 2, **me.on)
            if has_come:
                me.meet()
            elif me.rank == 0:
                wait_for_ranks(1)
            if me.rank == 0:
                me.comm.recv(np.zeros(1), 1, timeout=0.1)
            wait_for_failure(me.comm)

        return blame(raised(covey.TimeoutError, act))

    check_blame(run(3, work), 1 if has_come else 2, "absent", "did not arrive")


@pytest.mark.slow
@quick
def test_a_stream_that_another_communicator_holds_up(run):
    """Rank 1 has queued the call behind one with rank 2, which never comes."""

    def work(me):
        first, second = me.comm.split(me.rank == 2), me.comm.split(me.rank == 0)
        me.comms += [first, second]
        x = me.put(np.ones(SMALL, np.float32))
        for comm in (first, second):
            comm.all_reduce(x, **me.on)
            me.finish(comm)
        me.meet()
        told = None
        if me.rank == 1:
            second.all_reduce(x, **me.on)
            first.all_reduce(x, **me.on)
            told = blame(raised(covey.TimeoutError, wait_for_failure, first))
            second.abort()
        if me.rank == 0:
            told = blame(failure_of(me, covey.TimeoutError, lambda: first.all_reduce(x, timeout=1, **me.on), first))
        if me.rank != 0:
            raised(covey.AbortedError, wait_for_failure, second)
        me.drain()
        me.meet()
        return told

    ranks, job_ranks, cause, text = the_one(run(3, work))
    assert (ranks, job_ranks, cause) == ([1], [2], "absent"), text
    assert "held up by job rank 2" in text
