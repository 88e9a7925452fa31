"""Dispatch, combine and the all-to-all with counts in memory, as covey_models.h defines them, written in NumPy."""

import ctypes
import math

import numpy as np

from harness import cuda
from harness.reference import assert_same_bits, data, dtype_of, reduce_in_order

GUARD = 32  # bytes on either side of an array
FILL = 0x3C  # a byte that is no NaN in any type


class Matrix(cuda.Array):
    """GPU memory with any number of axes."""

    def __init__(self, flat, shape):
        super().__init__(flat.address, flat.size, flat.dtype, flat.device)
        self.shape, self.extents = shape, (ctypes.c_int64 * len(shape))(*shape)

    @property
    def __cuda_array_interface__(self):
        return super().__cuda_array_interface__ | {"shape": self.shape}

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        self.tensor.dimensions, self.tensor.shape = len(self.shape), ctypes.addressof(self.extents)
        return capsule


class Arena:
    """Cuts arrays from one allocation, with guards between them, and checks every byte of it."""

    def __init__(self, me, size, kind="plain"):
        self.me, self.memory = me, me.allocate(size, kind)
        self.clear()

    def clear(self):
        self.expected, self.places = np.empty(0, np.uint8), {}

    def add(self, name, shape, dtype, values=None, skew=0):
        """`skew` elements past a multiple of 16 bytes."""
        dtype = np.dtype(dtype)
        start = (self.expected.size + GUARD + 15) // 16 * 16 + skew * dtype.itemsize
        end = start + math.prod(shape) * dtype.itemsize
        self.expected = np.concatenate([self.expected, np.full(end + GUARD - self.expected.size, FILL, np.uint8)])
        self.places[name] = slice(start, end), dtype
        assert self.expected.size <= len(self.memory), f"the arena needs {self.expected.size} bytes"
        if values is not None:
            self.expect(name, values)
        flat = self.memory[start:end].view(dtype)
        return flat.reshape(shape) if isinstance(flat, np.ndarray) else Matrix(flat, shape)

    def put(self, name, values, skew=0):
        return self.add(name, values.shape, values.dtype, values, skew)

    def expect(self, name, values):
        """Of the array's first elements."""
        place, dtype = self.places[name]
        self.expected[place].view(dtype)[: values.size] = values.ravel()

    def upload(self):
        self.me.write(self.memory[: self.expected.size], self.expected)

    def check(self, context=""):
        found = self.me.get(self.memory[: self.expected.size])
        for name, (place, dtype) in self.places.items():
            assert_same_bits(found[place].view(dtype), self.expected[place].view(dtype), f"{name} of {context}")
        assert_same_bits(found, self.expected, f"the guards of {context}")


def rows_of(name, seed, rank, rows, width):
    return data(name, seed, rank, rows * width).reshape(rows, width)


def all_to_all(inputs, counts, rank):
    starts = np.cumsum(counts, 1) - counts
    return np.concatenate([x[starts[peer, rank] :][: counts[peer, rank]] for peer, x in enumerate(inputs)])


def route(experts, expert_count, max_tokens, rank):
    """That rank's rows and counts, from all ranks' experts."""
    size, local = len(experts), expert_count // len(experts)
    chosen = np.full((size, max_tokens, experts[0].shape[1]), -1, np.int64)
    for source, each in enumerate(experts):
        chosen[source, : len(each)] = each
    chosen = chosen.ravel() - rank * local
    mine = np.flatnonzero((chosen >= 0) & (chosen < local))
    rows = np.full(chosen.size, -1, np.int32)
    rows[mine[np.argsort(chosen[mine], kind="stable")]] = np.arange(mine.size)
    return rows.reshape(size, max_tokens, experts[0].shape[1]), np.bincount(chosen[mine], minlength=local)


def dispatch(inputs, rows):
    received = np.empty((np.count_nonzero(rows >= 0), inputs[0].shape[1]), inputs[0].dtype)
    for source, x in enumerate(inputs):
        tokens, slots = np.nonzero(rows[source] >= 0)
        received[rows[source, tokens, slots]] = x[tokens]
    return received


@np.errstate(all="ignore")
def combine(inputs, scales, rows, weights, rank, name):
    """That rank's tokens, from its own weights and all ranks' inputs, scales and rows."""
    hidden = inputs[0].shape[1]
    result = np.zeros((len(weights), hidden), dtype_of(name))
    values = [x.astype(np.float32) for x in inputs]
    if scales is not None:
        values = [x * np.repeat(each, hidden // each.shape[1], 1) for x, each in zip(values, scales, strict=True)]
    for token, factors in enumerate(weights):
        partials = []
        for x, places in zip(values, rows, strict=True):
            terms = [x[row] * factor for row, factor in zip(places[rank, token], factors, strict=True) if row >= 0]
            partials += [sum(terms[1:], terms[0]).astype(result.dtype)] if terms else []
        if partials:
            result[token] = reduce_in_order("sum", partials, None, len(inputs))
    return result
