import itertools
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness.ordering import assert_gone

from covey import _run

COVEY = [sys.executable, "-m", "covey"]


def covey(*words, **options):
    options.setdefault("input", "")
    return subprocess.run([*COVEY, *words], capture_output=True, text=True, timeout=100, **options)


def test_run_labels_whole_lines(script):
    path = script("""
        import os, sys, covey
        comm = covey.init()
        os.write(1, b"half")
        comm.barrier()
        print(" and half", comm.all_reduce(comm.rank), sys.argv[1:], sys.stdin.read())
        sys.stderr.write("no newline")
        """)[1]
    result = covey("run", "-n", "3", path, "-n", "a; b", input="typed")
    assert result.returncode == 0, result.stderr
    lines = [f"[{rank}] half and half 3 ['-n', 'a; b'] {'' if rank else 'typed'}" for rank in range(3)]
    assert sorted(result.stdout.splitlines()) == lines
    assert sorted(result.stderr.splitlines()) == [f"[{rank}] no newline" for rank in range(3)]


def test_run_replaces_another_launchers_variables():
    outer = {"RANK": "5", "WORLD_SIZE": "9", "OMPI_COMM_WORLD_RANK": "5", "SLURM_PROCID": "5"}
    output = covey("run", "-n", "1", "--no-label", "--", "env", "-0", env=os.environ | outer).stdout
    variables = dict(entry.split("=", 1) for entry in output.split("\0")[:-1])
    assert (variables["COVEY_RANK"], variables["COVEY_SIZE"]) == ("0", "1")
    assert re.fullmatch("[0-9a-f]{256}", variables["COVEY_ID"])
    assert not outer.keys() & variables.keys()


@pytest.mark.parametrize(("failure", "code"), [("exit 7", 7), ("kill -9 $$", 137)])
def test_run_ends_the_job_with_the_failed_ranks_code(failure, code):
    program = f'sleep 1000 & echo $!; if [ "$COVEY_RANK" = 1 ]; then {failure}; fi; wait'
    result = covey("run", "-n", "3", "--no-label", "sh", "-c", program)
    assert result.returncode == code
    assert "rank 1" in result.stderr
    assert_gone([int(word) for word in result.stdout.split()])


def test_run_forwards_signals(start):
    program = "trap 'echo user' USR1; trap 'echo term; exit' TERM; echo up; while :; do sleep 0.05; done"
    process = start([*COVEY, "run", "-n", "2", "--no-label", "sh", "-c", program])
    for expected, number in (("up\n", signal.SIGUSR1), ("user\n", signal.SIGTERM)):
        assert [process.stdout.readline() for _ in range(2)] == [expected] * 2
        process.send_signal(number)
    assert process.stdout.read() == "term\n" * 2
    assert process.wait(30) == 128 + signal.SIGTERM


def test_suspending_run_suspends_the_ranks(start):
    process = start([*COVEY, "run", "-n", "2", "--no-label", "sh", "-c", "echo $$; exec sleep 1000"])
    everyone = [process.pid, *(int(process.stdout.readline()) for _ in range(2))]
    for number, stopped in ((signal.SIGTSTP, True), (signal.SIGCONT, False)):
        process.send_signal(number)
        deadline = time.monotonic() + 20
        while any((") T " in Path(f"/proc/{each}/stat").read_text()) != stopped for each in everyone):
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_killing_run_kills_the_ranks(start):
    process = start([*COVEY, "run", "-n", "2", "--no-label", "sh", "-c", "sleep 1000 & echo $$ $!; wait"])
    descendants = [int(word) for _ in range(2) for word in process.stdout.readline().split()]
    process.kill()
    assert_gone(descendants)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("run -n 2 no-such-program", 127, "cannot start 'no-such-program'"),
        ("run -n 0 true", 2, "at least one rank"),
        ("run -n 1025 true", 2, "1 to 1024"),
        ("run -n 2", 2, "a program"),
        ("precompile", 2, "--arch"),
        ("precompile --arch hopper", 2, "architectures"),
        ("precompile --arch 90 no-such-kernel", 2, "no kernel matches"),
        ("bench --no-such-option", 2, "covey bench"),
    ],
)
def test_a_bad_command_gets_one_clear_message(words, code, message):
    result = covey(*words.split())
    assert result.returncode == code
    assert message in result.stderr and "Traceback" not in result.stderr


