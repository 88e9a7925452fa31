"""bench/nccl_tests: what it takes for a pass, what it plans, and how it runs programs. Stand-ins replace nccl-tests."""

import contextlib
import dataclasses
import importlib
import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from covey.bench import machine, mps
from covey.bench.results import BenchError, Machine, Results

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench"))
command, jobs, plans, report, runner = (
    importlib.import_module(f"nccl_tests.{name}") for name in ("__main__", "jobs", "plans", "report", "runner")
)
sys.path.pop()

ONE_GPU = Machine("a CPU", list(range(16)), "a GPU", 1)
JOB = jobs.Job("all_reduce", jobs.Ranks(threads=2), "plain", 24, 1536, 64, 2, type="all", op="all")
MIB = 1 << 20


def output_of(job, microseconds=10.0):
    in_place = "N/A" if job.program in jobs.UNCHECKED_IN_PLACE else "0"
    lines = ["# nccl-tests version 2.19.6 nccl-headers=23203 nccl-library=23203"]
    lines += [f"#  Rank {rank:2} Group  0 Pid 7 on here device  0 [0000:00:00] a GPU" for rank in range(job.ranks.size)]
    for (type_name, op), size in itertools.product(job.pairs, job.sizes):
        op = op or ("" if job.program == "hypercube" else "none")
        figures = f"{microseconds:7.2f}    1.00    1.00"
        lines.append(
            f"{size:12}  {size:12}  {type_name:>8}  {op:>6}      -1  {figures}       0  {figures}  {in_place:>6}"
        )
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 1 ", ""])


@pytest.mark.parametrize("program", jobs.PROGRAMS)
def test_a_whole_and_right_output_passes(program):
    job = JOB._replace(program=program)
    outcome = jobs.judge(job, output_of(job), "")
    assert (outcome.failure, outcome.version) == ("", "2.32.3")
    assert len(outcome.rows) == 2 * 12 * (6 if program in jobs.REDUCING else 1)
    assert outcome.rows[-1].bytes == 1536
    assert outcome.rows[-1].seconds == pytest.approx(10e-6)


@pytest.mark.parametrize(
    ("old", "new", "failure"),
    [
        ("1.00       0    10.00", "1.00       3    10.00", "wrong results for int8 sum"),
        ("1.00       0\n", "1.00  1.5e+06\n", "wrong results for int8 sum"),
        ("1.00       0    10.00", "1.00     N/A    10.00", "some results were not checked"),
        ("1.00       0\n", "1.00     N/A\n", "some results were not checked"),
        ("f8e5m2  mulsum", " float  mulsum", "3 of 2 rows for float mulsum"),
        ("int8     avg", "int8 a line of the log\n", "1 of 2 rows for int8 avg"),
        ("#  Rank  1", "#", "it ran on 1 ranks, not 2"),
        ("0 OK", "1 FAILED", "its own verdict is not OK"),
    ],
)
def test_an_exit_status_of_zero_is_not_enough(old, new, failure):
    assert jobs.judge(JOB, output_of(JOB).replace(old, new, 1), "").failure == failure


def test_a_right_output_does_not_excuse_a_crash():
    assert jobs.judge(JOB, output_of(JOB), "it was killed").failure == "it was killed"


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_the_checks_cover_every_combination(gpus):
    planned = plans.checks(jobs.PROGRAMS, gpus, plans.CHECK_LAST)
    assert len(set(map(str, planned))) == len(planned)
    covered = {(j.program, j.ranks.processes > 1, j.buffers, j.mode, *pair) for j in planned for pair in j.pairs}
    assert len(covered) == (3 * 6 + 8) * 12 * 2 * 3 * 2
    for job in planned:
        assert job.sizes[-1] == plans.CHECK_LAST
        assert int(job.arguments[job.arguments.index("-r") + 1]) < job.ranks.size
        assert job.program != "hypercube" or (job.ranks.size in (2, 4) and (job.ranks.each == 1 or job.ranks.size == 2))
        assert job.mode == "eager" or job.ranks.threads <= gpus


