"""All-reduce, residual and RMSNorm in NumPy, and a rank's seeded trial of the call."""

import ctypes
import dataclasses

import ml_dtypes
import numpy as np

from harness import cuda, reference

TYPES = ("bfloat16", "float16", "float32")
GUARD = 64  # bytes on each side of a buffer


def rounded(values, dtype):
    result = values.astype(dtype)
    reference.bits_of(result)[np.isnan(values)] = reference.QUIET_NANS[np.dtype(dtype).type.__name__]
    return result


def pairwise_sum(terms):
    while terms.shape[1] > 1:
        terms = np.pad(terms, ((0, 0), (0, terms.shape[1] % 2)))
        terms = terms[:, ::2] + terms[:, 1::2]
    return terms


@np.errstate(all="ignore")
def add_and_norm(total, residual, weight, eps, float8=None, scale=None):
    """The new residual, the output, and the scales, which are computed if `scale` is "token"."""
    residual = reference.reduce("sum", [residual, total])
    wide, one = residual.astype(np.float32), np.float32(1)
    inverse = one / np.sqrt(pairwise_sum(wide * wide) / np.float32(wide.shape[1]) + np.float32(eps))
    products = wide * weight.astype(np.float32)
    if float8 is None:
        return residual, rounded(products * inverse, residual.dtype), None
    largest = np.float32(ml_dtypes.finfo(float8).max)
    scales = np.float32(1 if scale in (None, "token") else scale)
    if scale == "token":
        peaks = np.abs(products).max(1, keepdims=True) * inverse
        scales = rounded(np.maximum(peaks / largest, np.finfo(np.float32).tiny), np.float32)
    return residual, rounded(np.clip(products * inverse * (one / scales), -largest, largest), float8), scales


class Matrix:
    """One of the harness's GPU arrays, with two axes."""

    def __init__(self, flat, shape):
        self.flat, self.extents = flat, (ctypes.c_int64 * 2)(*shape)
        code = cuda.DLPACK_CODES.get(flat.dtype.type.__name__, 2)
        self.tensor = cuda.Tensor(flat.address, 2, flat.device, 2, code, 8 * flat.dtype.itemsize, 1)
        self.tensor.shape = ctypes.addressof(self.extents)

    def __dlpack_device__(self):
        return 2, self.flat.device

    def __dlpack__(self, **_):
        return cuda.new_capsule(ctypes.addressof(self.tensor), cuda.CAPSULE_NAME, None)


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: int
    hidden: int
    type: str = "bfloat16"
    output: str = ""  # its type, or nothing for a call in place
    scale: object = None  # a number, or "token"
    kind: str = "plain"  # of the input's memory
    shift: int = 0  # elements by which every other rank's buffers are misaligned
    wild: bool = False  # whether some rows hold infinities, NaNs, subnormals, or only zeroes
    eps: float = 1e-5
    seed: int = 0
    max_blocks: int = 0  # each rank adds its own

    def rows(self, *key):
        """The same for any count of tokens."""
        random = np.random.default_rng([self.seed, *key])
        values = random.standard_normal((self.tokens, self.hidden), np.float32)
        values *= 2.0 ** (np.arange(self.hidden) % 7 - 3 + np.arange(self.tokens)[:, None] % 3)
        values = values.astype(reference.dtype_of(self.type))
        if self.wild:
            values[1::5] = reference.data(self.type, self.seed, sum(key), values[1::5].size).reshape(-1, self.hidden)
            values[2::5] = -0.0
            values[3::5, -1] = ml_dtypes.finfo(values.dtype).max
            reference.bits_of(values)[4::5] &= 0x83
        return values

    def weight(self, rank):
        values = np.random.default_rng([self.seed, 2, rank]).normal(1, 1, self.hidden)
        return values.astype(reference.dtype_of(self.type))


