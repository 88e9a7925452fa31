"""One round of chaos: ranks make random calls, a fault strikes at a random moment, and the survivors go on."""

import contextlib
import dataclasses
import itertools
import os
import random
import signal
import threading

import pytest

import covey
from harness import observe, reference
from harness.cases import LARGE, SMALL, VERBS, trial_on
from harness.namespaces import ADDRESS, drop_packets, wire_up
from harness.placements import LAYOUTS
from harness.pool import TIME_SCALE

SEED = int(os.environ.get("CHAOS_SEED", "1"))

# Rounds take these in turn: the fault, and whether the ranks are on several hosts.
KINDS = [
    ("kill", False),
    ("kill", True),
    ("stop", False),
    ("disagree", True),
    ("cut", True),
    ("disagree", False),
    ("stop", True),
    ("kill twice", None),
]
ERRORS = {
    "kill": (covey.PeerLostError, "died"),
    "kill twice": (covey.PeerLostError, "died"),
    "stop": (covey.TimeoutError, "silent"),
    "cut": ((covey.TimeoutError, covey.PeerLostError), "silent"),  # 10 s of silence may come before a split's deadline
    "disagree": (covey.MismatchError, None),
}
DISAGREEMENTS = [{"count": SMALL + 1}, {"count": LARGE}, {"type": "int32"}, {"op": "max"}, {"verb": "all_gather"}]


@dataclasses.dataclass(frozen=True)
class Step:
    way: str  # "call", "request", "messages", "replay", or "split" for a call on a new child
    verb: str
    count: int
    root: int
    kind: str


@dataclasses.dataclass(frozen=True)
class Round:
    number: int
    fault: str
    size: int
    layout: str | None
    victims: tuple
    delays: tuple  # seconds from the first call to the fault, and from its report to the second death
    steps: tuple
    turn: int  # the call before which the victim disagrees
    disagreement: dict

    @property
    def dying(self):
        return self.victims if self.fault.startswith("kill") else ()


def draw(number, on_gpu):
    chance = random.Random(f"{SEED} {number}")
    fault, across = KINDS[number % len(KINDS)]
    fault = "stop" if fault == "cut" and on_gpu else fault
    across = chance.random() < 0.5 if across is None else across
    size = chance.randint(4 if fault == "kill twice" else 3, 4 if on_gpu or fault == "cut" else 6)
    ways = ["call", "call", "call", "request", "messages", "split", *["replay"] * on_gpu]
    counts = [1, SMALL, LARGE] if on_gpu else [1, SMALL, LARGE, 100_003]
    steps = [
        Step(
            way,
            {"messages": "all_to_all", "split": "all_reduce"}.get(way) or chance.choice(VERBS),
            chance.choice(counts),
            chance.randrange(size),
            "plain" if way == "split" else chance.choice(["plain", "plain", "window"]),
        )
        for way in chance.choices(ways, k=4)
    ]
    return Round(
        number,
        fault,
        size,
        chance.choice(list(LAYOUTS)) if across and fault != "cut" else None,
        tuple(chance.sample(range(size), 2 if fault == "kill twice" else 1)),
        (chance.uniform(0, 0.06), chance.choice([0, 0.001, 0.004, 0.02]) * chance.random()),
        (*steps, Step("call", "all_reduce", SMALL, 0, "plain")),
        chance.randrange(12),
        chance.choice(DISAGREEMENTS),
    )


def verify(trial):
    """A host call that has returned has reported success, whatever has happened to the communicator since."""
    if trial.me.placement.is_gpu:
        trial.me.finish(trial.comm)
    if trial.expected is not None:
        reference.assert_same_bits(trial.me.get(trial.out), trial.expected, f"the output of {trial.case}")


class Caller:
    """Makes one step's call again and again, with new data each time."""

    def __init__(self, me, comm, step, patience):
        self.me, self.comm, self.step, self.options = me, comm, step, {"timeout": patience}
        fields = {"verb": step.verb, "count": step.count, "root": step.root, "by_messages": step.way == "messages"}
        self.trial = None if step.way == "split" else trial_on(me, comm, kind=step.kind, **fields)
        if step.way == "replay":
            with me.capture() as self.graph:
                self.trial.call(**self.options)

    def __call__(self, seed):
        if self.step.way == "split":
            return self.call_on_child(seed)
        self.trial.reseed(seed)
        if self.step.way == "replay":
            self.graph.replay()
        elif self.step.way == "request":
            self.trial.call(wait=False, **self.options).synchronize()
        else:
            with self.comm.group() if self.step.way == "messages" else contextlib.nullcontext():
                self.trial.call(**self.options)
        verify(self.trial)

    def call_on_child(self, seed):
        color = (self.comm.rank + seed) % 3 == 0
        with self.comm.split(int(color), -self.comm.rank, connect_timeout=self.options["timeout"]) as child:
            trial = trial_on(self.me, child, count=self.step.count, seed=seed)
            trial.call(**self.options)
            verify(trial)


def strike(plan, delay):
    number = signal.SIGSTOP if plan.fault == "stop" else signal.SIGKILL
    timer = threading.Timer(delay, drop_packets if plan.fault == "cut" else lambda: os.kill(os.getpid(), number))
    timer.start()
    return timer


