"""A ring all-reduce in plain Python, from put, signal and wait on a host window.  python ring_all_reduce.py [RANKS]"""

import sys

import numpy as np
import numpy.typing as npt

import covey

Array = npt.NDArray[np.int64]


class Ring:
    """Sums arrays of up to `capacity` elements. Making one is collective."""

    def __init__(self, comm: covey.Communicator, capacity: int) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.width = -(-capacity // comm.size)
        # A step waits for the rank before, and so on round the ring, so no rank gets more than `size` steps ahead of
        # the next. With that many slots, none is overwritten before it has been read.
        self.slots = comm.window((comm.size, self.width), "int64")
        self.steps = 0  # signals are never reset, so this counts on from one call to the next

    def pass_on(self, piece: Array) -> Array:
        """Gives a piece to the next rank, and returns the slot in which the one before has put its own."""
        slot = self.steps % self.size
        self.steps += 1
        self.slots.put(piece, (self.rank + 1) % self.size, offset=slot * self.width)
        self.slots.signal((self.rank + 1) % self.size)
        self.slots.wait(value=self.steps)
        arrived: Array = self.slots.local[slot]
        return arrived

    def all_reduce(self, x: Array) -> None:
        pieces = np.array_split(x, self.size)
        for step in range(2 * (self.size - 1)):
            target = pieces[(self.rank - step - 1) % self.size]
            arrived = self.pass_on(pieces[(self.rank - step) % self.size])[: len(target)]
            if step < self.size - 1:
                target += arrived  # on the first lap each piece gathers its sum,
            else:
                target[:] = arrived  # and on the second the sums go round


def work(comm: covey.Communicator) -> int:
    ring = Ring(comm, 100_003)
    for count in (100_003, 5, 77_777):
        x = np.arange(count) * (comm.rank + 1)
        ring.all_reduce(x)
        np.testing.assert_array_equal(x, np.arange(count) * sum(range(comm.size + 1)))
    ring.slots.free()
    return ring.steps


if __name__ == "__main__":
    ranks = int(sys.argv[1]) if len(sys.argv) > 1 else 4
    print(f"{ranks} ranks summed three arrays in {covey.spawn(work, ranks)[0]} steps")
