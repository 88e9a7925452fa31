"""%%covey in a real Jupyter kernel."""

import importlib.util
import os
import signal

import pytest
from harness.ordering import assert_gone
from harness.pool import simulator_environment
from kernel_driver import kernel, needs_jupyter

pytestmark = [needs_jupyter, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def notebook():
    with kernel() as started:
        started.run("%load_ext covey")
        assert "covey.Pool(4)" in started.run("%%covey\n1").stream("stderr")
        started.run("import covey\npool = covey.Pool(3, timeout=100, output_limit=5000)")
        started.run("%%covey\nimport os, sys, time, numpy as np\nkept = comm.rank + 1")
        yield started


def assert_whole(notebook):
    assert notebook.run("%%covey\ncomm.all_reduce(kept)").stream("stdout") == "[ranks 0-2] 6\n"


def test_output_is_grouped_by_rank_and_then_the_last_expression(notebook):
    outputs = notebook.run("""%%covey
print("one")
comm.barrier()
os.system(f"echo two {comm.rank % 2}")
print("<b>", file=sys.stderr)
f"{{{kept > 1}}}"
""")
    assert outputs.stream("stdout").splitlines() == [
        "[ranks 0, 2] one",
        "[ranks 0, 2] two 0",
        "[rank 1]     one",
        "[rank 1]     two 1",
        "[rank 0]    '{False}'",
        "[ranks 1-2] '{True}'",
    ]
    assert outputs.stream("stderr") == "[ranks 0-2] <b>\n"
    assert notebook.run("%%covey\n    kept\n    kept;").stream("stdout") == ""


def test_a_long_cell_shows_its_output_as_it_runs_and_once_at_the_end(notebook, tmp_path):
    def release(message):
        if "[ranks 0-2] early" in message["content"].get("data", {}).get("text/plain", ""):
            (tmp_path / "seen").touch()

    source = f"%%covey\nprint('early')\nwhile not os.path.exists('{tmp_path}/seen'): time.sleep(0.01)\nprint('late')"
    outputs = notebook.run(source, on_message=release)
    assert outputs.stream("stdout") == "[ranks 0-2] early\n[ranks 0-2] late\n"
    assert outputs.shown("text/plain") == []


def test_a_flood_is_cut_in_the_middle(notebook):
    printed = notebook.run("%%covey\nfor n in range(30_000): print(n)\n'x' * 10**7").stream("stdout")
    assert printed.startswith("[ranks 0-2] 0\n") and "] 29999\n" in printed
    assert printed.count("characters are left out") == 2
    assert len(printed) < 80_000


def test_values_and_definitions_go_both_ways(notebook):
    notebook.run("class Scale:\n    by = 10\ndef scaled(n):\n    return Scale.by // n")
    notebook.run("%%covey -s scaled,Scale -f got -r 1-2  # a comment\ngot = scaled(comm.rank), Scale()")
    assert notebook.value("[(n, type(scale) is Scale) for n, scale in got]") == [(10, True), (5, True)]
    assert "return Scale.by // n" in notebook.run("pool.run(lambda comm: scaled(comm.rank))", fails=True).traceback


def test_rich_values_keep_their_place_among_the_prints(notebook):
    outputs = notebook.run("""%%covey -r 0-1
class Rich:
    def _repr_html_(self): return "<i>rich</i>"
    def _repr_png_(self): raise RuntimeError
    def __repr__(self): return "plain"
print("before"); display(Rich()); print("after")
""")
    parts = [each.get("text") or each.data.get("text/html", "") for each in outputs]
    assert "".join(parts) == "[ranks 0-1] before\n[ranks 0-1]\n<i>rich</i>[ranks 0-1] after\n"


def test_a_communicator_is_one_table_and_its_name_is_text(notebook):
    outputs = notebook.run("%%covey\ncomm.split(0, key=-comm.rank, name='<script>')")
    [html], [text] = outputs.shown("text/html"), outputs.shown("text/plain")
    assert "&lt;script&gt;" in html and "<script>" not in html
    assert [line.split()[:2] for line in text.splitlines()[2:]] == [["0", "2"], ["1", "1"], ["2", "0"]]
    outputs = notebook.run("%%covey\nprint('before'); display(comm); print(comm.rank == 2)")
    assert [html.count("<tr>") - 1 for html in outputs.shown("text/html")] == [2, 1]


@pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="needs matplotlib")
def test_each_figure_is_shown_once(notebook):
    notebook.run("%%covey -r 1\nimport matplotlib.pyplot as plt")  # which may say that its font cache takes a while
    source = "plt.plot([1]); plt.show(); print('between'); plt.plot([2]); plt.gcf()"
    outputs = notebook.run(f"%%covey -r 1\n{source}")
    assert len(set(outputs.shown("image/png"))) == len(outputs.shown("image/png")) == 2
    assert outputs.stream("stdout") == "[rank 1]\n[rank 1] between\n[rank 1]\n"
    assert outputs.stream("stderr") == ""


