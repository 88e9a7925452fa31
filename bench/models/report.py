"""The rows of this benchmark, its tables, and its targets."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from covey.bench.results import format_figure, format_size

from ..pytorch import report
from ..pytorch.report import COVEY, table

# The endings of contenders' names, and their beginnings.
WINDOWS, DISPATCH, COMBINE, STOCK = ", windows", ", dispatch", ", combine", ", stock FSDP2"
LIMIT, BY_COVEY, GATHER = "copy limit", "collectives of Covey's", "all-gather alone, "
ROUTED_LIMIT = f"{LIMIT} of two all-to-alls"

TARGETS = {"norm": 1.7, "experts": 3, "unshard": 1.5, "reshard": 2}
SHARE_OF_LIMIT = 0.75  # for dispatch and combine, with the most tokens


@dataclass
class Row(report.Row):
    seconds: dict[str, float] = field(default_factory=dict)
    correct: dict[str, bool] = field(default_factory=dict)
    algorithms: dict[str, str] = field(default_factory=dict)  # Covey's, on rank 0
    tokens: int = 0
    tunes: bool = False  # then it has Covey at several settings, and no peer

    @property
    def key(self) -> tuple[str, int, str, int]:
        return self.part + " tunes" * self.tunes, self.ranks, self.name, self.bytes

    @property
    def size(self) -> str:
        return f"{self.tokens} token{'s' * (self.tokens > 1)}" if self.tokens else format_size(self.bytes)

    @property
    def title(self) -> str:
        return f"x{self.ranks} {self.name}, {self.size}"

    @property
    def fastest_peer(self) -> str:
        peers = [name for name in self.seconds if not name.startswith((COVEY, LIMIT, GATHER))]
        return min(peers, key=self.seconds.__getitem__)

    @property
    def peer(self) -> float:
        return self.seconds[self.fastest_peer]

    def __str__(self) -> str:
        times = "; ".join(
            f"{name} {_microseconds(seconds)} {self.algorithms.get(name, '')}".rstrip()
            for name, seconds in self.seconds.items()
        )
        verdict = "other settings" if self.tunes else f"{self.ratio:.2f}x"
        verdict = f"WRONG RESULT: {'; '.join(self.wrong)}" if self.wrong else verdict
        return f"{self.part} {self.title}: {verdict} (us: {times})"


Column = Callable[[Row], str]


def _microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else format_figure(seconds * 1e6)


def _time(name: str) -> Column:
    return lambda row: _microseconds(row.seconds.get(name))


def _gather_alone(row: Row) -> str:
    return _microseconds(min((time for name, time in row.seconds.items() if name.startswith(GATHER)), default=None))


def _share(limit: str, row: Row) -> float:
    return row.seconds[limit] / row.seconds[COVEY]


_COMMON: dict[str, Column] = {
    "peer": lambda row: _microseconds(row.peer),
    "its setting": lambda row: row.fastest_peer,
    COVEY: _time(COVEY),
    "ratio": lambda row: f"{row.ratio:.2f}x",
}
_IN_WINDOWS: dict[str, Column] = {
    COVEY + WINDOWS: _time(COVEY + WINDOWS),
    "its ratio": lambda row: f"{row.peer / row.seconds[COVEY + WINDOWS]:.2f}x",
}
_OF_EXPERTS: dict[str, Column] = {
    "dispatch": _time(COVEY + DISPATCH),
    "combine": _time(COVEY + COMBINE),
    LIMIT: _time(LIMIT),
    "share": lambda row: f"{_share(LIMIT, row):.0%}",
    "two all-to-alls' limit": _time(ROUTED_LIMIT),
    "share of that": lambda row: f"{_share(ROUTED_LIMIT, row):.0%}",
}
_TABLES = {
    "norm": ("Fused norm", _IN_WINDOWS),
    "experts": ("Dispatch and combine", _OF_EXPERTS),
    "unshard": ("FSDP2's unshard", {COVEY + STOCK: _time(COVEY + STOCK)}),
    "reshard": ("Reshard", _IN_WINDOWS | {"all-gather alone": _gather_alone}),
}


def _table(title: str, legend: str, rows: list[Row], columns: dict[str, Column]) -> str:
    filled = {name: cell for name, cell in columns.items() if any(cell(row) != "-" for row in rows)}
    return table(title, legend, ["", *filled], [[row.title, *(cell(row) for cell in filled.values())] for row in rows])


def _verdict(what: str, values: list[float], target: float, form: Callable[[float], str], gap: str) -> list[str]:
    mean, short = statistics.geometric_mean(values), sum(value < target for value in values)
    spread = f"{form(min(values))} to {form(max(values))}; {short} of {len(values)} cells under the target"
    return [what, form(target), f"{form(mean)} ({spread})", gap or ("met" if mean >= target else "**missed**")]


def _verdicts(part: str, rows: list[Row], gap: str) -> list[list[str]]:
    title, target, times = _TABLES[part][0], TARGETS[part], "{:.2f}x".format
    if part == "experts":
        counts = sorted({row.tokens for row in rows})
        groups = [[row for row in rows if row.tokens == tokens] for tokens in counts]
        lines = [_verdict(f"{title}, {own[0].size}", [r.ratio for r in own], target, times, gap) for own in groups]
        for limit in (LIMIT, ROUTED_LIMIT):
            shares = [_share(limit, row) for row in groups[-1]]
            lines.append(_verdict(f"The same, of the {limit}", shares, SHARE_OF_LIMIT, "{:.0%}".format, gap))
        return lines
    names = {COVEY: ""} if part == "unshard" else {COVEY: ", plain buffers", COVEY + WINDOWS: WINDOWS}
    return [
        _verdict(title + kind, [row.peer / row.seconds[name] for row in rows], target, times, gap)
        for name, kind in names.items()
    ]


class Report(report.Report):
    FORMAT = "covey-bench-models"
    ROW = Row

    def tables(self) -> list[str]:
        everything = [row for row in self.rows if isinstance(row, Row)]
        everything.sort(key=lambda row: (row.ranks, row.name, row.bytes))
        tables, tunings, verdicts = [], [], []
        for part, (title, columns) in _TABLES.items():
            own = [row for row in everything if row.part == part]
            rows, tuned = ([row for row in own if row.tunes == tunes and not row.wrong] for tunes in (False, True))
            tables.append(_table(title, "", rows, _COMMON | columns))
            settings = {name: _time(name) for row in tuned for name in row.seconds}
            tunings.append(_table(f"{title}, at other settings", "", tuned, settings))
            is_whole = not any(failure.startswith((f"{part},", f"{part} x")) for failure in self.failures)
            if rows:
                verdicts += _verdicts(part, rows, "" if is_whole else "**incomplete**")
        legend = "Times are microseconds a call. A ratio is the peer's time, at its fastest setting, over Covey's."
        header = ["", "Target", "Geometric mean", ""]
        return [legend * any(tables), *tables, *tunings, table("Targets", "", header, verdicts)]
