"""Times covey.jax.all_reduce beside jax.lax.psum, which on the CPU is Gloo's.

Both run in the same processes, in turns, as the same jitted shard_map, and each call is waited for. The first and last
result of each turn are checked. A time is the median over the calls of the slowest rank's. Gloo's is its best under
any of the settings, and Covey's is that under the first.
"""

import argparse
import functools
import importlib.metadata
import json
import math
import os
import re
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import covey
from covey.bench import machine

SIZES = {"128 B": 128, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "128 MiB": 128 << 20}
PERIOD = 251  # of the data, which is small enough for bfloat16 to add exactly
SETTINGS = ["default", "synchronous", "pinned"]
TURNS = 3
TABLE = re.compile(r"^\| Processes \| Type \|.*?^Geometric mean.*?\n\n", re.DOTALL | re.MULTILINE)


def start_jax(comm: covey.Communicator, setting: str, cores: int) -> Any:
    if setting == "pinned":
        allowed = sorted(os.sched_getaffinity(0))
        cores = cores or max(1, len(allowed) // comm.size)
        os.sched_setaffinity(0, {allowed[(comm.rank * cores + each) % len(allowed)] for each in range(cores)})
    os.environ["JAX_CPU_ENABLE_ASYNC_DISPATCH"] = str(setting != "synchronous")
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax
    from jaxlib import _jax

    import covey.jax

    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    covey.jax.init_distributed(comm)
    return jax


def time_calls(comm: covey.Communicator, program: Any, x: Any, expected: Any, seconds: float) -> list[float]:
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
    return list(comm.all_reduce(times, "max"))


def measure(comm: covey.Communicator, setting: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    jax = start_jax(comm, setting, options.cores)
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
            times: dict[str, list[float]] = {library: [] for library in programs}
            for _ in range(TURNS):
                for library, program in programs.items():
                    times[library] += time_calls(comm, program, x, total.view(np.uint8), options.seconds / TURNS)
            medians = {library: float(np.median(each)) for library, each in times.items()}
            cells.append({"ranks": comm.size, "type": name, "size": size, "setting": setting, **medians})
    return cells


def compare(ranks: int, options: argparse.Namespace) -> list[dict[str, Any]]:
    runs = [covey.spawn(measure, ranks, args=(setting, options))[0] for setting in options.settings]
    return [
        min(alike, key=lambda cell: cell["gloo"]) | {"covey": alike[0]["covey"]} for alike in zip(*runs, strict=True)
    ]


def conditions() -> str:
    found = machine.new_results(look_for_gpu=False).machine
    switch = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    huge = switch.exists() and "[never]" not in switch.read_text()
    return (
        f"{len(found.cores)} CPUs ({found.cpu}), "
        f"{'with' if huge else 'without'} transparent huge pages, jax {importlib.metadata.version('jax')}"
    )


def render(cells: list[dict[str, Any]], sizes: list[str]) -> str:
    lines = [f"| Processes | Type | | {' | '.join(sizes)} |", "|--:|---|---|" + "--:|" * len(sizes)]
    for start in range(0, len(cells), len(sizes)):
        row = cells[start : start + len(sizes)]
        for head, values in (
            (f"{row[0]['ranks']} | {row[0]['type']} | Gloo", [f"{cell['gloo'] * 1e6:.0f}" for cell in row]),
            ("| | Covey", [f"{cell['covey'] * 1e6:.0f}" for cell in row]),
            ("| | Ratio", [f"{cell['gloo'] / cell['covey']:.1f}" for cell in row]),
        ):
            lines.append(f"| {head} | {' | '.join(values)} |")
    ratios = [cell["gloo"] / cell["covey"] for cell in cells]
    summary = f"Geometric mean {statistics.geometric_mean(ratios):.1f}, lowest {min(ratios):.1f}, on {conditions()}."
    return "\n".join([*lines, "", summary, "", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--types", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--sizes", type=int, default=len(SIZES), help="how many, from the smallest")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS, help="of dispatch, and of cores")
    parser.add_argument("--cores", type=int, default=0, help="for each pinned rank; by default its share")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each library in each cell")
    parser.add_argument("--json", help="a file for the times")
    parser.add_argument("--page", type=Path, help="a page whose table this replaces, such as docs/jax.md")
    options = parser.parse_args()
    if options.page and not (options.page.is_file() and TABLE.search(options.page.read_text())):
        parser.error(f"{options.page} is no page with this benchmark's table")
    cells = [cell for ranks in options.ranks for cell in compare(ranks, options)]
    table = render(cells, list(SIZES)[: options.sizes])
    print(table, end="")
    if options.json:
        Path(options.json).write_text(json.dumps(cells, indent=1))
    if options.page:
        options.page.write_text(TABLE.sub(lambda _: table, options.page.read_text()))


if __name__ == "__main__":
    main()
