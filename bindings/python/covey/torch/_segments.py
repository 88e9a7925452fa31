"""The pool's segments, and their registration with the communicators that are handed tensors from them.

Registering is not collective, and calls stage unless every rank's buffer is registered. So ranks need not allocate
alike. Deregistering waits for the communicator's calls, one of which may be a receive that this rank has yet to cause.
So only `release`, which the user asks for, does that.
"""

import bisect
import contextlib
import os
import threading
import weakref
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from covey import _array, _core, _driver, _types
from covey._communicator import Communicator
from covey._errors import Error
from covey._frameworks import HOST, Kind

# Seconds for the peers to map a new segment, after which calls stage it until they have.
_PATIENCE = 5.0
_GPU_PATIENCE = 0.2  # the driver may hold a peer back until the very call that this rank is about to make

in_use = False  # until then, calls skip `cover`


@dataclass(frozen=True, eq=False)
class Segment:
    address: int
    size: int
    device: int
    owner: object = None  # of host memory. That of a GPU is freed by `release`

    def as_array(self) -> Any:
        return _array.wrap(self.owner, self.address, (self.size,), _types.parse("uint8"), self.device, Kind.OTHER)


class _Table:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # a finalizer may make a collective
        self.starts: list[int] = []
        self.live: dict[int, Segment] = {}
        self.retired: list[Segment] = []
        self.sharings: weakref.WeakSet[Sharing] = weakref.WeakSet()

    def add(self, segment: Segment) -> None:
        self.live[segment.address] = segment
        bisect.insort(self.starts, segment.address)

    def retire(self, address: int) -> None:
        self.starts.remove(address)
        self.retired.append(self.live.pop(address))

    def read_notes(self) -> None:
        for address, size, device in _core.take_segment_notes():
            if size:
                self.add(Segment(address, size, device))
            else:
                self.retire(address)

    def find(self, address: int) -> Segment | None:
        index = bisect.bisect(self.starts, address)
        segment = self.live[self.starts[index - 1]] if index else None
        return segment if segment and address < segment.address + segment.size else None


_table = _Table()


def _forget_in_child() -> None:
    global _table
    _core.take_segment_notes()
    _table = _Table()


os.register_at_fork(after_in_child=_forget_in_child)


def add(segment: Segment) -> None:
    with _table.lock:
        _table.add(segment)


def retire(segment: Segment) -> None:
    """No tensor lies in it any more."""
    with _table.lock:
        _table.retire(segment.address)


def release() -> None:
    """Deregisters the retired segments, and frees them."""
    with _table.lock:
        _table.read_notes()
        retired, _table.retired = _table.retired, []
        sharings = list(_table.sharings)
    for sharing in sharings:
        sharing.forget(retired)
    for device in {segment.device for segment in retired} - {HOST}:
        _driver.synchronize(device)  # unmapping does not wait for kernels, as cudaFree does
    for segment in retired:
        if segment.device != HOST:
            _core.free_segment(segment.address)


def _is_capturing(segment: Segment) -> bool:
    """A graph keeps the choice that its capture made, so that is worth waiting for."""
    return segment.device != HOST and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Sharing:
    """One communicator's registrations. `lock` makes a thread its one user. Closing it ends them all."""

    def __init__(self, comm: Communicator, lock: AbstractContextManager[Any]) -> None:
        self._comm = comm
        self._lock = lock
        self._regions: dict[Segment, _core.Region] = {}
        self._on_offer: dict[Segment, bool] = {}  # and whether the peers have outlasted _PATIENCE
        with _table.lock:
            _table.sharings.add(self)

    def cover(self, *tensors: Any) -> None:
        """Registers the segments that hold the tensors. The caller holds the lock, and is in no group."""
        with _table.lock:
            _table.read_notes()
            segments = {_table.find(tensor.data_ptr()) for tensor in tensors}
        for segment in segments:
            if segment is None:
                continue
            if segment not in self._regions:
                self._offer(segment)
            elif segment in self._on_offer:
                self._await(segment, _PATIENCE if _is_capturing(segment) else 0)

    def _offer(self, segment: Segment) -> None:
        self.settle(0)
        if segment.device == HOST or _is_capturing(segment):
            patience = _PATIENCE
        else:
            patience = 0 if self._on_offer else _GPU_PATIENCE
        self._regions[segment] = _core.register(self._comm, segment.as_array(), False, waits=False)
        self._on_offer[segment] = False
        self._await(segment, patience)

    def _await(self, segment: Segment, patience: float) -> None:
        """A peer that is held back stays so until this rank goes on, so it costs one wait, and not one a call."""
        self._settle(segment, 0 if any(self._on_offer.values()) else patience)

    def _settle(self, segment: Segment, seconds: float) -> None:
        if self._regions[segment].settle(self._comm, seconds):
            del self._on_offer[segment]
        elif seconds >= _PATIENCE:
            self._on_offer[segment] = True

    def settle(self, seconds: float) -> None:
        """Waits that long for the answers to each offer. The caller holds the lock."""
        for segment in tuple(self._on_offer):
            self._settle(segment, seconds)

    def forget(self, segments: Collection[Segment]) -> None:
        for segment in segments:
            if segment in self._regions:
                # A failed communicator deregisters all the same, and its group reports the failure.
                with self._lock, contextlib.suppress(Error):
                    self._on_offer.pop(segment, None)
                    self._regions.pop(segment).free(self._comm)