def test_nccl_runs_at_both_settings_and_within_the_resident_blocks():
    planned = plans.timings(["all_gather"], [8], 256 * MIB, 200)
    assert [job.library for job in planned] == ["covey", *plans.NCCL_SETTINGS] * 2
    assert all(job.arguments == planned[0].arguments for job in planned[:3])
    wide, budgeted = plans.NCCL_SETTINGS
    assert plans.nccl_environment(wide, 2)["NCCL_SYM_CTAS"] == "64"
    assert "NCCL_MAX_CTAS" not in plans.nccl_environment(wide, 1)
    assert [plans.nccl_environment(budgeted, sharers)["NCCL_MAX_CTAS"] for sharers in (2, 16)] == ["16", "8"]


def timed(bench_microseconds):
    planned = plans.timings(["all_reduce"], [2], 16 * MIB, 200)
    found = report.Report("time", ONE_GPU, ["today"], planned)
    for job in planned:
        microseconds = {"covey": 100, plans.NCCL_SETTINGS[0]: 300, plans.NCCL_SETTINGS[1]: 200}[job.library]
        found.outcomes[job] = jobs.judge(job, output_of(job, microseconds), "")
        found.references.append(report.Reference(2, report.cell_of(job), bench_microseconds / 1e6))
    return found


@pytest.mark.parametrize(("microseconds", "good"), [(96.5, False), (97.5, True), (102.5, True), (103.5, False)])
def test_the_bandwidth_must_be_near_that_of_covey_bench(microseconds, good):
    found = timed(microseconds)
    assert found.is_good == good
    assert f"{8 * good} of the 8 cells are within 3%" in report.render(found)


def test_the_table_takes_the_faster_setting_and_never_a_failed_one(tmp_path):
    found = timed(100)
    report.save(found, tmp_path / "results.json")
    assert report.load(tmp_path / "results.json") == found
    row = (
        "| all_reduce x2 plain graph | 100 / 200 | 100 / 200 | 100 / 200 | 100 / 200 | 100 / 200 | 168 / 83.9 | 2.00x |"
    )
    assert row in report.render(found)
    assert "NCCL 2.32.3. Ranks share one GPU." in report.render(found)
    found.outcomes[found.planned[2]].failure = "wrong results for float sum"
    assert "| all_reduce x2 plain graph (one setting) | 100 / 300 |" in report.render(found)
    assert not found.is_good


def test_what_was_not_measured_is_no_pass():
    found = timed(100)
    del found.outcomes[found.planned[1]]
    assert not found.is_good
    assert "0 failed and 1 did not run" in report.render(found)
    found = timed(100)
    found.references.clear()
    assert not found.is_good


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def programs(tmp_path):
    """A runner whose broadcast passes, reduce fails, and gather never ends."""
    job = jobs.Job("broadcast", jobs.Ranks(processes=2), "plain", 24, 24, 64, 2)
    (tmp_path / "right").write_text(output_of(job))
    script(tmp_path / "broadcast_perf", f'[ "$NCCL_TESTS_DEVICE" = 0 ] && cat "{tmp_path}/right"')
    script(tmp_path / "reduce_perf", "echo 'rank 1 is lost' >&2; exit 3")
    script(tmp_path / "gather_perf", "exec sleep 100")
    mpirun = script(tmp_path / "mpirun", 'while [ "$1" != env ]; do shift; done; exec "$@"')
    return runner.Runner(tmp_path, tmp_path / "libnccl.so.2", ONE_GPU, tmp_path, 100, mpirun=str(mpirun)), job


def test_a_failure_is_explained_and_costs_the_server(programs, monkeypatch):
    launcher, job = programs
    events = []

    @contextlib.contextmanager
    def server(folder):
        events.append("server")
        yield {}

    monkeypatch.setattr(mps, "server", server)
    launcher.use_mps = True
    launcher.run([job, job._replace(program="reduce"), job], lambda outcome: events.append(outcome.failure))
    assert events == ["server", "", "it exited with status 3\n    rank 1 is lost", "server", ""]


