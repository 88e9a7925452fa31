"""Python and Rust take turns on the same communicators and windows."""

import covey_extension
import numpy as np

import covey


def work(comm: covey.Communicator) -> list[float]:
    x = np.full(4, comm.rank + 1, np.float32)
    covey_extension.all_reduce(comm, x)
    assert x.tolist() == [10] * 4

    with covey_extension.teams(comm, 2) as team:  # made in Rust, closed by Python
        averager = covey_extension.Averager(team)
        y = np.float32([comm.rank])
        averager.average(y)
        assert y[0] == team.all_reduce(comm.rank) / 2

    with covey_extension.board(comm) as board:
        assert covey_extension.post(comm, board, y[0]) is board
        board.wait(0, comm.size)
        return list(map(float, board.local))


for threads in (False, True):
    assert covey.spawn(work, 4, threads=threads) == [[0.5, 0.5, 2.5, 2.5]] * 4
print("Python and Rust agree")
