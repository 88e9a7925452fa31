"""What `device=` means."""

import operator
import re
from collections.abc import Sequence
from typing import Any

from covey import _core
from covey._errors import UnavailableError
from covey._frameworks import HOST, UNKNOWN_GPU

Device = Any  # None, an ordinal, "cpu", "cuda", "cuda:1", or a device of PyTorch or CuPy
Architecture = int | str | tuple[int, int]


def gpu_count() -> int:
    """How many GPUs this process can use: 0 with no driver. It initialises the driver, but no context."""
    try:
        return _core.gpu_count()
    except UnavailableError:
        return 0


def parse(device: Device) -> int:
    """An ordinal, HOST, or UNKNOWN_GPU for "cuda"."""
    if device is None:
        return HOST
    if isinstance(device, str) or type(device).__module__ == "torch":
        match = re.fullmatch(r"(cpu|host)|(?:cuda|gpu)(?::(\d{1,4}))?", str(device))
        if not match:
            raise ValueError(f"device is {str(device)!r}, but must be 'cpu', 'cuda', 'cuda:N' or an ordinal")
        return HOST if match[1] else int(match[2] or UNKNOWN_GPU)
    try:
        ordinal = operator.index(device.id if hasattr(device, "id") else device)
    except TypeError:
        raise TypeError(f"device must be 'cpu', 'cuda', 'cuda:N' or an ordinal, not {type(device).__name__}") from None
    if not 0 <= ordinal < 2**31:
        raise ValueError(f"device is {ordinal}, which is no CUDA ordinal")
    return ordinal


def parse_gpu(device: Device) -> int:
    """An ordinal, or UNKNOWN_GPU for None and "cuda"."""
    ordinal = UNKNOWN_GPU if device is None else parse(device)
    if ordinal == HOST:
        raise ValueError(f"device is {device!r}, but must be a GPU")
    return ordinal


def current() -> int:
    """The current GPU, or else the first."""
    from covey import _driver

    _core.gpu_count()  # starts the driver, or says what is missing
    return _driver.device_of(0)


def parse_architecture(arch: Architecture) -> int:
    """90 for sm_90."""
    spelled = ".".join(map(str, arch)) if isinstance(arch, tuple) else str(arch)
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", spelled.strip().lower())
    if not match:
        raise ValueError(f"arch is {arch!r}, but must be an architecture such as 90, 'sm_90' or (9, 0)")
    return int(match[1] + match[2])


def of_communicator(device: Device) -> int | None:
    """None leaves it to the first GPU array."""
    ordinal = parse(device)
    return ordinal if ordinal >= 0 else None


def in_turn(local_rank: int) -> int:
    """Deals the GPUs out to a host's ranks."""
    count = _core.gpu_count()
    if not count:
        raise UnavailableError("no GPU is visible; check CUDA_VISIBLE_DEVICES")
    return local_rank % count


def of_ranks(device: Device | Sequence[Device], size: int) -> list[int]:
    """Each local rank's device, as parse gives it."""
    if not isinstance(device, Sequence) or isinstance(device, str):
        return [parse(device)] * size
    if len(device) != size:
        raise ValueError(f"device has {len(device)} entries, but there are {size} ranks")
    return [parse(each) for each in device]


def of_rank(parsed: int, rank: int) -> int | None:
    if parsed == UNKNOWN_GPU:
        return in_turn(rank)
    return None if parsed == HOST else parsed
