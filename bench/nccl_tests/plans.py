"""The launches of the two parts, the most telling first, since a deadline cuts off the rest."""

from collections.abc import Iterator, Sequence

from covey.bench.plan import BUDGET_BLOCKS, BUDGETED, NCCL_ENVIRONMENT, RESIDENT_BLOCKS, WIDE

from .jobs import COVEY, REDUCING, TYPES, Job, Ranks

KIB, MIB = 1 << 10, 1 << 20

# The sizes are no powers of two. The least rounds to no elements for some programs, and the greatest is pipelined.
CHECK_FIRST, CHECK_FACTOR, CHECK_LAST = 24, 64, 6 * MIB

TIME_FIRST, TIME_FACTOR, TIME_LAST = 256, 16, 256 * MIB
TIMED = {  # each with its name in `covey bench`
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
}
SINGLE_SIZES = (4 * KIB, MIB, 16 * MIB)
GRAPH_CALLS = 100
NCCL_SETTINGS = (f"nccl, {WIDE}", f"nccl, {BUDGETED}")


def _placements(gpus: int) -> Iterator[tuple[Ranks, str, bool]]:
    """Each kind of buffer, eager and in graphs, with processes and within one process."""
    yield Ranks(processes=2), "plain", False
    yield Ranks(processes=4), "window", True
    yield Ranks(processes=2), "registered", False
    yield Ranks(processes=3), "plain", True
    yield Ranks(processes=2), "window", False
    yield Ranks(processes=2), "registered", True
    yield Ranks(threads=3), "plain", False
    yield Ranks(threads=2, each=2), "window", False
    yield Ranks(threads=2), "registered", False
    # A thread of nccl-tests synchronizes its GPU while others capture, which CUDA forbids if they share one.
    for ranks, buffers in ((2, "window"), (3, "plain"), (2, "registered")):
        yield Ranks(threads=ranks) if ranks <= gpus and buffers != "plain" else Ranks(each=ranks), buffers, True


def checks(programs: Sequence[str], gpus: int, last: int, type_name: str = "all") -> list[Job]:
    jobs = []
    for index, (placed, buffers, graph) in enumerate(_placements(gpus)):
        for program in programs:
            ranks = placed
            # It needs a power of two, and its steps lose their order inside the group of a thread with several ranks.
            if program == "hypercube" and (ranks.size == 3 or ranks.each > 1):
                ranks = Ranks(processes=2) if ranks.processes > 1 else Ranks(each=2) if graph else Ranks(threads=2)
            more = ["-w", "0", "-r", str(index % ranks.size), "-p", str(int(ranks.threads == 3))]
            op = "all" if program in REDUCING else "sum"  # sendrecv would repeat itself for each
            job = Job(program, ranks, buffers, CHECK_FIRST, last, CHECK_FACTOR, 2, 2 * graph, type_name, op)
            # The first launches compile the kernels, so they take a type each, and do that side by side.
            split = index == 0 and program == "all_reduce" and type_name == "all"
            jobs += [job._replace(type=name, more=tuple(more)) for name in (TYPES if split else [type_name])]
    return jobs


def _timed(program: str, ranks: int, buffers: str, graph: bool, first: int, last: int, calls: int) -> Job:
    inner, replays = (min(calls, GRAPH_CALLS), -(-calls // GRAPH_CALLS)) if graph else (calls, 0)
    more = ("-w", "2", "-a", "3")  # the slowest rank's time, as in `covey bench`
    return Job(program, Ranks(processes=ranks), buffers, first, last, TIME_FACTOR, inner, replays, more=more)


def timings(programs: Sequence[str], counts: Sequence[int], last: int, calls: int) -> list[Job]:
    """Sweeps of both libraries, and single sizes of Covey's, which are timed as `covey bench` times them."""
    jobs = []
    for program in programs:
        for ranks in counts:
            for graph in (True, False) if program == "all_reduce" else (True,):
                for buffers in ("plain", "window"):
                    sweep = _timed(program, ranks, buffers, graph, TIME_FIRST, last, calls)
                    jobs += [sweep._replace(library=library) for library in (COVEY, *NCCL_SETTINGS)]
                for size in SINGLE_SIZES if program == "all_reduce" else ():
                    if size < last:
                        jobs.append(_timed(program, ranks, "plain", graph, size, size, calls * 50))
    return jobs


def nccl_environment(setting: str, sharers: int) -> dict[str, str]:
    most = max(1, RESIDENT_BLOCKS // sharers)
    if setting.endswith(BUDGETED):
        return NCCL_ENVIRONMENT | {"NCCL_MAX_CTAS": str(min(BUDGET_BLOCKS, most))}
    return NCCL_ENVIRONMENT | ({"NCCL_MAX_CTAS": str(most), "NCCL_SYM_CTAS": str(most)} if sharers > 1 else {})
