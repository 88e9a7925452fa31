"""One launch of a program of nccl-tests: its arguments, and what its output proves."""

import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.bench.results import format_size

REDUCING = ("all_reduce", "reduce_scatter", "reduce")
PROGRAMS = (*REDUCING, "all_gather", "broadcast", "alltoall", "alltoallv", "gather", "scatter", "sendrecv", "hypercube")
UNCHECKED_IN_PLACE = ("alltoall", "alltoallv", "sendrecv")  # nccl-tests runs these in place, and ignores the data
TYPES = (
    *(f"{sign}int{bits}" for bits in (8, 32, 64) for sign in ("", "u")),
    *("half", "float", "double", "bfloat16", "f8e4m3", "f8e5m2"),
)
OPS = ("sum", "prod", "max", "min", "avg", "mulsum")
BUFFERS = ("plain", "registered", "window")  # in the order of -R
COVEY = "covey"

# Size, count, type, op (hypercube prints none) and root; then time, two bandwidths and wrong elements, twice.
_FIGURES = r" +(\d[\d.e+]*) +\S+ +\S+ +(\d[\d.e+]*|N/A)"
_ROW = re.compile(rf"^ *(\d+) +\d+ +(\w+) +([a-z]*) +-?\d+{_FIGURES}{_FIGURES} *$", re.MULTILINE)


class Ranks(NamedTuple):
    processes: int = 1
    threads: int = 1  # in each process
    each: int = 1  # the ranks that one thread drives

    @property
    def size(self) -> int:
        return self.processes * self.threads * self.each

    def __str__(self) -> str:
        if self.processes > 1:
            return f"{self.processes} processes"
        return f"{self.threads} thread{'s' * (self.threads > 1)}" + f" of {self.each} ranks" * (self.each > 1)


class Row(NamedTuple):
    bytes: int
    type: str
    op: str
    seconds: float  # out of place
    wrong: float | None  # elements, or None if nothing was compared
    wrong_in_place: float | None


class Job(NamedTuple):
    program: str
    ranks: Ranks
    buffers: str
    first: int  # bytes
    last: int
    factor: int
    calls: int
    replays: int = 0  # of a graph that holds the calls; 0 is eager
    type: str = "float"
    op: str = "sum"
    library: str = COVEY  # or else one of NCCL's settings
    more: tuple[str, ...] = ()

    @property
    def mode(self) -> str:
        return "graph" if self.replays else "eager"

    @property
    def sizes(self) -> list[int]:
        every = (self.first * self.factor**power for power in itertools.count())
        return list(itertools.takewhile(lambda size: size <= self.last, every))

    @property
    def pairs(self) -> list[tuple[str, str]]:
        ops = (OPS if self.op == "all" else [self.op]) if self.program in REDUCING else [""]
        return list(itertools.product(TYPES if self.type == "all" else [self.type], ops))

    @property
    def arguments(self) -> list[str]:
        values = {"t": self.ranks.threads, "g": self.ranks.each, "b": self.first, "e": self.last, "f": self.factor}
        values |= {"n": self.calls, "G": self.replays, "R": BUFFERS.index(self.buffers), "c": 1}
        words = [word for letter, value in values.items() for word in (f"-{letter}", str(value))]
        return [*words, "-d", self.type, "-o", self.op, *self.more]

    def __str__(self) -> str:
        what = f"{self.program} {self.type} to {format_size(self.last)}"
        return f"{self.library}: {what}, {self.ranks}, {self.buffers}, {self.mode}"


@dataclass
class Outcome:
    job: Job
    rows: list[Row] = field(default_factory=list)
    failure: str = ""
    version: str = ""  # of NCCL's interface, as the library gives it
    seconds: float = 0.0


def _count(word: str) -> float | None:
    return None if word == "N/A" else float(word)


def _fault(job: Job, rows: list[Row], output: str, ending: str) -> str:
    """An exit status of 0 is not enough: nccl-tests replaces a type that it lacks, and skips what it cannot run."""
    reducing = job.program in REDUCING
    found = [(row.type, row.op if reducing else "") for row in rows]
    wrong = {
        " ".join(pair).strip(): 1 for pair, row in zip(found, rows, strict=True) if row.wrong or row.wrong_in_place
    }
    if wrong:
        return f"wrong results for {', '.join(wrong)}"
    if ending:
        return ending
    for pair in job.pairs:
        if found.count(pair) != len(job.sizes):
            return f"{found.count(pair)} of {len(job.sizes)} rows for {' '.join(pair).strip()}"
    if any(row.wrong is None or (row.wrong_in_place is None and job.program not in UNCHECKED_IN_PLACE) for row in rows):
        return "some results were not checked"
    if (ranks := len(re.findall(r"^# +Rank +\d+ Group", output, re.MULTILINE))) != job.ranks.size:
        return f"it ran on {ranks} ranks, not {job.ranks.size}"
    if not re.search(r"^# Out of bounds values *: 0 OK", output, re.MULTILINE):
        return "its own verdict is not OK"
    return ""


def judge(job: Job, output: str, ending: str) -> Outcome:
    """`ending` says how the program ended, unless that was with status 0."""
    rows = [
        Row(int(size), type_name, op, float(time) / 1e6, _count(wrong), _count(wrong_in_place))
        for size, type_name, op, time, wrong, _, wrong_in_place in _ROW.findall(output)
    ]
    version = re.search(r"nccl-library=(\d)(\d\d)(\d\d)", output)
    dotted = ".".join(str(int(part)) for part in version.groups()) if version else ""
    return Outcome(job, rows, _fault(job, rows, output, ending), dotted)
