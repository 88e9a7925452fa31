"""Element types: what other libraries call them, and how a number is stored as one."""

import importlib
import math
import operator
import struct
import sys
from typing import Any, NamedTuple


class Type(NamedTuple):
    name: str  # as in NumPy, ml_dtypes and PyTorch
    bytes: int
    dlpack_code: int
    kind: str  # as in the array interfaces, where "V" means that they cannot name it


# In the order of covey_type.
TYPES = (
    Type("bool", 1, 6, "b"),
    Type("int8", 1, 0, "i"),
    Type("uint8", 1, 1, "u"),
    Type("int16", 2, 0, "i"),
    Type("uint16", 2, 1, "u"),
    Type("int32", 4, 0, "i"),
    Type("uint32", 4, 1, "u"),
    Type("int64", 8, 0, "i"),
    Type("uint64", 8, 1, "u"),
    Type("float8_e4m3fn", 1, 10, "V"),
    Type("float8_e5m2", 1, 12, "V"),
    Type("float16", 2, 2, "f"),
    Type("bfloat16", 2, 4, "V"),
    Type("float32", 4, 2, "f"),
    Type("float64", 8, 2, "f"),
    Type("complex64", 8, 5, "c"),
    Type("complex128", 16, 5, "c"),
)
NONE = -1  # COVEY_TYPE_NONE
_BY_NAME = {entry.name: index for index, entry in enumerate(TYPES)} | {"float8_e4m3": 9}
_BY_KIND = {(entry.kind, entry.bytes): index for index, entry in enumerate(TYPES) if entry.kind != "V"}
_EXPONENT_BITS = {"float8_e4m3fn": 4, "float8_e5m2": 5, "float16": 5, "bfloat16": 8, "float32": 8}


def unsupported(dtype: object) -> TypeError:
    return TypeError(f"Covey has no element type {dtype}; it has {', '.join(entry.name for entry in TYPES)}")


def is_torch(dtype: object) -> bool:
    return type(dtype).__module__ == "torch"


def from_dtype(dtype: Any) -> int:
    """The covey_type of a NumPy or PyTorch dtype."""
    if not getattr(dtype, "isnative", True):
        raise TypeError(f"the bytes of {dtype} are swapped; convert with x.astype(x.dtype.newbyteorder('='))")
    name = str(dtype).removeprefix("torch.") if is_torch(dtype) else dtype.name
    index = _BY_NAME.get(name)
    if index is None or TYPES[index].name != name:  # ml_dtypes has a float8_e4m3, which is not the "fn" form
        raise unsupported(dtype)
    return index


def from_kind(kind: str, size: int) -> int | None:
    return _BY_KIND.get((kind, size))


def parse(dtype: Any) -> int:
    """The covey_type of a dtype, of its name, or of whatever NumPy makes a dtype from."""
    if isinstance(dtype, str) and dtype in _BY_NAME:
        return _BY_NAME[dtype]
    if is_torch(dtype):
        return from_dtype(dtype)
    import numpy

    return from_dtype(numpy.dtype(dtype))


def carrier(size: int) -> str:
    """The type that carries a structured element of that many bytes, or else its bytes."""
    return {2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}.get(size, "uint8")


def to_numpy(index: int) -> Any:
    import numpy

    entry = TYPES[index]
    if entry.kind != "V":
        return numpy.dtype(entry.name)
    try:
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), entry.name))
    except ImportError:
        raise TypeError(f"NumPy needs ml_dtypes for {entry.name}: pip install ml_dtypes") from None


def encode(number: Any, index: int, what: str = "scalar") -> bytes:
    """One element that holds `number`, rounded to nearest even."""
    entry = TYPES[index]
    if number.imag or entry.kind in "bc":
        raise ValueError(
            f"{what} is {number!r} and the elements are {entry.name}, but both must be integers or real floats"
        )
    if entry.kind in "iu":
        try:
            whole = int(number) if isinstance(number, float) and number.is_integer() else operator.index(number)
            return whole.to_bytes(entry.bytes, sys.byteorder, signed=entry.kind == "i")
        except (TypeError, OverflowError):
            raise ValueError(f"{what} is {number!r}, which {entry.name} cannot hold") from None
    if isinstance(number, int) and abs(number) > sys.float_info.max:
        raise ValueError(f"{what} is an int of {number.bit_length()} bits, which no float can hold")
    if entry.name == "float64":
        return struct.pack("d", float(number.real))
    return _round(float(number.real), entry).to_bytes(entry.bytes, sys.byteorder)


def _round(value: float, entry: Type) -> int:
    """The bits of the nearest narrow float. It is done here so that PyTorch's users need no ml_dtypes."""
    width = entry.bytes * 8 - 1
    fraction_bits = width - _EXPONENT_BITS[entry.name]
    lowest = 2 - (1 << _EXPONENT_BITS[entry.name] - 1)
    nan = (1 << width) - 1
    overflow = nan if entry.name == "float8_e4m3fn" else nan >> fraction_bits << fraction_bits
    if math.isnan(value):
        return nan
    sign = (math.copysign(1, value) < 0) << width
    if math.isinf(value):
        return sign | overflow
    exponent = max(math.frexp(value)[1] - 1, lowest) if value else lowest
    # The significand's leading bit, and any carry out of it, add themselves to the exponent.
    significand = round(math.ldexp(abs(value), fraction_bits - exponent))
    return sign | min(((exponent - lowest) << fraction_bits) + significand, overflow)
