"""Reduces each layer's gradient while the next is computed, and awaits the results.  python overlap.py"""

import asyncio

import numpy as np

import covey


async def step(comm: covey.Communicator) -> list[float]:
    requests = []
    for layer in range(4):
        gradient = np.full(1_000_000, layer * comm.rank, np.float32)
        requests.append(comm.all_reduce(gradient, "avg", wait=False))
    return [float((await request)[0]) for request in requests]


print(covey.spawn(lambda comm: asyncio.run(step(comm)), 3)[0])
