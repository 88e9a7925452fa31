"""One rank: the groups that contend in it, and the clock. Ranks agree through a Gloo group of their own."""

import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from covey.bench.plan import BUDGET_BLOCKS, RESIDENT_BLOCKS
from covey.bench.results import Machine
from covey.torch import _dispatch

from .report import COVEY

ONE_CORE = "Gloo, one core"


@dataclass
class Contender:
    name: str
    group: Any
    cores: list[int] | None = None
    blocks: int = 0  # NCCL's limit, if it has one


@dataclass
class Rank:
    index: int
    size: int
    device: torch.device
    machine: Machine
    timeout: timedelta
    say: Callable[[str], None]  # a note for the report
    turn: Path  # names the contender that ran last, for the report of a failure
    dropped: set[str]  # settings of the peer that have failed
    _covey_groups: list[Any] = field(default_factory=list)

    @functools.cached_property
    def contenders(self) -> list[Contender]:
        """The peer at each of its settings, and then Covey."""
        peers, cores = (self._nccl(), None) if self.device.type == "cuda" else (self._gloo(), self._share_of_cores())
        peers = [each for each in peers if each.name not in self.dropped] or peers
        return [*peers, Contender(COVEY, self.new_covey_group(), cores)]

    def new_covey_group(self, members: list[int] | None = None, **settings: int) -> Any:
        with mock.patch.dict(os.environ, {f"COVEY_{name.upper()}": str(value) for name, value in settings.items()}):
            group = self._new_group("covey", members=members)
        self._covey_groups += [group] * (group is not None)
        return group

    def new_peer_group(self, members: list[int] | None = None, blocks: int = 0) -> Any:
        if self.device.type != "cuda":
            return self._new_group("gloo", members=members)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self.timeout
        if blocks:
            options.config.max_ctas = blocks
        return self._new_group("nccl", options, members)

    def make_way_for(self, contender: Contender) -> None:
        """A group of Covey's puts kernels into PyTorch's dispatcher, which slow other backends' calls down."""
        if self.index == 0:
            self.turn.write_text(contender.name)
        for group in self._covey_groups:
            (_dispatch.enrol if contender.group in self._covey_groups else _dispatch.withdraw)(group)
        for thread in os.listdir("/proc/self/task") if contender.cores else []:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), contender.cores)

    def _new_group(self, backend: str, options: Any = None, members: list[int] | None = None) -> Any:
        """Gives None to a rank that is not one of `members`."""
        group = dist.new_group(members, backend=backend, timeout=self.timeout, pg_options=options)
        if members and self.index not in members:
            return None
        total = torch.tensor([self.index + 1.0], device=self.device)
        dist.all_reduce(total, group=group)
        if total.item() != sum(member + 1 for member in members or range(self.size)):
            raise RuntimeError(f"the first all-reduce of {backend} gave {total.item()}")
        return group

    def _nccl(self) -> list[Contender]:
        """Beyond RESIDENT_BLOCKS on one GPU, NCCL can hang."""
        sharers = self.machine.sharers(self.size)
        most = max(1, RESIDENT_BLOCKS // sharers)
        found = []
        for blocks in dict.fromkeys([min(BUDGET_BLOCKS, most), most if sharers > 1 else None]):
            name = f"NCCL, {blocks or 'default'} blocks"
            found.append(Contender(name, self.new_peer_group(blocks=blocks or 0), blocks=blocks or 0))
        self.say(f"NCCL {'.'.join(map(str, dist.ProcessGroupNCCL.get_runtime_nccl_version()))} ran.")
        return found

    def _share_of_cores(self) -> list[int] | None:
        """As many for every rank, or none if there are too few."""
        return self.machine.cores[self.index :: self.size][: len(self.machine.cores) // self.size] or None

    def _gloo(self) -> list[Contender]:
        group, share = self.new_peer_group(), self._share_of_cores()
        alone = [Contender(ONE_CORE, group, share[:1])] if share and len(share) > 1 else []
        return [Contender("Gloo", group, share), *alone]

    def finish(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def meet(self) -> None:
        self.finish()
        self.greatest([0])

    def greatest(self, values: list[float]) -> list[float]:
        """Of each value, over the ranks."""
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def all_agree(self, verdicts: dict[str, bool]) -> dict[str, bool]:
        faults = self.greatest([float(not verdict) for verdict in verdicts.values()])
        return {name: not fault for name, fault in zip(verdicts, faults, strict=True)}

    def time(self, contender: Contender, call: Callable[[], object], calls: int, lead: bool = False) -> float:
        """Seconds a call on this rank. A barrier lets ranks go at different times, which an untimed lead evens out."""
        self.make_way_for(contender)
        self.meet()
        if lead:
            call()
            self.finish()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        self.finish()
        return (time.perf_counter() - start) / calls

    def take_turns(self, turns: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
        """The median of each one's times on the slowest rank. Each round starts with another, against drift."""
        names = list(turns)
        times: dict[str, list[float]] = {name: [] for name in names}
        for first in range(rounds):
            for name in names[first % len(names) :] + names[: first % len(names)]:
                times[name].append(turns[name]())
        return {name: statistics.median(self.greatest(times[name])) for name in names}
