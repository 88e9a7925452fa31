"""Averages gradients that travel in 16 or 8 bits, and shows what that costs in accuracy."""

import numpy as np

import covey


def work(comm: covey.Communicator) -> dict[str, float]:
    gradient = np.random.default_rng(comm.rank).standard_normal(100_000, np.float32)
    exact = comm.all_reduce(gradient.copy(), "avg")
    errors = {}
    for wire in ("bfloat16", "float8", "int8"):
        average = comm.all_reduce(gradient.copy(), "avg", wire=wire)
        errors[wire] = float(np.linalg.norm(average - exact) / np.linalg.norm(exact))
    return errors


if __name__ == "__main__":
    first, *others = covey.spawn(work, 3)
    assert all(errors == first for errors in others)  # all ranks get the same bits
    assert first["int8"] < 0.02
    for wire, error in first.items():
        print(f"{wire:8} is off by {error:.2%} in norm")
