"""What the ranks have printed and displayed, within a bound."""

import itertools
import pickle
import re
import threading
from collections.abc import Iterable, Mapping
from typing import TypeVar

from covey._pool.messages import Shown

_T = TypeVar("_T")

Piece = str | Shown

_MOST_DISPLAYS = 100  # of a rank
_DISPLAY_ROOM = 16 << 20  # bytes of those
_LEAST_ROOM = 1000  # characters, for the text after a display once the limit is used up
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)  # as by a progress bar


def _gap(count: int) -> str:
    return f"\n[... {count:,} characters are left out ...]\n"


def shortened(text: str, most: int) -> str:
    half = most // 2
    return text if len(text) <= most else text[:half] + _gap(len(text) - 2 * half) + text[-half:]


def fold(of_ranks: Mapping[int, _T]) -> list[tuple[list[int], _T]]:
    """Each different value once, with the ranks that have it, in the order of the first of those."""
    groups: list[tuple[list[int], _T]] = []
    for rank, value in of_ranks.items():
        if (ranks := next((ranks for ranks, other in groups if other == value), None)) is None:
            groups.append(([rank], value))
        else:
            ranks.append(rank)
    return groups


class _Text:
    """Keeps the beginning and the end, the same in whatever pieces the text comes, so that ranks' texts fold."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._head, self._left_out, self._tail = "", 0, ""

    def add(self, text: str) -> None:
        self._tail += text
        if "\r" in self._tail:
            self._tail = _OVERWRITTEN.sub("", self._tail)
        half = max(1, self._room // 2)
        if not self._head:
            if len(self._tail) <= self._room:
                return
            cut = self._tail.rfind("\n", half // 2, half) + 1 or half
            self._head, self._tail = self._tail[:cut], self._tail[cut:]
        self._left_out += max(0, len(self._tail) - half)
        self._tail = self._tail[-half:]

    def __str__(self) -> str:
        if not self._left_out:
            return self._head + self._tail
        cut = self._tail.find("\n", 0, len(self._tail) // 2) + 1
        return self._head.removesuffix("\n") + _gap(self._left_out + cut) + self._tail[cut:]


class _Stream:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pieces: list[_Text | Shown] = []
        self._displays = self._display_bytes = self._displays_left_out = 0

    def add(self, piece: Piece) -> None:
        if not isinstance(piece, str):
            self._displays += 1
            self._display_bytes += len(pickle.dumps(piece))
            if self._displays <= _MOST_DISPLAYS and self._display_bytes <= _DISPLAY_ROOM:
                self._pieces.append(piece)
            else:
                self._displays_left_out += 1
            return
        if not self._pieces or not isinstance(text := self._pieces[-1], _Text):
            used = sum(len(str(earlier)) for earlier in self._pieces if isinstance(earlier, _Text))
            self._pieces.append(text := _Text(max(self._limit - used, min(self._limit, _LEAST_ROOM))))
        text.add(piece)

    def pieces(self) -> list[Piece]:
        rest = self._displays_left_out
        found = [str(piece) if isinstance(piece, _Text) else piece for piece in self._pieces]
        return [*found, f"[... {rest:,} more displays are left out ...]\n"] if rest else found


class Transcript:
    """Any thread may use it. Displays count as stdout."""

    def __init__(self, size: int, limit: int) -> None:
        self._lock = threading.Lock()
        self._limit = limit
        self._streams = {key: _Stream(limit) for key in itertools.product(("stdout", "stderr"), range(size))}

    def add(self, name: str, rank: int, piece: Piece) -> None:
        with self._lock:
            self._streams[name, rank].add(piece)

    def _of(self, name: str) -> Iterable[tuple[int, list[Piece]]]:
        return [(rank, stream.pieces()) for (own, rank), stream in self._streams.items() if own == name]

    def peek(self, name: str) -> dict[int, list[Piece]]:
        with self._lock:
            return {rank: pieces for rank, pieces in self._of(name) if pieces}

    def take(self, name: str, whole_lines: bool = False) -> dict[int, list[Piece]]:
        taken = {}
        with self._lock:
            for rank, pieces in self._of(name):
                self._streams[name, rank] = stream = _Stream(self._limit)
                if whole_lines and pieces and isinstance(last := pieces[-1], str):
                    lines, end, unfinished = last.rpartition("\n")
                    pieces[-1] = lines + end
                    stream.add(unfinished)
                if pieces := list(filter(None, pieces)):
                    taken[rank] = pieces
        return taken
