"""The rows that the ranks report, as lines, as Markdown and as JSON."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from covey.bench.markdown import escape
from covey.bench.results import BenchError, format_figure, format_size

COVEY, POOL, SILENT = "Covey", "Covey, pool", "no communication"
MIB = 1 << 20


def is_peer(contender: str) -> bool:
    return not contender.startswith((COVEY, SILENT))


@dataclass
class Row:
    """What all contenders took for one thing."""

    part: str
    ranks: int
    name: str
    bytes: int  # 0 for a training step
    seconds: dict[str, float]  # the median over the turns, on the slowest rank
    correct: dict[str, bool]

    @property
    def key(self) -> tuple[str, int, str, int]:
        return self.part, self.ranks, self.name, self.bytes

    @property
    def wrong(self) -> list[str]:
        return [name for name, correct in self.correct.items() if not correct and name != SILENT]

    @property
    def peer(self) -> float:
        return min(seconds for name, seconds in self.seconds.items() if is_peer(name))

    @property
    def ratio(self) -> float:
        return self.peer / self.seconds[COVEY]

    def __str__(self) -> str:
        scale, unit = (1e6, "us") if self.bytes else (1e3, "ms")
        times = "; ".join(f"{name} {format_figure(seconds * scale)}" for name, seconds in self.seconds.items())
        verdict = f"WRONG RESULT: {'; '.join(self.wrong)}" if self.wrong else f"{self.ratio:.2f}x"
        size = f" {format_size(self.bytes)}" if self.bytes else ""
        return f"{self.part} x{self.ranks} {self.name}{size}: {verdict} ({unit}: {times})"


@dataclass
class Report:
    FORMAT: ClassVar[str] = "covey-bench-pytorch"
    ROW: ClassVar[type[Row]] = Row

    heading: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def add(self, row: Row) -> None:
        """In place of an earlier time of the same thing."""
        self.rows = [old for old in self.rows if old.key != row.key] + [row]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": self.FORMAT, "version": 1, **dataclasses.asdict(self)}, indent=1))

    @classmethod
    def load(cls, paths: list[Path]) -> "Report":
        """Where files measured the same thing, the later counts."""
        reports = []
        for path in paths:
            try:
                saved = json.loads(path.read_text())
                if (saved["format"], saved["version"]) != (cls.FORMAT, 1):
                    raise ValueError
                measured = [cls.ROW(**row) for row in saved["rows"]]
                reports.append(cls(saved["heading"], measured, saved["notes"], saved["failures"]))
            except (ValueError, KeyError, TypeError) as error:
                raise BenchError(f"{path} was not written by this benchmark's --json") from error
        rows = {row.key: row for report in reports for row in report.rows}
        notes = dict.fromkeys(note for report in reports for note in report.notes)
        failures = [failure for report in reports for failure in report.failures]
        return cls(" ".join(report.heading for report in reports), list(rows.values()), list(notes), failures)

    def markdown(self) -> str:
        remarks = "\n".join(f"- {escape(note)}" for note in self.notes + self.failures)
        return "\n\n".join(filter(None, [escape(self.heading), *self.tables(), remarks])) + "\n"

    def tables(self) -> list[str]:
        cuda, host, train = ([r for r in self.rows if r.part == p and not r.wrong] for p in ("cuda", "host", "train"))
        return [
            _collectives("CUDA tensors: Covey / NCCL at its faster setting", cuda),
            _collectives("CPU tensors: Covey / Gloo at its faster setting", host),
            _training(train),
            table("Targets", "", ["Against", "Target", "Measured", ""], _targets(cuda, host, train)),
        ]


def table(title: str, legend: str, header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] + ["--:"] * (len(header) - 1), *rows]]
    return "\n\n".join(filter(None, [f"### {title}", legend, "\n".join(lines)])) if rows else ""


def _collectives(title: str, rows: list[Row]) -> str:
    sizes = sorted({row.bytes for row in rows})
    lines = []
    for name, ranks in sorted({(row.name, row.ranks) for row in rows}):
        own = [row for row in rows if (row.name, row.ranks) == (name, ranks)]
        cells = {r.bytes: f"{format_figure(r.seconds[COVEY] * 1e6)} / {format_figure(r.peer * 1e6)}" for r in own}
        mean = statistics.geometric_mean(row.ratio for row in own)
        lines.append([f"{name} x{ranks}", *(cells.get(size, "-") for size in sizes), f"{mean:.2f}x"])
    legend = "Microseconds a call. The ratio is the peer's time over Covey's, as a geometric mean over the row."
    return table(title, legend, ["", *map(format_size, sizes), "ratio"], lines)


def _training(rows: list[Row]) -> str:
    lines = []
    for row in sorted(rows, key=lambda row: (row.name, row.ranks)):
        silent = row.seconds[SILENT]
        steps = row.peer, row.seconds[COVEY], row.seconds[POOL]
        cells = [f"{step * 1e3:.1f} ({(step - silent) * 1e3:.1f})" for step in steps]
        ratios = [f"{row.peer / step:.2f}x" for step in steps[1:]]
        lines.append([f"{row.name} x{row.ranks}", f"{silent * 1e3:.1f}", *cells, *ratios])
    legend = "Milliseconds a step, and in brackets the exposed communication. A ratio is the peer's time over Covey's."
    header = ["", SILENT, "peer at its faster setting", COVEY, POOL, "ratio", "with the pool"]
    return table("A training step", legend, header, lines)


def _target(against: str, rows: list[Row], each: float, mean: float = 0) -> list[str]:
    ratios = [row.ratio for row in rows]
    measured = statistics.geometric_mean(ratios)
    short = sum(ratio < each for ratio in ratios)
    return [
        against,
        f"{mean:g}x as a mean, and {each:g}x in each cell" if mean else f"{each:g}x in each cell",
        f"{measured:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}; {short} of {len(ratios)} cells under {each:g}x)",
        "**missed**" if short or measured < mean else "met",
    ]


def _targets(cuda: list[Row], host: list[Row], train: list[Row]) -> list[list[str]]:
    plain = [row for row in cuda if row.name.endswith("plain")]
    targets = [
        ("NCCL, all-reduce of plain tensors under 1 MiB", [row for row in plain if row.bytes < MIB], 1),
        ("NCCL, the same from 1 MiB up", [row for row in plain if row.bytes >= MIB], 1.5),
        ("Gloo, CPU tensors", host, 1.5, 5),
        ("The peer, a training step without the pool", train, 1),
    ]
    return [_target(*target) for target in targets if target[1]]