def test_a_traceback_has_the_cells_lines_and_the_rank_at_fault_first(notebook):
    notebook.run("%%covey\ndef check():\n    assert comm.rank != 2, 'not me'")
    outputs = notebook.run("%%covey\ncheck()\ncomm.barrier()", fails=True)
    assert (outputs.error.ename, outputs.error.evalue) == ("AssertionError", "not me")
    failed, _, stopped = outputs.traceback.partition("stopped:")
    assert failed.startswith("Rank 2 failed:")
    assert "line 3, in check\n    assert comm.rank != 2" in failed
    assert "line 3, in <module>\n    comm.barrier()" in stopped
    assert "_pool" not in outputs.traceback
    assert_whole(notebook)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-r 3", "there is no rank 3"),
        ("--nothing", "unrecognized arguments"),
        ("-s missing", "no variable missing"),
        ("-f a.b", "not a list of variables"),
        ("-p covey", "holds a covey.Pool"),
        ("-p 'open", "quotation"),
    ],
)
def test_bad_options_are_named_and_nothing_runs(notebook, line, words):
    assert words in notebook.run(f"%%covey {line}\nkept = 0").stream("stderr")
    assert_whole(notebook)


def test_bad_syntax_is_refused_before_anything_runs(notebook):
    shown = notebook.run("%%covey\nkept = 0\n%time 1", fails=True).traceback
    assert ">:3" in shown and "plain Python" in shown
    assert_whole(notebook)


def test_a_wait_that_cannot_end_is_explained_and_the_interrupt_button_ends_it(notebook):
    def press(message):
        if "not running on ranks 1-2" in message["content"].get("data", {}).get("text/plain", "") and not pressed:
            pressed.append(os.killpg(notebook.manager.provisioner.pgid, signal.SIGINT))

    pressed = []
    outputs = notebook.run("%%covey\nif comm.rank == 0: comm.barrier()", fails=True, on_message=press)
    assert outputs.error.ename == "KeyboardInterrupt"
    assert "Rank 0 stopped:" in outputs.traceback
    assert_whole(notebook)


def test_the_latest_open_pool_is_used(notebook):
    notebook.run("other = covey.Pool(1)")
    assert notebook.run("%%covey\ncomm.size").stream("stdout") == "[rank 0] 1\n"
    assert notebook.run("%%covey -p pool\ncomm.size").stream("stdout") == "[ranks 0-2] 3\n"
    notebook.run("other.close()")
    assert_whole(notebook)


def test_a_pool_that_is_made_again_after_an_error_ends_the_old_one(notebook):
    old = notebook.value("other = covey.Pool(1)\nother.pids")
    notebook.run("other.run(5)", fails=True)
    notebook.run("%%covey\nraise MemoryError", fails=True)
    notebook.run("other = covey.Pool(1)")
    assert_gone(old)
    notebook.run("other.close()")


@pytest.mark.parametrize("ending", ["restart", "kill"])
def test_no_process_outlives_the_kernel(ending):
    from jupyter_core.utils import run_sync

    with kernel() as notebook:
        notebook.run("import covey, os\npool = covey.Pool(2)")
        notebook.run("%%covey\nimport subprocess\nchild = subprocess.Popen(['sleep', '600'])")
        processes = notebook.value("pool.pids + pool['child.pid'] + pool['__import__(\"os\").getpgid(0)']")
        if ending == "kill":
            os.kill(notebook.value("os.getpid()"), signal.SIGKILL)
        else:
            run_sync(notebook.manager.shutdown_kernel)(restart=True)
        assert_gone(processes)


@pytest.mark.parametrize("gpu", ["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_pool_starts_after_the_notebook_has_used_cuda(gpu):
    with kernel(simulator_environment() if gpu == "simulated" else None) as notebook:
        notebook.run("import covey\nmine = covey.zeros(2, 'int32', 0)\nmine.copy_from([1, 2])")
        notebook.run("covey.Pool(2, device='cuda')")
        notebook.run("%%covey -f x\nx = covey.zeros(2, 'int32', comm.device)\nx.copy_from(comm.rank + 3)")
        assert notebook.value("[(each + mine.to_numpy()).tolist() for each in x]") == [[4, 5], [5, 6]]
