"""bench/models: its verdicts, the peer's kernel, and its CPU form from end to end."""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness.pool import simulator_environment

ROOT = Path(__file__).resolve().parents[2]
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

# Runs the benchmark with one of Covey's results spoiled on rank 1, or with that rank ending there.
PLANTED = """
import sys, covey
from bench.models.__main__ import main

def combine(comm, *arguments, out, real=covey.Communicator.combine):
    real(comm, *arguments, out=out)
    if comm.rank == 1:
        {fault}

covey.Communicator.combine = combine
sys.exit(main())
"""

KERNEL = """
import covey, ml_dtypes, numpy as np
from bench.models.kernels import add_and_norm

random = np.random.default_rng(0)
for tokens, hidden in (1, 256), (20, 4096), (9, 8192):
    given = [random.normal(size=shape).astype(ml_dtypes.bfloat16) for shape in [(tokens, hidden)] * 2 + [hidden]]
    x, residual, weight = arrays = [covey.zeros(each.shape, "bfloat16", device=0) for each in given]
    for array, values in zip(arrays, given):
        array.copy_from(values)
    add_and_norm(x, residual, weight, 0.25)
    sums = (given[0] + given[1]).astype(float)
    expected = sums * given[2].astype(float) / np.sqrt(np.mean(sums**2, -1, keepdims=True) + 0.25)
    np.testing.assert_array_equal(residual.to_numpy().astype(float), sums)
    np.testing.assert_allclose(x.to_numpy().astype(float), expected, rtol=2**-8 + 1e-5)
"""


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("bench.models.report")


def markdown_of(report, part, seconds, failures=(), wrong=()):
    correct = {name: name not in wrong for name in seconds}
    return report.Report("", [report.Row(part, 4, "", 64, seconds, correct, tokens=8)], [], list(failures)).markdown()


def verdicts(markdown):
    lines = markdown.partition("### Targets")[2].splitlines()[4:]
    return [(line.split("|")[3].split()[0], line.split("|")[4].strip()) for line in lines if line.startswith("|")]


def test_the_baseline_is_the_fastest_that_does_the_same_work(report):
    seconds = {"NCCL, 16 blocks": 9, "collectives of Covey's": 6, "all-gather alone, NCCL, 16 blocks": 1}
    markdown = markdown_of(report, "reshard", seconds | {"Covey": 4, "Covey, windows": 2})
    assert verdicts(markdown) == [("1.50x", "**missed**"), ("3.00x", "met")]


def test_dispatch_and_combine_count_together_against_the_peer_and_each_limit(report):
    seconds = {"NCCL": 40, "Covey": 10, "Covey, dispatch": 4, report.LIMIT: 5, report.ROUTED_LIMIT: 9}
    assert verdicts(markdown_of(report, "experts", seconds)) == [
        ("4.00x", "met"),
        ("50%", "**missed**"),
        ("90%", "met"),
    ]


def test_no_target_is_met_after_a_failure_or_a_wrong_result(report):
    seconds = {"NCCL": 9, "Covey": 1}
    assert verdicts(markdown_of(report, "unshard", seconds, ["unshard, 2 ranks"])) == [("9.00x", "**incomplete**")]
    assert verdicts(markdown_of(report, "unshard", seconds, ["norm, 2 ranks"])) == [("9.00x", "met")]
    assert "|" not in markdown_of(report, "unshard", seconds, wrong=["Covey"])


def python(*arguments, **environment):
    environment = os.environ | {"COVEY_INTERFACE": "lo"} | environment
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


def bench(tmp_path, *arguments):
    path = tmp_path / "out.json"
    run = python(*arguments, "--device=cpu", "--rounds=1", "--turn=0.01", "--timeout=100", f"--json={path}")
    assert path.exists(), run.stderr
    return run, json.loads(path.read_text())


@pytest.mark.slow
def test_the_peers_kernel_adds_and_normalizes_on_the_simulator():
    run = python("-c", KERNEL, **simulator_environment())
    assert run.returncode == 0, run.stderr


@needs_torch
def test_a_wrong_element_on_one_rank_is_reported_and_the_rest_is_still_timed(tmp_path):
    program = PLANTED.format(fault="out[-1, -1] += 1")
    run, results = bench(tmp_path, "-c", program, "--parts=experts,norm", "--ranks=2")
    assert run.returncode == 1
    assert "Covey, rank 1: 1 elements of the sums (5, 64) are wrong; element 319" in run.stderr
    wrong = [(row["part"], [name for name, right in row["correct"].items() if not right]) for row in results["rows"]]
    assert wrong == [("experts", ["Covey"])] * 2 + [("norm", [])] * 2


@needs_torch
@pytest.mark.slow
def test_new_ranks_go_on_after_a_part_has_failed(tmp_path):
    program = PLANTED.format(fault="raise RuntimeError('planted')")
    run, results = bench(tmp_path, "-c", program, "--parts=experts,norm", "--ranks=2")
    assert run.returncode == 1 and "RuntimeError: planted" in run.stderr
    assert len(results["failures"]) == 1 and "(last to run: Covey)" in results["failures"][0]
    assert [row["part"] for row in results["rows"]] == ["norm"] * 2


@needs_torch
@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_cpu_form_times_and_checks_everything(tmp_path):
    run, results = bench(tmp_path, "-m", "bench.models", "--ranks=4,6", "--apart", "--blocks=8", "--staging=8M")
    assert run.returncode == 0, run.stdout + run.stderr
    parts = {4: ["norm", "experts", "unshard", "reshard"], 6: ["norm", "unshard", "reshard"]}
    expected = [(ranks, tunes, part) for ranks in parts for tunes in (False, True) for part in parts[ranks]]
    assert [(row["ranks"], row["tunes"], row["part"]) for row in results["rows"][::2]] == expected
    for row in results["rows"]:
        assert {"Covey", "Covey, 8 blocks" if row["tunes"] else "Gloo"} <= set(row["seconds"])
        assert row["correct"] == dict.fromkeys(row["seconds"], True)
    assert run.stdout.endswith(python("-m", "bench.models", "--render", tmp_path / "out.json").stdout or "nothing")
