"""COVEY_ORDER=any and multicast addresses, as a user meets them. Real GPUs use multicast only if they have it."""

import math

import numpy as np
import pytest
from harness.ordering import wait_for_ranks, waits_for
from harness.placements import placed

import covey

COUNT = 30_011
ANY_ORDER = {"COVEY_ORDER": "any", "COVEY_GPU_SMALL_LIMIT": "4K"}
SWITCH = {"SIMULATOR_MULTICAST": "1"}

SUM = r"""
#include "covey_device.h"

__global__ void sum(covey_device_comm *comm, covey_device_window *window, covey_device_packet *out, int *used)
{
    const unsigned long long offset = threadIdx.x * sizeof(covey_device_packet);
    char *all = (char *)covey_device_window_multicast(window, offset);
    *used = all != nullptr && covey_device_multicast_supports(COVEY_DEVICE_INT32, COVEY_DEVICE_SUM);
    if (all == nullptr) {
        return;
    }
    const auto meet = [&] {
        covey_device_barrier(comm, COVEY_DEVICE_WORLD, 0, COVEY_DEVICE_ACQUIRE_RELEASE, COVEY_DEVICE_BLOCK);
        covey_device_multicast_fence(COVEY_DEVICE_BLOCK);
    };
    meet();
    covey_device_multicast_load(&out[threadIdx.x], all, COVEY_DEVICE_INT32, COVEY_DEVICE_SUM);
    meet();
    covey_device_multicast_reduce(all, &out[threadIdx.x], COVEY_DEVICE_INT32, COVEY_DEVICE_SUM);
    meet();
}
"""


def switch_of(placement):
    return {"environment": SWITCH} if placement.backend == "simulator" else {}


def values_of(rank, step, count):
    return np.random.default_rng([rank, step]).standard_normal(count, np.float32)


@placed(simulator="own", gpu="mps own")
def test_any_order_gives_all_ranks_the_same_right_result(run, placement):
    def work(me):
        inputs = np.array([values_of(rank, 0, me.size * COUNT) for rank in range(me.size)])
        exact = inputs.sum(0, np.float64)
        x = me.put(inputs[me.rank])
        whole, piece = me.empty(me.size * COUNT, np.float32), me.empty(COUNT, np.float32)
        algorithms = set()

        me.comm.all_reduce(x, out=whole, wait=False, **me.on).wait()
        me.finish()
        algorithms.add(me.comm.last_algorithm)
        reduced = me.get(whole)
        np.testing.assert_allclose(reduced, exact, atol=1e-5)

        me.comm.reduce_scatter(x, out=piece, **me.on)
        algorithms.add(me.comm.last_algorithm)
        me.comm.all_gather(piece, out=whole, **me.on)
        algorithms.add(me.comm.last_algorithm)
        me.finish()
        np.testing.assert_allclose(me.get(whole), exact, atol=1e-5)
        return reduced.tobytes(), me.get(whole).tobytes(), algorithms

    results = run(3, work, ANY_ORDER, **switch_of(placement))
    assert results[1:] == results[:1] * 2
    if placement.backend == "simulator":
        assert results[0][2] == {"multicast"}


@placed(simulator="own")
def test_a_rank_that_misses_the_setup_is_named_within_the_timeout_of_the_call(run):
    def work(me):
        me.comm = me.connect(name="missed", timeout=math.inf)
        me.comm.window(16, "uint8", me.device)
        me.meet()
        if me.rank == 0:
            wait_for_ranks(1, holds=waits_for(2), name="missed")
        if me.rank != 2:
            timeout = 0.2 if me.rank == 0 else None
            with pytest.raises(covey.TimeoutError) as raised:
                me.comm.all_reduce(me.put(values_of(me.rank, 0, COUNT)), timeout=timeout, **me.on)
            assert list(raised.value.ranks) == [2]
        me.meet()
        with pytest.raises(covey.TimeoutError):
            me.comm.check()

    run(3, work, ANY_ORDER, connect=False, environment=SWITCH)


@placed(simulator="own", gpu="mps own")
def test_a_kernel_reduces_through_a_multicast_address_if_its_window_has_one(run, placement):
    def work(me):
        inputs = np.arange(me.size * 256, dtype=np.int32).reshape(me.size, 256) ** 2
        window = me.comm.window(256, "int32", me.device)
        local, out, used = me.adopt(window.local), me.empty(256, np.int32), me.empty(1, np.int32)
        me.write(local, inputs[me.rank])
        covey.Kernel(SUM, "sum").launch(me.comm, window, out, used, block=64, **me.on)
        me.finish()
        if me.get(used)[0]:
            np.testing.assert_array_equal(me.get(out), inputs.sum(0))
            np.testing.assert_array_equal(me.get(local), inputs[me.rank] + me.size * inputs.sum(0))
        return int(me.get(used)[0])

    used = run(2, work, {"COVEY_MULTICAST": "on"}, **switch_of(placement))
    assert used[0] == used[1]
    if placement.backend == "simulator":
        assert used[0] == 1
    elif placement.devices == "one":
        assert used[0] == 0
