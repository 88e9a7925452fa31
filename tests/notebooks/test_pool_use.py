"""covey.Pool from plain Python."""

import dataclasses
import importlib.util
import os
import pickle
import socket
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
from harness.ordering import assert_gone

import covey


@pytest.fixture(scope="module")
def pool():
    with covey.Pool(3, timeout=60, output_limit=100_000) as made:
        made.run("import os, sys, ctypes, numpy as np")
        yield made


def test_functions_get_the_communicator_and_their_arguments(pool):
    def work(comm, x, *, scale):
        return comm.all_reduce(x * (comm.rank + 1) * scale).tolist()

    assert pool.run(work, np.arange(3), scale=2) == [[0, 12, 24]] * 3
    assert pool.run(lambda comm: os.getpid()) == pool.pids


def test_variables_last_and_source_gives_its_last_expression(pool):
    assert pool.run("x = comm.rank * 10") == [None] * 3
    assert pool.run("""
        y = comm.all_reduce(x)
        y + x
    """) == [30, 40, 50]  # fmt: skip
    assert pool["x"] == [0, 10, 20]
    assert pool.fetch("x + 1", rank=2) == 21
    assert pool.run("x", ranks=[2, 0]) == [20, 0]
    assert pool.run("x", ranks="1-2") == [10, 20]


def test_values_go_to_all_ranks_or_to_some(pool):
    pool["a"] = large = np.arange(1_000_000)
    pool.send(b=1, c=2)
    pool.send(b=5, ranks=1)
    assert pool["b + c"] == [3, 7, 3]
    assert all(np.array_equal(each, large) for each in pool["a"])


def test_awaiting_works_in_source_and_functions(pool):
    async def work(comm):
        return (await comm.all_reduce(np.ones(1), wait=False))[0]

    assert pool.run(work) == [3] * 3
    assert pool.run("got = await comm.all_reduce(np.ones(1), wait=False)\ngot[0]") == [3] * 3
    assert pool.run("import asyncio\ntask = asyncio.create_task(asyncio.sleep(0, 5))\nawait task") == [5] * 3


def test_classes_travel_both_ways(pool):
    @dataclasses.dataclass
    class Point:
        x: int

    assert pool.run(lambda comm: Point(comm.rank)) == [Point(0), Point(1), Point(2)]
    pool.run("class Box:\n    def __init__(self, n): self.n = n\n    def twice(self): return 2 * self.n")
    assert [box.twice() for box in pool["Box(comm.rank)"]] == [0, 2, 4]
    assert pool["__import__('pickle').loads(__import__('pickle').dumps(Box(4))).n"] == [4] * 3
    assert "2 * self.n" in pool.fetch("__import__('inspect').getsource(Box.twice)", 0)


