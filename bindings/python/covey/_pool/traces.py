"""A trace of a pool's ranks, which displays as the report of `covey trace`."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from covey._errors import StateError
from covey._pool.session import Session
from covey._trace import folder, outputs, page, reading
from covey._trace.analysis import Analysis
from covey._trace.markup import element
from covey._trace.wording import printable

if TYPE_CHECKING:
    from covey._pool.pool import Pool

_MOST_INLINE = 16 << 20  # characters


class Trace:
    def __init__(self, pool: "Pool") -> None:
        self.title = "A pool's calls"
        self._pool: Pool | None = pool
        self._analysis: Analysis | None = None

    def __enter__(self) -> "Trace":
        if not (pool := self._pool):
            raise StateError("a trace records once; call pool.trace() for another")
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="covey-trace-"))
            pool._call(None, Session.start_trace, self._folder)
            self._generation = pool._conductor.generation
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        pool, self._pool = self._pool, None
        with self._stack, contextlib.suppress(reading.NothingRecordedError):
            if pool and not pool.closed and pool._conductor.generation == self._generation:
                pool._call(None, Session.stop_trace)
            self._analysis = outputs.analyse([Path(self._folder)], None)

    def __repr__(self) -> str:
        if not self._analysis:
            return "The trace has not ended." if self._pool else "No call was recorded."
        findings = (f"  {finding.claim} {finding.detail}".rstrip() for finding in self._analysis.findings())
        return "\n".join(map(printable, [self._analysis.overview(), *findings]))

    def _repr_html_(self) -> str | None:
        """In a frame, which keeps its style and script apart from the notebook's."""
        if not self._analysis:
            return None
        report = page.render(self._analysis, self.title)
        if len(report) > _MOST_INLINE:
            return str(
                element("pre", f"{self!r}\nThe report is too large for a notebook; save() writes it to a folder.")
            )
        look = "width: 100%; height: 720px; border: 0; resize: vertical"
        frame = element("iframe", srcdoc=report, sandbox="allow-scripts", title="Covey trace", style=look)
        # A notebook that is not trusted loses its frames.
        return str(element("div", frame, element("details", element("summary", "As text"), element("pre", repr(self)))))

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Writes the report, a Perfetto trace and JSON lines, as `covey trace -o` does, and returns their folder."""
        if not self._analysis:
            raise StateError(f"there is nothing to save. {self!r}")
        with folder.fresh(Path(directory), recording=False) as made:
            outputs.write(self._analysis, self.title, made)
        return made
