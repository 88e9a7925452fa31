"""Times an all-reduce of a NumPy array as the harness times the C call, and writes the harness's record.

Usage: python -m covey.bench.numpy_call CORE[,CORE...] MICROSECONDS BYTES
"""

import itertools
import json
import os
import statistics
import sys
import time

import numpy as np

import covey

BATCHES = 5
WARM_UP_CALLS = 2000


def measure(comm: covey.Communicator, cores: list[int], budget: float, size: int) -> dict[str, object]:
    os.sched_setaffinity(0, {cores[comm.rank]})
    positions = np.arange(size // 4, dtype=np.float32)
    given, result = positions * (comm.rank + 1), np.empty_like(positions)

    def time_batch(calls: int) -> float:
        comm.barrier()
        start = time.perf_counter()
        for _ in itertools.repeat(None, calls):
            comm.all_reduce(given, out=result)
        return float(comm.all_reduce(time.perf_counter() - start, op="max")) / calls

    calls = max(1, round(budget / BATCHES / time_batch(WARM_UP_CALLS)))
    result.fill(np.nan)
    times = [time_batch(calls) for _ in range(BATCHES)]
    return {
        "kind": "cell",
        "used_bytes": given.nbytes,
        "seconds": statistics.median(times),
        "fastest": min(times),
        "slowest": max(times),
        "calls": calls,
        "batches": BATCHES,
        "correct": np.array_equal(result, positions * (comm.size * (comm.size + 1) // 2)),
    }


def main() -> None:
    cores = [int(core) for core in sys.argv[1].split(",")]
    budget, size = int(sys.argv[2]) * 1e-6, int(sys.argv[3])
    records = covey.spawn(lambda comm: measure(comm, cores, budget, size), len(cores))
    print(json.dumps(records[0] | {"correct": all(record["correct"] for record in records)}))


if __name__ == "__main__":
    main()
