"""Which part of a tensor each rank holds."""

import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from covey import _core


def _integers(values: Any, what: str) -> tuple[int, ...]:
    try:
        return tuple(operator.index(value) for value in values)
    except TypeError:
        raise TypeError(f"{what} must be a sequence of integers, not {values!r}") from None


def _flatten(mesh: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ranks in row-major order, and the length of each axis."""
    level, lengths = [mesh.tolist() if hasattr(mesh, "tolist") else mesh], []
    while level and all(isinstance(row, (list, tuple, range)) for row in level):
        lengths.append(len(level[0]))
        if any(len(row) != lengths[-1] for row in level):
            raise ValueError(f"the rows of a mesh must have one length, unlike those of {mesh!r}")
        level = [entry for row in level for entry in row]
    return _integers(level, "each row of a mesh"), tuple(lengths)


def _cutting_order(placements: Sequence[Any], lengths: Sequence[int], shape: Sequence[int]) -> list[int]:
    """The mesh's axes in the order in which they cut. FSDP2 marks one that cuts after later axes as strided."""
    order: list[int] = []
    for axis in reversed(range(len(placements))):
        placement, place, pieces = placements[axis], 0, 1
        factor = getattr(placement, "split_factor", 1)
        while pieces < factor and place < len(order):
            if getattr(placements[order[place]], "dim", None) == placement.dim:
                pieces *= lengths[order[place]]
            place += 1
        if pieces != factor or (factor > 1 and shape[placement.dim] % factor):
            raise ValueError(f"with {placement!r} a rank's part is not one block of the tensor; redistribute it first")
        order.insert(place, axis)
    return order


@dataclasses.dataclass(frozen=True, init=False)
class Sharding:
    """A mesh of ranks, each of whose axes shards one dimension of a tensor, or replicates.

    `mesh` is a rank, or ranks in nested lists or an array. `dimensions` has an entry for each of its axes: the
    dimension that it shards, or None. Pieces are as torch.chunk makes them, unless `counts` has a list of extents for
    that axis. Axes that shard the same dimension cut it in their order.
    """

    __module__ = "covey"

    ranks: tuple[int, ...]  # in row-major order
    lengths: tuple[int, ...]
    dimensions: tuple[int | None, ...]
    counts: tuple[tuple[int, ...] | None, ...]

    def __init__(
        self,
        mesh: Any,
        dimensions: Iterable[int | None] = (),
        counts: Iterable[Iterable[int] | None] | None = None,
    ) -> None:
        ranks, lengths = _flatten(mesh)
        if not isinstance(dimensions, Iterable):
            raise TypeError(f"dimensions must have an entry for each axis of the mesh, such as [{dimensions!r}]")
        sharded = tuple(None if each is None else operator.index(each) for each in dimensions)
        listed = [None] * len(lengths) if counts is None else counts
        extents = tuple(None if each is None else _integers(each, "an axis's counts") for each in listed)
        for name, entries in (("dimensions", sharded), ("counts", extents)):
            if len(entries) != len(lengths):
                raise ValueError(f"{name} has {len(entries)} entries, but the mesh has {len(lengths)} axes")
        for length, each in zip(lengths, extents, strict=True):
            if each is not None and len(each) != length:
                raise ValueError(f"an axis of {length} ranks has {len(each)} counts; give one for each")
        self.__dict__.update(ranks=ranks, lengths=lengths, dimensions=sharded, counts=extents)

    @classmethod
    def of(cls, dtensor: Any, ranks: Sequence[int] | Mapping[int, int] | None = None) -> "Sharding":
        """That of a DTensor. `ranks[r]` is the communicator's number for PyTorch's rank r, if they differ."""
        if not hasattr(dtensor, "device_mesh"):
            raise TypeError(f"Sharding.of takes a DTensor, not {type(dtensor).__name__}")
        return cls.of_placements(dtensor.device_mesh, dtensor.placements, dtensor.shape, ranks)

    @classmethod
    def of_placements(
        cls,
        device_mesh: Any,
        placements: Sequence[Any],
        shape: Sequence[int],
        ranks: Sequence[int] | Mapping[int, int] | None = None,
    ) -> "Sharding":
        """That which a DTensor of this shape would have."""
        mesh = device_mesh.mesh
        if len(placements) != mesh.ndim:
            raise ValueError(f"there are {len(placements)} placements, but the mesh has {mesh.ndim} axes")
        for placement in placements:
            if not hasattr(placement, "dim") and not placement.is_replicate():
                raise ValueError(f"{placement!r} neither shards nor replicates; redistribute the tensor first")
        order = _cutting_order(placements, mesh.shape, shape)
        made = cls(mesh.permute(order), [getattr(placements[axis], "dim", None) for axis in order])
        if ranks is not None:
            try:
                made.__dict__["ranks"] = _integers([ranks[rank] for rank in made.ranks], "ranks")
            except LookupError:
                raise ValueError(f"the mesh has the ranks {sorted(made.ranks)}, and not all take part") from None
        return made

    def locate(self, shape: Sequence[int], rank: int) -> tuple[slice, ...] | None:
        """The part of a tensor that `rank` holds, as an index into the whole, or None outside the mesh."""
        starts, extents = _core.locate_shard(self, shape, rank)
        if rank not in self.ranks:
            return None
        return tuple(slice(start, start + extent) for start, extent in zip(starts, extents, strict=True))
