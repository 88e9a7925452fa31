"""A kernel that was compiled against version 1 of the device ABI still does the same."""

import ctypes
from pathlib import Path

import numpy as np
from harness import cuda
from harness.placements import placed

import covey

STORED = Path(__file__).parents[1] / "kernels/abi"


@placed(simulator="own threads", gpu="threads")
def test_the_stored_kernel_gets_its_results_from_every_function(run, placement):
    def work(me):
        version = ctypes.c_int()
        cuda.call("cuDriverGetVersion", ctypes.byref(version))
        # The simulator cannot run IR, so it checks the source that the IR was made from.
        name = "cu" if placement.backend == "simulator" else f"cuda{min(version.value // 1000, 13)}.ltoir"
        kernel = covey.Kernel(STORED / f"version_1.{name}", "version_1")
        kernel.load(me.device)
        window, flow = me.comm.window(2048, "int32", me.device), me.comm.flow()
        result = me.put(np.zeros(1, np.int32))
        me.meet()
        kernel.launch(me.comm, window, flow, 0, result, block=64, **me.on)
        me.finish()
        assert me.get(result)[0] == -1
        me.meet()

    run(2, work)
