"""A reshard with all its parameters, a plain reference for it, and one rank's part in running it."""

import dataclasses
import math

import numpy as np

import covey
from harness import reference

GUARD = 64  # bytes on either side of an output


def index_of(sharding, shape, rank):
    """For each dimension, the indices that the rank holds. None outside the mesh."""
    if rank not in sharding.ranks:
        return None
    held = [np.arange(extent) for extent in shape]
    positions = np.unravel_index(sharding.ranks.index(rank), sharding.lengths) if sharding.lengths else ()
    for at, length, dimension, counts in zip(
        positions, sharding.lengths, sharding.dimensions, sharding.counts, strict=True
    ):
        if dimension is not None:
            counts = counts or [-(-len(held[dimension]) // length)] * length
            held[dimension] = held[dimension][sum(counts[:at]) : sum(counts[: at + 1])]
    return held


def part_of(whole, sharding, rank):
    held = index_of(sharding, whole.shape, rank)
    return None if held is None else np.array(whole[np.ix_(*held)], order="C")


def draw_sharding(random, size, shape):
    lengths = []
    for _ in range(random.choice([0, 1, 1, 2, 2, 2, 3])):
        room = size // math.prod(lengths)
        lengths.append(random.choice([room, random.randint(1, room), min(2, room)]))
    dimensions = [random.choice([None, *range(len(shape))]) for _ in lengths]
    counts = []
    for axis, (length, dimension) in enumerate(zip(lengths, dimensions, strict=True)):
        if dimension is None or dimension in dimensions[:axis] or random.random() < 0.75:
            counts.append(None)
        else:
            cuts = sorted(random.randint(0, shape[dimension]) for _ in range(length - 1))
            counts.append(np.diff([0, *cuts, shape[dimension]]))
    return covey.Sharding(np.reshape(random.sample(range(size), math.prod(lengths)), lengths), dimensions, counts)


@dataclasses.dataclass(frozen=True)
class Reshard:
    shape: tuple
    source: covey.Sharding
    target: covey.Sharding
    type: str = "float32"
    kinds: tuple = ("plain", "plain")  # of the input's memory and the output's
    shifts: tuple = (0, 0)  # their distances from an aligned address, in elements
    seed: int = 0

    @classmethod
    def draw(cls, random, size, most):
        """With up to about `most` elements. Half have extents that keep rows aligned, as models' are."""
        is_round, shape = random.random() < 0.5, []
        dimensions = random.choice([0, 1, 2, 2, 2, 3, 3, 4, 8])
        left = random.choice([most // 100, most, most])
        for remaining in range(dimensions, 0, -1):
            extent = max(1, round(left ** (1 / remaining) * random.uniform(0.4, 1.6)))
            shape.append(-(-extent // 32) * 32 if is_round and remaining == dimensions else extent)
            left = max(1, left // shape[-1])
        if shape and random.random() < 0.04:
            shape[random.randrange(dimensions)] = 0
        shape = tuple(reversed(shape))
        return cls(
            shape,
            draw_sharding(random, size, shape),
            draw_sharding(random, size, shape),
            random.choice(["uint8", "bfloat16", "float32", "float64", "complex128"]),
            tuple(random.choice(["plain", "plain", "plain", "window", "mixed"]) for _ in range(2)),
            tuple(0 if is_round else random.randrange(4) for _ in range(2)),
            random.randrange(1 << 30),
        )

    @property
    def dtype(self):
        return reference.dtype_of(self.type)

    def whole(self, step=0):
        data = np.random.default_rng([self.seed, step]).bytes(math.prod(self.shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(self.shape)


class Trial:
    """Collective, if its memory is."""

    def __init__(self, me, case, comm=None):
        self.me, self.case, self.comm = me, case, comm or me.comm
        self.spaces, self.spans = [], []
        for sharding, kind, shift in zip((case.source, case.target), case.kinds, case.shifts, strict=True):
            held = index_of(sharding, case.shape, me.rank)
            start = GUARD + shift * case.dtype.itemsize
            end = start + (0 if held is None else math.prod(map(len, held))) * case.dtype.itemsize
            self.spaces.append(me.allocate(end + GUARD, kind, self.comm))
            self.spans.append(slice(start, end))
        self.x, self.out = (space[span].view(case.dtype) for space, span in zip(self.spaces, self.spans, strict=True))
        self.fill(0)

    def fill(self, step):
        whole, self.expected = self.case.whole(step), []
        for sharding, span in zip((self.case.source, self.case.target), self.spans, strict=True):
            self.expected.append(np.full(span.stop + GUARD, 0xA5, np.uint8))
            if (part := part_of(whole, sharding, self.me.rank)) is not None:
                self.expected[-1][span] = part.reshape(-1).view(np.uint8)
        self.me.write(self.spaces[0], self.expected[0])
        self.me.write(self.spaces[1], np.full_like(self.expected[1], 0xA5))

    def call(self, **options):
        case = self.case
        return self.comm.reshard(
            self.x, case.source, case.target, shape=case.shape, out=self.out, **self.me.on | options
        )

    def check(self):
        self.me.finish(self.comm)
        for role, space, expected, span in zip(
            ("input", "output"), self.spaces, self.expected, self.spans, strict=True
        ):
            wrong = np.flatnonzero(self.me.get(space) != expected) - span.start
            assert not wrong.size, (
                f"{wrong.size} bytes of rank {self.me.rank}'s {role} of {span.stop - span.start} are wrong, from "
                f"{wrong[0]} to {wrong[-1]}, by {self.comm.last_algorithm}: {self.case}"
            )
        return self

    def run(self, **options):
        self.call(**options)
        return self.check()
