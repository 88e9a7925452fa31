"""Fits a line with sharded float32 parameters, gathered as float16 for each step.  python sharded_step.py"""

import numpy as np

import covey

TRUTH = np.arange(10, dtype=np.float32).reshape(5, 2) / 10


def train(comm: covey.Communicator) -> float:
    random = np.random.default_rng(comm.rank)
    weight, bias = whole = [np.zeros((5, 2), np.float16), np.zeros(2, np.float16)]
    # Five rows and two do not divide among three ranks, so the last pieces are shorter, or empty.
    shards = comm.reduce_scatter_list(whole, "avg", dtype=np.float32)
    for _ in range(60):
        x = random.normal(size=(32, 5)).astype(np.float16)
        error = (x @ weight + bias - (x @ TRUTH + 1)).astype(np.float16) / len(x)
        gradients = comm.reduce_scatter_list([x.T @ error, error.sum(0)], "avg", dtype=np.float32)
        for shard, gradient in zip(shards, gradients, strict=True):
            shard -= 0.2 * gradient
        comm.all_gather_list(shards, out=whole)
    return float(max(abs(weight - TRUTH).max(), abs(bias - 1).max()))


errors = covey.spawn(train, 3)
assert max(errors) < 0.01
print(f"the largest error is {errors[0]:.4f}")
