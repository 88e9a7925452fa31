"""A seeded call on a list of arrays, and its result in NumPy. All arrays lie in one buffer, which is checked whole."""

import numpy as np

from harness import reference
from harness.reference import bits_of, dtype_of

HALVES = ["bfloat16", "float16"]
COUNTS = [0, 1, 3, 8, 511, 512, 1024, 1025, 2048, 3001, 4096]  # around a tile, in each type
FILLER = 0xA5


@np.errstate(all="ignore")
def converted(values, name):
    if values.dtype == dtype_of(name):
        return values
    result = values.astype(dtype_of(name))
    if values.dtype != dtype_of("bfloat16"):  # which keeps its bits
        bits_of(result)[np.isnan(result.astype(np.float32))] = reference.QUIET_NANS[name]
    return result


def padded(values, count):
    return np.concatenate([values, np.zeros(count - values.size, values.dtype)])


def sources_of(name):
    return [name, *(HALVES if name == "float32" else ["float32"] if name in HALVES else [])]


class ListTrial:
    """`op` is None for an all-gather. `source` is the type of all inputs; by default each rank draws its own."""

    def __init__(self, me, seed, op=None, type=None, source=None, length=6, large=0, kind="plain", comm=None):
        self.me, self.comm, self.op, self.seed = me, comm or me.comm, op, seed
        self.context = f"seed {seed}, op {op}, {source} to {type}, rank {me.rank} of {me.size}"
        random = np.random.default_rng([seed, me.size])
        self.image = bytearray()
        self.entries = []
        for index in range(length):
            count = large if large and index in (1, length - 1) else int(random.choice(COUNTS))
            name = type or str(random.choice(["float32", *HALVES] * 6 + reference.TYPES))
            sources = [source or str(random.choice(sources_of(name))) for _ in range(me.size)]
            whole = count * me.size - (int(random.integers(me.size)) if count else 0)
            is_padded, is_aligned = random.random(2) < [0.5, 0.6]
            self.add(index, count, whole, sources, name, is_padded, is_aligned)
        self.before = np.frombuffer(bytes(self.image) + bytes([FILLER] * 16), np.uint8)
        self.buffer = me.put(self.before, kind, self.comm)
        self.after = self.before.copy()
        self.xs, self.outs = [], []
        for (start, given), (at, expected) in self.entries:
            self.after[at : at + expected.nbytes] = expected.view(np.uint8)
            self.xs.append(self.buffer[start : start + given.nbytes].view(given.dtype))
            self.outs.append(self.buffer[at : at + expected.nbytes].view(expected.dtype))

    def place(self, values, is_aligned, content):
        self.image += bytes([FILLER] * (16 + -len(self.image) % 16 + (0 if is_aligned else values.itemsize)))
        self.image += content
        return len(self.image) - values.nbytes, values

    def add(self, index, count, whole, sources, name, is_padded, is_aligned):
        me, seed = self.me, self.seed + index
        pieces = [count if is_padded else max(0, min(count, whole - rank * count)) for rank in range(me.size)]
        lengths = [whole] * me.size if self.op else pieces
        inputs = [reference.data(sources[rank], seed, rank, lengths[rank]) for rank in range(me.size)]
        terms = [padded(converted(each, name), count * (me.size if self.op else 1)) for each in inputs]
        if self.op:
            scalars = [reference.scalar(name, self.seed, rank) for rank in range(me.size)]
            self.scalar = scalars[me.rank].astype(np.float64 if name in reference.FLOATS else name).item()
            terms = [each[me.rank * count :][:count] for each in terms]
            expected = reference.reduce(self.op, terms, scalars, me.hosts)[: pieces[me.rank]]
        else:
            expected = np.concatenate(terms)[:whole]
        given = inputs[me.rank]
        self.entries.append(
            (
                self.place(given, is_aligned, given.tobytes()),
                self.place(expected, is_aligned or index % 2, bytes([FILLER]) * expected.nbytes),
            )
        )

    def call(self, **options):
        options = self.me.on | options
        if not self.op:
            return self.comm.all_gather_list(self.xs, out=self.outs, **options)
        scalar = self.scalar if self.op == "premul_sum" else None
        return self.comm.reduce_scatter_list(self.xs, self.op, out=self.outs, scalar=scalar, **options)

    def reset(self):
        self.me.write(self.buffer, self.before)

    def check(self):
        self.me.finish(self.comm)
        found = self.me.get(self.buffer)
        for index, ((start, given), (at, expected)) in enumerate(self.entries):
            context = f"{self.context}, entry {index}: {given.size} {given.dtype} at {start}, {expected.dtype} at {at}"
            reference.assert_same_bits(found[at : at + expected.nbytes].view(expected.dtype), expected, context)
        reference.assert_same_bits(found, self.after, f"{self.context}, outside the outputs")
        return self

    def run(self, **options):
        self.call(**options)
        return self.check()

    def is_all_nan(self):
        return all(np.isnan(self.me.get(out).astype(np.float32)).all() for out in self.outs)
