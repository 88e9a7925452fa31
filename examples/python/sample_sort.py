"""Sorts numbers across ranks, with an all-to-all of uneven pieces.  python sample_sort.py"""

import numpy as np

import covey


def work(comm: covey.Communicator) -> str:
    numbers = np.sort(np.random.default_rng(comm.rank).normal(size=100_000))
    samples = np.sort(comm.all_gather(numbers[::1000]))
    splitters = samples[len(samples) * np.arange(1, comm.size) // comm.size]
    counts = np.diff(np.searchsorted(numbers, splitters), prepend=0, append=len(numbers))
    mine = np.sort(comm.all_to_all(numbers, send_counts=counts))
    return f"rank {comm.rank} has {len(mine)} numbers, from {mine[0]:+.3f} to {mine[-1]:+.3f}"


print("\n".join(covey.spawn(work, 4)))
