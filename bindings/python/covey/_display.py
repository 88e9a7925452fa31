"""Communicators and windows as tables, for notebooks. Looking at one waits for nothing, and changes nothing."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from covey import _array, _types
from covey._communicator import Communicator
from covey._errors import FAILURES
from covey._trace import wording
from covey._trace.markup import element
from covey._window import Window

_MOST_ROWS = 64
_MOST_VALUES = 8
_LEFT = "text-align: left"


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def _shown(self) -> tuple[Sequence[Sequence[str]], str]:
        rest = len(self.rows) - _MOST_ROWS
        return self.rows[:_MOST_ROWS], f"and {rest} more" * (rest > 0)

    def html(self) -> str:
        rows, rest = self._shown()
        head = element("tr", *(element("th", column, style=_LEFT) for column in self.columns))
        body = (element("tr", *(element("td", cell, style=_LEFT) for cell in row)) for row in rows)
        table = element("table", element("thead", head), element("tbody", *body), style="margin-left: 0")
        # The classes keep MathJax from taking a name with dollar signs for a formula.
        return str(element("div.tex2jax_ignore.mathjax_ignore", element("b", self.title), table, rest))

    def text(self) -> str:
        rows, rest = self._shown()
        cells = [list(map(wording.printable, row)) for row in (self.columns, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([wording.printable(self.title), *lines, rest]).rstrip()


def _place(device: int | None) -> str:
    return "host" if device is None else f"GPU {device}"


def _state(comm: Communicator) -> str:
    try:
        return "open" if comm.ready else "being created"
    except FAILURES as error:
        return "failed: " + str(error).partition("\n")[0]


def of_communicator(comm: Communicator) -> Table:
    ranks = wording.counted(comm.size, "rank")
    if comm.closed:
        return Table(f"Communicator of {ranks}", ("rank", "state"), [(str(comm.rank), "closed")])
    title = f"Communicator {comm.name!r}" if comm.name else "Communicator"
    if (state := _state(comm)) != "open":
        return Table(f"{title} of {ranks}", ("rank", "state"), [(str(comm.rank), state)])
    memory = comm.memory_stats()
    facts = {
        "rank": comm.rank,
        "job rank": comm.job_rank,
        "host": comm.hosts[comm.rank],
        "GPU": "none" if comm.device is None else comm.device,
        "last algorithm": comm.last_algorithm or "none",
        "host memory": wording.size(memory.host + memory.host_windows),
        "GPU memory": wording.size(memory.gpu + memory.gpu_windows),
        "state": "suspended" if memory.is_suspended else state,
    }
    hosts = wording.counted(comm.host_count, "host") + f", over {comm.transport}" * bool(comm.transport)
    return Table(f"{title} of {ranks} on {hosts}", tuple(facts), [tuple(map(str, facts.values()))])


def _first_values(array: Any) -> str:
    flat = array.reshape(-1)[: _MOST_VALUES + 1].tolist()
    shown = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in flat]
    return " ".join(shown[:_MOST_VALUES] + ["..."] * (len(shown) > _MOST_VALUES))


def of_window(window: Window) -> Table:
    comm = window._comm
    shape, index = window._layouts[comm.rank]
    is_open = window._region.is_open(comm)
    reached = [str(peer) for peer in range(comm.size) if window.reaches(peer)] if is_open else []
    facts = {
        "rank": str(comm.rank),
        "shape": str(shape),
        "type": _types.TYPES[index].name,
        "size": wording.size(_array.byte_size(shape, index)),
        "memory": _place(window.device),
        "loads and stores reach": wording.ranks(reached) if reached else "none" if is_open else "none: it is freed",
    }
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    kinds: Any = tuple(filter(None, (numpy and numpy.ndarray, torch and torch.Tensor)))
    if window.device is None and isinstance(window.local, kinds):  # reading a GPU's might wait for a kernel
        facts["values"] = _first_values(window.local)
    return Table(f"Window of {wording.counted(comm.size, 'rank')}", tuple(facts), [tuple(facts.values())])


def of(value: object) -> Table | None:
    if isinstance(value, Communicator):
        return of_communicator(value)
    return of_window(value) if isinstance(value, Window) else None
