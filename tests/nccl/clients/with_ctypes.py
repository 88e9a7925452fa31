"""Usage: with_ctypes.py FAULT. It sums twice, and then the last rank is `late`, `dead` or `mismatched`, or `none`."""

import ctypes
import os
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
from client import RANK, SIZE, from_rank_zero, numbered, report, stacked, wait_for

COUNT, FLOAT, SUM = 1000, 7, 0
cuda, nccl = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnccl.so.2")
nccl.ncclGetLastError.restype = ctypes.c_char_p


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


def check(result):
    if result != 0:
        print(f"result {result}: {nccl.ncclGetLastError(comm).decode()}", flush=True)
        nccl.ncclCommAbort(comm)
        sys.exit(0)


def make_id():
    made = UniqueId()
    check(nccl.ncclGetUniqueId(byref(made)))
    return bytes(made)


def all_reduce(step, count):
    array, result = numbered(RANK, step, count), c_int()
    host, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
    assert cuda.cuMemcpyHtoD_v2(buffer, host, size) == 0
    check(nccl.ncclAllReduce(buffer, buffer, c_size_t(count), FLOAT, SUM, comm, None))
    assert cuda.cuStreamSynchronize(None) == cuda.cuMemcpyDtoH_v2(host, buffer, size) == 0
    check(nccl.ncclCommGetAsyncError(comm, byref(result)) or result.value)
    np.testing.assert_array_equal(array, stacked(step, count).sum(0))


context, buffer, comm = c_void_p(), c_uint64(), c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(byref(buffer), c_size_t(4 * COUNT)) == 0
check(nccl.ncclCommInitRank(byref(comm), SIZE, UniqueId.from_buffer_copy(from_rank_zero(make_id)), RANK))
all_reduce(0, COUNT)
all_reduce(1, COUNT)
open(f"summed-{RANK}", "x").close()
fault = sys.argv[1] if RANK == SIZE - 1 else "none"
if fault == "late":
    wait_for("go")
elif fault == "dead":
    for rank in range(SIZE):
        wait_for(f"summed-{rank}")
    os.kill(os.getpid(), 9)
all_reduce(2, COUNT // 2 if fault == "mismatched" else COUNT)
check(nccl.ncclCommDestroy(comm))
assert "covey" not in sys.modules
report()
