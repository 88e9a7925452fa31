import contextlib
import linecache
import os
import signal
import subprocess
import sys
import time
import traceback

import numpy as np
import pytest
from harness.ordering import assert_gone

import covey

both_kinds = pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])


@both_kinds
def test_an_async_function_runs_on_a_loop(threads):
    async def work(comm):
        return await comm.all_reduce(comm.rank + 1, wait=False)

    assert covey.spawn(work, 2, threads=threads) == [3, 3]


def test_printed_lines_stay_whole(script):
    command = script("""
        import covey

        def work(comm):
            print("rank", end=" ")
            comm.barrier()
            print(comm.rank)

        covey.spawn(work, 3)
        """)
    output = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True).stdout
    assert sorted(output.splitlines()) == ["rank 0", "rank 1", "rank 2"]


def test_odd_arguments_are_refused_before_ranks_start():
    with pytest.raises(TypeError, match=r"args=\(value,\)"):
        covey.spawn(print, 2, args=np.ones(3))
    with pytest.raises(TypeError, match="number of ranks"):
        covey.spawn(print, 2.0)
    with pytest.raises(ValueError, match="1 to 1024"):
        covey.create_all(1025)


@both_kinds
def test_closures_and_arguments_reach_the_ranks(threads):
    step = 10

    def work(comm, base):
        return os.getpid(), comm.all_gather(base + step * comm.rank)

    processes, results = zip(*covey.spawn(work, 3, args=(np.arange(100_000),), threads=threads), strict=True)
    assert len({os.getpid(), *processes}) == (1 if threads else 4)
    for result in results:
        assert np.array_equal(result, np.concatenate([np.arange(100_000) + 10 * rank for rank in range(3)]))


def test_a_script_needs_no_main_guard(script):
    command = script("""
        import dataclasses, covey
        print("once", flush=True)

        @dataclasses.dataclass
        class Point:
            x: int

        assert covey.spawn(lambda comm: comm.broadcast_object(Point(comm.rank), root=1), 2) == [Point(1)] * 2
        """)
    assert subprocess.check_output(command, text=True, timeout=60) == "once\n"


@both_kinds
def test_the_first_cause_is_raised_with_its_traceback(threads):
    def deep_inside():
        time.sleep(0.2)
        raise KeyError("the cause")

    def work(comm):
        child = comm.split(0)
        if comm.rank == 2:
            with comm:  # the others see it close before it has raised
                deep_inside()
        (comm if comm.rank else child).barrier()

    with pytest.raises(KeyError, match="the cause") as caught:
        covey.spawn(work, 3, threads=threads)
    assert 'in deep_inside\n    raise KeyError("the cause")' in "".join(traceback.format_exception(caught.value))


def test_a_notebooks_function_shows_its_source(monkeypatch):
    source, cell = "def work(comm):\n    return 1 / comm.rank\n", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(source), None, source.splitlines(True), "<cell 1>"))
    exec(compile(source, "<cell 1>", "exec"), cell)
    with pytest.raises(ZeroDivisionError) as caught:
        covey.spawn(cell["work"], 1)
    assert "return 1 / comm.rank" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("fail", "kind", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), covey.PeerLostError, "rank 1 was killed by SIGKILL"),
        (lambda: os._exit(0), covey.PeerLostError, "rank 1 exited with code 0"),
        (lambda: sys.exit(3), covey.Error, "rank 1 raised SystemExit: 3"),
        (lambda: {}[sys.stdin.buffer], covey.Error, "rank 1 raised KeyError"),
    ],
    ids=["killed", "vanished", "exit", "unpicklable"],
)
def test_a_rank_that_dies_ends_the_others(tmp_path, fail, kind, words):
    def work(comm):
        (tmp_path / str(os.getpid())).touch()
        comm.barrier()
        comm.barrier()
        if comm.rank == 1:
            time.sleep(0.1)
            fail()
        time.sleep(1000) if comm.rank else comm.barrier()

    with pytest.raises(kind, match=words) as caught:
        covey.spawn(work, 3)
    assert caught.value.ranks == [1]
    assert_gone([int(path.name) for path in tmp_path.iterdir()])


def test_a_mismatch_arrives_with_its_ranks():
    with pytest.raises(covey.MismatchError) as caught:
        covey.spawn(lambda comm: comm.all_reduce(np.ones(4 + (comm.rank == 2))), 3, timeout=30)
    assert 2 in caught.value.ranks


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
def test_no_rank_outlives_its_parent(script, start, number):
    process = start(
        script("""
        import os, signal, subprocess, time, covey
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def work(comm):
            child = subprocess.Popen(["sleep", "1000"])
            os.write(1, f"{os.getpid()} {child.pid}\\n".encode())
            time.sleep(1000)

        covey.spawn(work, 2)
        """)
    )
    descendants = [int(word) for _ in range(2) for word in process.stdout.readline().split()]
    assert len(descendants) == 4
    process.send_signal(number)
    assert process.wait(30) == -number
    assert_gone(descendants)


def test_spawning_leaves_no_descriptor_or_child():
    def state():
        with open(f"/proc/self/task/{os.getpid()}/children") as children:
            held = set(children.read().split())
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):
                held.add((number, os.readlink(f"/proc/self/fd/{number}")))
        return held

    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        pytest.skip("this kernel does not list a process's children")
    before = state()
    assert covey.spawn(lambda comm: covey.init().size, 2) == [2, 2]
    assert not state() - before  # the collector may meanwhile close what earlier tests dropped


def test_bad_arguments_start_nothing():
    for kind, call in (
        (ValueError, lambda: covey.spawn(print, 0)),
        (TypeError, lambda: covey.spawn(4, print)),
        (TypeError, lambda: covey.spawn(print, 2.0)),
        (ValueError, lambda: covey.spawn(print, 2, timeout=-1)),
        (ValueError, lambda: covey.spawn(print, 2, device="tpu")),
    ):
        with pytest.raises(kind):
            call()
