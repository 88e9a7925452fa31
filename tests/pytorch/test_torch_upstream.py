"""PyTorch's own distributed tests pass against Covey, except those in upstream/known.py."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCHER = Path(__file__).with_name("upstream") / "run.py"
SECONDS = 1200
LEAST_PASSES = 100  # so that a release whose tests the launcher no longer finds does not pass

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(SECONDS + 60),
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["torch", "expecttest"])), reason="needs torch, expecttest"
    ),
]


# Not marked `gpu`, since it would add minutes to `make test-gpu`.
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_only_the_known_tests_fail(device, tmp_path):
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if device == "cuda" and subprocess.run(probe, timeout=60).returncode:
        pytest.skip("PyTorch sees no GPU")
    results = tmp_path / "results.jsonl"
    command = [sys.executable, LAUNCHER, "-v", f"--device={device}", f"--deadline={SECONDS}", f"--results={results}"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert sum(json.loads(line)["outcome"] == "passed" for line in results.read_text().splitlines()) >= LEAST_PASSES
