"""Seeded faults at random moments: no hang, no wrong result reported as success, the right rank blamed, nothing leaked.

CHAOS_SEED picks other rounds, and CHAOS_ROUNDS and CHAOS_GPU_ROUNDS say how many.
"""

import dataclasses
import functools
import os
import time

import pytest
from harness import card, chaos, cuda
from harness.cases import LARGE, SMALL, TIGHT, VERBS
from harness.namespaces import WIRED
from harness.observe import the_one
from harness.placements import placement_of
from harness.pool import Pool

ROUNDS, SHORT = int(os.environ.get("CHAOS_ROUNDS", "64")), len(chaos.KINDS)
KINDS_OF_CALL = [(SMALL, "plain"), (LARGE, "plain"), (LARGE, "window")]
QUIET = {"COVEY_LOG": "off"}
MIB = 1 << 20
SLACK_MIB = 4  # two of the pages that a driver takes for its own tables
STRETCH = 20  # rounds between looks at the whole card, for which the other ranks must end


def play(pool, placement, plan, settings, **start):
    print(plan)
    placement = dataclasses.replace(placement, hosts=plan.layout or "")
    work = functools.partial(chaos.play, plan=plan)
    told = pool.run(placement, plan.size, work, settings, connect=False, dying=plan.dying, **start)
    if plan.fault != "kill twice":
        the_one(told)


@pytest.mark.parametrize("number", [pytest.param(n, marks=[pytest.mark.slow] * (n >= SHORT)) for n in range(ROUNDS)])
def test_a_round_on_host_memory(pool, request, number):
    plan, placement = chaos.draw(number, on_gpu=False), placement_of("host", "processes")
    if plan.fault == "cut":
        play(pool, placement, plan, QUIET | WIRED, wrapper=request.getfixturevalue("own_network"))
    else:
        play(pool, placement, plan, QUIET)


class Witness:
    """A process that takes part in every round and is never killed, so that all it leaks adds up."""

    def __init__(self, pool, placement):
        self.pool, self.placement = pool, placement
        self.environment = pool.environment(placement)
        self.process = pool.take(self.environment)
        pool.idle.append(self.process)

    def seat(self, rank, size):
        self.pool.idle.remove(self.process)
        seated = [self.pool.take(self.environment) for _ in range(size - 1)]
        seated.insert(rank, self.process)
        self.pool.idle += reversed(seated)

    def run(self, work):
        self.seat(0, 1)
        return self.pool.run(self.placement, 1, lambda me: work(), connect=False)[0]

    def objects(self):
        """How many things of the driver's it holds. Only the simulator tells."""
        return self.run(lambda: cuda.make("simulator_count_objects")) if self.placement.backend != "gpu" else None

    def free_bytes(self):
        """Of the GPU, once the others have gone."""
        others, self.pool.idle = [each for each in self.pool.idle if each is not self.process], [self.process]
        assert not self.pool.retire(others, 30)
        return self.run(cuda.free_bytes)

    def load_kernels(self):
        steps = [chaos.Step("call", verb, count, 0, kind) for verb in VERBS for count, kind in KINDS_OF_CALL]
        steps += [chaos.Step("messages", "all_to_all", count, 0, kind) for count, kind in KINDS_OF_CALL]
        steps += [chaos.Step(way, "all_reduce", LARGE, 0, "plain") for way in ("request", "replay", "split")]
        plan = dataclasses.replace(chaos.draw(0, True), steps=steps)
        work = functools.partial(chaos.warm_up, plan=plan, other_calls=chaos.DISAGREEMENTS)
        for hosts in ("", "even"):
            self.seat(0, 3)
            self.pool.run(dataclasses.replace(self.placement, hosts=hosts), 3, work, TIGHT, connect=False)


class Ledger:
    """Where a GPU's memory goes: round by round in the witness, and stretch by stretch on the whole card."""

    def __init__(self, witness):
        self.witness, self.lines = witness, []
        self.free, self.own = witness.free_bytes(), self.own_mib()
        self.lines.append(f"at first {self.free / MIB:g} MiB are free, and the witness holds {self.own}")

    def own_mib(self):
        return card.holders().get(self.witness.process.child.pid) if self.witness.placement.backend == "gpu" else None

    def lost_mib(self):
        return (self.free - self.witness.free_bytes()) / MIB

    def note(self, plan, seat):
        if (own := self.own_mib()) != self.own:
            self.lines.append(f"the witness goes from {self.own} to {own} MiB as rank {seat} of {plan}")
            self.own = own
        if (plan.number + 1) % STRETCH == 0:
            self.lines.append(f"after {plan.number + 1} rounds {self.lost_mib():g} MiB are lost; the witness has {own}")

    def assert_balanced(self):
        deadline = time.monotonic() + 5  # the driver may free what an ended process held a moment late
        while (lost := self.lost_mib()) > SLACK_MIB and time.monotonic() < deadline:
            time.sleep(0.1)
        account = "\n".join([f"{lost:g} MiB are lost in all", *self.lines, card.report()])
        if lost > SLACK_MIB:
            pytest.fail(account, pytrace=False)
        print(account)


@pytest.mark.alone
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("backend", "keeps_kernels"),
    [
        pytest.param("simulator", False, id="simulator", marks=pytest.mark.slow),
        pytest.param("simulator", True, id="simulator-lasting", marks=pytest.mark.slow),
        pytest.param("gpu", True, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_rounds_on_gpu_memory(tmp_path, backend, keeps_kernels):
    placement, pool = placement_of(backend, "turns"), Pool(tmp_path)
    try:
        witness = Witness(pool, placement)
        if keeps_kernels:
            pool.run(placement, 1, chaos.keep_kernels_loaded, QUIET | TIGHT, connect=False)
        witness.load_kernels()
        witness.run(cuda.fill_stream_pool)
        ledger, objects = Ledger(witness), witness.objects()
        for number in range(int(os.environ.get("CHAOS_GPU_ROUNDS", SHORT))):
            plan = chaos.draw(number, on_gpu=True)
            spared = [rank for rank in range(plan.size) if rank not in plan.dying]
            seat = spared[number % len(spared)]
            witness.seat(seat, plan.size)
            play(pool, placement, plan, QUIET | TIGHT)
            assert witness.objects() == objects
            ledger.note(plan, seat)
        ledger.assert_balanced()
    finally:
        pool.close()
