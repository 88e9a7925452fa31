"""A pipelined ring all-reduce on a flow, in each protocol; needs a GPU.  python ring_pipeline.py [RANKS ...]"""

import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import covey

RING = covey.Kernel(Path(__file__).parents[1] / "kernels" / "ring_pipeline.cu", "ring_pipeline")
COUNT, BLOCKS = 50_001, 2


def input_of(rank: int, turn: int) -> NDArray[np.float32]:
    """Whole numbers, since a ring adds each piece in another order."""
    return np.random.default_rng([rank, turn]).integers(-1000, 1000, COUNT).astype(np.float32)


def work(comm: covey.Communicator) -> None:
    stream = covey.Stream(comm.device)
    x = covey.zeros(COUNT, "float32", comm.device)
    for protocol in "bulk", "line16", "line128":
        with comm.flow(protocol, channels=BLOCKS, slots=4, slot_bytes=16384) as flow:
            for turn in range(2):
                x.copy_from(input_of(comm.rank, turn), stream)
                RING.launch(flow, x, COUNT, grid=BLOCKS, block=128, stream=stream)
                comm.synchronize()
                assert np.array_equal(x.to_numpy(stream), sum(input_of(rank, turn) for rank in range(comm.size)))


if __name__ == "__main__":
    for ranks in map(int, sys.argv[1:] or ["4"]):
        covey.spawn(work, ranks, device="cuda", timeout=60)
        print(f"{ranks} ranks got the right sums in each protocol, twice")
