"""The rest of test_jax_communicators.py on a GPU, where files run side by side."""

import pytest
from xla_jobs import cases_of, environment, needs_jax, run_case

pytestmark = [needs_jax, pytest.mark.gpu]


@cases_of("xla_cases_derivatives", platforms=["gpu"])
def test_derivatives(pools, case, platform):
    run_case(pools[platform], "xla_cases_derivatives", case, 3, environment(platform))


@cases_of("xla_cases_failures", platforms=["gpu"])
def test_failures(pools, case, platform):
    run_case(pools[platform], "xla_cases_failures", case, 3, environment(platform))


def test_a_death_names_its_rank_and_the_survivors_go_on(pools):
    run_case(pools["gpu"], "xla_cases_failures", "survive_a_death", 3, environment("gpu"), dying=[1])
