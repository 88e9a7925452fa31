"""What is left of a pool after exceptions, interrupts and deaths."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.ordering import assert_gone, wait_until
from interrupting import interrupt

import covey
from covey._pool.crew import Crew

ON_MAIN_THREAD = "__import__('threading').current_thread().name == 'MainThread'"
PREPARE = """
import ctypes, operator, os, re, signal, sys, time, numpy as np
from functools import partial
kept = comm.rank + 100
def arrive():
    open(f"{folder}/{comm.rank}", "w").close()
"""


@pytest.fixture(scope="module")
def shared_pool():
    with covey.Pool(3, timeout=100) as made:
        yield made


@pytest.fixture
def pool(shared_pool, tmp_path, monkeypatch):
    monkeypatch.setattr("covey._outcome.GRACE", 600)  # so a rank is stopped because it waits, and not as it is slow
    shared_pool.send(folder=str(tmp_path))
    shared_pool.run(PREPARE)
    return shared_pool


@pytest.fixture
def interrupted(pool, tmp_path):
    """Runs source, and presses Ctrl-C once all ranks have called arrive()."""
    return lambda source: interrupt(pool, source, tmp_path)


def assert_whole(pool):
    assert pool["comm.all_gather(kept).tolist()"] == [[100, 101, 102]] * 3


def assert_no_stale_message(pool):
    ring = """
        comm.send(np.full(1, 7.0), (comm.rank + 1) % 3), comm.send(np.full(1, 7.0), (comm.rank - 1) % 3)
        comm.recv(np.ones(1), (comm.rank + 1) % 3)[0] + comm.recv(np.ones(1), (comm.rank - 1) % 3)[0]
    """
    assert pool.run(ring) == [14] * 3
    assert_whole(pool)


def assert_restarted(pool, error, old):
    assert "has been restarted, and its state is lost" in str(error)
    assert_gone(old)
    assert pool["'kept' in globals(), comm.all_reduce(1)"] == [(False, 3)] * 3


@pytest.mark.parametrize(
    "wait",
    [
        "comm.all_reduce(np.ones(4))",
        "comm.recv(np.ones(4), 2)",
        "window.wait(0)",
        "part.barrier()",
        "comm.barrier(wait=False).wait()",
    ],
)
def test_an_exception_frees_the_ranks_that_wait_and_comes_first(pool, wait):
    pool.run("window, part = comm.window(4), comm.split(0)\nalias = comm\nwindow.local[:] = 5")
    with pytest.raises(ZeroDivisionError) as caught:
        pool.run(f"def divide():\n    return 1 / (comm.rank - 2)\ndivide()\n{wait}")
    failed, _, stopped = str(caught.value.__cause__).partition("stopped:")
    assert failed.startswith("\nRank 2 failed:") and "return 1 / (comm.rank - 2)" in failed
    assert wait in stopped
    assert "_pool" not in failed + stopped
    assert_whole(pool)
    assert pool["alias is comm, window.local[3]"] == [(True, 5)] * 3


def test_a_mistake_that_leaves_the_ranks_in_step_costs_no_window(pool, capsys):
    pool.run("window = comm.window(4)")
    with pytest.raises(NameError) as caught:
        pool.run("""
            for tag in range(20):
                if comm.rank: comm.send(np.ones(1), 0, tag)
                else: comm.recv(np.ones(1), 1, tag), comm.recv(np.ones(1), 2, tag)
            comm.barrier()
            misspelt
        """)
    assert str(caught.value.__cause__).count("Traceback") == 1
    pool.run("window.signal(comm.rank); window.wait(0); window.free()")
    assert "new communicator" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "unmatched", ["comm.broadcast(np.ones(1), 0)", "comm.send(np.ones(1), 1)", "comm.recv(np.ones(1), 1, wait=False)"]
)
def test_a_call_that_a_failed_cell_left_unmatched_does_not_reach_the_next(pool, unmatched):
    with pytest.raises(AssertionError):
        pool.run(f"assert comm.rank == 0\n{unmatched}")
    assert_no_stale_message(pool)


@pytest.mark.parametrize("first", [0, 1])
def test_a_cells_own_exception_comes_before_a_result_that_cannot_be_fetched(pool, tmp_path, monkeypatch, first):
    def receive(crew, seconds, receive=Crew.receive):
        if (received := receive(crew, seconds)) and received[0] == first:
            (tmp_path / "replied").touch()
        return received

    monkeypatch.setattr(Crew, "receive", receive)
    with pytest.raises(ZeroDivisionError) as caught:
        pool.run(f"""
            while comm.rank != {first} and not os.listdir(folder): time.sleep(0.01)
            1 / (comm.rank - 1), comm
        """)
    assert "fetched" not in str(caught.value.__cause__)
    assert_whole(pool)


def test_a_result_that_cannot_be_fetched_stops_no_other_rank(pool, monkeypatch):
    monkeypatch.setattr("covey._outcome.GRACE", 0)
    with pytest.raises(TypeError, match="cannot be fetched"):
        pool.run("if comm.rank: time.sleep(0.3)\nended = comm.rank\ncomm.rank or comm")
    assert pool["ended"] == [0, 1, 2]


@pytest.mark.parametrize(
    "source",
    [
        "for _ in range(40 + (comm.rank == 0)): comm.rank < 2 and [comm.send, comm.recv][comm.rank](x, 1 - comm.rank)",
        "comm.rank or comm.send(x, 1)\nfor _ in range(40): comm.barrier()",
    ],
)
def test_nor_does_a_message_that_more_calls_have_followed_than_a_recorder_holds(pool, source):
    with pytest.raises(NameError):
        pool.run(f"x = np.ones(1)\n{source}\nmisspelt")
    assert_no_stale_message(pool)


def test_nor_does_one_of_a_cell_that_caught_its_interrupt(pool, interrupted):
    interrupted("""
        try:
            comm.rank or comm.send(np.ones(1), 1)
            arrive()
            while True: time.sleep(0.01)
        except KeyboardInterrupt:
            pass
    """)
    assert_no_stale_message(pool)


@pytest.mark.parametrize(
    ("call", "waits_for", "made_by_the_other", "stalls"),
    [
        ("all_reduce #2 of 1 float32 on the GPU", [], 1, True),
        ("all_reduce #2 of 1 float32 on the GPU", [], 2, False),
        ("all_reduce #2 of 1 float32 on the GPU", [0], 2, False),
        ("recv of 1 float32 from rank 0", [0], 2, True),
        ("recv of 1 float32 from rank 2", [2], 2, False),
    ],
)
def test_a_slow_call_that_the_failed_rank_has_made_too_is_no_stall(call, waits_for, made_by_the_other, stalls):
    from covey._pool import waits

    rank = {"rank": 1, "host_collectives": 0, "gpu_collectives": 2, "waits_for": waits_for}
    gone = [{"rank": 0, "host_collectives": 0, "gpu_collectives": made_by_the_other}]
    assert waits._is_stalled(rank, call, 1.5, gone, waits.Suspects.PERHAPS_FOR_FINISHED) == stalls


def test_a_mismatch_blames_the_odd_rank_and_is_not_raised_again_once_caught(pool, capsys, monkeypatch):
    monkeypatch.setattr("covey._pool.pool._BETWEEN_UPDATES", 600)  # what is logged before any rank ends is shown
    call = "comm.all_reduce(np.ones(4 + (comm.rank == 2)))"  # the last, which a late rank's tie blames too
    with pytest.raises(covey.MismatchError) as caught:
        pool.run(call)
    assert caught.value.ranks == [2]
    assert "covey error" not in capsys.readouterr().err
    pool.run(f"try: {call}\nexcept covey.Error: pass")
    assert "disagrees" in capsys.readouterr().err
    assert_whole(pool)


@pytest.mark.parametrize(
    "source",
    [
        "comm.close()",
        "comm.abort()",
        "comm = comm.shrink(); comm.abort()",
        "del comm",
        "comm = comm.split(0); comm.abort()",
    ],
)
def test_a_communicator_that_a_cell_ended_is_replaced(pool, source):
    pool.run(source)
    assert_whole(pool)


def test_exits_and_odd_exceptions_are_ordinary_failures(pool):
    with pytest.raises(covey.Error, match="rank 1 raised SystemExit: 3"):
        pool.run("if comm.rank == 1: sys.exit(3)")
    with pytest.raises(covey.Error, match=r"rank \d raised Odd"):
        pool.run("class Odd(Exception):\n    def __init__(self, a, b): super().__init__(a)\nraise Odd(1, 2)")
    with pytest.raises(KeyError):
        pool.run("class Empty(KeyError):\n    def __len__(self): return 0\nraise Empty")
    assert_whole(pool)


def test_an_interrupt_that_meets_an_exception_costs_no_state(pool):
    # C makes both calls, so the signal is still to be handled when the exception leaves the cell.
    with pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
        pool.run("""
            steps = partial(getattr(ctypes.CDLL(None), "raise"), signal.SIGINT), partial(divmod, 1, 0)
            list(map(operator.methodcaller("__call__"), steps))
        """)
    assert_whole(pool)


def test_ranks_that_go_on_after_a_failure_are_interrupted(pool, monkeypatch):
    monkeypatch.setattr("covey._outcome.GRACE", 0.1)
    with pytest.raises(AssertionError):
        pool.run("assert comm.rank\ntime.sleep(600)")
    assert_whole(pool)


def test_an_interrupt_ends_a_collective_a_loop_and_a_sleep(pool, interrupted):
    error = interrupted("""
        arrive()
        if comm.rank == 0: comm.barrier()
        if comm.rank == 1: time.sleep(600)
        while True: pass
    """)
    assert str(error.__cause__).count("stopped:") >= 1
    assert_whole(pool)


def test_an_interrupt_reaches_c_code_that_keeps_the_gil_but_looks_for_signals(pool, interrupted):
    pool.run("window = comm.window(4); signal.signal(signal.SIGINT, signal.SIG_IGN);")
    interrupted("arrive(); re.match('(a+)+b', 'a' * 99) if comm.rank == 1 else time.sleep(600)")
    assert pool["window.free()"] == [None] * 3
    assert_whole(pool)


def test_c_code_that_takes_no_interrupt_is_left_running_and_the_variables_stay(pool, interrupted, capsys):
    # C calls the two in a row, so that no Python instruction can take the interrupt in between.
    pool.run("""
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        def block():
            mark = partial(libc.creat, f"{folder}/{comm.rank}".encode(), 0o600)
            list(map(operator.methodcaller("__call__"), [mark, partial(libc.pthread_mutex_lock, mutex)]))
    """)
    error = interrupted("block() if comm.rank == 1 else (arrive(), time.sleep(600))\nkept = 0")
    assert "in block" in str(error.__cause__)
    assert "still runs on rank 1" in capsys.readouterr().err
    assert_whole(pool)
    assert pool[ON_MAIN_THREAD] == [True, False, True]
    interrupted("arrive()\nwhile True: time.sleep(0.01)")
    assert_whole(pool)
    pool.run("libc.pthread_mutex_unlock(mutex)")
    wait_until(lambda: all(pool[ON_MAIN_THREAD]))
    assert_whole(pool)


def test_an_interrupt_reaches_a_shell_command(pool, interrupted):
    # The command itself makes the file, since a shell can lose a signal between two commands.
    interrupted("os.system(f'exec tee {folder}/{comm.rank} </proc/$PPID/fd/{os.pipe()[0]}')\ntime.sleep(600)")
    wait_until(lambda: all(pool[ON_MAIN_THREAD]))
    assert_whole(pool)


def test_an_interrupt_is_sent_until_it_is_taken(pool, interrupted, monkeypatch):
    monkeypatch.setattr("covey._pool.supervision._BETWEEN_STOPS", 0.01)
    pool.run("""
        limits = vars(sys.modules["covey._pool.rank"])
        usual = {name: value for name, value in limits.items() if name.startswith("_STOPS_UNTIL")}
        limits.update(_STOPS_UNTIL_LEAVING=10**6, _STOPS_UNTIL_REPEATING=10**7)
    """)
    # As when it comes just before a system call: C goes from one to the next with no look at Python's signals.
    interrupted("""
        libc = ctypes.CDLL(None)
        steps = [partial(libc.creat, f"{folder}/{comm.rank}".encode(), 0o600), libc.pause, libc.pause, libc.pause]
        list(map(operator.methodcaller("__call__"), steps))
    """)
    pool.run("limits.update(usual)")
    assert_whole(pool)


@pytest.mark.slow
def test_an_interrupt_is_repeated_for_cells_that_catch_it_or_take_the_signal(pool, interrupted):
    interrupted("""
        if comm.rank: signal.signal(signal.SIGINT, lambda *_: None)
        try:
            arrive()
            while True: time.sleep(0.01)
        except KeyboardInterrupt:
            while not comm.rank: time.sleep(0.01)
    """)
    assert_whole(pool)


def test_the_pool_names_what_a_failed_split_took_along_once(pool, capsys):
    pool.run("own = comm.split(0, name='own'); held = own.window(1); hidden = [comm.split(0, name='other')]")
    pool.run("own.abort(), hidden[0].abort()")
    err = capsys.readouterr().err
    assert "make these again: held, own, the communicator 'other'\n" in err
    assert "new communicator" not in err
    with pytest.raises(NameError):
        pool.run("misspelt")
    assert "again" not in capsys.readouterr().err


def test_a_rank_that_nothing_can_stop_costs_the_state(pool, interrupted, monkeypatch):
    monkeypatch.setattr("covey._pool.supervision._UNTIL_RESTART", 1.0)
    old = pool.pids
    error = interrupted("""
        signal.signal(signal.SIGINT, signal.SIG_IGN), arrive()
        ctypes.PyDLL(None).sleep(600)
    """)
    assert "did not stop the cell on ranks 0-2" in str(error)
    assert_restarted(pool, error, old)


def test_a_crash_restarts_the_pool_and_shows_its_line(pool, capsys):
    old = pool.pids
    with pytest.raises(covey.PeerLostError, match="rank 1 was killed by SIGSEGV") as caught:
        pool.run("if comm.rank == 1:\n    ctypes.string_at(0)\ncomm.barrier()")
    assert caught.value.ranks == [1]
    assert "line 2 in <module>" in capsys.readouterr().err
    assert_restarted(pool, caught.value, old)


def test_a_death_between_cells_is_told_before_the_next_one_runs(pool, tmp_path):
    old = pool.pids
    os.kill(old[2], signal.SIGKILL)
    assert_gone([old[2]])
    with pytest.raises(covey.PeerLostError, match="rank 2 was killed by SIGKILL") as caught:
        pool.run("comm.barrier()")
    assert_restarted(pool, caught.value, old)


def test_without_the_flight_recorders_a_failure_still_frees_the_others(monkeypatch, capsys):
    monkeypatch.setenv("COVEY_STATUS", "off")
    with covey.Pool(2) as pool:
        with pytest.raises(AssertionError):
            pool.run("assert comm.rank\ncomm.barrier()")
        with pytest.raises(NameError):
            pool.run("misspelt")
        assert capsys.readouterr().err.count("comm is a new communicator") == 2
        assert pool["comm.all_reduce(1)"] == [2, 2]


def test_closing_from_another_thread_ends_a_cell(tmp_path):
    pool = covey.Pool(1)
    old = pool.pids

    def run():
        pool.run(f"open({str(tmp_path / 'here')!r}, 'w'); __import__('time').sleep(600)")

    with ThreadPoolExecutor() as executor:
        running = executor.submit(run)
        wait_until((tmp_path / "here").exists)
        pool.close()
    with pytest.raises(covey.StateError, match="closed"):
        running.result()
    assert_gone(old)
