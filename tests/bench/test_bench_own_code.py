"""The parts of the comparison that run the caller's code, on the GPU simulator."""

import os
from pathlib import Path

import pytest

from covey.bench import compare, results

ROOT = Path(__file__).parents[2]
SIMULATOR = Path(os.environ.get("SIMULATOR_DIR") or ROOT / "build/core/simulator").resolve()
ONE_SHOT = ROOT / "examples/kernels/one_shot.cu"
BRIEF = ["--milliseconds", "0.2", "--timeout", "120", "--libraries", "covey", "-n", "2", "-t", "float32"]

pytestmark = pytest.mark.skipif(not (SIMULATOR / "libcuda.so.1").exists(), reason="the GPU simulator is not built")


@pytest.fixture(autouse=True)
def on_simulator(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(SIMULATOR), prepend=os.pathsep)
    monkeypatch.setenv("COVEY_CUDA_LIBRARY_PATH", str(SIMULATOR))
    monkeypatch.setenv("COVEY_CACHE_DIR", str(SIMULATOR / "cache"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_each_part_is_timed_right_and_rendered_again_later(tmp_path, capsys):
    path = tmp_path / "out.json"
    parts = ["--parts", "custom_op,one_shot,compilation", "--one-shot", str(ONE_SHOT)]
    assert compare.main([*BRIEF, *parts, "-s", "100,8K", "--json", str(path)]) == 0
    report = capsys.readouterr().out
    own, cold, warm = results.load(path).runs
    assert len(own.timings) == 2 * 8 + 2 * 4 and all(timing.correct for timing in own.timings)
    assert cold.compilation.correct and warm.compilation.correct
    assert "only 8 of 80 cells" in report and "only 4 of 18 cells" in report and "| warm cache |" in report
    assert compare.main(["--render", str(path)]) == 0
    assert capsys.readouterr().out == report


def test_a_wrong_kernel_never_counts_as_a_time(tmp_path, capsys):
    wrong = tmp_path / "wrong.cu"
    wrong.write_text(
        '#include "covey_device.h"\n'
        "__global__ void one_shot(covey_device_flow *, const float *input, float *output, int count)\n"
        "{ output[threadIdx.x] = input[threadIdx.x]; }"
    )
    words = ["--parts", "one_shot", "--one-shot", str(wrong), "-s", "128", "--modes", "eager"]
    assert compare.main([*BRIEF, *words]) == 1
    report = capsys.readouterr().out
    assert "wrong result" in report and "Targets" not in report
