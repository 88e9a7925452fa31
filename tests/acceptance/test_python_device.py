"""What Python adds to kernels and GPU windows: its values as arguments, its own arrays and streams, and tables."""

import ctypes
import gc

import numpy as np
import pytest
from harness.placements import placed

import covey

SOURCE = """#include "covey_device.h"
struct pair { float value; int index; };
extern "C" __global__ void record(double *out, covey_device_comm *comm, covey_device_window *window,
                                  covey_device_flow *flow, int whole, float real, bool truth, unsigned long long large,
                                  short narrow, pair first, pair second, const int *nothing, const long long *parts,
                                  const long long *signals, unsigned long long handle) {
    int next = (covey_device_rank(comm) + 1) % covey_device_size(comm);
    double seen[] = {(double)whole, real, (double)truth, (double)(large >> 60), (double)narrow, first.value,
                     (double)second.index, (double)(nothing == nullptr), (double)((const int *)parts[next])[1],
                     (double)((const unsigned long long *)signals[next])[7],
                     (double)(handle == (unsigned long long)window), (double)(gridDim.y * blockDim.z)};
    for (int i = 0; i < 12; i++) out[i] = seen[i];
}
"""
KERNEL = covey.Kernel(SOURCE, "record")


class Pair(ctypes.Structure):
    _fields_ = (("value", ctypes.c_float), ("index", ctypes.c_int))


@placed(simulator="own threads", gpu="threads")
def test_python_values_reach_a_kernel(run):
    def work(me):
        comm, stream = me.connect(device=me.device), covey.Stream(me.device)
        window, out = comm.window(4, "int32", me.device), covey.zeros(12, "float64", me.device)
        pair = np.array((1.5, 2), [("value", "f4"), ("index", "i4")])[()]
        with comm.flow("line16", slots=2, slot_bytes=512) as flow:
            KERNEL.load(me.device)
            assert flow.protocol == "line16" and len({comm.device_handle, flow.device_handle, 0}) == 3
            tables = window.pointers, window.signal_pointers, window.device_handle
            me.meet()
            window.atomic_add(10 + me.rank, me.rank, 1, stream=stream)
            window.signal(me.rank, 7, 20 + me.rank, stream=stream)
            comm.barrier(stream=stream)
            values = (-3, 0.25, True, 2**63, np.int16(-9), pair, Pair(0, 40 + me.rank), None)
            KERNEL.launch(out, comm, window, flow, *values, *tables, grid=(1, 2), block=[1, 1, 3], stream=stream)
            other = 1 - me.rank
            assert out.to_numpy(stream).tolist() == [
                -3,
                0.25,
                1,
                8,
                -9,
                1.5,
                40 + me.rank,
                1,
                10 + other,
                20 + other,
                1,
                6,
            ]
            me.meet()
            assert window.atomic_add(1, me.rank, 1, fetch=True, stream=stream).to_numpy().tolist() == [10 + me.rank]
            with pytest.raises(ValueError, match="GPU memory, as the window is"):
                window.put(np.zeros(1, np.int32), other)
            me.meet()
        with pytest.raises(covey.StateError, match="flow has been freed"):
            KERNEL.launch(out, comm, window, flow, *values, *tables)
        pointers, expected = window.pointers, [window.peer(rank).address for rank in range(2)]
        window.free()
        del window, tables
        gc.collect()
        assert pointers.to_numpy(stream).tolist() == expected

    run(2, work, connect=False)
