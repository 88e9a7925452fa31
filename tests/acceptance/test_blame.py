"""Every survivor names the first cause, in words too, for each kind of wait on the host."""

import math
import os
import signal
import threading
import time

import numpy as np
import pytest
from harness.observe import raised, the_one, time_out_in_creation, wait_for_failure
from harness.ordering import is_waiting, state_of, wait_for_ranks, wait_until_stopped, when
from harness.placements import placed

import covey
import covey.ffi

TIMEOUT = 0.3

near_and_far = placed(host="processes", across=True)


def blame(error):
    return error.ranks, error.job_ranks, error.cause, str(error)


def told(comm, action=None, kind=covey.TimeoutError):
    """A rank that makes no call, or whose call ends well, waits for the news."""

    def act():
        if action is not None:
            action()
        wait_for_failure(comm)

    return blame(raised(kind, act))


def check_blame(verdicts, ranks, job_ranks, cause, words):
    verdict = the_one(verdicts)
    assert verdict[:3] == (ranks, job_ranks, cause), verdict[3]
    assert words in verdict[3].splitlines()[0]
    return verdict[3]


def split(me, *members, **options):
    child = me.comm.split(0 if me.rank in members else None, **options)
    me.comms += [child] * (child is not None)
    return child


def waits_of(me):
    """For each kind, a wait that needs the next rank, or all."""
    x = np.zeros(1 << 16, np.float32)
    window = me.comm.window(4, "int32")
    me.cleanup.callback(lambda _: None, window)
    return {
        "collective": lambda **options: me.comm.all_reduce(x, **options),
        "message": lambda **options: me.comm.recv(x, me.rank + 1, **options),
        "request": lambda **options: me.comm.recv(x, me.rank + 1, wait=False, **options).wait(),
        "signal": lambda **options: window.wait(0, 1, **options),
    }


KINDS = ["message", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("collective", "request", "signal"))]


