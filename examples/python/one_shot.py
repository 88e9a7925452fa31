"""A one-shot all-reduce as a CUDA C kernel; needs a GPU.  python one_shot.py [RANKS ...]"""

import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import covey

ONE_SHOT = covey.Kernel(Path(__file__).parents[1] / "kernels" / "one_shot.cu", "one_shot")
COUNT, THREADS = 2501, 128
BLOCKS = -(-COUNT // (4 * THREADS))


def input_of(rank: int, turn: int) -> NDArray[np.float32]:
    return np.random.default_rng([rank, turn]).standard_normal(COUNT, np.float32)


def work(comm: covey.Communicator) -> None:
    stream = covey.Stream(comm.device)
    flow = comm.flow("line16", channels=BLOCKS, slots=4, slot_bytes=16 * THREADS)
    x, output = (covey.zeros(COUNT, "float32", comm.device) for _ in range(2))
    for turn in range(2):
        x.copy_from(input_of(comm.rank, turn), stream)
        ONE_SHOT.launch(flow, x, output, COUNT, grid=BLOCKS, block=THREADS, stream=stream, early=True)
        comm.synchronize()
        assert np.array_equal(output.to_numpy(stream), sum(input_of(rank, turn) for rank in range(comm.size)))
    flow.free()


if __name__ == "__main__":
    for ranks in map(int, sys.argv[1:] or ["4"]):
        covey.spawn(work, ranks, device="cuda", timeout=60)
        print(f"{ranks} ranks got the right sums, twice")