def test_timed_processes_get_a_core_each(programs, tmp_path):
    launcher, job = programs
    script(tmp_path / "mpirun", f'echo "$@" > "{tmp_path}/words"')
    launcher.pins, launcher.machine = True, dataclasses.replace(ONE_GPU, cores=[4, 6, 8])
    launcher.run([job], lambda outcome: None)
    assert re.findall(r"-n 1 taskset -c (\d) env", (tmp_path / "words").read_text()) == ["4", "6"]


def test_a_silent_program_fails_and_the_deadline_leaves_no_outcome(programs):
    launcher, job = programs
    outcomes = []
    launcher.timeout = 0.05
    launcher.run([job._replace(program="gather")], outcomes.append)
    launcher.timeout, launcher.deadline = 100, time.monotonic() + 0.05
    launcher.run([job._replace(program="gather"), job], outcomes.append)
    assert [outcome.failure[:11] for outcome in outcomes] == ["no progress"]


def test_checks_go_on_where_they_left_off(tmp_path, monkeypatch, capsys):
    asked = []

    def run(self, waiting, on_outcome):
        asked.append(waiting)
        for job in waiting[:4]:
            on_outcome(jobs.judge(job, output_of(job), "it crashed" * (len(asked) == 1 and job == waiting[0])))

    monkeypatch.setattr(runner.Runner, "run", run)
    monkeypatch.setattr(command, "check_linking", lambda *arguments: None)
    monkeypatch.setattr(machine, "new_results", lambda look_for_gpu: Results(ONE_GPU, "today"))
    monkeypatch.setenv("NCCL_PROTO", "Simple")
    words = ["check", "--programs", ".", "--covey", __file__, "--only", "threads", "-c", "gather"]
    words += ["--json", str(tmp_path / "checks.json")]
    assert [command.main(words) for _ in range(2)] == [1, 0]
    assert asked[1] == [*asked[0][4:], asked[0][0]]
    capsys.readouterr()
    assert command.main(["render", words[-1]]) == 0
    text = capsys.readouterr().out
    assert "Of 6 launches, 0 failed and 0 did not run" in text
    assert "With NCCL_PROTO=Simple." in text
    Path(words[-1]).write_text("{}")
    assert command.main(words) == 2
    assert "is not a file of nccl-tests' results" in capsys.readouterr().err


def compile_c(path, source, *more):
    path.parent.mkdir(exist_ok=True)
    shared = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}"] if ".so" in path.name else []
    words = ["cc", *shared, "-o", path, "-x", "c", "-", "-x", "none", "-Wl,--no-as-needed", *more]
    subprocess.run(words, input=source, text=True, check=True, timeout=100)
    return path


def test_a_program_that_would_run_on_another_library_is_refused(tmp_path):
    nccl, other = (compile_c(tmp_path / name / "libnccl.so.2", "int x;") for name in ("nccl", "other"))
    free = compile_c(tmp_path / "free", "int main(void) { return 0; }", nccl)
    tied = compile_c(
        tmp_path / "tied", "int main(void) { return 0; }", nccl, f"-Wl,--disable-new-dtags,-rpath,{nccl.parent}"
    )
    runner.check_linking(free, other, is_covey=False, needs_mpi=False)
    for program, is_covey, needs_mpi, message in [
        (tied, False, False, "link it without an RPATH"),
        (free, True, False, "is not Covey's"),
        (free, False, True, "built without MPI"),
        (Path("/bin/sh"), False, False, "is not linked to a shared libnccl"),
        (tmp_path / "absent", False, False, "is missing"),
    ]:
        with pytest.raises(BenchError, match=message):
            runner.check_linking(program, other, is_covey, needs_mpi)


def test_devices_are_mapped_round_the_real_ones(tmp_path):
    runtime = "int cudaGetDeviceCount(int *n) { *n = 2; return 0; } int cudaSetDevice(int d) { return d; }"
    source = """int cudaGetDeviceCount(int *), cudaSetDevice(int);
        int main(void) { int n; cudaGetDeviceCount(&n); return 10 * (n > 5) + cudaSetDevice(5); }"""
    program = compile_c(tmp_path / "program", source, compile_c(tmp_path / "libcudart.so", runtime))
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "LD_PRELOAD": str(runner.build_sharing(tmp_path))}
    assert subprocess.run([program], env=environment, timeout=100, check=False).returncode == 11
