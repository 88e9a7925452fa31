"""Times covey.jax.all_reduce beside jax.lax.psum, which on the CPU is Gloo's.

Both run in the same processes, as the same jitted shard_map, and each call is waited for. Every result of the first
and last call is checked. A time is the median over the calls of the slowest rank's.
"""

import argparse
import functools
import json
import math
import os
import statistics
import time
from typing import Any

import numpy as np

import covey

SIZES = {"128 B": 128, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "128 MiB": 128 << 20}
PERIOD = 251  # of the data, which is small enough for bfloat16 to add exactly


def start_jax(comm: covey.Communicator, cores: int) -> Any:
    allowed = sorted(os.sched_getaffinity(0))
    if cores:
        os.sched_setaffinity(0, {allowed[(comm.rank * cores + each) % len(allowed)] for each in range(cores)})
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax
    from jaxlib import _jax

    import covey.jax

    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    covey.jax.init_distributed(comm)
    return jax


def time_calls(comm: covey.Communicator, program: Any, x: Any, expected: Any, seconds: float) -> float:
    def timed(checked: bool) -> float:
        start = time.perf_counter()
        result = program(x).block_until_ready()
        elapsed = time.perf_counter() - start
        if checked and not np.array_equal(np.asarray(result.addressable_data(0)).view(np.uint8), expected):
            raise AssertionError(f"rank {comm.rank} got a wrong sum")
        return elapsed

    timed(True)
    comm.barrier()
    first = timed(False)
    calls = min(1000, max(2, int(seconds / comm.all_reduce(first, "max"))))
    times = np.array([first, *(timed(call == calls - 1) for call in range(calls))])
    return float(np.median(comm.all_reduce(times, "max")))


def measure(comm: covey.Communicator, options: argparse.Namespace) -> list[dict[str, Any]]:
    jax = start_jax(comm, options.cores)
    mesh = jax.make_mesh((comm.size,), ("ranks",))
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=jax.P("ranks"), out_specs=jax.P())
    programs = {
        "gloo": jax.jit(mapped(lambda x: jax.lax.psum(x, "ranks"))),
        "covey": jax.jit(mapped(lambda x: covey.jax.all_reduce(x, axis_name="ranks"))),
    }
    patterns = np.random.default_rng(0).integers(0, 8, (comm.size, PERIOD))
    cells = []
    for name in options.types:
        dtype = jax.numpy.dtype(name)
        for size in list(SIZES)[: options.sizes]:
            count = SIZES[size] // dtype.itemsize
            mine, total = (
                np.tile(each.astype(dtype), math.ceil(count / PERIOD))[:count]
                for each in (patterns[comm.rank], patterns.sum(0))
            )
            x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("ranks")), mine)
            times = {
                library: time_calls(comm, program, x, total.view(np.uint8), options.seconds)
                for library, program in programs.items()
            }
            cells.append({"ranks": comm.size, "type": name, "size": size, **times})
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--types", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--sizes", type=int, default=len(SIZES), help="how many, from the smallest")
    parser.add_argument("--cores", type=int, default=0, help="pin each rank to so many, which slows Gloo's threads")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each library in each cell")
    parser.add_argument("--json", help="a file for the times")
    options = parser.parse_args()
    cells = []
    print("| Ranks | Type | Size | Gloo, µs | Covey, µs | Ratio |\n|--:|---|--:|--:|--:|--:|")
    for ranks in options.ranks:
        for cell in covey.spawn(measure, ranks, args=(options,))[0]:
            cells.append(cell)
            times = f"{cell['gloo'] * 1e6:.0f} | {cell['covey'] * 1e6:.0f} | {cell['gloo'] / cell['covey']:.1f}"
            print(f"| {ranks} | {cell['type']} | {cell['size']} | {times} |", flush=True)
    ratios = [cell["gloo"] / cell["covey"] for cell in cells]
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}, lowest {min(ratios):.1f}")
    if options.json:
        with open(options.json, "w") as file:
            json.dump(cells, file, indent=1)


if __name__ == "__main__":
    main()
