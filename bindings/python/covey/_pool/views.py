"""Shows the ranks' output: in a notebook, or on a terminal."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from covey._display import Table
from covey._pool.messages import Bundle, Shown
from covey._pool.naming import named
from covey._pool.supervision import Errand
from covey._pool.transcript import Piece, Transcript, fold

_LIVE_LINES = 40  # of all ranks together
_STREAMS = "stdout", "stderr"
_CORE_LINE = re.compile(r"^covey\[\d+\] (\w+): (?:rank \d+: )?(.*\n?)", re.MULTILINE)
_ABORT = re.compile(r"abort(s|ed) the communicator$")


def shell() -> Any:
    """IPython's, or None."""
    return sys.modules["IPython"].get_ipython() if hasattr(sys.modules.get("IPython"), "get_ipython") else None


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")


def _labelled(ranks: list[int], text: str, width: int = 0) -> str:
    label = f"[{named(ranks)}]".ljust(width)
    lines = text.removesuffix("\n").split("\n")
    return "".join(f"{label} {line.rstrip(chr(13))}\n" for line in lines)


def _width(groups: list[tuple[list[int], Any]]) -> int:
    return max((len(named(ranks)) + 2 for ranks, _ in groups), default=0)


def _bundle(shown: Shown) -> Bundle:
    return {"text/plain": shown.text(), "text/html": shown.html()} if isinstance(shown, Table) else shown


def _text(piece: Piece) -> str:
    return piece if isinstance(piece, str) else _bundle(piece)["text/plain"] + "\n"


def _joined(ranks: list[int], tables: Sequence[Any]) -> Table:
    columns, rows = tables[0].columns, [row for table in tables for row in table.rows]
    if [row[0] for row in rows] != list(map(str, ranks)):  # of a split
        columns, rows = ("pool rank", *columns), [(str(r), *row) for r, row in zip(ranks, rows, strict=True)]
    return Table(tables[0].title, columns, rows)


def _grouped(output: Mapping[int, Sequence[Piece]]) -> list[tuple[list[int], list[Piece]]]:
    """Each different output with its ranks, whose views of a communicator or a window become one table."""
    outlines = {
        rank: [piece._replace(rows=()) if isinstance(piece, Table) else piece for piece in pieces]
        for rank, pieces in output.items()
    }
    groups = []
    for ranks, _ in fold(outlines):
        alike = zip(*(output[rank] for rank in ranks), strict=True)
        groups.append((ranks, [_joined(ranks, each) if isinstance(each[0], Table) else each[0] for each in alike]))
    return groups


def _tidied(output: Mapping[int, list[Piece]], failure: str) -> dict[int, list[Piece]]:
    """Covey's log lines lose their process and rank, so that they fold. A failure that is told anyway is dropped."""

    def tidy(line: re.Match[str]) -> str:
        is_told = failure and line[1] == "error" and (line[2].strip("| \n") in failure or _ABORT.search(line[2]))
        return "" if is_told else f"covey {line[1]}: {line[2]}"

    tidied = {
        rank: list(filter(None, (_CORE_LINE.sub(tidy, piece) if isinstance(piece, str) else piece for piece in pieces)))
        for rank, pieces in output.items()
    }
    return {rank: pieces for rank, pieces in tidied.items() if pieces}


def _failure(errand: Errand) -> str:
    traces = [reply.report.trace for reply in list(errand.replies.values()) if reply.report]
    return "".join([errand.failure, *traces]) or str(errand.error or "interrupted" * bool(errand.interrupts))


class Terminal:
    """Prints what has gathered at each update."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._hint = ""

    def _show_rich(self, ranks: list[int] | None, bundle: Bundle) -> bool:
        return False

    def write(self, name: str, output: Mapping[int, Sequence[Piece]]) -> None:
        stream, groups = getattr(sys, name), _grouped(output)
        for ranks, pieces in groups if stream else ():
            for piece in pieces:
                is_table = isinstance(piece, Table)  # whose rows name their ranks
                if isinstance(piece, str) or not self._show_rich(None if is_table else ranks, _bundle(piece)):
                    text = _text(piece) if is_table else _labelled(ranks, _text(piece), _width(groups))
                    encoding = getattr(stream, "encoding", None) or "utf-8"
                    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()

    def update(self, errand: Errand, seconds: float) -> None:
        for name in _STREAMS:
            self.write(name, _tidied(self._transcript.take(name, whole_lines=True), _failure(errand)))
        if (hint := errand.hint) and hint != self._hint:
            self._hint = hint
            print(f"covey: {hint}", file=sys.stderr, flush=True)

    def finish(self, errand: Errand) -> None:
        for name in _STREAMS:
            self.write(name, _tidied(self._transcript.take(name), _failure(errand)))
        for notice in errand.notices:
            print(f"covey: {notice}", file=sys.stderr, flush=True)


class Notebook(Terminal):
    """While a cell runs, one display holds each rank's latest lines. The whole output replaces it at the end."""

    def __init__(self, transcript: Transcript) -> None:
        super().__init__(transcript)
        self._live: Any = None
        self._shown = ""

    def _show_rich(self, ranks: list[int] | None, bundle: Bundle) -> bool:
        from IPython.display import display

        if bundle.keys() == {"text/plain"}:
            return False
        if ranks:
            print(f"[{named(ranks)}]", flush=True)
        display(bundle, raw=True)
        return True

    def _set_live(self, text: str) -> None:
        from IPython.display import DisplayHandle

        if text == self._shown:
            return
        self._shown = text
        if self._live is None:
            self._live = DisplayHandle()
            self._live.display({"text/plain": text}, raw=True)
        else:
            self._live.update({"text/plain": text}, raw=True)

    def update(self, errand: Errand, seconds: float) -> None:
        groups = [group for name in _STREAMS for group in fold(_tidied(self._transcript.peek(name), _failure(errand)))]
        most = max(1, _LIVE_LINES // max(1, len(groups)))
        parts = []
        for ranks, pieces in groups:
            lines = "".join(map(_text, pieces)).removesuffix("\n").rsplit("\n", most)[-most:]
            parts.append(_labelled(ranks, "\n".join(line[:500] for line in lines), _width(groups)))
        if errand.hint:
            parts.append(f"covey: {errand.hint}")
        elif parts or self._live:
            parts.append(f"covey: running on {named(errand.running)} for {seconds:.0f} s")
        self._set_live("".join(parts))

    def finish(self, errand: Errand) -> None:
        self._set_live("")
        super().finish(errand)


def for_here(transcript: Transcript) -> Terminal:
    return Notebook(transcript) if in_notebook() else Terminal(transcript)
