"""covey.jax with a communicator."""

from xla_jobs import cases_of, environment, needs_jax, run_case

pytestmark = needs_jax


@cases_of("xla_cases_calls")
def test_calls(pools, case, platform):
    run_case(pools[platform], "xla_cases_calls", case, 3, environment(platform))


@cases_of("xla_cases_derivatives", slow=["scan_remat_vmap_and_second_derivatives"], platforms=["cpu"])
def test_derivatives(pools, case, platform):
    run_case(pools[platform], "xla_cases_derivatives", case, 3, environment(platform))


@cases_of("xla_cases_failures", platforms=["cpu"])
def test_failures(pools, case, platform):
    run_case(pools[platform], "xla_cases_failures", case, 3, environment(platform))


@cases_of("xla_cases_bystanders", platforms=["cpu"])
def test_bystanders(pools, case, platform):
    run_case(pools[platform], "xla_cases_bystanders", case, 1, environment(platform))


@cases_of("xla_cases_threads", platforms=["cpu"])
def test_threads(pools, case, platform):
    run_case(pools[platform], "xla_cases_threads", case, 2, environment(platform))


def test_a_death_names_its_rank_and_the_survivors_go_on(pools):
    run_case(pools["cpu"], "xla_cases_failures", "survive_a_death", 3, environment("cpu"), dying=[1])
