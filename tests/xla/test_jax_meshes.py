"""covey.jax under shard_map."""

import pytest
from xla_jobs import cases_of, environment, needs_jax, run_case

pytestmark = needs_jax


@cases_of("xla_cases_meshes", slow=["training_follows_one_process"])
def test_meshes(pools, case, platform):
    processes = 2 if platform == "cpu" else 4
    run_case(pools[platform], "xla_cases_meshes", case, processes, environment(platform, 4 // processes))


def test_a_mesh_across_hosts(pools):
    run_case(pools["cpu"], "xla_cases_meshes", "span_hosts", 2, environment("cpu", 2) | {"COVEY_INTERFACE": "lo"})


def test_a_mesh_passes_to_another_thread(pools):
    run_case(pools["cpu"], "xla_cases_threads", "hand_over_a_mesh", 2, environment("cpu", 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "every_operation_along_each_axis",
        "order_on_two_axes_and_between_programs",
        "a_disagreement_reaches_every_device_and_new_communicators_work",
    ],
)
def test_one_cpu_device_in_each_process(pools, case):
    run_case(pools["apart"], "xla_cases_meshes", f"check_{case}", 4, environment("cpu"))
