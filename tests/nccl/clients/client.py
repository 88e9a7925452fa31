"""What the client programs share. They know NCCL only, and take their rank as under torchrun."""

import os
import pickle
import re
import time
from pathlib import Path

import numpy as np

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def wait_for(name):
    """The ranks and the test meet through files in the current folder."""
    deadline = time.monotonic() + 100
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"{name} never appeared"
        time.sleep(0.01)


def from_rank_zero(make):
    if RANK == 0:
        Path("id.part").write_bytes(pickle.dumps(make()))
        Path("id.part").rename("id")
    wait_for("id")
    return pickle.loads(Path("id").read_bytes())


def numbered(rank, step, count):
    """Their sums are exact."""
    return ((np.arange(count) * (rank + 1) + step) % 1021).astype(np.float32)


def stacked(step, count):
    return np.stack([numbered(rank, step, count) for rank in range(SIZE)])


def report():
    maps = Path("/proc/self/maps").read_text()
    print("passed on", *sorted(set(re.findall(r"/.*/libnccl\.so\.2.*", maps))), flush=True)
