"""A trace in memory. Calls are columns of numbers, which point into lists of what they share."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from covey._trace.intervals import Flags, Integers

NEVER = -(2**62)  # in a column of times: there is none
EVERYONE_WAITS = frozenset(("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "barrier"))
FOR_MODELS = {"all_reduce_rms_norm", "all_to_all_dynamic", "dispatch", "combine", "reshard"}
FOR_MODELS |= {"all_reduce_narrow", "reduce_scatter_narrow", "all_gather_list", "reduce_scatter_list"}
COLLECTIVES = EVERYONE_WAITS | FOR_MODELS | {"reduce", "broadcast", "gather", "scatter"}
OK, UNFINISHED, UNFINISHED_ON_GPU, FAILED_ON_GPU = range(4)
OUTCOMES = ("ok", "unfinished", "unfinished_on_gpu", "failed_on_gpu")  # the names of errors follow these


@dataclass(eq=False)
class File:
    path: Path
    host: str
    pid: int
    clock: str
    began: int
    wall: int  # at `began`
    last: int  # the latest time in it
    ended: bool = False
    dropped: int = 0
    dropped_gpu: int = 0
    damaged: int = 0  # lines that could not be read
    cut_short: bool = False


@dataclass(eq=False)
class Rank:
    """A rank of a job, through all its communicators. One that left no file has no host."""

    number: int
    job: int  # from 1
    members: list["Member"] = field(default_factory=list)
    name: str = ""  # its number, with a letter if an earlier process had that number
    index: int = 0  # in Trace.ranks

    @property
    def host(self) -> str:
        return self.members[0].file.host if self.members else ""

    @property
    def files(self) -> list[File]:
        return list(dict.fromkeys(member.file for member in self.members))

    @property
    def vanished(self) -> bool:
        """Its process ended with a communicator open, and without finishing its file."""
        return any(not member.file.ended and not member.closed for member in self.members)


@dataclass(eq=False)
class Comm:
    id: str
    job_id: str
    job_ranks: list[int]
    created: int  # on the wall clock
    old: str = ""
    name: str = ""
    label: str = ""  # tells it from the job's others
    ranks: list[Rank] = field(default_factory=list)
    members: list["Member"] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.job_ranks)


@dataclass(eq=False)
class Member:
    """One rank of one communicator, in one file."""

    file: File
    comm: Comm
    number: int
    created: int
    closed: bool = False

    @property
    def rank(self) -> Rank:
        return self.comm.ranks[self.number]


@dataclass
class Failure:
    member: Member
    time: int
    status: str
    message: str
    blamed: list[int]  # ranks of the communicator


@dataclass(eq=False)
class Shape:
    member: Member
    name: str
    bytes: int = 0
    thread: int = 0
    count: int = 0
    type: str = ""
    op: str = ""
    peer: int | None = None
    message_tag: int = 0
    send_bytes: tuple[int, ...] = ()
    recv_bytes: tuple[int, ...] = ()
    tag: str = ""
    device: int | None = None
    stream: str = ""
    request: bool = False
    algorithm: str = ""
    protocol: str = ""
    captured: bool = False
    timed: bool = False

    def facts(self) -> dict[str, Any]:
        """Those worth exporting, under their names in a recorded file."""
        names = ("count", "type", "op", "message_tag", "send_bytes", "recv_bytes", "tag", "algorithm", "protocol")
        facts = {"bytes": self.bytes} | {name: value for name in names if (value := getattr(self, name))}
        if self.peer is not None:
            facts["peer"] = self.peer
        if self.device is not None:
            facts |= {"device": self.device, "stream": self.stream}
        return facts


@dataclass
class Calls:
    """A row for each call, and for each replay of a captured one. A replay has no times on the host."""

    shape: Integers
    sequence: Integers  # or 0
    begin: Integers
    returned: Integers  # only if it gave a request
    end: Integers
    outcome: Integers
    group: Integers  # or 0
    gpu_begin: Integers
    gpu_end: Integers  # like `end`, the end of its file if it never finished
    gpu_sequence: Integers  # or 0
    gpu_error: Integers

    TIMES = ("begin", "returned", "end", "gpu_begin", "gpu_end")

    def __len__(self) -> int:
        return len(self.shape)

    def take(self, rows: Integers | Flags) -> "Calls":
        return Calls(*(getattr(self, column.name)[rows] for column in dataclasses.fields(self)))

    @property
    def replay(self) -> Flags:
        return np.equal(self.begin, NEVER)

    @property
    def on_gpu(self) -> Flags:
        return np.not_equal(self.gpu_begin, NEVER)

    @property
    def start(self) -> Integers:
        """When the work began where the data is."""
        return np.where(self.on_gpu, self.gpu_begin, self.begin)

    @property
    def finish(self) -> Integers:
        return np.where(self.on_gpu, self.gpu_end, self.end)


@dataclass
class Trace:
    files: list[File]
    comms: list[Comm]
    ranks: list[Rank]
    shapes: list[Shape]
    calls: Calls
    failures: list[Failure]
    outcomes: list[str]
    passed_over: list[str]  # a sentence for each file that was not read

    def column(self, value: Callable[[Shape], int]) -> Integers:
        """A number from each call's shape."""
        return np.fromiter(map(value, self.shapes), np.int64, len(self.shapes))[self.calls.shape]

    def flags(self, test: Callable[[Shape], bool]) -> Flags:
        return self.column(test).astype(np.bool_)

    def classes(self, key: Callable[[Shape], Hashable]) -> Integers:
        """A number for each call, which is equal where the keys of their shapes are."""
        numbers: dict[Hashable, int] = {}
        return self.column(lambda shape: numbers.setdefault(key(shape), len(numbers)))

    def shape_of(self, row: int | np.integer[Any]) -> Shape:
        return self.shapes[int(self.calls.shape[row])]

    @cached_property
    def rank(self) -> Integers:
        """Each call's, as an index into `ranks`."""
        return self.column(lambda shape: shape.member.rank.index)

    @cached_property
    def ran(self) -> Flags:
        """The calls that moved data and succeeded, which a capture did not."""
        return np.equal(self.calls.outcome, OK) & (self.calls.replay | ~self.flags(lambda shape: shape.captured))

    @cached_property
    def measured(self) -> Flags:
        """Of those, the ones whose times are of the work, and not merely of queueing it for a GPU."""
        waited_for = self.flags(lambda shape: shape.device is None or (shape.request and not shape.timed))
        queued = self.flags(lambda shape: shape.device is not None and shape.name not in ("send", "recv"))
        return self.ran & (self.calls.on_gpu | (waited_for & ~queued))

    @property
    def jobs(self) -> int:
        return max((rank.job for rank in self.ranks), default=0)
