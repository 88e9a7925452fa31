"""The communicators behind `axis_name=`: one for each device and group, made by the first call that runs."""

import ctypes
import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy

from covey import _connect
from covey._communicator import Communicator
from covey._errors import StateError
from covey.jax import _distributed, _failures, _registry, _turns
from covey.jax._native import Connector, library


class Address(NamedTuple):
    """As covey_xla_address. It is the same in every process and every run."""

    key: int
    family: int
    groups: str


_comms: dict[tuple[int, int], Communicator] = {}  # by key and device id
_closings = 0  # all processes count alike, so it keeps one creation's meeting apart from the next


def _digest(value: object) -> int:
    """Negative, unlike the numbers of callers' communicators."""
    return -1 - int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "big")


def address(devices: tuple[Any, ...], shape: Mapping[Any, int], axes: tuple[Any, ...], size: int) -> Address:
    ids = numpy.array([device.id for device in devices]).reshape(tuple(shape.values()))
    inner = [list(shape).index(axis) for axis in axes]
    groups = sorted(numpy.moveaxis(ids, inner, range(-len(inner), 0)).reshape(-1, size).tolist())
    platform = devices[0].platform
    text = json.dumps([platform, groups], separators=(",", ":"))
    return Address(_digest(text), _digest((platform, sorted(ids.ravel().tolist()))), text)


def _running_device(local: list[Any], ordinal: int) -> Any:
    """XLA's ordinal is CUDA's on a GPU, and on the CPU either kind of id."""
    for attribute in ("local_hardware_id", "id"):
        for device in local:
            if len(local) == 1 or getattr(device, attribute) == ordinal:
                return device
    raise StateError(f"XLA runs the program on device {ordinal}, which is none of {local}")


def _cuda_ordinal(device: Any) -> int | None:
    return None if device.platform == "cpu" else int(device.local_hardware_id)


def _listed(group: list[Any], attribute: str) -> str:
    return ", ".join(str(getattr(each, attribute)) for each in group[:8]) + ", ..." * (len(group) > 8)


def _create(key: int, group: list[Any], device: Any) -> Communicator:
    name = f"JAX devices {_listed(group, 'id')} (processes {_listed(group, 'process_index')})"
    if all(each.process_index == device.process_index for each in group):
        with _registry.lock:
            if (key, device.id) not in _comms:
                made = _connect.create_all(len(group), device=[_cuda_ordinal(each) for each in group], name=name)
                _comms.update({(key, each.id): comm for each, comm in zip(group, made, strict=True)})
            return _comms[key, device.id]
    place = f"mesh/{key}/{group[0].id}/{_closings}"
    meeting = _distributed.Meeting(place, group.index(device), [each.process_index for each in group])
    comm = _connect.connect(meeting, group.index(device), len(group), device=_cuda_ordinal(device), name=name)
    _comms[key, device.id] = comm
    return comm


def _connect_device(key: int, family: int, ordinal: int, text: bytes) -> None:
    platform, ids = json.loads(text)
    known = {device.id: device for device in jax.devices(platform)}
    groups = [[known[each] for each in group] for group in ids]
    local = set(jax.local_devices(backend=platform))
    device = _running_device([each for group in groups for each in group if each in local], ordinal)
    comm = _create(key, next(group for group in groups if device in group), device)
    _registry.attach(comm, key, family, ordinal)


def _connect_or_explain(
    key: int, family: int, ordinal: int, groups: int, length: int, reason: int, capacity: int
) -> int:
    try:
        if (key, ordinal) in _failures.of_creations:  # the peers may have given up, or may yet come
            raise _failures.of_creations[key, ordinal]
        _connect_device(key, family, ordinal, ctypes.string_at(groups, length))
    except BaseException as error:  # nothing can be raised through XLA
        _failures.of_creations[key, ordinal] = error
        text = (str(error) or type(error).__name__).encode(errors="replace")[: capacity - 1].decode(errors="ignore")
        ctypes.memmove(reason, text.encode() + b"\0", len(text.encode()) + 1)
        return _failures.status_of(error)
    return 0


_connector = Connector(_connect_or_explain)
library.covey_xla_set_connector(_connector)


def close_meshes() -> None:
    """Waits for the programs, and closes the communicators that `axis_name=` has made, failed ones too.

    All processes call it. The next call along an axis makes a new one.
    """
    global _closings
    _turns.wait_for_other_threads(key for key in _turns.used_keys() if key < 0)
    _registry.wait_for_programs()
    with _registry.lock:
        _closings += 1
        _failures.of_creations.clear()
        comms = list(_comms.values())
        _comms.clear()
    _registry.close(comms)