def test_run_points_to_a_program_in_the_current_folder(tmp_path):
    (tmp_path / "train-here").touch()
    assert "write ./train-here" in covey("run", "-n", "1", "train-here", cwd=tmp_path).stderr


def test_precompile_fills_a_folder(tmp_path):
    name = covey("precompile", "--list").stdout.split()[0]
    result = covey("precompile", "--arch", "sm_80,9.0", "--output", str(tmp_path / "a b"), f"[{name[0]}]{name[1:]}")
    if result.returncode == 1 and "install" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("2 kernels")
    assert sum(path.is_file() and path.stat().st_size > 0 for path in (tmp_path / "a b").rglob("*")) >= 2


def after_the_last_rank(ending, tmp_path):
    """Shell code by which the last rank ends so, and the others wait until the launcher has collected it.

    The launcher looks at the ranks in order, so it sees that end in an earlier turn than any other.
    """
    return f"""
        if [ "$COVEY_RANK" = $((COVEY_SIZE - 1)) ]; then echo $$ > '{tmp_path}/pid'; {ending}; fi
        until [ -s '{tmp_path}/pid' ] && ! [ -e "/proc/$(cat '{tmp_path}/pid')" ]; do sleep 0.02; done
    """


@pytest.mark.parametrize(
    ("others", "code", "output"), [("echo on", 0, "on\non\n"), ("exit 3", 137, "")], ids=["they finish", "they fail"]
)
def test_keep_going_spares_the_survivors(tmp_path, others, code, output):
    """They outlast the second after which they would have been ended."""
    program = after_the_last_rank("kill -9 $$", tmp_path) + f"sleep 1.3; {others}"
    result = covey("run", "-n", "3", "--keep-going", "--no-label", "sh", "-c", program)
    assert (result.returncode, result.stdout) == (code, output)
    assert "rank 2 was killed by SIGKILL; the other ranks go on" in result.stderr


def test_keep_going_ends_no_healthy_job_when_the_launcher_pauses(monkeypatch):
    clock = itertools.count(step=100)
    monkeypatch.setattr(_run, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert _run._Survivors(SimpleNamespace(codes={})).outcome(ended=False) is None


def test_keep_going_fails_if_no_rank_outlives_the_failure(tmp_path):
    program = after_the_last_rank("exit 0", tmp_path) + "exit 7"
    assert covey("run", "-n", "2", "--keep-going", "sh", "-c", program).returncode == 7


@pytest.mark.parametrize("code", [0, 3], ids=["they finish", "they fail"])
def test_keep_going_ends_a_stopped_rank_that_the_others_left_behind(tmp_path, code):
    program = f"""
        if [ "$COVEY_RANK" = 1 ]; then echo $$ | tee '{tmp_path}/pid'; kill -STOP $$; fi
        until grep -qs '^State:.T' "/proc/$(cat '{tmp_path}/pid')/status"; do sleep 0.02; done
        exit {code}
    """
    result = covey("run", "-n", "3", "--keep-going", "--no-label", "sh", "-c", program)
    assert result.returncode == code and "rank 1 is still stopped" in result.stderr
    assert_gone([int(result.stdout)])


def test_keep_going_still_obeys_a_request_to_end(start):
    process = start([*COVEY, "run", "-n", "2", "--keep-going", "sh", "-c", "echo up; exec sleep 1000"])
    assert all(process.stdout.readline() for _ in range(2))
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM


def test_the_death_of_a_ranks_child_process_is_not_the_ranks(script):
    """The child has that rank's environment, and so its number in the job."""
    path = script("""
        import os, subprocess, sys, time, covey
        if sys.argv[1:]:
            pair = covey.connect(bytes.fromhex(sys.argv[1]), 1, 2)
            pair.barrier()
            os._exit(1)
        comm = covey.init()
        meeting = comm.broadcast_object(covey.unique_id() if comm.rank == 0 else None)
        if comm.rank == 1:
            subprocess.run([sys.executable, __file__, meeting.hex()])
        else:
            pair = covey.connect(meeting, 0, 2)
            try:
                while True:
                    pair.barrier()
            except covey.PeerLostError:
                time.sleep(0.4)  # for the monitor, which would spread it
        print(comm.all_reduce(1))
        """)[1]
    result = covey("run", "-n", "2", "--no-label", path)
    assert (result.returncode, result.stdout) == (0, "2\n2\n"), result.stderr
