"""The file of results, and the Markdown that is made of it."""

import dataclasses
import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from covey.bench.markdown import _table, escape
from covey.bench.results import BenchError, Cell, Machine, bus_factor, format_figure, format_size

from .jobs import COVEY, Job, Outcome, Ranks, Row
from .plans import TIMED

FORMAT = "covey-nccl-tests 1"
TOLERANCE = 0.03


class Reference(NamedTuple):
    """A time of `covey bench`."""

    ranks: int
    cell: Cell
    seconds: float


@dataclass
class Report:
    part: str
    machine: Machine
    dates: list[str]  # of the runs that it holds
    planned: list[Job]
    outcomes: dict[Job, Outcome] = field(default_factory=dict)
    references: list[Reference] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # of `covey bench`
    inherited: list[str] = field(default_factory=list)  # NCCL's variables that the caller had set

    def has_passed(self, job: Job) -> bool:
        return job in self.outcomes and not self.outcomes[job].failure

    @property
    def passed(self) -> list[Outcome]:
        return [self.outcomes[job] for job in self.planned if self.has_passed(job)]

    @property
    def is_good(self) -> bool:
        whole = len(self.passed) == len(self.planned) and not self.failures
        return whole and (self.part == "check" or not _misses(self))


def save(report: Report, path: Path) -> None:
    """Replaces the file in one step, so that it is whole whenever the program is stopped."""
    document = {"format": FORMAT, **vars(report), "machine": dataclasses.asdict(report.machine)}
    document["outcomes"] = [vars(outcome) for outcome in report.outcomes.values()]
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(document) + "\n")
    partial.replace(path)


def _job(values: list[Any]) -> Job:
    job = Job(*values)
    return job._replace(ranks=Ranks(*job.ranks), more=tuple(job.more))


def load(path: Path) -> Report:
    try:
        found = json.loads(path.read_text())
        if found["format"] != FORMAT:
            raise ValueError(found["format"])
        report = Report(found["part"], Machine(**found["machine"]), found["dates"], list(map(_job, found["planned"])))
        for entry in found["outcomes"]:
            outcome = Outcome(**entry | {"job": _job(entry["job"]), "rows": [Row(*row) for row in entry["rows"]]})
            report.outcomes[outcome.job] = outcome
        report.references = [Reference(ranks, Cell(*cell), seconds) for ranks, cell, seconds in found["references"]]
        report.failures, report.inherited = found["failures"], found["inherited"]
    except (ValueError, KeyError, TypeError) as error:
        raise BenchError(f"{path} is not a file of nccl-tests' results ({error!r})") from error
    return report


def _checks(report: Report) -> Iterator[str]:
    groups: dict[tuple[str, str, str], list[Job]] = {}
    for job in report.planned:
        groups.setdefault(("processes" if job.ranks.processes > 1 else "threads", job.buffers, job.mode), []).append(
            job
        )
    rows = []
    for name, jobs in groups.items():
        passed = [report.outcomes[job] for job in jobs if report.has_passed(job)]
        ranks = statistics.mode(job.ranks for job in jobs)
        checked = sum(len(outcome.rows) for outcome in passed)
        rows.append([str(ranks), *name[1:], f"{len(passed)} of {len(jobs)}", str(checked)])
    yield _table(["Ranks", "Buffers", "Mode", "Launches that passed", "Their rows"], rows, text_columns=3)


def _name(job: Job) -> str:
    return f"{job.program} x{job.ranks.size} {job.buffers} {job.mode}"


def _bus_bandwidth(job: Job, size: int, seconds: float) -> str:
    return format_figure(size / seconds * bus_factor(TIMED[job.program], job.ranks.size) / 1e9)


