"""As much of the CUDA driver as the tests need. A framework would take seconds to import in every rank."""

import contextlib
import ctypes
import functools
from ctypes import byref, c_int, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np

NOT_READY = 600
COUNTERS = (
    *("peer_read", "peer_written", "peer_polled", "host_read", "host_written", "host_polled"),
    *("launches", "largest_grid", "copies"),
)


@functools.cache
def driver():
    library = ctypes.CDLL("libcuda.so.1")
    assert library.cuInit(0) == 0, "cuInit failed"
    return library


def status_of(name, *arguments):
    """Integers go as 64 bits, which in a register also serves a narrower parameter."""
    return getattr(driver(), name)(*(c_uint64(each) if isinstance(each, int) else each for each in arguments))


def call(name, *arguments):
    status = status_of(name, *arguments)
    if status != 0:
        raise RuntimeError(f"{name} gave CUDA error {status}")


def make(name, *arguments):
    """Calls a function that stores its result through its first parameter."""
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result.value


@functools.cache
def primary_context(device):
    return make("cuDevicePrimaryCtxRetain", device)


def current_context():
    return make("cuCtxGetCurrent")


def architecture(device):
    return 10 * make("cuDeviceGetAttribute", 75, device) + make("cuDeviceGetAttribute", 76, device)


def free_bytes():
    return make("cuMemGetInfo_v2", byref(c_size_t()))


def fill_stream_pool(count=64):
    """A real driver keeps the memory of as many streams as have ever existed at once."""
    streams = [make("cuStreamCreateWithPriority", 1, priority) for priority in (0, -100) for _ in range(count)]
    for stream in streams:
        call("cuStreamDestroy_v2", stream)


def is_done(event):
    status = status_of("cuEventQuery", event)
    assert status in (0, NOT_READY), f"cuEventQuery gave CUDA error {status}"
    return status == 0


@contextlib.contextmanager
def counting(device):
    """On the simulator, fills a dictionary with what this process finished on that GPU inside the block."""
    counted = {}
    call("simulator_reset_counters", device)
    yield counted
    values = (c_uint64 * len(COUNTERS))()
    call("simulator_read_counters", device, values)
    counted.update(zip(COUNTERS, values, strict=True))


class Graph:
    """A `with` block that captures a stream. Other threads may be ranks, so the capture is local to this one."""

    def __init__(self, stream):
        self.stream = stream
        self.executable = None

    def __enter__(self):
        call("cuStreamBeginCapture_v2", self.stream, 1)
        return self

    def __exit__(self, kind, *_):
        graph = c_uint64()
        if kind is not None:
            status_of("cuStreamEndCapture", self.stream, byref(graph))
            return
        call("cuStreamEndCapture", self.stream, byref(graph))
        self.executable = make("cuGraphInstantiateWithFlags", graph, 0)
        call("cuGraphDestroy", graph)

    def replay(self, stream=None):
        call("cuGraphLaunch", self.executable, self.stream if stream is None else stream)

    def destroy(self):
        if self.executable is not None:
            call("cuGraphExecDestroy", self.executable)


class AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("device", c_int),
        ("rest", c_uint64 * 2),
    )


def map_segments(device, segments, exportable, undo, fenced=False):
    """Maps separate allocations back to back, as expandable segments do. Returns the address and a segment's size."""
    properties = AllocationProperties(1, int(exportable), 1, device)
    size = make("cuMemGetAllocationGranularity", byref(properties), 0)
    reserved = (segments + 2 * fenced) * size
    start = make("cuMemAddressReserve", reserved, 0, 0, 0)
    undo(call, "cuMemAddressFree", start, reserved)
    base = start + fenced * size
    for address in range(base, base + segments * size, size):
        handle = make("cuMemCreate", size, byref(properties), 0)
        call("cuMemMap", address, size, 0, handle, 0)
        call("cuMemRelease", handle)
        undo(call, "cuMemUnmap", address, size)
    call("cuMemSetAccess", base, segments * size, (c_int * 3)(1, device, 3), 1)
    return base, size


class Tensor(ctypes.Structure):
    """DLManagedTensor, followed by its one extent."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device", c_int32),
        ("dimensions", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("extent", c_int64),
    )


DLPACK_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
CAPSULE_NAME = b"dltensor"
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Array:
    """A view of GPU memory with one axis. Types that __cuda_array_interface__ cannot name go through DLPack."""

    def __init__(self, address, size, dtype, device):
        self.address, self.size, self.dtype, self.device = address, size, np.dtype(dtype), device
        self.nbytes = size * self.dtype.itemsize
        self.tensor = None

    def __len__(self):
        return self.size

    def __getitem__(self, rows):
        start, stop, step = rows.indices(self.size)
        assert step == 1
        return Array(self.address + start * self.dtype.itemsize, stop - start, self.dtype, self.device)

    def view(self, dtype):
        return Array(self.address, self.nbytes // np.dtype(dtype).itemsize, dtype, self.device)

    @property
    def __cuda_array_interface__(self):
        if self.dtype.type.__name__ in DLPACK_CODES:
            raise AttributeError("__cuda_array_interface__")
        return {"version": 3, "shape": (self.size,), "typestr": self.dtype.str, "data": (self.address, False)}

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, **_):
        if self.tensor is None:
            code = DLPACK_CODES[self.dtype.type.__name__]
            self.tensor = Tensor(self.address, 2, self.device, 1, code, 8 * self.dtype.itemsize, 1, extent=self.size)
            self.tensor.shape = ctypes.addressof(self.tensor) + Tensor.extent.offset
        return new_capsule(ctypes.addressof(self.tensor), CAPSULE_NAME, None)
