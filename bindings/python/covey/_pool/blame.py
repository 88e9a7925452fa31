"""One exception for all that went wrong in a call of the pool, with the rank at fault first."""

import contextlib
import functools

from covey._errors import Error, StateError
from covey._pool.naming import named
from covey._pool.supervision import Errand
from covey._pool.transcript import fold, shortened
from covey._rank_process import RankTraceback, Report
from covey._trace.wording import capital

_MOST_TRACEBACKS = 4
_MOST_CHARACTERS = 20_000  # of each


def _reports(errand: Errand) -> dict[int, Report]:
    """Causes before consequences, and those whom an error names before those who only saw it.

    A result that cannot be fetched counts only if nothing else went wrong.
    """
    reports = {rank: reply.report for rank, reply in errand.replies.items() if reply.report}
    if not reports and not any(reply.health.saw_error for reply in errand.replies.values()):
        reports = {rank: reply.health.fault for rank, reply in errand.replies.items() if reply.health.fault}
    if not reports and not errand.interrupts and errand.error is None:
        reports = {rank: reply.unfetched for rank, reply in errand.replies.items() if reply.unfetched}
    if not reports:
        return {}
    first = min(reports, key=lambda rank: (reports[rank].consequence, reports[rank].time))
    error = reports[first].failure(first).error
    blamed = error.ranks if isinstance(error, Error) and not reports[first].consequence else []
    order = sorted(reports, key=lambda rank: (reports[rank].consequence, rank not in blamed, reports[rank].time))
    return {rank: reports[rank] for rank in order}


def _sections(reports: dict[int, Report], was_interrupted: bool) -> list[tuple[str, str]]:
    """A heading and a text for each different traceback."""
    has_cause = was_interrupted or any(not report.consequence for report in reports.values())
    traces = {}
    for rank, report in reports.items():
        if report.consequence and has_cause:  # where it stood says all
            stack = report.trace.rstrip().rpartition("Traceback (most recent call last):\n")[2]
            traces[rank] = "stopped", stack.removesuffix(report.summary).rstrip() or "  outside the cell's lines"
        else:
            traces[rank] = "failed", report.trace.rstrip()
    groups = fold(traces)
    sections = [
        (capital(f"{named(ranks)} {verb}:"), shortened(trace, _MOST_CHARACTERS))
        for ranks, (verb, trace) in groups[:_MOST_TRACEBACKS]
    ]
    if rest := [rank for ranks, _ in groups[_MOST_TRACEBACKS:] for rank in ranks]:
        sections.append((capital(f"{named(rest)}:"), "  left out"))
    return sections


def error_of(errand: Errand) -> BaseException | None:
    reports = _reports(errand)
    error = errand.error
    if errand.interrupts and not isinstance(error, StateError):
        error = KeyboardInterrupt(str(error)) if error else KeyboardInterrupt()
    elif error is not None and not reports:
        if isinstance(error.__cause__, RankTraceback) or not isinstance(error, Error):
            return error
    elif not reports:
        return None
    sections = _sections(reports, error is not None)
    last = []
    if error is None:
        rank, report = next(iter(reports.items()))
        error = report.failure(rank).error
        with contextlib.suppress(AttributeError):  # before Python 3.11, or the exception is frozen
            getattr(error, "add_note")(f"(from rank {rank} of the pool)")  # noqa: B009
    else:
        last = [f"\x1b[1;31m{type(error).__name__}\x1b[0m" + f": {error}" * bool(error.args)]
        error.__traceback__ = None
    if sections:
        error.__cause__ = RankTraceback("".join(f"\n{heading}\n{text}" for heading, text in sections))
    lines = last + [f"\x1b[1;31m{heading}\x1b[0m\n{text}\n" for heading, text in sections]
    vars(error)["_render_traceback_"] = functools.partial(list, lines)  # IPython's, in place of this process's frames
    return error
