"""The crate's GPU tests, and the example that replays graphs, on the simulator and on a GPU."""

import re

import pytest
from crates import BUILD_SECONDS, run

pytestmark = pytest.mark.timeout(BUILD_SECONDS)


def test_the_crates_gpu_tests_pass(program, gpu_environment, tmp_path):
    report = run(program("gpu"), cwd=tmp_path, environment=gpu_environment | {"RUST_TESTS_NEED_GPU": "1"}, timeout=600)
    print(report)
    assert re.search(r"^test result: ok\. [1-9]", report, re.MULTILINE)


def test_the_decode_example_runs(program, gpu_environment, tmp_path):
    report = run(program("decode"), cwd=tmp_path, environment=gpu_environment, timeout=300)
    print(report)
    assert report
