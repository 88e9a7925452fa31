"""What lets the GPU tests run side by side, with stand-ins for the GPU and for nvidia-smi."""

import os
import subprocess
import sys

import pytest
from harness import card, schedule
from harness.ordering import is_running
from harness.placements import placement_of
from harness.pool import TESTS, Pool, simulator_environment

NVIDIA_SMI = """#!/bin/sh
case $1 in
--query-gpu=memory.used,memory.total) echo "$USED, 81559" ;;
--query-compute-apps=pid,used_memory) printf '%s\\n' "4194305, 590" "$HOG, 61000" "7, [N/A]" ;;
esac
"""
FAILURES = """
import pytest

@pytest.mark.gpu
@pytest.mark.parametrize(("used", "text"), [("81000", "full"), ("900", "roomy"), ("900", "out of memory")])
def test_on_gpu(used, text, monkeypatch):
    monkeypatch.setenv("USED", used)
    pytest.fail(text, pytrace=False)

def test_on_host(monkeypatch):
    monkeypatch.setenv("USED", "81000")
    pytest.fail("host", pytrace=False)
"""


def test_a_failure_on_a_full_card_lists_who_holds_it(tmp_path):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "conftest.py").write_text((TESTS.parent / "conftest.py").read_text() + "has_gpu = lambda: True\n")
    (tmp_path / "test_failures.py").write_text(FAILURES)
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(["sh", "-c", "echo\nread -r end"], env={"PYTEST_CURRENT_TEST": "x"}, **pipes) as hog:
        hog.stdout.readline()
        variables = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": str(TESTS), "HOG": str(hog.pid)}
        variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "--color=no"}
        ended = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=variables, capture_output=True)
    _, full, roomy, refused, host = ended.stdout.decode().split("_ test_on_")
    assert "GPU 0: 81000 of 81559 MiB in use\n2 processes hold 61590 MiB\n" in full
    holders = f" 61000 MiB  {hog.pid:7}  sh -c echo read -r end PYTEST_CURRENT_TEST=x\n"
    holders += "   590 MiB  4194305  (it has ended)\n"
    assert [holders in each for each in (full, roomy, refused, host)] == [True, False, True, False]


def test_without_nvidia_smi_no_card_is_full(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not card.is_nearly_full() and card.holders() == {}


def test_a_pool_holds_few_contexts_and_gives_them_up(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.pool.MOST_CONTEXTS", 3)
    pool, simulated, seen = Pool(tmp_path), simulator_environment(), set()
    pool.real_gpus, pool.environment = 1, lambda placement: simulated | {"CUDA_MPS_PIPE_DIRECTORY": placement.name}

    def run(name, size, **start):
        """Returns the ranks' processes, and the earlier ones that lived beside them."""
        earlier = set(seen)
        found = pool.run(
            placement_of("gpu", name),
            size,
            lambda me: (os.getpid(), set(filter(is_running, earlier))),
            connect=False,
            **start,
        )
        ranks = {process for process, _ in found}
        seen.update(ranks)
        return ranks, found[0][1] - ranks

    try:
        first, _ = run("turns", 2)
        second, beside = run("mps", 1)
        assert beside == first
        assert run("turns", 2) == (first, second)
        assert run("turns", 1, fresh=True)[1] == first
        assert len(run("mps", 2)[1]) == 1
        pool.leave_gpu()
        assert not any(map(is_running, seen))
    finally:
        pool.close()


@pytest.mark.parametrize("name", schedule.LONGEST)
def test_the_files_that_start_first_exist(name):
    assert list(TESTS.parent.glob(f"*/{name}"))