def test_ranks_find_modules_that_the_parent_has_learnt_of_since(pool, tmp_path, monkeypatch):
    (tmp_path / "added_later.py").write_text("def work(comm):\n    return comm.rank + 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert pool.run(importlib.import_module("added_later").work) == [7, 8, 9]


def test_output_is_grouped_and_folded_and_has_that_of_c_code(pool, capsys):
    pool.run("""
        print("same", flush=True)
        ctypes.CDLL(None).printf(b"from C %d\\n", comm.rank // 2)
        os.write(2, b"bad \\xff byte, \\xc3") and os.write(2, b"\\xa9 and no end")
    """)
    out, err = capsys.readouterr()
    # A slow machine prints in several batches.
    assert out.count("from C") >= 2
    assert lines_of(out) == {0: ["same", "from C 0"], 1: ["same", "from C 0"], 2: ["same", "from C 1"]}
    assert lines_of(err) == {rank: ["bad \ufffd byte, é and no end"] for rank in range(3)}


def lines_of(text):
    from covey._pool.naming import chosen

    found = {}
    for line in text.splitlines():
        label, _, rest = line.partition("]")
        for rank in chosen(label.partition(" ")[2], 3):
            found.setdefault(rank, []).append(rest.strip())
    return found


def test_output_that_is_held_is_bounded_and_keeps_both_ends():
    from covey._pool.transcript import Transcript

    transcript = Transcript(1, 1000)
    text = "".join(f"line {number}\n" for number in range(100_000))
    for start in range(0, len(text), 777):
        transcript.add("stdout", 0, text[start : start + 777])
    transcript.add("stdout", 0, "10%\r20%\r")
    transcript.add("stdout", 0, "30%\r\n")
    [kept] = transcript.take("stdout")[0]
    head, _, rest = kept.partition("[... ")
    count, _, tail = rest.partition(" characters are left out ...]\n")
    assert len(head + tail) <= 1000
    assert text.startswith(head) and head.startswith("line 0\n")
    assert tail.startswith("line ") and (text + "30%\r\n").endswith(tail)
    assert len(head + tail) + int(count.replace(",", "")) == len(text) + 5


def test_what_is_kept_of_it_does_not_depend_on_how_it_was_read():
    from covey._pool.transcript import Transcript

    for room in range(100, 112):
        transcript = Transcript(2, room)
        lines = [f"{number}\n" for number in range(10_000, 10_101)]
        transcript.add("stdout", 0, "".join(lines))
        for line in lines:
            transcript.add("stdout", 1, line)
        at_once, by_line = transcript.take("stdout").values()
        assert at_once == by_line and "left out" in by_line[0]


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda pool: pool.run(5), TypeError, "function or source"),
        (lambda pool: pool.run("x", 1), TypeError, "no arguments"),
        (lambda pool: pool.run("x = ("), SyntaxError, "never closed"),
        (lambda pool: pool.run("1", ranks=3), ValueError, "no rank 3"),
        (lambda pool: pool.run("1", ranks="0-999999999"), ValueError, "no rank 999999999"),
        (lambda pool: pool.run("1", ranks=[]), ValueError, "empty"),
        (lambda pool: pool.run("1", ranks="a"), ValueError, "must be like"),
        (lambda pool: pool.run("1", ranks=0.5), TypeError, "list of ranks"),
        (lambda pool: pool.fetch("x = 1"), ValueError, "no expression"),
        (lambda pool: pool[0], TypeError, "as a str"),
        (lambda pool: pool["missing"], NameError, "missing"),
        (lambda pool: pool["comm"], TypeError, "belongs to its rank"),
        (lambda pool: pool.__setitem__("a b", 1), ValueError, "name of a variable"),
        (lambda pool: pool.send(lock=threading.Lock()), TypeError, "pickle"),
        (lambda pool: pickle.dumps(pool), TypeError, "cannot be pickled"),
        (lambda pool: pool.bench("--sizes none"), ValueError, "not a size"),
        (lambda pool: pool.compare("np", sizes="1K"), TypeError, "must be a function"),
        (lambda pool: pool.compare("lambda x: None", sizes="1K"), ValueError, r"wrong for 1 KiB: x\[0\]"),
        (lambda pool: covey.Pool(0), ValueError, "from 1 to"),
        (lambda pool: covey.Pool(2, timeout=-1), ValueError, "timeout"),
        (lambda pool: covey.Pool(2, device=[0]), ValueError, "1 entries"),
        (lambda pool: covey.Pool(2, output_limit=0), ValueError, "positive"),
    ],
)
def test_bad_input_is_named_and_costs_nothing(pool, call, kind, words):
    pool.run("window = comm.window(1)")
    with pytest.raises(kind, match=words):
        call(pool)
    assert pool.run("window.free(); comm.all_reduce(1)") == [3] * 3


def test_kernels_are_checked_unless_they_say_otherwise(pool):
    def made(**options):
        return covey.Kernel('extern "C" __global__ void nothing() {}', "nothing", **options)

    pool.send(made=made, sent=made(), unchecked=made(checked=False))
    assert pool.fetch("made().checked, sent.checked, unchecked.checked", 1) == (True, True, False)
    assert (made().checked, made(checked=True).checked) == (False, True)