@pytest.mark.parametrize("cause", ["absent", pytest.param("silent", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
@near_and_far
def test_a_chain_of_waits_leads_to_its_end(run, kind, cause):
    """Only rank 0 has a deadline. The stopped rank, once it resumes, names itself too."""

    def waits(row):
        """A wait for a signal names no peer, and shows only by its age."""
        return row.get("call") and row["seconds"] > 0.1 if kind == "signal" else is_waiting(row)

    def work(me):
        wait = waits_of(me)[kind]
        last = me.exchange(os.getpid())[3]
        if me.rank == 3:
            if cause == "silent":
                time.sleep(0.3)  # its neighbours on other hosts learn its calls when it pauses
                wait_for_ranks(1, 2, holds=waits)
                os.kill(last, signal.SIGSTOP)
            return told(me.comm)
        if me.rank != 0:
            return told(me.comm, lambda: wait(timeout=math.inf))
        try:
            wait_until_stopped(last) if cause == "silent" else wait_for_ranks(1, 2, holds=waits)
            return told(me.comm, lambda: wait(timeout=TIMEOUT))
        finally:
            os.kill(last, signal.SIGCONT)

    words = {"absent": "rank 3 did not arrive: it is alive", "silent": "rank 3 is stopped or cut off"}[cause]
    text = check_blame(run(4, work), [3], [3], cause, words)
    assert text.splitlines()[2].startswith("  rank 3: window"), text


@pytest.mark.parametrize("kind", ["message", "request", "signal"])
@near_and_far
def test_a_rank_whose_wait_has_just_ended_is_not_held_up_by_its_requests(run, kind):
    def work(me):
        x, window = np.zeros(1), me.comm.window(4, "int32")
        if me.rank == 1:
            pending = me.comm.recv(np.zeros(1), 2, wait=False)
            me.cleanup.callback(lambda _: None, pending)
        me.meet()
        if me.rank == 0:
            time.sleep(0.25)  # long enough for that wait to be noted
            window.signal(1, 0) if kind == "signal" else me.comm.send(x, 1)
        elif me.rank == 1 and kind == "signal":
            window.wait(0, 1)
        elif me.rank == 1:
            me.comm.recv(x, 0) if kind == "message" else me.comm.recv(x, 0, wait=False).wait()
        me.meet()
        return told(me.comm, (lambda: me.comm.recv(x, 1, timeout=0.15)) if me.rank == 0 else None)

    check_blame(run(3, work), [1], [1], "absent", "rank 1 did not arrive")


@near_and_far
def test_a_rank_that_only_reads_a_window_is_not_held_up_by_its_requests(run):
    def work(me):
        x, block = np.zeros(1), np.zeros(1 << 22, np.uint8)
        window = me.comm.window(block.size, "uint8")
        if me.rank == 1:
            pending = me.comm.recv(np.zeros(1), 2, wait=False)
            me.cleanup.callback(lambda _: None, pending)
        me.meet()

        def read():
            while True:
                window.get(block, 2)

        return told(me.comm, [lambda: me.comm.recv(x, 1, timeout=TIMEOUT), read, None][me.rank])

    check_blame(run(3, work), [1], [1], "absent", "rank 1 did not arrive")


@near_and_far
def test_a_signal_that_several_could_send_blames_none(run):
    def work(me):
        wait = waits_of(me)["signal"]
        me.meet()
        return told(me.comm, (lambda: wait(timeout=TIMEOUT)) if me.rank == 0 else None)

    check_blame(run(3, work), [], [], None, "check who should send it")


@pytest.mark.slow
@near_and_far
def test_a_rank_that_is_stuck_in_its_op_is_stalled(run):
    def work(me):
        def add_slowly(a, b):
            while me.rank == 1 and time.monotonic() < deadline:
                time.sleep(0.05)
            return a + b

        def act():
            me.comm.all_reduce(np.ones(8, np.float32), op=covey.Op(host=add_slowly), timeout=2 * TIMEOUT)
            me.comm.barrier(timeout=2 * TIMEOUT)

        me.meet()
        deadline = time.monotonic() + 2.5
        return told(me.comm, act)

    check_blame(run(3, work), [1], [1], "stalled", "rank 1 is in the call on the host, but gets no further")


@pytest.mark.parametrize("delay", [0, pytest.param(0.2, marks=pytest.mark.slow)])
@near_and_far
def test_a_rank_that_closes_has_left(run, delay):
    def work(me):
        me.meet()
        if me.rank == 1:
            return me.comm.close()
        time.sleep(delay)
        return told(me.comm, me.comm.barrier, covey.PeerLostError)

    check_blame(run(3, work), [1], [1], "left", "rank 1 closed the communicator")


@pytest.mark.slow
@near_and_far
def test_beside_a_silent_rank_a_late_one_is_neither_blamed_nor_spread(run):
    def work(me):
        all_three, with_absent = split(me, 0, 1, 2), split(me, 0, 1)
        last = me.exchange(os.getpid())[2]
        if me.rank == 2:
            os.kill(last, signal.SIGSTOP)
        elif me.rank == 0:
            wait_until_stopped(last)
        verdict = told(all_three, (lambda: all_three.barrier(timeout=TIMEOUT)) if me.rank == 0 else None)
        assert told(me.comm)[:3] == ([2], [2], "silent")
        if me.rank != 2:
            with_absent.barrier()
            os.kill(last, signal.SIGCONT)
        return verdict

    check_blame(run(3, work), [2], [2], "silent", "rank 2 is stopped or cut off")


@pytest.mark.parametrize("hops", [1, pytest.param(3, marks=pytest.mark.slow)])
@near_and_far
def test_a_chain_through_other_communicators_fails_none_of_them(run, hops):
    """Each rank waits for the next in a communicator of the two, and the last is merely late."""

    def work(me):
        pairs = [split(me, first, first + 1, name=f"pair {first}") for first in range(hops + 1)]
        me.meet()
        verdict = None
        if me.rank == 0:
            wait_for_ranks(*range(1, hops + 1))
            verdict = told(pairs[0], lambda: pairs[0].barrier(timeout=TIMEOUT))
            me.comm.send(np.zeros(1), hops + 1)
        elif me.rank == hops + 1:
            request = me.comm.recv(np.zeros(1), 0, wait=False)
            while not request.done():
                time.sleep(0.01)
        for pair in reversed(pairs[1:]):
            if pair is not None:
                pair.barrier()
        if me.rank == 1:
            verdict = told(pairs[0])
        me.comm.barrier()
        return verdict

    words = f'it waits in barrier on communicator "pair 1", held up by job rank {hops + 1}, which did not arrive'
    check_blame(run(hops + 2, work), [1], [hops + 1], "absent", words)


@pytest.mark.slow
@near_and_far
def test_a_cause_is_given_once_if_it_also_holds_up_others(run):
    def work(me):
        pair = split(me, 1, 2)
        me.meet()
        if me.rank == 1:
            pair.barrier()
        elif me.rank == 0:
            wait_for_ranks(1)
        verdict = told(me.comm, (lambda: me.comm.barrier(timeout=TIMEOUT)) if me.rank == 0 else None)
        if me.rank == 2:
            pair.barrier()
        return verdict

    text = check_blame(run(3, work), [2], [2], "absent", "rank 2 did not arrive")
    assert text.count("did not arrive") == 1, text


@near_and_far
def test_calls_in_another_order_on_two_communicators_are_found(run):
    def work(me):
        first, second = split(me, 0, 1, name="first"), split(me, 0, 1, name="second")
        me.meet()
        if me.rank == 1:
            raised(covey.AbortedError, second.barrier)
            return told(first)
        wait_for_ranks(1)
        verdict = told(first, lambda: first.barrier(timeout=TIMEOUT))
        second.abort()
        return verdict

    words = 'on communicator "second", for ranks that wait here in turn; all ranks must order their calls'
    check_blame(run(2, work), [1], [1], "absent", words)


@pytest.mark.parametrize("fault", ["abort", "mismatch", "revoke", "abandon"])
@placed(host="threads", across=True)
def test_a_child_that_fails_while_its_ranks_live_spares_the_parent(run, fault):
    def work(me):
        child = split(me, 1, 2)
        me.meet()
        if child is not None and fault == "mismatch":
            raised(covey.MismatchError, child.all_reduce, np.zeros(me.rank))
        elif me.rank == 2 and fault == "abandon":
            handle = covey.ffi.handle(child)
            covey.ffi.lib.covey_comm_abandon(handle, b"two\nlines")
        elif me.rank == 2:
            getattr(child, fault)()
        elif me.rank == 1:
            assert told(child, kind=covey.Error)[:2] == ([1], [2])
        time.sleep(0.25)
        me.comm.barrier()

    run(3, work)


@pytest.mark.slow
@near_and_far
def test_a_death_spares_a_communicator_that_the_rank_had_closed(run):
    def work(me):
        closed, held = split(me, 0, 1, 2), split(me, 1, 2)
        if me.rank == 2:
            closed.close()
        me.meet()
        time.sleep(0.3)
        if me.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if me.rank == 1:
            assert told(held, held.barrier, covey.PeerLostError)[:3] == ([1], [2], "died")
        assert told(me.comm, kind=covey.PeerLostError)[:3] == ([2], [2], "died")
        time.sleep(0.7)
        x = np.full(1, 7 + me.rank)
        (closed.send if me.rank == 0 else closed.recv)(x, 1 - me.rank)
        assert x[0] == 7

    run(3, work, dying=[2])


@pytest.mark.slow
@near_and_far
def test_a_failure_is_no_excuse_on_a_communicator_made_after_it(run):
    """Rank 1 hears of the old failure only once the new communicator is there, and is then late by itself."""

    def work(me):
        old = split(me, 0, 1, 2)
        me.meet()
        if me.rank == 0:
            raised(covey.TimeoutError, old.send, np.zeros(1 << 22), 2, timeout=TIMEOUT)
        me.meet()
        time.sleep(0.3)
        new = split(me, 0, 1)
        told(old)
        time.sleep(0.3)
        return new and told(new, (lambda: new.barrier(timeout=TIMEOUT)) if me.rank == 0 else None)

    check_blame(run(3, work), [1], [1], "absent", "rank 1 did not arrive: it is alive")


@pytest.mark.slow
@near_and_far
def test_a_rank_that_resumes_blames_nobody_for_silence(run):
    """It is stopped in a call, past its deadline. The other is alive all the while, and only late."""

    def work(me):
        first = me.exchange(os.getpid())[0]
        if me.rank == 0:
            return told(me.comm, lambda: me.comm.barrier(timeout=1))
        time.sleep(0.3)
        os.kill(first, signal.SIGSTOP)
        threading.Timer(2, os.kill, (first, signal.SIGCONT)).start()
        return told(me.comm)

    check_blame(run(2, work), [1], [1], "absent", "rank 1 did not arrive")


@pytest.mark.slow
def test_the_last_calls_of_many_ranks_stay_short():
    size = 96
    comms = covey.create_all(size)
    for comm in comms:
        comm.send(np.zeros(comm.rank + 1, np.uint8), comm.rank)
    error = raised(covey.TimeoutError, comms[0].recv, np.zeros(1), size - 1, timeout=TIMEOUT)
    for comm in comms:
        raised(covey.TimeoutError, comm.check)
        comm.close()
    first, _, culprit, *others, rest = str(error).splitlines()
    assert len(first) < 400 and len(others) == 9
    assert (culprit, rest) == ("  rank 95: send of 96 uint8 to rank 95", "  and 86 more, with other calls")


@near_and_far
def test_a_rank_that_never_joins_is_absent(run):
    def work(me):
        address = me.exchange(covey.unique_id() if me.rank == 0 else None)[0]
        if me.rank != 1:
            return blame(time_out_in_creation(me, address, me.rank, 3))[:3]

    assert the_one(run(3, work, connect=False)) == ([1], [1], "absent")


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize(
    ("number", "kind", "cause"),
    [(signal.SIGSTOP, covey.TimeoutError, "silent"), (signal.SIGKILL, covey.PeerLostError, "died")],
)
@near_and_far
def test_a_rank_that_is_lost_in_a_split_is_named_in_the_parents_numbers(run, victim, number, kind, cause):
    """It goes once it has given its color, which it can do alone. Rank 3 is in no child, and goes on to a barrier.

    Across hosts the others may still need it to pass colors on. That is a call on the parent, so a victim that stops
    there is named only at the parent's timeout.
    """

    def work(me):
        process = me.exchange(os.getpid())[victim]
        if me.rank == victim:
            due = time.monotonic() + 0.2
            when(lambda: time.monotonic() > due and state_of(process) == "S", os.kill, process, number)
        else:
            wait_until_stopped(process) if cause == "silent" else me.meet()

        def act():
            me.comm.split(0 if me.rank < 3 else None, -me.rank, connect_timeout=0.5)
            me.comm.barrier(timeout=0.2)

        try:
            return told(me.comm, act, kind)[:3] if me.rank != victim else raised(covey.Error, act) and None
        finally:
            if me.rank == 3 and cause == "silent":
                os.kill(process, signal.SIGCONT)

    assert the_one(run(4, work, dying=[victim] * (cause == "died"))) == ([victim], [victim], cause)
