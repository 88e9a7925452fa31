"""Four local ranks add up their arrays.  python all_reduce.py"""

import numpy as np

import covey


def work(comm: covey.Communicator) -> list[float]:
    x = np.full(4, comm.rank + 1, np.float32)
    comm.all_reduce(x)
    return [float(value) for value in x]


print(covey.spawn(work, 4))
