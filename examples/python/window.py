"""Ranks read each other's memory where it lies.  python window.py"""

import covey


def work(comm: covey.Communicator) -> float:
    window = comm.window((1000, 1000), "float32")
    window.local[:] = comm.rank
    comm.barrier()
    return float(window.peer((comm.rank + 1) % comm.size).mean())


print(covey.spawn(work, 4))
