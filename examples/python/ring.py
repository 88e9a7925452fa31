"""Each rank passes an array to the next.  covey run -n 4 ring.py, or under torchrun, mpirun or srun"""

import numpy as np

import covey

with covey.init() as comm:
    mine = np.full(1_000_000, comm.rank)
    theirs = np.empty_like(mine)
    # In a group neither call waits for the other, so the ring cannot deadlock.
    with comm.group():
        comm.send(mine, (comm.rank + 1) % comm.size)
        comm.recv(theirs, (comm.rank - 1) % comm.size)
    print(f"got rank {theirs[0]}'s array")
