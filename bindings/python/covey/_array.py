"""Arrays over memory that Covey owns or has mapped. Each keeps that memory alive."""

import math
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from covey import _core, _devices, _streams, _types
from covey._frameworks import HOST, UNKNOWN_GPU, Description, Kind

Shape = int | Sequence[int]


class Stream:
    """A CUDA stream, for programs with no framework. It does not wait for the default stream.

    Ranks that are threads need one each for kernels that wait for each other.
    """

    __module__ = "covey"

    def __init__(self, device: _devices.Device = None) -> None:
        ordinal = _devices.parse_gpu(device)
        current = _devices.current()  # it also starts the driver
        self.device = current if ordinal == UNKNOWN_GPU else ordinal
        self.handle = _core.create_stream(self.device)
        weakref.finalize(self, _core.free_stream, self.device, self.handle).atexit = False

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<covey.Stream {self.handle:#x} on GPU {self.device}>"

    def __reduce__(self) -> Any:
        raise TypeError("a stream belongs to its process, and cannot be pickled or copied")

    def synchronize(self) -> None:
        """Waits for its work. Communicator.check then tells whether that failed."""
        _core.synchronize_stream(self.device, self.handle)


class GpuArray:
    """A contiguous array in GPU memory. torch.from_dlpack and cupy.from_dlpack take it without a copy."""

    __module__ = "covey"

    def __init__(
        self, owner: object, address: int, shape: tuple[int, ...], index: int, device: int, stream: int | None = None
    ) -> None:
        self._owner = owner
        self._address = address
        self._shape = shape
        self._type = index
        self._device = device
        self._stream = stream  # of the call whose result this is
        self._stream_owner: object = None  # keeps that handle valid

    @property
    def address(self) -> int:
        return self._address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> Any:
        return _types.to_numpy(self._type)

    @property
    def device(self) -> int:
        return self._device

    @property
    def nbytes(self) -> int:
        return byte_size(self._shape, self._type)

    def __repr__(self) -> str:
        return f"covey.GpuArray(shape={self._shape}, dtype={_types.TYPES[self._type].name}, device={self._device})"

    def __reduce__(self) -> Any:
        raise TypeError("a GpuArray cannot be pickled; use to_numpy()")

    def __array__(self, *_: object, **__: object) -> Any:
        raise TypeError("a GpuArray is in GPU memory; to_numpy() gives a copy on the host")

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a GpuArray with no axis has no length")
        return self._shape[0]

    def __getitem__(self, rows: slice) -> "GpuArray":
        """A view of consecutive rows."""
        if not isinstance(rows, slice) or rows.step not in (None, 1) or not self._shape:
            raise TypeError("a GpuArray takes only a slice of consecutive rows; give it to PyTorch or CuPy for more")
        chosen, tail = range(self._shape[0])[rows], self._shape[1:]
        address = self._address + chosen.start * byte_size(tail, self._type)
        view = GpuArray(self._owner, address, (len(chosen), *tail), self._type, self._device, self._stream)
        view._stream_owner = self._stream_owner
        return view

    def to_numpy(self, stream: object = None) -> Any:
        """A copy in host memory, taken after the stream's work."""
        import numpy

        result = numpy.empty(self._shape, self.dtype)
        self._copy(result.ctypes.data, self._address, stream)
        return result

    def copy_from(self, source: Any, stream: object = None) -> None:
        """Fills it from a host array, converted and broadcast as in NumPy, after the stream's work. It waits."""
        import numpy

        values = numpy.ascontiguousarray(numpy.broadcast_to(numpy.asarray(source, self.dtype), self._shape))
        self._copy(self._address, values.ctypes.data, stream)

    def _copy(self, target: int, source: int, stream: object) -> None:
        handle = (self._stream or 0) if stream is None else _streams.stream_handle(stream)
        _core.copy_and_wait(self._device, target, source, self.nbytes, handle)

    def _covey_description(self) -> Description:
        return self._address, self._type, self._shape, True, self._device, False, self._stream

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        entry = _types.TYPES[self._type]
        if entry.kind == "V":
            raise AttributeError(f"__cuda_array_interface__ cannot describe {entry.name}; use DLPack")
        return {
            "version": 3,
            "shape": self._shape,
            "typestr": self.dtype.str,
            "data": (self._address if self.nbytes else 0, False),
            "strides": None,
            "stream": self._stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a GpuArray is exported only where it lies; use to_numpy() for a copy")
        consumer = stream or _streams.LEGACY
        if self._stream is not None and consumer not in (-1, self._stream):
            from covey import _driver

            _driver.order(self._device, consumer, self._stream)
        versioned = max_version is not None and max_version[0] >= 1
        return _core.export_dlpack(self._owner, self._address, self._shape, self._type, self._device, versioned)


class _HostMemory:
    """The base object of a NumPy array."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner = owner
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}


def byte_size(shape: tuple[int, ...], index: int) -> int:
    return math.prod(shape) * _types.TYPES[index].bytes


def parse_layout(shape: Shape, dtype: Any, device: int) -> tuple[tuple[int, ...], int, Kind]:
    """Checks everything that `wrap` will need, so that it cannot fail after a collective allocation."""
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    except TypeError:
        raise TypeError(f"shape must be an integer or a tuple of integers, not {shape!r}") from None
    index = _types.parse(dtype)
    if any(extent < 0 for extent in extents) or byte_size(tuple(filter(None, extents)), index) >= 2**62:
        raise ValueError(f"no array has the shape {extents}")
    if _types.is_torch(dtype):
        return extents, index, Kind.TORCH
    if device == HOST:
        _types.to_numpy(index)
    return extents, index, Kind.OTHER


def wrap(owner: object, address: int, shape: tuple[int, ...], index: int, device: int, kind: Kind) -> Any:
    """An array of the framework that `kind` names, or else a NumPy array or a GpuArray."""
    size = byte_size(shape, index)
    if kind == Kind.TORCH and not size:
        torch = sys.modules["torch"]
        dtype = getattr(torch, _types.TYPES[index].name)
        return torch.empty(shape, dtype=dtype, device="cpu" if device == HOST else f"cuda:{device}")
    if device == HOST:
        import numpy

        raw = numpy.asarray(_HostMemory(owner, address, size)) if size else numpy.empty(0, numpy.uint8)
    elif kind == Kind.TORCH or kind == Kind.CUPY:
        # As bytes, because not every release reads every type from DLPack.
        raw = GpuArray(owner, address, (size,), _types.parse("uint8"), device)  # type: ignore[assignment]
    else:
        return GpuArray(owner, address, shape, index, device)
    if kind == Kind.TORCH:
        torch = sys.modules["torch"]
        tensor = torch.from_numpy(raw) if device == HOST else torch.from_dlpack(raw)
        return tensor.view(getattr(torch, _types.TYPES[index].name)).view(shape)
    if kind == Kind.CUPY:
        raw = sys.modules["cupy"].from_dlpack(raw)
    return raw.view(_types.to_numpy(index)).reshape(shape)


def new_result(shape: tuple[int, ...], index: int, device: int, stream: int) -> GpuArray:
    memory = _core.Allocation(device, byte_size(shape, index))
    return GpuArray(memory, memory.address, shape, index, device, stream or _streams.LEGACY)


def zeros(shape: Shape, dtype: Any = "float32", device: _devices.Device = None) -> Any:
    """An array that other ranks can always map, for Communicator.register and register_window.

    It is a tensor if `dtype` is PyTorch's, and otherwise a NumPy array on the host or a GpuArray on a GPU.
    """
    place = _devices.parse(device)
    extents, index, kind = parse_layout(shape, dtype, place)
    if place == UNKNOWN_GPU:
        from covey import _driver

        place = _driver.device_of(0)
    memory = _core.Allocation(place, byte_size(extents, index))
    return wrap(memory, memory.address, extents, index, place, kind)