def test_the_ranks_have_torchruns_variables_and_a_free_port_and_init_still_works(pool):
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    found = pool.run(lambda comm: [os.environ[name] for name in names])
    port = found[0][-1]
    assert found == [[str(rank), str(rank), "3", "127.0.0.1", port] for rank in range(3)]
    pool.run(lambda comm: socket.create_server(("127.0.0.1", int(port))).close(), ranks=0)
    with pytest.raises(NameError):
        pool.run("misspelt")
    assert len(set(pool["os.environ['MASTER_PORT']"])) == 1
    assert pool.run("with covey.init() as other: n = other.all_reduce(1)\nn") == [3] * 3


def test_threads_take_turns(pool):
    results = {}

    def use(number):
        results[number] = pool.run(lambda comm: comm.all_reduce(number))

    threads = [threading.Thread(target=use, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results == {number: [3 * number] * 3 for number in range(4)}


def test_a_trace_is_saved_and_its_tags_stay_text(pool, tmp_path):
    with pool.trace() as trace:
        pool.run("with covey.tag('<b>$x$'): comm.barrier()")
    assert "3 calls by 3 ranks" in repr(trace)
    assert "<b>" not in trace._repr_html_()
    assert "<b>$x$" in (trace.save(tmp_path) / "calls.jsonl").read_text()
    with pool.trace() as empty:
        pass
    assert "No call was recorded" in repr(empty)


def test_communicators_and_windows_display_their_names_as_text():
    with covey.create_all(1, name="<i>&")[0] as comm:
        window = comm.window((2, 5), "int32")
        window.local[0, 1] = 7
        assert "&lt;i&gt;&amp;" in comm._repr_html_()
        assert "0 7 0 0 0 0 0 0 ..." in window._repr_html_()
        comm.abort()
        assert "failed: " in comm._repr_html_()
        assert "(2, 5)" in window._repr_html_()
    assert "closed" in comm._repr_html_()
    assert "freed" in window._repr_html_()


@pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="needs matplotlib")
def test_a_process_that_inherits_the_ranks_backend_can_show_a_figure():
    from covey._pool.figures import FigureManager

    assert FigureManager.pyplot_show() is None


def test_restart_and_close_leave_nothing_and_a_pool_outlives_the_thread_that_made_it():
    before = set(os.listdir("/proc/self/fd"))
    made = []
    thread = threading.Thread(target=lambda: made.append(covey.Pool(1, checked=False)))
    thread.start()
    thread.join()
    [pool] = made
    started = "__import__('subprocess').Popen(['sleep', '600']).pid"
    first = pool.pids + pool.run(f"kept = 1; {started}")
    pool.restart()
    assert_gone(first)
    assert pool["'kept' in globals(), comm.size, covey.Kernel('', 'k').checked"] == [(False, 1, False)]
    second = pool.pids + pool[started]
    pool.close()
    pool.close()
    assert_gone(second)
    assert pool.closed and pool.pids == []
    with pytest.raises(covey.StateError, match="closed"):
        pool.run("1")
    assert set(os.listdir("/proc/self/fd")) <= before


def test_a_script_needs_no_ipython_and_its_pools_end_when_dropped_and_at_exit():
    program = """
        import os, sys, time
        sys.modules["IPython"] = None
        import covey
        [dropped] = covey.Pool(1).pids
        while os.path.exists(f"/proc/{dropped}"):
            time.sleep(0.01)
        pool = covey.Pool(1)
        if os.fork() == 0:
            try:
                pool.run("1")
            except covey.StateError:
                sys.exit()
        assert os.wait()[1] == 0
        print(*pool["__import__('os').getpid()"])
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(program)]
    assert_gone([int(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=100).stdout)])


def test_a_pool_that_cannot_start_says_why():
    with pytest.raises((covey.Error, ValueError), match=r"GPU|driver|device"):
        covey.Pool(1, device=999).run("comm.window(1, device=999)")
