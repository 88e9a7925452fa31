"""CUDA streams and events, as the frameworks hold them. A framework is used only once its arrays have been seen."""

import contextlib
import sys
from typing import Any

LEGACY = 1  # CU_STREAM_LEGACY, which the array protocols use in place of 0
_PER_THREAD = 2  # CU_STREAM_PER_THREAD, the last handle that is no address
_FIRST_ADDRESS = 4096


def _handle(value: Any, what: str, last_special: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{what}, not {type(value).__name__}")
    if not (0 <= value <= last_special or _FIRST_ADDRESS <= value < 2**64):
        raise ValueError(f"{what}, not {value}")
    return value


def stream_handle(stream: Any) -> int:
    if type(stream) is int and _FIRST_ADDRESS <= stream < 2**64:
        return stream
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        version, stream = protocol() if callable(protocol) else protocol
        if version != 0:
            raise TypeError(f"the stream uses version {version} of __cuda_stream__, and Covey reads version 0")
    elif hasattr(stream, "cuda_stream"):  # PyTorch and CuPy before they had the protocol
        stream = stream.cuda_stream
    elif type(stream).__module__.startswith("cupy."):
        stream = getattr(stream, "ptr", stream)
    return _handle(stream, "stream must offer __cuda_stream__, or be a CUstream as an integer", _PER_THREAD)


def event_handle(event: Any) -> int:
    if hasattr(event, "cuda_event"):
        if not event.cuda_event:
            event.record()  # PyTorch makes the CUevent on first use
        event = event.cuda_event
    elif type(event).__module__.startswith("cupy."):
        event = getattr(event, "ptr", event)
    elif type(event).__module__.startswith("cuda.core"):
        event = int(event.handle)
    return _handle(event, "launch_event must be an event of PyTorch, CuPy or cuda.core, or a CUevent as an integer", 0)


def torch_current(device: int) -> Any:
    return sys.modules["torch"].cuda.current_stream(device).cuda_stream


def cupy_current(device: int) -> Any:
    return sys.modules["cupy"].cuda.get_current_stream(device).ptr


def torch_using(stream: int | None, device: int) -> Any:
    """A context in which PyTorch allocates for that stream."""
    cuda = sys.modules["torch"].cuda
    if stream is None or stream == torch_current(device):
        return contextlib.nullcontext()
    return cuda.stream(cuda.default_stream(device) if stream <= LEGACY else cuda.ExternalStream(stream, device))


class _Borrowed:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def cupy_using(stream: int | None, device: int) -> Any:
    """A context in which CuPy allocates for that stream."""
    cuda = sys.modules["cupy"].cuda
    if stream is None or stream == cupy_current(device):
        return contextlib.nullcontext()
    if stream <= LEGACY:
        return cuda.Stream.null
    if hasattr(cuda.Stream, "from_external"):
        return cuda.Stream.from_external(_Borrowed(stream))
    return cuda.ExternalStream(stream, device)
