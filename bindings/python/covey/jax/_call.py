"""What a traced program records of a call."""

import dataclasses
import enum
from typing import Any

import jax


class Kind(enum.IntEnum):
    """As covey_xla_kind in xla/call.h."""

    all_reduce = 0
    reduce = 1
    broadcast = 2
    all_gather = 3
    reduce_scatter = 4
    all_to_all = 5
    gather = 6
    scatter = 7
    barrier = 8
    send = 9
    recv = 10
    permute = 11


JOINING = (Kind.all_gather, Kind.gather)
SPLITTING = (Kind.reduce_scatter, Kind.scatter)
ALONG_ROWS = (*JOINING, *SPLITTING, Kind.all_to_all)
NOBODY = -1


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Those of a communicator, or the devices along some axes of a mesh."""

    size: int
    key: int = 0  # the communicator's number in this process
    rank: int | None = None  # None on a mesh, where one program serves all
    axes: tuple[Any, ...] = ()

    def index(self) -> Any:
        return jax.lax.axis_index(self.axes) if self.rank is None else self.rank


@dataclasses.dataclass(frozen=True)
class Call:
    kind: Kind
    ranks: Ranks
    op: str = "sum"
    root: int = 0
    tag: int = 0
    counts: tuple[int, ...] = ()  # rows for each rank, if they are uneven; those sent, in an all-to-all
    recv_counts: tuple[int, ...] = ()
    destinations: tuple[int, ...] = ()  # one for each rank, or one for all
    sources: tuple[int, ...] = ()
    invariant: bool = False  # shard_map takes the result to be one value, and not a copy on each device
    timeout: float | None = None
    max_blocks: int | None = None

    def __repr__(self) -> str:
        chosen = (field for field in dataclasses.fields(self)[2:] if getattr(self, field.name) != field.default)
        over = f"axis_name={self.ranks.axes}" if self.ranks.axes else f"comm={self.ranks.key}"
        return f"{self.kind.name}({', '.join([over, *(f'{each.name}={getattr(self, each.name)}' for each in chosen)])})"

    def but(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)

    def result_rows(self, rows: int) -> int:
        if self.kind in JOINING:
            return sum(self.counts) if self.counts else rows * self.ranks.size
        if self.kind in SPLITTING:
            return self.counts[self.ranks.index()] if self.counts else rows // self.ranks.size
        return sum(self.recv_counts) if self.counts else rows
