"""Heat spreads over a plate, of which each rank holds a strip.  python halo_exchange.py [RANKS] [--gpu]

Before each step a rank puts its edge rows into its neighbours' halos. No rank makes a call to receive them, and there
is no barrier. On the GPU the host only queues the steps.
"""

import argparse
from typing import Any

import numpy as np

import covey

ROWS, WIDTH, STEPS = 6, 64, 10
HEIGHT = ROWS + 2  # of a strip with its halos
FROM_ABOVE, FROM_BELOW = 0, 1  # signals

RELAX = covey.Kernel(
    """
    __global__ void relax(const float *old, float *fresh)
    {
        int width = blockDim.x, x = threadIdx.x, row = (blockIdx.x + 1) * width;
        fresh[row + x] = 0.25f * (old[row - width + x] + old[row + width + x] +
                                  old[row + (x + width - 1) % width] + old[row + (x + 1) % width]);
    }
    """,
    "relax",
)


def relax(old: Any) -> Any:
    """The rows between the halos, one step later. The plate wraps around at its sides."""
    return 0.25 * (old[:-2] + old[2:] + np.roll(old[1:-1], 1, axis=1) + np.roll(old[1:-1], -1, axis=1))


def work(comm: covey.Communicator, device: int | None = None, stream: object = None) -> float:
    plate = np.random.default_rng(1).random((comm.size * ROWS, WIDTH), np.float32)
    mine = slice(comm.rank * ROWS, (comm.rank + 1) * ROWS)
    above, below = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size

    # Two strips take turns. A neighbour is at most one step ahead, so it never writes the halo that a rank is reading.
    window = comm.window((2 * HEIGHT, WIDTH), "float32", device)
    strips = window.local[:HEIGHT], window.local[HEIGHT:]
    if device is None:
        strips[0][1:-1] = plate[mine]
    else:
        strips[0][1:-1].copy_from(plate[mine], stream)
        RELAX.load(device)  # loading waits for running kernels, so it comes before any waits for a neighbour
        comm.barrier()

    for step in range(STEPS):
        old, fresh = strips[step % 2], strips[1 - step % 2]
        first = step % 2 * HEIGHT * WIDTH
        window.put(old[1:2], above, first + (HEIGHT - 1) * WIDTH, signal=FROM_BELOW, stream=stream)
        window.put(old[-2:-1], below, first, signal=FROM_ABOVE, stream=stream)
        window.wait(FROM_ABOVE, step + 1, stream=stream)
        window.wait(FROM_BELOW, step + 1, stream=stream)
        if device is None:
            fresh[1:-1] = relax(old)
        else:
            RELAX.launch(old, fresh, grid=ROWS, block=WIDTH, stream=stream)

    result = fresh[1:-1] if device is None else fresh[1:-1].to_numpy(stream)
    window.free()
    for _ in range(STEPS):
        plate = relax(np.pad(plate, ((1, 1), (0, 0)), "wrap"))
    np.testing.assert_allclose(result, plate[mine], rtol=1e-6)
    return float(result.mean())


def work_on_gpu(comm: covey.Communicator) -> float:
    return work(comm, comm.device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="?", default=4)
    parser.add_argument("--gpu", action="store_true")
    chosen = parser.parse_args()
    means = covey.spawn(work_on_gpu, chosen.ranks, device="cuda") if chosen.gpu else covey.spawn(work, chosen.ranks)
    print("each strip's mean temperature:", *(f"{mean:.4f}" for mean in means))