def _comparison(report: Report) -> Iterator[str]:
    sweeps = [job for job in report.planned if job.library == COVEY and job.first < job.last]
    rows = []
    for job in sweeps:
        same = [outcome for outcome in report.passed if outcome.job._replace(library=COVEY) == job]
        ours = [row.seconds for outcome in same if outcome.job == job for row in outcome.rows]
        peers = [outcome.rows for outcome in same if outcome.job != job]
        theirs = [min(row.seconds for row in settings) for settings in zip(*peers, strict=True)]
        if ours and theirs:
            pairs = list(zip(ours, theirs, strict=True))
            times = [" / ".join(format_figure(seconds * 1e6) for seconds in pair) for pair in pairs]
            bus = " / ".join(_bus_bandwidth(job, job.sizes[-1], seconds) for seconds in pairs[-1])
            ratio = statistics.geometric_mean(peer / own for own, peer in pairs)
            rows.append([_name(job) + " (one setting)" * (len(peers) == 1), *times, bus, f"{ratio:.2f}x"])
    if rows:
        yield "### Covey / NCCL at its faster setting"
        yield (
            "Microseconds a call, float32, out of place. The bus bandwidth, in GB/s, is at the largest size. The ratio "
            "is NCCL's time over Covey's, as a geometric mean over the row."
        )
        yield _table(["", *map(format_size, sweeps[0].sizes), "bus", "ratio"], rows)


def cell_of(job: Job) -> Cell:
    """Only at its last size does nccl-tests use the same memory in each call, as `covey bench` does."""
    return Cell(TIMED[job.program], "float32", job.sizes[-1], job.mode, job.buffers)


def _agreement(report: Report) -> dict[Job, tuple[float, float]]:
    """Covey's seconds under nccl-tests, and under `covey bench`."""
    known = {(ranks, cell): seconds for ranks, cell, seconds in report.references}
    return {
        outcome.job: (outcome.rows[-1].seconds, known[point])
        for outcome in report.passed
        if outcome.job.library == COVEY and (point := (outcome.job.ranks.size, cell_of(outcome.job))) in known
    }


def _misses(report: Report) -> list[Job]:
    """What was not measured is missed."""
    near = {job for job, (tests, own) in _agreement(report).items() if abs(own / tests - 1) <= TOLERANCE}
    return [job for job in report.planned if job.library == COVEY and job not in near]


def _against_bench(report: Report) -> Iterator[str]:
    misses = _misses(report)
    rows = []
    for job, (tests, own) in _agreement(report).items():
        figures = [_bus_bandwidth(job, job.sizes[-1], seconds) for seconds in (tests, own)]
        verdict = "no" if job in misses else "yes"
        rows.append([_name(job), format_size(job.sizes[-1]), *figures, f"{own / tests - 1:+.1%}", verdict])
    counted = sum(job.library == COVEY for job in report.planned)
    yield "### Covey's bus bandwidth under nccl-tests and under `covey bench`"
    yield f"GB/s. {counted - len(misses)} of the {counted} cells are within {TOLERANCE:.0%}."
    if rows:
        yield _table(["", "size", "nccl-tests", "`covey bench`", "difference", f"within {TOLERANCE:.0%}"], rows)


def render(report: Report) -> str:
    heading = f"{', '.join(report.dates)}. {escape(str(report.machine))}."
    versions = {outcome.version for outcome in report.passed if outcome.job.library != COVEY}
    heading += "".join(f" NCCL {version}." for version in sorted(filter(None, versions)))
    if any(job.ranks.size > report.machine.gpus for job in report.planned):
        heading += " Ranks share one GPU." if report.machine.gpus == 1 else " Some ranks share GPUs."
    blocks = [heading + "".join(f" With {escape(setting)}." for setting in report.inherited)]
    blocks += _checks(report) if report.part == "check" else [*_comparison(report), *_against_bench(report)]
    outcomes = [report.outcomes[job] for job in report.planned if job in report.outcomes]
    failures = [f"{outcome.job}: {outcome.failure}" for outcome in outcomes if outcome.failure]
    left = len(report.planned) - len(outcomes)
    blocks.append(f"Of {len(report.planned)} launches, {len(failures)} failed and {left} did not run to their end.")
    if failures or report.failures:
        blocks.append("\n".join(f"- {escape(line.splitlines()[0])}" for line in failures + report.failures))
    return "\n\n".join(blocks) + "\n"
