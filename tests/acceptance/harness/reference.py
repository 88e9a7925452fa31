"""Seeded data, and the reductions of covey.h written in NumPy."""

import functools

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
QUIET_NANS = {
    "float8_e4m3fn": 0x7F,
    "float8_e5m2": 0x7E,
    "float16": 0x7E00,
    "bfloat16": 0x7FC0,
    "float32": 0x7FC00000,
    "float64": 0x7FF8 << 48,
}
FLOATS = list(QUIET_NANS)
PARTS = {"complex64": "float32", "complex128": "float64"}
TYPES = ["bool", *INTEGERS, *FLOATS, *PARTS]
TYPES_OF = {
    "sum": TYPES,
    **dict.fromkeys(("product", "min", "max"), ("bool", *INTEGERS, *FLOATS)),
    "avg": TYPES[1:],
    "premul_sum": INTEGERS + FLOATS,
    **dict.fromkeys(("and", "or", "xor"), ("bool", *INTEGERS)),
}
PAIRS = [(name, op) for op, names in TYPES_OF.items() for name in names]

ROWS, PERIOD = 9, 8191  # a prime, so that no misplaced chunk lands on equal data


@functools.cache
def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def bits_of(values):
    return values.view(f"u{values.itemsize}")


def special_values(name):
    dtype = dtype_of(name)
    if name in INTEGERS:
        limits = np.iinfo(dtype)
        return np.array([0, 1, 2, limits.max, limits.max - 1, limits.min, limits.min + 1, limits.min and -1], dtype)
    limits = ml_dtypes.finfo(dtype)
    sizes = [0, 1, limits.max, limits.tiny, limits.smallest_subnormal, limits.eps, np.inf, np.nan]
    return np.array([sign * float(size) for size in sizes for sign in (1, -1)]).astype(dtype)


@functools.cache
def table_of(name):
    """A row for each rank. A column has one flavour, so that NaNs do not drown the sums whose order matters."""
    if name in PARTS:
        parts = table_of(PARTS[name])
        return np.stack([parts, np.roll(parts, 1, 1)], 2).view(name)[:, :, 0]
    random, dtype, shape = np.random.default_rng(TYPES.index(name)), dtype_of(name), (ROWS, PERIOD)
    if name == "bool":
        truth = random.random(shape) < random.choice([0.1, 0.5, 0.9], PERIOD)
        return (truth * random.choice([1, 1, 2, 128, 255], shape)).astype(np.uint8).view(bool)
    specials = special_values(name)
    noise = random.integers(0, 256, (ROWS, PERIOD * dtype.itemsize), np.uint8).view(dtype)
    if name in INTEGERS:
        ordinary, least = random.integers(-9, 10, shape).astype(dtype), noise | dtype.type(1)
    else:
        ordinary = (random.normal(size=shape) * 2.0 ** random.integers(-3, 4, shape)).astype(dtype)
        least = (random.integers(-3, 4, shape) * float(specials[8])).astype(dtype)
        least[random.random(shape) < 0.3] = -0.0
    flavours = [bits_of(each) for each in (ordinary, noise, specials[random.integers(0, len(specials), shape)], least)]
    return np.choose(random.choice(4, PERIOD, p=[0.55, 0.15, 0.15, 0.15]), flavours).view(dtype)


def data(name, seed, rank, count, start=0):
    """Elements `start` to `start + count` of that rank's input."""
    row, first = table_of(name)[(rank + seed) % ROWS], (seed * 613 + start) % PERIOD
    if first + count <= PERIOD:
        return row[first : first + count].copy()
    return np.tile(row, (first + count) // PERIOD + 1)[first : first + count]


def scalar(name, seed, rank):
    value = (3, 1, 7, 2, 5)[(seed + rank) % 5] * (-1 if (seed + rank) % 3 == 0 else 1)
    return np.array([value if name in INTEGERS else value / 3]).astype(dtype_of(name))


def extreme(op, left, right):
    """NaN wins, as it does in NumPy, but NumPy leaves the order of the two zeros open."""
    result = (np.minimum if op == "min" else np.maximum)(left, right)
    if left.dtype.kind != "f":
        return result
    return np.where(left == right, np.where(np.signbit(left) == (op == "min"), left, right), result)


def fold(op, inputs):
    if op in ("min", "max"):
        return functools.reduce(functools.partial(extreme, op), inputs)
    known = {"product": np.multiply, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    return functools.reduce(known.get(op, np.add), inputs)


def by_host(hosts):
    """The ranks of each host. Hosts are in the order of their lowest ranks."""
    return [[rank for rank, each in enumerate(hosts) if each == host] for host in dict.fromkeys(hosts)]


def pairwise(combine, parts):
    """The tree between hosts: neighbours are combined, and an odd one goes up as it is."""
    while len(parts) > 1:
        parts = [combine(parts[at : at + 2]) if parts[at + 1 :] else parts[at] for at in range(0, len(parts), 2)]
    return parts[0]


def reduce(op, inputs, scalars=None, hosts=None):
    """`hosts` gives each rank's host, if there are several."""
    if hosts is None or inputs[0].dtype.kind in "biu":  # no order shows in those
        return reduce_in_order(op, inputs, scalars, len(inputs))
    within, between = "sum" if op == "avg" else op, "sum" if op in ("avg", "premul_sum") else op
    parts = [
        reduce(within, [inputs[rank] for rank in ranks], scalars and [scalars[rank] for rank in ranks])
        for ranks in by_host(hosts)
    ]
    result = pairwise(functools.partial(reduce, between), parts)
    return reduce_in_order("avg", [result], None, len(inputs)) if op == "avg" else result


@np.errstate(all="ignore")
def reduce_in_order(op, inputs, scalars, ranks):
    dtype = inputs[0].dtype
    name = dtype.type.__name__ if dtype.type.__name__ in FLOATS else dtype.name
    if name in PARTS:
        return reduce_in_order(op, [each.view(PARTS[name]) for each in inputs], None, ranks).view(dtype)
    if name == "bool":
        return fold(op, [bits_of(each) != 0 for each in inputs])
    wide = np.dtype(f"{dtype.kind}8" if name in INTEGERS else "f8" if name == "float64" else "f4")
    terms = [each.astype(wide) for each in inputs]
    if op == "premul_sum":
        terms = [term * factor.astype(wide) for term, factor in zip(terms, scalars, strict=True)]
    result = fold(op, terms)
    if op == "avg":
        divisor = wide.type(ranks)
        result = (result - np.fmod(result, divisor)) // divisor if name in INTEGERS else result / divisor
    result = result.astype(dtype)
    if name in FLOATS:
        bits_of(result)[np.isnan(result.astype(wide))] = QUIET_NANS[name]
    return result


def assert_same_bits(found, expected, context=""):
    assert found.nbytes == expected.nbytes, f"{context}: {found.nbytes} bytes, not {expected.nbytes}"
    wrong = np.flatnonzero(found.view(np.uint8) != expected.view(np.uint8))
    if wrong.size:
        at = wrong[0] // expected.itemsize
        raise AssertionError(
            f"{context}: {wrong.size} bytes differ; element {at} of {expected.size} is {found[at]}, not {expected[at]}"
        )
