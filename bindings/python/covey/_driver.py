"""The few CUDA driver calls that the package needs and the core does not offer."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p

from covey._errors import CudaError, UnavailableError

_POINTER_DEVICE_ORDINAL = 9
_EVENT_DISABLE_TIMING = 2
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_MPS_ENABLED = 133
_CAPTURE_ERRORS = range(900, 909)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UnavailableError(f"GPU arrays need NVIDIA's driver: {error}") from None


def _call(name: str, *arguments: object) -> None:
    result = getattr(_library(), name)(*arguments)
    if result:
        text = c_char_p()
        _library().cuGetErrorString(result, byref(text))
        raise CudaError(f"{name} failed: {(text.value or b'unknown error').decode()} ({result})")


@contextlib.contextmanager
def _on(ordinal: int) -> Iterator[None]:
    """Uses the current context if it is on that GPU, as the core does, and otherwise the primary one."""
    device, current, context = c_int(), c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), ordinal)
    if _library().cuCtxGetDevice(byref(current)) == 0 and current.value == device.value:
        yield
        return
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    with contextlib.ExitStack() as undo:
        undo.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
        _call("cuCtxPushCurrent_v2", context)
        undo.callback(_call, "cuCtxPopCurrent_v2", byref(context))
        yield


def device_of(address: int) -> int:
    """The GPU that holds an address. An empty array has none, and gets the current GPU, or else the first."""
    ordinal = c_int()
    if address:
        try:
            _call("cuPointerGetAttribute", byref(ordinal), _POINTER_DEVICE_ORDINAL, c_void_p(address))
        except CudaError as error:
            raise ValueError(f"x claims to be in GPU memory, but CUDA does not know {address:#x}: {error}") from None
    elif _library().cuCtxGetDevice(byref(ordinal)):
        return 0
    return ordinal.value


@functools.cache
def architecture(ordinal: int) -> int:
    """90 for sm_90."""
    device, major, minor = c_int(), c_int(), c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), ordinal)
    _call("cuDeviceGetAttribute", byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    _call("cuDeviceGetAttribute", byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    return 10 * major.value + minor.value


def is_under_mps(ordinal: int) -> bool:
    """The driver must have been started. One that is too old to tell counts as no."""
    device, enabled = c_int(), c_int()
    _call("cuDeviceGet", byref(device), ordinal)
    return _library().cuDeviceGetAttribute(byref(enabled), _MPS_ENABLED, device) == 0 and enabled.value != 0


def synchronize(ordinal: int) -> None:
    """Waits for all work on the GPU. A context that has failed runs none, so that is no error here."""
    with contextlib.suppress(CudaError), _on(ordinal):
        _call("cuCtxSynchronize")


def gpus_in_use() -> list[int]:
    """Those on which this process has a primary context. It neither loads the driver nor starts it."""
    try:
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return []
    library, count, device, flags, active = _library(), c_int(), c_int(), c_int(), c_int()
    if library.cuDeviceGetCount(byref(count)):
        return []
    # A driver that has met a fatal error may answer with that, and then the GPU was in use.
    return [
        ordinal
        for ordinal in range(count.value)
        if library.cuDeviceGet(byref(device), ordinal)
        or library.cuDevicePrimaryCtxGetState(device, byref(flags), byref(active))
        or active.value
    ]


def fatal_error(ordinal: int) -> str | None:
    """Waits for all work on the GPU, and gives the error that has ruined its context, if any. Only that one repeats."""
    try:
        with _on(ordinal):
            if (result := _library().cuCtxSynchronize()) and result not in _CAPTURE_ERRORS:
                _call("cuCtxSynchronize")
    except CudaError as error:
        return str(error).partition(" failed: ")[2]
    return None


def order(ordinal: int, later: int, earlier: int) -> None:
    """Makes one stream wait for what another holds now. Unlike covey_stream_order, it may draw it into a capture."""
    event = c_void_p()
    with _on(ordinal):
        _call("cuEventCreate", byref(event), _EVENT_DISABLE_TIMING)
        try:
            _call("cuEventRecord", event, c_void_p(earlier))
            _call("cuStreamWaitEvent", c_void_p(later), event, 0)
        finally:
            _call("cuEventDestroy_v2", event)
