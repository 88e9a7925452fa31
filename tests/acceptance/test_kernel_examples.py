"""The examples in CUDA C. Each checks its own results, and launches its kernel twice in a row."""

import runpy
from pathlib import Path

import pytest
from harness.placements import placed

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("example", ["one_shot.py", "ring_pipeline.py"])
@placed(simulator="own", gpu="mps")
def test_the_example_runs_twice(run, placement, example, size):
    if placement.backend == "simulator" and size == 8:
        pytest.skip("too slow on the simulator")

    def work(me):
        for _ in range(2):
            runpy.run_path(str(EXAMPLES / example))["work"](me.connect(device=me.device))

    run(size, work)