class Buffer:
    """An array between guard bytes."""

    def __init__(self, me, values, shift=0, kind="plain", comm=None):
        self.me, self.shape, self.dtype = me, values.shape, values.dtype
        self.start = GUARD + shift * values.itemsize
        self.stop = self.start + values.nbytes
        self.whole = me.allocate(values.nbytes + 3 * GUARD, kind, comm)
        self.set(values)
        self.array = self.whole[self.start : self.stop].view(values.dtype)
        if values.ndim == 2:
            self.array = self.array.reshape(self.shape) if me.device is None else Matrix(self.array, self.shape)

    def set(self, values):
        image = np.full(len(self.whole), 0xA5, np.uint8)
        image[self.start : self.stop] = values.reshape(-1).view(np.uint8)
        self.me.write(self.whole, image)

    def get(self):
        image = self.me.get(self.whole)
        assert (image[: self.start] == 0xA5).all() and (image[self.stop :] == 0xA5).all(), "a guard byte has changed"
        return image[self.start : self.stop].copy().view(self.dtype).reshape(self.shape)


class Trial:
    """Each rank has a residual and a weight of its own."""

    def __init__(self, me, case, comm=None):
        self.me, self.case, self.comm = me, case, comm or me.comm
        rank, size = self.comm.rank, self.comm.size
        shift = case.shift * (rank % 2 == 0)
        inputs = [case.rows(0, each) for each in range(size)]
        self.given, self.before, self.weights = inputs[rank], case.rows(1, rank), case.weight(rank)
        self.total = reference.reduce("sum", inputs, hosts=me.hosts)
        self.x = self.out = Buffer(me, self.given, shift, case.kind, self.comm)
        self.residual, self.weight = Buffer(me, self.before, shift), Buffer(me, self.weights, shift)
        self.options = {"eps": case.eps} | ({"max_blocks": case.max_blocks + rank} if case.max_blocks else {})
        self.float8 = reference.dtype_of(case.output) if "float8" in case.output else None
        if case.output:
            self.out = Buffer(me, np.zeros(self.given.shape, reference.dtype_of(case.output)), shift)
            self.options["out"] = self.out.array
        if case.scale == "token":
            self.scales = Buffer(me, np.zeros(case.tokens, np.float32), shift)
            self.options["token_scales"] = self.scales.array
        elif case.scale is not None:
            self.scales = Buffer(me, np.array([case.scale], np.float32), shift)
            self.options["scale"] = self.scales.array

    def call(self, **options):
        arrays = self.x.array, self.residual.array, self.weight.array
        return self.comm.all_reduce_rms_norm(*arrays, **self.options | self.me.on | options)

    def check(self):
        """Then readies the next call, which adds to the new residual."""
        self.me.finish(self.comm)
        case = self.case
        residual, output, scales = add_and_norm(
            self.total, self.before, self.weights, case.eps, self.float8, case.scale
        )
        pairs = {"residual": (self.residual, residual), "weight": (self.weight, self.weights)}
        if case.scale == "token":
            pairs["token_scales"] = self.scales, scales
        if case.output:
            pairs["x"] = self.x, self.given
        for name, (buffer, expected) in (pairs | {"output": (self.out, output)}).items():
            context = f"{name} on rank {self.comm.rank} of {self.comm.size}, by {self.comm.last_algorithm}, in {case}"
            reference.assert_same_bits(buffer.get().reshape(-1), expected.reshape(-1), context)
        self.before, self.result = residual, output
        self.x.set(self.given)
        return self

    def run(self):
        self.call()
        return self.check()

    def is_marked(self):
        buffers = [self.out, self.residual] + ([self.scales] if self.case.scale == "token" else [])
        return all(np.isnan(each.get().astype(np.float32)).all() for each in buffers)


def draw(random, types, most_elements):
    hidden = int(random.choice([1, 7, 8, 250, 264, 512, 1000, 1536, 2048, 4096, 4096, 5120, 8192, 8200, 20001, 32768]))
    name = str(random.choice(types))
    output = str(random.choice(["", "", name, "float8_e4m3fn", "float8_e5m2"]))
    return Case(
        tokens=int(min(2 ** random.uniform(0, 8), max(1, most_elements // hidden))),
        hidden=hidden,
        type=name,
        output=output,
        scale=[None, 0.004, 3.0, "token", "token"][random.integers(5)] if "float8" in output else None,
        kind=str(random.choice(["plain", "window", "window", "mixed"])),
        shift=int(random.choice([0, 0, 0, 1, 2])),
        wild=bool(random.integers(2)),
        eps=float(random.choice([1e-5, 1e-5, 0, 0.5])),
        seed=int(random.integers(1000)),
        max_blocks=int(random.choice([0, 0, 1, 2])),
    )
