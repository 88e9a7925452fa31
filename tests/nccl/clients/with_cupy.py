"""Collectives and messages through cupy.cuda.nccl."""

import sys

import cupy
import numpy as np
from client import RANK, SIZE, from_rank_zero, numbered, report, stacked
from cupy.cuda import nccl

device = RANK % cupy.cuda.runtime.getDeviceCount()
cupy.cuda.Device(device).use()
comm = nccl.NcclCommunicator(SIZE, from_rank_zero(nccl.get_unique_id), RANK)
assert (comm.rank_id(), comm.size(), comm.device_id()) == (RANK, SIZE, device)
stream = cupy.cuda.get_current_stream().ptr
FLOAT, SUM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM

for step, share in enumerate([64, 500_000]):
    count = share * SIZE
    everyone = stacked(step, count)
    source, result = cupy.asarray(numbered(RANK, step, count)), cupy.asarray(np.zeros(count, np.float32))
    buffers = source.data.ptr, result.data.ptr
    comm.allReduce(*buffers, count, FLOAT, SUM, stream)
    np.testing.assert_array_equal(result.get(), everyone.sum(0))
    comm.allGather(*buffers, share, FLOAT, stream)
    np.testing.assert_array_equal(result.get(), everyone[:, :share].flatten())
    comm.reduceScatter(*buffers, share, FLOAT, SUM, stream)
    np.testing.assert_array_equal(result.get()[:share], everyone.sum(0).reshape(SIZE, share)[RANK])
    comm.broadcast(*buffers, count, FLOAT, SIZE - 1, stream)
    np.testing.assert_array_equal(result.get(), everyone[-1])
    nccl.groupStart()
    comm.send(source.data.ptr, count, FLOAT, (RANK + 1) % SIZE, stream)
    comm.recv(result.data.ptr, count, FLOAT, (RANK - 1) % SIZE, stream)
    nccl.groupEnd()
    np.testing.assert_array_equal(result.get(), everyone[RANK - 1])
comm.check_async_error()
comm.destroy()
assert "covey" not in sys.modules
report()
