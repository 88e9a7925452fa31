"""bench/pytorch: the verdicts of its report, and its CPU form from end to end."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
report = types.SimpleNamespace(**runpy.run_path(str(ROOT / "bench/pytorch/report.py")))
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

# Runs the benchmark with one backend's all-reduces of 4 KiB going astray on rank 1, on cores that do not divide evenly.
PLANTED = """
import sys, torch.distributed as dist
from bench.pytorch.__main__ import main
from covey.bench import machine

def all_reduce(tensor, *args, group=None, real=dist.all_reduce):
    real(tensor, *args, group=group)
    if dist.get_backend(group) == "{backend}" and tensor.nbytes == 4096 and dist.get_rank() == 1:
        {fault}

dist.all_reduce = all_reduce
cores = machine._cores()
machine._cores = lambda: (cores * 5)[:{cores}]
sys.exit(main())
"""


def row(part, size, seconds, name="all_reduce float32 plain", wrong=()):
    return report.Row(part, 2, name, size, seconds, {each: each not in wrong for each in seconds})


def table_line(rows, start):
    (line,) = [line for line in report.Report("", rows).markdown().splitlines() if line.startswith(f"| {start}")]
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_the_peer_counts_at_its_faster_setting_and_one_slow_cell_misses_the_target():
    rows = [
        row("cuda", 1 << 20, {"NCCL, 16 blocks": 90e-6, "NCCL, 64 blocks": 10e-6, "Covey": 10e-6}),
        row("cuda", 16 << 20, {"NCCL, 16 blocks": 90e-6, "NCCL, 64 blocks": 99e-6, "Covey": 10e-6}),
    ]
    assert table_line(rows, "all_reduce") == ["10.0 / 10.0", "10.0 / 90.0", "3.00x"]
    assert table_line(rows, "NCCL, the same")[-1] == "**missed**"
    assert table_line(rows[1:], "NCCL, the same")[-1] == "met"


def test_a_wrong_result_is_no_time():
    rows = [row("host", 128, {"Gloo": 9e-6, "Covey": 1e-6}, wrong=["Covey"])]
    assert "WRONG RESULT: Covey" in str(rows[0])
    assert "|" not in report.Report("", rows).markdown()


def test_exposed_communication_is_what_a_step_takes_beyond_one_without():
    seconds = {"NCCL, 16 blocks": 0.050, "Covey": 0.045, "Covey, pool": 0.042, "no communication": 0.040}
    rows = [row("train", 0, seconds, "DDP", wrong=["no communication"])]
    assert table_line(rows, "DDP") == ["40.0", "50.0 (10.0)", "45.0 (5.0)", "42.0 (2.0)", "1.11x", "1.19x"]


def test_saved_runs_are_rendered_together_and_the_later_counts(tmp_path):
    paths = [tmp_path / "first.json", tmp_path / "second.json"]
    report.Report("", [row("host", size, {"Gloo": 4e-6, "Covey": 2e-6}) for size in (128, 256)]).save(paths[0])
    report.Report("", [row("host", 256, {"Gloo": 8e-6, "Covey": 1e-6})]).save(paths[1])
    assert table_line(report.Report.load(paths).rows, "all_reduce") == ["2.00 / 4.00", "1.00 / 8.00", "4.00x"]
    paths[1].write_text("[]")
    with pytest.raises(report.BenchError, match="was not written by this benchmark"):
        report.Report.load(paths)


def bench(tmp_path, program, *arguments):
    command = [sys.executable, *program, *arguments, "--ranks=2", "--rounds=2", f"--json={tmp_path / 'out.json'}"]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | {"COVEY_INTERFACE": "lo"}, capture_output=True, text=True)
    assert (tmp_path / "out.json").exists(), run.stderr
    return run, json.loads((tmp_path / "out.json").read_text())


@needs_torch
@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_cpu_form_times_and_checks_everything(tmp_path):
    arguments = ["--parts=host,train", "--train-on=cpu", "--model=tiny", "--sizes=128,100K"]
    run, results = bench(tmp_path, ["-m", "bench.pytorch"], *arguments)
    assert run.returncode == 0, run.stdout + run.stderr
    assert [each["part"] for each in results["rows"]] == ["train"] * 2 + ["host"] * 20
    for each in results["rows"]:
        assert {"Covey", "Gloo"} <= set(each["seconds"]) and min(each["seconds"].values()) > 0
        # The same check must refuse the model that trains without communicating.
        assert each["correct"] == {name: name != "no communication" for name in each["seconds"]}


@needs_torch
@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("fault", "told"),
    [("tensor[-1] += 1", "WRONG RESULT: Covey"), ("raise SystemExit", "status 1 (last to run: Covey)")],
)
def test_a_fault_on_one_rank_is_reported_and_the_rest_is_still_timed(tmp_path, fault, told):
    program = ["-c", PLANTED.format(backend="covey", fault=fault, cores=3)]
    run, results = bench(tmp_path, program, "--parts=host", "-c", "all_reduce,broadcast", "-s", "4K", "-t", "float32")
    assert run.returncode == 1
    assert len(results["failures"]) == 1 and told in results["failures"][0]
    assert results["rows"][-1]["name"] == "broadcast float32" and all(results["rows"][-1]["correct"].values())


@needs_torch
@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_setting_of_the_peer_that_fails_is_left_out_of_that_job_alone(tmp_path):
    fault = "assert sys._getframe(2).f_locals['contender'].name != 'Gloo, one core'"
    program = ["-c", PLANTED.format(backend="gloo", fault=fault, cores=5)]
    arguments = ["--parts=host", "-c", "all_reduce,broadcast", "-s", "128,4K", "-t", "float32"]
    run, results = bench(tmp_path, program, *arguments)
    assert run.returncode == 1
    assert len(results["failures"]) == 1 and "last to run: Gloo, one core" in results["failures"][0]
    assert [(each["bytes"], *each["seconds"]) for each in results["rows"]] == [
        (size, *peers, "Covey") for peers in (["Gloo"], ["Gloo", "Gloo, one core"]) for size in (128, 4096)
    ]
