"""Kernels that were compiled against earlier versions of the device ABI still do the same."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
from harness import cuda
from harness.placements import placed

import covey

STORED = Path(__file__).parents[1] / "kernels/abi"


def load(name, me, placement):
    version = ctypes.c_int()
    cuda.call("cuDriverGetVersion", ctypes.byref(version))
    # The simulator cannot run IR, so it checks the source that the IR was made from.
    suffix = "cu" if placement.backend == "simulator" else f"cuda{min(version.value // 1000, 13)}.ltoir"
    kernel = covey.Kernel(STORED / f"{name}.{suffix}", name)
    kernel.load(me.device)
    return kernel


@placed(simulator="own threads", gpu="threads")
def test_the_stored_kernel_gets_its_results_from_every_function(run, placement):
    def work(me):
        kernel = load("version_1", me, placement)
        window, flow = me.comm.window(2048, "int32", me.device), me.comm.flow()
        result = me.put(np.zeros(1, np.int32))
        me.meet()
        kernel.launch(me.comm, window, flow, 0, result, block=64, **me.on)
        me.finish()
        assert me.get(result)[0] == -1
        me.meet()

    run(2, work)


@pytest.mark.parametrize(
    ("overflows", "words"),
    [(1, "rank 0 would receive 12 rows, but the capacity is 10"), (0, "element 3 of rank 0's experts is 70")],
    ids=["overflow", "value"],
)
@placed(simulator="own", gpu="threads")
def test_the_stored_reports_fail_the_communicator(run, placement, overflows, words):
    def work(me):
        load("version_2", me, placement).launch(me.comm, overflows, block=1, **me.on)
        with pytest.raises(ValueError, match=words):
            me.comm.synchronize()

    run(1, work)


@placed(simulator="own", gpu="threads")
def test_the_stored_echo_stays_on_its_rank(run, placement):
    def work(me):
        kernel, result = load("version_3", me, placement), me.put(np.zeros(4, np.uint32))
        me.meet()
        kernel.launch(me.comm, result, block=1, **me.on)
        me.finish()
        assert me.get(result).tolist() == [me.rank + 10 * word for word in range(4)]
        me.meet()

    run(2, work)
