"""The property test at the sizes where the default settings change the algorithm, and beyond."""

import pytest
from harness.cases import WHOLE, Case
from harness.placements import placed
from harness.pool import TIME_SCALE
from harness.sweep import Step
from test_property import assert_no_faults, check, random_steps

pytestmark = pytest.mark.timeout(400 * TIME_SCALE)


@placed(host="processes", simulator="own", gpu="mps turns threads unmapped-mps")
def test_both_sides_of_the_default_thresholds(run, placement):
    sizes, rounds = ((2, 3), 2) if placement.backend == "simulator" else ((2, 3, 7), 3)
    assert_no_faults(
        [fault for n in sizes for fault in check(run, n, random_steps(placement, n, False, rounds), {})[0]]
    )


@placed(host="processes", simulator="own", gpu="mps turns threads unmapped-mps")
def test_buffers_larger_than_the_staging_and_the_cache(run, placement):
    count = {"host": 1_500_007, "simulator": 400_009, "gpu": 2_500_009}[placement.backend]
    steps = [
        Step((Case(verb, 3, count * (3 if verb in WHOLE else 1), root=1, seed=seed, kinds=(kind, kind)),))
        for seed, verb in enumerate(["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"])
        for kind in ("plain", "window")
    ]
    assert_no_faults(check(run, 3, steps, {})[0])
