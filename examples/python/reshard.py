"""Four trainers send a weight to two servers, which shard it another way.  python reshard.py"""

import numpy as np

import covey

SHAPE = (1001, 512)
TRAINERS = covey.Sharding([[0, 1], [2, 3]], [None, 0])  # two replicas, each cut by rows
SERVERS = covey.Sharding([4, 5], [1])  # cut by columns


def work(comm: covey.Communicator) -> str:
    weight = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    if held := TRAINERS.locate(SHAPE, comm.rank):
        comm.reshard(weight[held], TRAINERS, SERVERS, shape=SHAPE)
        return f"trainer {comm.rank} holds rows {held[0].start} to {held[0].stop}"
    mine = comm.reshard(np.empty(0, np.float32), TRAINERS, SERVERS, shape=SHAPE)
    assert np.array_equal(mine, weight[SERVERS.locate(SHAPE, comm.rank)])
    return f"server {comm.rank} got a shard of {mine.shape}"


print("\n".join(covey.spawn(work, 6)))
