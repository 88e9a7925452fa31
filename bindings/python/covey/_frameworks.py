"""The slow half of reading arrays, and new arrays of the same kind. It imports no framework that is not yet loaded."""

import enum
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from covey import _streams, _types

HOST = -2  # COVEY_DEVICE_HOST
UNKNOWN_GPU = -1  # COVEY_DEVICE_AUTO

# The address, covey_type, shape, whether it is contiguous, device, whether it is read-only, and its stream.
Description = tuple[int, int, tuple[int, ...], bool, int, bool, int | None]

_DLPACK_GPUS = (2, 13)
_BUFFER_KINDS = {"?": "b", "Zf": "c", "Zd": "c", "F": "c", "D": "c"} | {
    letter: kind for kind, letters in (("i", "bhilqn"), ("u", "BHILQNc"), ("f", "efd")) for letter in letters
}


class Kind(enum.IntEnum):
    NUMPY = 0
    TORCH = 1
    CUPY = 2
    OTHER = 3
    SCALAR = 4


def _derives(cls: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(cls, base)


def classify(cls: type) -> Kind:
    if _derives(cls, "numpy.ma", "MaskedArray"):
        raise TypeError("Covey would ignore a masked array's mask; pass x.filled(value) or x.data")
    if _derives(cls, "numpy", "ndarray"):
        # The extension knows the layout of arrays up to NumPy 2.
        return Kind.NUMPY if int(sys.modules["numpy"].__version__.split(".")[0]) <= 2 else Kind.OTHER
    if _derives(cls, "torch", "Tensor"):
        if cls.__torch_dispatch__ is not sys.modules["torch"]._C._disabled_torch_dispatch_impl:  # type: ignore[attr-defined]
            raise TypeError(f"a {cls.__name__} gives its memory a meaning of its own; pass the plain tensor inside it")
        return Kind.TORCH
    if _derives(cls, "cupy", "ndarray"):
        return Kind.CUPY
    if issubclass(cls, (int, float, complex)) or _derives(cls, "numpy", "generic"):
        return Kind.SCALAR
    return Kind.OTHER


def wrap_scalar(value: Any, op: object, rank: int = 0, size: int = 1) -> tuple[Any, Callable[[Any], Any]]:
    """An array that holds the number, and the function that takes it out again."""
    import numpy

    if isinstance(value, numpy.generic):
        return numpy.array(value), operator.itemgetter(())
    # As in Python itself, true counts as one and the mean of integers is a float.
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(
            f"an int of {value.bit_length()} bits does not fit in int64; pass a float, or use all_gather_object"
        )
    if isinstance(value, complex):
        dtype = "complex128"
    elif isinstance(value, float) or op in ("avg", "premul_sum"):
        dtype = "float64"
    elif isinstance(value, bool) and op != "sum":
        dtype = "bool"
    elif op in ("sum", "product"):
        # Python's integers never wrap, so each rank's travels in a slot of its own, and Python combines them.
        combine: Callable[[list[int]], int] = sum if op == "sum" else math.prod
        slots = numpy.full(size, combine([]), "int64")
        slots[rank] = value
        return slots, lambda result: combine(result.tolist())
    else:
        dtype = "int64"
    return numpy.array(value, dtype), operator.methodcaller("item")


def is_passed_by_value(cls: type) -> bool:
    """Whether a kernel gets an instance's bytes, and not their address."""
    return issubclass(cls, bytes) or any(
        _derives(cls, "ctypes", name) for name in ("Structure", "Union", "_SimpleCData")
    )


def describe_value(value: Any) -> tuple[int, bytes]:
    """The covey_type, or NONE, and the bytes of a NumPy scalar or of what is passed by value."""
    if not hasattr(value, "dtype"):
        return _types.NONE, bytes(value)
    if value.dtype.names and not value.dtype.hasobject:
        return _types.NONE, value.tobytes()
    return _types.from_dtype(value.dtype), value.tobytes()


def _is_contiguous(shape: Sequence[int], strides: Sequence[int] | None, stride: int) -> bool:
    if strides is None or 0 in shape:
        return True
    for extent, actual in zip(reversed(shape), reversed(strides), strict=True):
        if extent != 1 and actual != stride:
            return False
        stride *= extent
    return True


def check_torch(x: Any, what: str) -> None:
    """Refuses a tensor whose memory does not hold all that it means."""
    if x.is_conj() or x.is_neg():
        raise ValueError(f"{what} is a lazily conjugated or negated tensor; pass {what}.resolve_conj().resolve_neg()")
    if x.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(f"{what} requires grad, and autograd does not see this call; use detach() or torch.no_grad()")


def describe_torch(x: Any, what: str) -> Description:
    if x.layout != sys.modules["torch"].strided or x.is_nested or x.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{what} must be a dense tensor in host or CUDA memory")
    device = x.device.index if x.is_cuda else HOST
    return x.data_ptr(), _types.from_dtype(x.dtype), tuple(x.shape), x.is_contiguous(), device, False, None


def describe_buffer(view: memoryview, address: int) -> Description:
    letters = view.format.lstrip("@=<" if sys.byteorder == "little" else "@=>!")
    index = _types.from_kind(_BUFFER_KINDS.get(letters, ""), view.itemsize)
    if index is None:
        raise _types.unsupported(f"of buffer format {view.format!r}")
    return address, index, view.shape or (), view.c_contiguous, HOST, view.readonly, None


def describe_cuda(x: Any, what: str) -> Description | None:
    """Reads __cuda_array_interface__. None means that DLPack should be tried instead."""
    if hasattr(type(x), "_covey_description"):
        description: Description = x._covey_description()
        return description
    interface = getattr(x, "__cuda_array_interface__", None)
    if interface is None:
        return None
    name = interface["typestr"]
    native = name[0] != (">" if sys.byteorder == "little" else "<")
    index = _types.from_kind(name[1], int(name[2:])) if native and name[2:].isdigit() else None
    if index is None:
        if hasattr(x, "__dlpack__"):
            return None
        raise _types.unsupported(repr(name))
    if interface.get("mask") is not None:
        raise TypeError(f"Covey would ignore the mask of {what}")
    shape = tuple(interface["shape"])
    address, read_only = interface["data"]
    contiguous = _is_contiguous(shape, interface.get("strides"), _types.TYPES[index].bytes)
    return address or 0, index, shape, contiguous, UNKNOWN_GPU, bool(read_only), interface.get("stream")


def export_dlpack(x: Any, stream: int) -> tuple[object, bool]:
    """A capsule whose data is ready on `stream`, and whether it is read-only although the capsule does not say so."""
    ordering = {"stream": stream or _streams.LEGACY} if x.__dlpack_device__()[0] in _DLPACK_GPUS else {}
    immutable = type(x).__module__.startswith("jax")
    try:
        return x.__dlpack__(max_version=(1, 1), copy=False, **ordering), immutable
    except TypeError:  # a producer from before DLPack 1
        return x.__dlpack__(**ordering), immutable


def empty_like(
    x: Any, kind: int, shape: tuple[int, ...], index: int, device: int, address: int, stream: int | None, retyped: bool
) -> Any:
    """A new array for a call's result, of x's dtype unless it is `retyped`.

    A caching allocator is told the stream, if it is not the current one.
    """
    if kind == Kind.TORCH:
        dtype = getattr(sys.modules["torch"], _types.TYPES[index].name) if retyped else None
        if device == HOST:
            return x.new_empty(shape, dtype=dtype)
        with _streams.torch_using(stream, device):
            return x.new_empty(shape, dtype=dtype)
    if kind == Kind.CUPY:
        with x.device, _streams.cupy_using(stream, device):
            return sys.modules["cupy"].empty(shape, _types.to_numpy(index) if retyped else x.dtype)
    if kind == Kind.NUMPY:
        return sys.modules["numpy"].empty(shape, _types.to_numpy(index) if retyped else x.dtype)
    if device == HOST:
        import numpy

        return numpy.empty(shape, _types.to_numpy(index))
    from covey import _array, _driver

    return _array.new_result(shape, index, _driver.device_of(address) if device == UNKNOWN_GPU else device, stream or 0)
