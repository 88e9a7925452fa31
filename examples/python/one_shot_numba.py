"""A one-shot all-reduce as a Numba kernel; needs a GPU and numba-cuda.  python one_shot_numba.py [RANKS]"""

import sys
from typing import Any

import numpy as np
from numba import cuda

import covey
from covey import numba as cv

COUNT = 10_000


@cv.jit
def one_shot(comm: Any, window: Any, output: Any) -> None:
    # Every rank's input is in its part of the window once its kernel has started.
    if cv.barrier(comm, cv.WORLD, cuda.blockIdx.x, cv.ACQUIRE, cv.BLOCK) != cv.OK:
        return
    for i in range(cuda.grid(1), output.size, cuda.gridsize(1)):
        total = cv.peer(window, 0)[i]
        for rank in range(1, cv.size(comm)):  # in rank order, so all ranks get the same bits
            total += cv.peer(window, rank)[i]
        output[i] = total
    # No rank may write its next input while another still reads this one.
    cv.barrier(comm, cv.WORLD, cuda.blockIdx.x, cv.RELEASE, cv.BLOCK)


def input_of(rank: int, turn: int) -> Any:
    return np.random.default_rng([rank, turn]).standard_normal(COUNT, np.float32)


def work(comm: covey.Communicator) -> None:
    stream = covey.Stream(comm.device)
    window = comm.window(COUNT, "float32", comm.device)
    output = covey.zeros(COUNT, "float32", comm.device)
    one_shot.load(comm, window, output)
    comm.barrier()  # allocating and loading wait for running kernels, so all ranks do that first
    for turn in range(2):
        window.local.copy_from(input_of(comm.rank, turn), stream)
        one_shot[4, 256, stream](comm, window, output)
        result = output.to_numpy(stream)
        comm.check()
        assert np.array_equal(result, sum(input_of(rank, turn) for rank in range(comm.size)))


if __name__ == "__main__":
    ranks = int(sys.argv[1]) if len(sys.argv) > 1 else 4
    covey.spawn(work, ranks, device="cuda", threads=True, timeout=60)
    print(f"{ranks} ranks got the right sums, twice")
