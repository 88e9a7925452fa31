"""Programs that know only NCCL run on the layer, and Covey's tools and errors serve them."""

import contextlib
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness.ordering import wait_until
from harness.pool import simulator_environment

import covey
from covey import _nccl
from covey._status import describe

TESTS = Path(__file__).resolve().parents[1]
COVEY = [sys.executable, "-m", "covey"]
LIMIT = 110


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"{module} is not installed")


@contextlib.contextmanager
def started(folder, client, argument="", *, size=2, around=(), options=(), **variables):
    program = TESTS / f"nccl/clients/with_{client}.py"
    with subprocess.Popen(
        [*around, *COVEY, "run", "--nccl", "-n", str(size), *options, program, argument],
        cwd=folder,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        except BaseException:
            process.terminate()
            print(process.communicate(timeout=20)[0])
            raise


def output_of(process):
    output = process.communicate(timeout=LIMIT)[0]
    assert process.returncode == 0, output
    return output


def assert_passed_on_the_layer(output, size=2):
    libraries = re.findall(r"^\[\d\] passed on (.*)", output, re.MULTILINE)
    assert libraries == [os.path.realpath(_nccl.path())] * size, output


def calls_by_rank(folder):
    """The names of the calls that each process has recorded."""
    found = []
    for path in folder.rglob("*.trace.jsonl"):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        shapes = {line["shape"]: line["name"] for line in lines if line["kind"] == "shape"}
        found.append([shapes[line["shape"]] for line in lines if line["kind"] == "call"])
    return [names for names in found if names]


def assert_covey_runs(folder, client, argument, calls, **variables):
    with started(folder, client, argument, COVEY_TRACE=str(folder / "trace"), **variables) as process:
        assert_passed_on_the_layer(output_of(process))
    assert [set(calls.split()) - set(names) for names in calls_by_rank(folder / "trace")] == [set(), set()]


def test_status_and_trace_see_the_calls(tmp_path):
    tracing = [*COVEY, "trace", "-o", "trace", "--"]
    with started(tmp_path, "ctypes", "late", around=tracing, **simulator_environment()) as process:
        wait_until(lambda: process.poll() is not None or len(list(tmp_path.glob("summed-*"))) == 2, LIMIT)
        assert process.poll() is None
        wait_until(lambda: [job["verdict"]["state"] for job in describe(process.pid, 20)["jobs"]] == ["waiting"])
        status = subprocess.check_output([*COVEY, "status", str(process.pid), "--timeout", "20"], text=True, timeout=60)
        assert "0: all_reduce #1-3 of 1000 float32" in status and "The waits end at rank 1" in status
        (tmp_path / "go").touch()
        assert_passed_on_the_layer(output_of(process))
    assert [names.count("all_reduce") for names in calls_by_rank(tmp_path / "trace")] == [3, 3]
    assert "all_reduce" in (tmp_path / "trace/report.html").read_text()


@pytest.mark.parametrize(
    ("fault", "error"),
    [("dead", r"result 6: .*rank 1\b.* died"), ("mismatched", r"result 5: .*1000 float32.*rank 1 passed 500 float32")],
    ids=["dead", "mismatched"],
)
def test_an_error_names_the_rank(tmp_path, fault, error):
    with started(tmp_path, "ctypes", fault, options=["--keep-going"], **simulator_environment()) as process:
        output = process.communicate(timeout=LIMIT)[0]
    assert re.search(rf"^\[0\] {error}", output, re.MULTILINE), output


@pytest.mark.gpu
def test_ctypes(tmp_path):
    assert_covey_runs(tmp_path, "ctypes", "none", "all_reduce")


def torch_variables():
    path = os.pathsep.join(filter(None, [str(TESTS / "pytorch"), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@needs("torch")
@pytest.mark.gpu
def test_pytorch_trains_with_its_nccl_backend(tmp_path):
    calls = "all_reduce all_gather reduce_scatter broadcast send recv"
    assert_covey_runs(tmp_path, "torch", "nccl", calls, **torch_variables())


@needs("cupy")
@pytest.mark.gpu
def test_cupy_communicates_with_its_nccl_module(tmp_path):
    assert_covey_runs(tmp_path, "cupy", "", "all_reduce all_gather reduce_scatter broadcast send recv")


@needs("jax")
@pytest.mark.gpu
def test_jax_runs_its_own_collectives(tmp_path):
    variables = {"JAX_PLATFORMS": "cuda", "XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    assert_covey_runs(tmp_path, "jax", str(covey.gpu_count()), "all_reduce all_gather", **variables)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("client", "argument"),
    [pytest.param("torch", "gloo", marks=needs("torch")), pytest.param("jax", "0", marks=needs("jax"))],
)
def test_the_programs_are_right_on_gloo(tmp_path, client, argument):
    with started(tmp_path, client, argument, JAX_PLATFORMS="cpu", **torch_variables()) as process:
        assert_passed_on_the_layer(output_of(process))
