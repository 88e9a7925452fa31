"""Every wait ends, and a failed call cannot be taken for data. Mismatches are in test_cases_disagreement.py."""

import contextlib
import math
import os
import signal
import time

import numpy as np
import pytest
from harness.cases import LARGE, SMALL, TIGHT, trial
from harness.observe import failure_of, raised, wait_for_failure, within
from harness.ordering import held_up, wait_for_ranks, waits_for
from harness.placements import anywhere, placed

import covey

PATHS = {
    "small": {"count": SMALL},
    "staged": {"count": LARGE},
    "direct": {"count": LARGE, "kind": "window"},
    "pieces": {"verb": "all_to_all", "count": LARGE, "type": "bfloat16"},
    "copies": {"verb": "all_gather", "count": LARGE, "options": (("copy_engine", True),)},
}


def is_all_nan(me, array):
    return np.isnan(me.get(array).astype(np.float32)).all()


@anywhere
def test_a_deadline_names_the_absent_rank_and_the_failure_is_marked_and_sticky(run, pool, placement):
    def work(me):
        for path, fields in PATHS.items():
            comm = me.connect(name=path)
            late = trial(me, comm=comm, **fields).run()
            me.meet()
            queued, timeout = [], 0.1 if me.rank == 0 else None
            if me.rank == 0:
                wait_for_ranks(2, holds=waits_for(1), name=path)
            if me.rank != 1:
                with within(5):
                    error = failure_of(me, covey.TimeoutError, lambda: queued.append(late.call(timeout=timeout)), comm)  # noqa: B023
                assert error.ranks == [1], f"{path}: {error}"
                # A call that raised has told its caller. One that returned has only its output to tell later work.
                is_undefined = path == "copies" and me.hosts  # no kernel runs that could mark it
                assert not queued or is_undefined or is_all_nan(me, late.out), path
                assert queued or not placement.is_gpu or placement.per_process > 1 or path == "copies", path
            me.meet()
            with contextlib.suppress(covey.TimeoutError):
                wait_for_failure(comm)  # between hosts, the news may come after the meeting
            for again in (comm.check, comm.synchronize, late.call, comm.barrier):
                with pytest.raises(covey.TimeoutError) as caught:
                    again()
                assert caught.value.ranks == [1]
            late.check_input()

    run(3, work, TIGHT)
    assert pool.output.count("timed out") >= len(PATHS), "each failure is logged"


@anywhere
def test_the_communicators_own_deadline_holds_from_the_first_call(run):
    def work(me):
        trial(me).run()
        comm = me.connect(timeout=0.3)
        first = trial(me, comm=comm)
        me.meet()
        if me.rank == 0:
            with within(5):
                assert failure_of(me, covey.TimeoutError, first.call, comm).ranks == [1]
        me.meet()
        raised(covey.TimeoutError, lambda: wait_for_failure(comm))

    run(2, work)


@placed(simulator="own turns own-unlinked", gpu="mps turns", across=True)
def test_a_replay_times_out_and_every_later_one_fails_too(run):
    def work(me):
        for path in ("small", "staged", "direct"):
            comm = me.connect()
            replayed = trial(me, comm=comm, **PATHS[path])
            with me.capture() as patient:
                replayed.call()
            with me.capture() as graph:
                replayed.call(timeout=0.2)
            me.meet()
            patient.replay()
            replayed.check()
            me.meet()
            if me.rank == 0:
                with within(5):
                    assert failure_of(me, covey.TimeoutError, graph.replay, comm).ranks == [1]
                assert is_all_nan(me, replayed.out), path
            me.meet()
            raised(covey.TimeoutError, lambda comm=comm: wait_for_failure(comm))
            for _ in range(3):
                me.write(replayed.out, np.zeros_like(replayed.expected))
                with within(2):
                    failure_of(me, covey.TimeoutError, graph.replay, comm)
                assert is_all_nan(me, replayed.out), path
            replayed.check_input()

    run(2, work, TIGHT)


@placed(simulator="own turns", gpu="mps turns", across=True)
def test_calls_queued_behind_a_failed_one_fail_at_once(run):
    def work(me):
        trials = [trial(me, count=count, seed=seed).run() for seed, count in enumerate([SMALL, LARGE] * 4)]
        me.meet()
        if me.rank == 0:
            queued = []
            with within(4):
                with held_up(me):
                    queued.extend(each.call(timeout=0.7) for each in trials)
                failure_of(me, covey.TimeoutError, me.comm.synchronize)
            assert all(is_all_nan(me, out) for out in queued)
        me.meet()
        raised(covey.TimeoutError, lambda: wait_for_failure(me.comm))

    run(2, work, TIGHT)


@placed(host="processes", simulator="own", gpu="turns", across=True)
def test_a_wait_with_no_deadline_still_notices_a_death(run):
    def work(me):
        x = trial(me).run().x
        me.meet()
        if me.rank == 1:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        with within(6):
            error = failure_of(me, covey.PeerLostError, lambda: me.comm.recv(x, 1, timeout=math.inf, **me.on))
        assert error.ranks == [1]

    run(2, work, dying=[1])


@anywhere
def test_a_rank_that_closes_early_is_named(run):
    def work(me):
        again = trial(me).run()
        if me.rank == 2:
            me.comm.close()
        me.meet()
        if me.rank != 2:
            with within(6):
                assert failure_of(me, covey.PeerLostError, again.call).ranks == [2]

    run(3, work)


@placed(simulator="own turns", gpu="mps turns", across=True)
def test_a_host_call_does_not_meet_a_gpu_call(run):
    def work(me):
        mine = trial(me).run()
        action = mine.call if me.rank == 0 else lambda: me.comm.all_reduce(mine.given)
        with within(6):
            assert "GPU" in str(failure_of(me, covey.MismatchError, action))

    run(2, work)
