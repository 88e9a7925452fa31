"""covey.jax under shard_map."""

import pytest
from xla_jobs import cases_of, environment, needs_jax, run_case

pytestmark = needs_jax


@cases_of("xla_cases_meshes")
@pytest.mark.parametrize(
    ("platform", "processes"),
    [("cpu", 2), pytest.param("cpu", 4, marks=pytest.mark.slow), pytest.param("gpu", 4, marks=pytest.mark.gpu)],
)
def test_meshes(pools, case, platform, processes):
    run_case(pools[platform, processes], "xla_cases_meshes", case, processes, environment(platform, 4 // processes))
