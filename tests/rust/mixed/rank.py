"""The Python rank of test_rust_mixed_job.py, which describes its files."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import covey

TAG = 7


def call(comm, name, op, given, result, device):
    if name in ("all_reduce", "reduce_scatter"):
        getattr(comm, name)(given, op, out=result)
    elif name in ("all_gather", "all_to_all"):
        getattr(comm, name)(given, out=result)
    elif name == "broadcast":
        comm.broadcast(given, comm.size - 1, out=result)
    elif name == "put":
        with comm.window(result.shape, result.dtype, device) as window:
            window.put(given, (comm.rank + 1) % comm.size, signal=0)
            window.wait(0, 1)
            window.get(result, comm.rank)
            assert {window.shape_of(rank) for rank in range(comm.size)} == {result.shape}
    else:
        with comm.group():
            comm.send(given, (comm.rank + 1) % comm.size, TAG)
            comm.recv(result, (comm.rank - 1) % comm.size, TAG)


def main(device):
    with covey.init() as comm:
        for number, line in enumerate(Path("plan").read_text().splitlines()):
            name, kind, op, _, output_count = line.split()
            data = np.fromfile(f"input-{number}-{comm.rank}", getattr(ml_dtypes, kind, kind))
            given, result = data, covey.zeros(int(output_count), data.dtype, device)
            if device is not None:
                given = covey.zeros(data.size, data.dtype, device)
                given.copy_from(data)
            call(comm, name, op, given, result, device)
            (result if device is None else result.to_numpy()).tofile(f"output-{number}-{comm.rank}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else None)