def call_until_it_fails(me, comm, callers, plan):
    is_victim = me.rank == plan.victims[0]
    odd = trial_on(me, comm, **plan.disagreement if is_victim else {})
    me.meet()
    timer = strike(plan, plan.delays[0]) if is_victim and plan.fault != "disagree" else None
    with pytest.raises(covey.Error) as caught:
        for turn in itertools.count():
            if plan.fault == "disagree" and turn == plan.turn:
                odd.call()
                me.finish(comm)
                pytest.fail("an all-reduce on which the ranks disagree reported success")
            callers[turn % len(callers)](turn)
    if timer:
        timer.join()
    me.drain()
    return caught.value


def check_blame(error, comm, plan):
    kind, cause = ERRORS[plan.fault]
    assert isinstance(error, kind) and error.cause == cause, f"{error!r}, with the cause {error.cause}"
    assert plan.victims[0] in error.job_ranks and set(error.job_ranks) <= set(plan.victims), (error.job_ranks, error)
    if plan.fault == "kill twice":
        return None
    own = observe.raised(kind, observe.wait_for_failure, comm)  # the first may have been a child's
    assert own.ranks == own.job_ranks == list(plan.victims), own
    return str(own).partition("\n")[0]


def recover(me, comm, plan, stack):
    """Shrinks until a communicator of the survivors alone has made a call."""
    survivors = [rank for rank in range(me.size) if rank not in plan.victims]
    for attempt in range(4):
        comm = comm.shrink(plan.victims if plan.fault == "disagree" else None, timeout=me.timeout)
        stack.enter_context(closing(comm))
        assert set(survivors) <= set(comm.job_ranks) and plan.victims[0] not in comm.job_ranks, comm.job_ranks
        try:
            trial = trial_on(me, comm, count=LARGE)
            for seed in itertools.count(100 * attempt):
                trial.reseed(seed)
                trial.call()
                verify(trial)
                if comm.job_ranks == survivors:
                    return
        except covey.PeerLostError as error:
            assert error.job_ranks == list(plan.victims[1:]), error
            me.drain()
    pytest.fail("the survivors shrank four times, and still hold a victim")


@contextlib.contextmanager
def closing(comm):
    try:
        yield comm
    finally:
        with contextlib.suppress(covey.Error):
            comm.close()


@contextlib.contextmanager
def life(me, plan):
    """A communicator and its callers. Afterwards nothing of them is left, the harness's arrays included."""
    outer = me.cleanup
    patience = 1.0 * TIME_SCALE * (2 if me.placement.is_gpu else 1) if plan.fault in ("stop", "cut") else me.timeout
    with contextlib.ExitStack() as me.cleanup, contextlib.ExitStack() as stack:
        through = ADDRESS if plan.fault == "cut" else me.exchange
        comm = covey.connect(through, me.rank, me.size, timeout=me.timeout, connect_timeout=30, device=me.device)
        stack.enter_context(closing(comm))
        if me.placement.is_gpu:  # compiles and loads the kernels, for which the callers have no patience
            for step in plan.steps:
                Caller(me, comm, step, me.timeout)(0)
        yield comm, [Caller(me, comm, step, patience) for step in plan.steps], stack
    me.cleanup = outer


def live_through(me, plan):
    processes = me.exchange(os.getpid())
    with life(me, plan) as (comm, callers, stack):
        error = call_until_it_fails(me, comm, callers, plan)
        if me.rank != plan.victims[0]:
            if me.rank in plan.victims:
                strike(plan, plan.delays[1])
                with contextlib.suppress(covey.Error):
                    recover(me, comm, plan, stack)
                threading.Event().wait()
            try:
                told = check_blame(error, comm, plan)
                recover(me, comm, plan, stack)
            finally:
                if plan.fault == "stop" and me.rank == (plan.victims[0] + 1) % me.size:
                    os.kill(processes[plan.victims[0]], signal.SIGCONT)
        elif plan.fault == "disagree":
            told = check_blame(error, comm, plan)
        else:  # it must not come to think that it is the job
            told = None
            observe.raised(covey.Error, comm.shrink, connect_timeout=2 * TIME_SCALE)
        me.meet()
    return told


LASTING = []


def keep_kernels_loaded(me):
    """A real driver keeps some memory each time that a module is loaded again, so one communicator stays open."""
    comm = covey.connect(me.exchange, 0, 1, device=me.device)
    LASTING.append((comm, comm.window(1, "uint8", me.device)))


def warm_up(me, plan, other_calls=()):
    """The driver keeps some things from their first use on."""
    with life(me, plan) as (comm, _, _):
        for fields in other_calls:
            trial_on(me, comm, **fields).run()
        me.meet()


def play(me, plan):
    """Returns the first line of the error, if all must have been told the same."""
    if plan.fault == "cut":
        wire_up(me)
    if me.placement.is_gpu:
        warm_up(me, plan)
    before = observe.usage(me, gpu=False)
    told = live_through(me, plan)
    observe.assert_no_growth(me, before)
    return told
