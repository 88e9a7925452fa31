"""A caching allocator of host memory that other ranks can map. PyTorch has pluggable allocators only for GPUs."""

import bisect
import collections
import threading
from typing import Any

from covey import _array, _core, _types
from covey._frameworks import HOST, Kind
from covey.torch import _segments
from covey.torch._segments import Segment

_ALIGNMENT = 256
# A segment costs a file descriptor and a registration, and its pages cost nothing until they are used.
_SMALLEST_SEGMENT = 64 << 20
_LARGEST_GROWTH = 1 << 30

_Range = tuple[int, int]  # the first address, and the one after the last


class _Lease:
    """Owns a range for a tensor's storage. It may end on any thread, inside the pool too, so it takes no lock."""

    def __init__(self, returned: "collections.deque[tuple[Segment, _Range]]", segment: Segment, taken: _Range) -> None:
        self._returned = returned
        self._entry = segment, taken

    def __del__(self) -> None:
        self._returned.append(self._entry)


class HostPool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holes: dict[Segment, list[_Range]] = {}  # in order, and never adjacent
        self._returned: collections.deque[tuple[Segment, _Range]] = collections.deque()

    def allocate(self, size: int) -> Any:
        """A tensor of that many bytes, which are the pool's again once its storage is gone."""
        with self._lock:
            self._merge_returned()
            segment, taken = self._take(-(-size // _ALIGNMENT) * _ALIGNMENT)
        lease = _Lease(self._returned, segment, taken)
        return _array.wrap(lease, taken[0], (size,), _types.parse("uint8"), HOST, Kind.TORCH)

    def retire_unused(self) -> None:
        with self._lock:
            self._merge_returned()
            for segment, holes in list(self._holes.items()):
                if holes == [(segment.address, segment.address + segment.size)]:
                    del self._holes[segment]
                    _segments.retire(segment)

    def _take(self, size: int) -> tuple[Segment, _Range]:
        """From the first hole that fits, so that the same pages are used again."""
        for segment, holes in self._holes.items():
            for index, (start, end) in enumerate(holes):
                if end - start >= size:
                    holes[index : index + 1] = [(start + size, end)] if end - start > size else []
                    return segment, (start, start + size)
        self._grow(size)
        return self._take(size)

    def _grow(self, needed: int) -> None:
        growth = min(sum(segment.size for segment in self._holes) // 2, _LARGEST_GROWTH)
        size = max(needed, growth // _ALIGNMENT * _ALIGNMENT, _SMALLEST_SEGMENT)
        memory = _core.Allocation(HOST, size)
        segment = Segment(memory.address, size, HOST, memory)
        self._holes[segment] = [(segment.address, segment.address + size)]
        _segments.add(segment)

    def _merge_returned(self) -> None:
        while self._returned:
            segment, (start, end) = self._returned.popleft()
            holes = self._holes[segment]
            first = last = bisect.bisect(holes, (start, end))
            if first > 0 and holes[first - 1][1] == start:
                first -= 1
                start = holes[first][0]
            if last < len(holes) and holes[last][0] == end:
                end = holes[last][1]
                last += 1
            holes[first:last] = [(start, end)]
