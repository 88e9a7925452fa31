"""A sample of the property test's cases, in every placement on one host."""

import pytest
from harness.cases import TIGHT
from harness.placements import placed
from harness.pool import TIME_SCALE
from test_property import assert_no_faults, check, random_steps

pytestmark = pytest.mark.timeout(400 * TIME_SCALE)


@placed(host="all", simulator="all", gpu="all")
def test_every_placement(run, placement):
    faults, algorithms = [], set()
    slow = placement.backend == "simulator" or placement.takes_turns
    for size in (2, 3, 5) if slow else (1, 2, 3, 4, 8):
        found, seen = check(run, size, random_steps(placement, size, True, 3 if slow else 6), TIGHT)
        faults, algorithms = faults + found, algorithms | seen
    assert_no_faults(faults)
    if placement.is_gpu:
        large = {"direct", "staged"} if placement.peer_access and placement.linked else {"host-staged"}
        assert algorithms >= {"one-hop"} | large
    elif not placement.driven:  # its calls run on another thread, after their names would be read
        assert algorithms >= {"host_one_shot", "host_direct"} | (
            {"host_staged"} if placement.name != "threads" else set()
        )
