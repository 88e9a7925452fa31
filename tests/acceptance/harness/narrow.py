"""Narrow transport as docs/narrow-transport.md defines it, in NumPy, and the error bound that it gives."""

import itertools

import numpy as np

from harness.reference import QUIET_NANS, bits_of, dtype_of

BLOCK = 128
LEAST_PEAK = np.float32(2.0**-119)
# Packing changes a value by at most a times its own magnitude, plus b times the largest in its block.
PACKING_ERRORS = {"bfloat16": (2.0**-8, 0.0), "float8": (2.0**-4, 2.0**-17), "int8": (0.0, 1 / 253)}
FORMATS = list(itertools.product(("float32", "bfloat16"), PACKING_ERRORS))


def peaks_of(values):
    """For each element, the largest magnitude in its block."""
    if not values.size:
        return values
    return np.repeat(np.maximum.reduceat(np.abs(values), range(0, values.size, BLOCK)), BLOCK)[: values.size]


def carried(values, wire):
    """What arrives of float32 values."""
    if wire == "bfloat16":
        return values.astype(dtype_of("bfloat16")).astype(np.float32)
    peaks = np.maximum(peaks_of(values), LEAST_PEAK)
    if wire == "int8":
        arrived = (np.rint(values * (np.float32(127) / peaks)) + np.float32(0)) * (peaks / np.float32(127))
    else:
        scales = np.ldexp(np.float32(1), np.frexp(peaks)[1] - 8)
        arrived = (values / scales).astype(dtype_of("float8_e4m3fn")).astype(np.float32) * scales
    return np.where(np.isfinite(peaks), arrived, np.float32(np.nan))


def pieces_of(count, size, counts=None):
    """Each rank's slice of an all-reduce, or with `counts` of a reduce-scatter."""
    share = -(-count // (size * BLOCK)) * BLOCK
    ends = [min(rank * share, count) for rank in range(size + 1)] if counts is None else np.cumsum([0, *counts])
    return [slice(start, end) for start, end in itertools.pairwise(ends)]


def sum_at(rank, terms, wire):
    """`terms` are by sender."""
    arrived = [terms[sender] if sender == rank else carried(terms[sender], wire) for sender in sorted(terms)]
    return sum(arrived[1:], arrived[0])


def sum_of_piece(terms, owner, wire, hosts):
    members = [[rank for rank, host in enumerate(hosts) if host == each] for each in dict.fromkeys(hosts)]
    position = list(itertools.chain(*members)).index(owner)
    delivered = {}
    for ranks in members:
        own = {rank: terms[rank] for rank in ranks}
        deputy = ranks[position % len(ranks)]
        delivered |= own if owner in ranks else {deputy: sum_at(deputy, own, wire)}
    return sum_at(owner, delivered, wire)


def reduce(inputs, wire, op="sum", hosts=None, counts=None):
    """The result of an all-reduce, or with `counts` of a reduce-scatter, with its pieces back to back."""
    size, dtype = len(inputs), inputs[0].dtype
    result = np.empty(inputs[0].size, dtype)
    with np.errstate(all="ignore"):
        for owner, piece in enumerate(pieces_of(result.size, size, counts)):
            total = sum_of_piece([each[piece].astype(np.float32) for each in inputs], owner, wire, hosts or [0] * size)
            total = total / np.float32(size) if op == "avg" else total
            result[piece] = carried(total, wire) if counts is None and size > 1 else total
        bits_of(result)[np.isnan(result.astype(np.float32))] = QUIET_NANS[dtype.name]
    return result


def packings(hosts, gathers):
    """How often a value is packed on its way, at most."""
    return 1 + gathers + bool(hosts and len(set(hosts)) < len(hosts))


def bound(inputs, wire, op="sum", hosts=None, counts=None):
    """How far each element may lie from the exact result."""
    size, magnitudes = len(inputs), [np.abs(each.astype(np.float64)) for each in inputs]
    pieces = pieces_of(inputs[0].size, size, counts)
    own = sum(magnitudes)
    peaks = sum(np.concatenate([peaks_of(each[piece]) for piece in pieces]) for each in magnitudes)
    (a, b), k = PACKING_ERRORS[wire], packings(hosts, counts is None)
    rounding = (1 + 2.0**-24) ** size * (1 if inputs[0].dtype == np.float32 else 1 + 2.0**-8)
    error = rounding * ((1 + a) ** k * own + ((1 + a + b) ** k - (1 + a) ** k) * peaks) - own
    return error / (size if op == "avg" else 1) + size * 2.0**-125
