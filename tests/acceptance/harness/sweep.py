"""Runs many cases back to back, and compares every byte of the memory around them with what it must hold.

A batch lays its buffers out in arenas, one for each kind of memory, between canaries. It costs one copy in and one out,
and nothing separates its calls, so that a call which overtakes the one before it shows.
"""

import contextlib
import dataclasses
import threading

import numpy as np

import covey

KINDS = ("plain", "window", "registered")
CANARY = 64
BATCH_STEPS = 24
BATCH_BYTES = 4 << 20
MOST_BREAKDOWNS = 2


@dataclasses.dataclass(frozen=True)
class Step:
    cases: tuple
    grouped: bool = False
    detached: bool = False  # wait=False
    captured: bool = False


def most_bytes(step):
    """At least what a step takes of any arena, on any rank."""
    total = 0
    for case in step.cases:
        longest = max(map(max, case.counts) if case.verb == "all_to_all" and case.counts else case.pieces())
        pieces = 1 if case.verb in ("all_reduce", "reduce", "broadcast") else case.size
        total += 2 * longest * pieces * case.dtype.itemsize + 1024
    return total


def batches_of(steps):
    batch, filled = [], 0
    for step in steps:
        if batch and (len(batch) == BATCH_STEPS or filled + most_bytes(step) > BATCH_BYTES):
            yield batch
            batch, filled = [], 0
        batch.append(step)
        filled += most_bytes(step)
    yield batch


class Arena:
    def __init__(self, me, kind, size):
        self.memory = me.allocate(size, kind)
        self.canaries = np.resize(np.arange(101 + me.rank, 198, dtype=np.uint8), size)
        self.before, self.after = self.canaries.copy(), self.canaries.copy()
        self.filled, self.owners = 0, []

    def clear(self):
        self.before[: self.filled] = self.after[: self.filled] = self.canaries[: self.filled]
        self.filled, self.owners = 0, []

    def reserve(self, step, case, role, count, shift):
        first, element = self.filled, case.dtype.itemsize
        start = first + CANARY + shift % 16 * element
        self.filled = (start + count * element + 2 * CANARY - 1) // CANARY * CANARY
        self.owners.append((first, self.filled, start, count, f"the {role} of {case} in {describe(step)}", case.dtype))
        return start

    def view(self, start, values, images):
        for image in images:
            image[start : start + values.nbytes] = values.view(np.uint8)
        return self.memory[start : start + values.nbytes].view(values.dtype)

    def faults(self, me):
        found = me.get(self.memory[: self.filled])
        if np.array_equal(found, self.after[: self.filled]):
            return
        for first, end, start, count, owner, dtype in self.owners:
            wrong = np.flatnonzero(found[first:end] != self.after[first:end]) + first
            if wrong.size:
                index, last = (wrong[[0, -1]] - start) // dtype.itemsize
                at = slice(start + index * dtype.itemsize, start + (index + 1) * dtype.itemsize)
                values = [f"{each[at].view(dtype)[0]} ({each[at].tobytes().hex()})" for each in (found, self.after)]
                yield (
                    f"rank {me.rank}, {owner}: {wrong.size} wrong bytes in elements {index} to {last} of {count}; "
                    f"the first is {values[0]}, not {values[1]}"
                )


def describe(step):
    ways = [name for name in ("grouped", "detached", "captured") if getattr(step, name)]
    return f"a step of {len(step.cases)} {ways}"


def lay_out(me, arenas, step, case):
    """Returns the arguments of the case's call."""
    case = dataclasses.replace(case, hosts=me.hosts)
    given, expected = case.input(me.rank), case.output(me.rank)
    source, target = (arenas[KINDS[(me.rank + case.seed) % 3] if kind == "mixed" else kind] for kind in case.kinds)
    shifts = [shift and shift + me.rank * (case.seed % 2) for shift in case.shifts]
    if case.in_place and expected is not None:
        base = source.reserve(step, case, "buffer", max(given.size, expected.size), shifts[0])
        target = source
        x_start, out_start = (base + offset * given.itemsize for offset in case.overlap(me.rank))
    else:
        x_start = source.reserve(step, case, "input", given.size, shifts[0])
        out_start = None if expected is None else target.reserve(step, case, "output", expected.size, shifts[1])
    x = source.view(x_start, given, [source.before, source.after])
    out = None if expected is None else target.view(out_start, expected, [target.after])
    options = dict(me.on)
    if case.scalar_on_gpu:
        plain = arenas["plain"]
        start = plain.reserve(step, case, "scalar", 1, 1)
        options["scalar"] = plain.view(start, case.scalar(me.rank), [plain.before, plain.after])
    return case, me.comm, x, out, options


def issue(me, step, calls, algorithms):
    grouped = step.grouped or me.placement.driven
    with me.capture() if step.captured else contextlib.nullcontext() as graph:
        with covey.group(wait=not step.detached) if grouped else contextlib.nullcontext() as request:
            for case, comm, x, out, options in calls:
                detach = {"wait": False} if step.detached and not grouped else {}
                result = case.call(comm, x, out, **options, **detach)
        if graph is not None and step.detached:
            (request or result).wait()
    if graph is not None:
        graph.replay()
    elif step.detached:
        return request or result
    algorithms.add(me.comm.last_algorithm)
    return None


def await_all(me, requests):
    for request in filter(None, requests):
        if me.placement.driven:
            request.request.synchronize()
        else:
            request.wait()
    requests.clear()


def run_batch(me, arenas, batch, algorithms):
    for arena in arenas.values():
        arena.clear()
    calls = [[lay_out(me, arenas, step, case) for case in step.cases] for step in batch]
    for arena in arenas.values():
        me.write(arena.memory[: arena.filled], arena.before[: arena.filled])
    if me.placement.driven:
        me.shared[me.rank] = calls
        me.shared["together"].wait()
        calls = [[call for rank in range(me.size) for call in me.shared[rank][at]] for at in range(len(batch))]
    try:
        if me.rank == 0 or not me.placement.driven:
            requests = []
            for step, each in zip(batch, calls, strict=True):
                if step.captured:  # ordering a replay with the communicator's other work is up to the caller
                    await_all(me, requests)
                requests.append(issue(me, step, each, algorithms))
            await_all(me, requests)
    finally:
        if me.placement.driven:
            me.shared["together"].wait()
    me.finish()
    return [fault for arena in arenas.values() for fault in arena.faults(me)]


def sweep(me, steps):
    """Returns the faults and the algorithms that it saw. If the communicator fails, it goes on with a new one."""
    me.shared.setdefault("together", threading.Barrier(me.size, timeout=60))
    batches = list(batches_of(steps))
    size = max(sum(map(most_bytes, batch)) for batch in batches)
    faults, algorithms, arenas, breakdowns = [], set(), None, 0
    is_plain = all(case.kinds == ("plain", "plain") for step in steps for case in step.cases)
    for batch in batches:
        arenas = arenas or {kind: Arena(me, kind, size) for kind in (KINDS[:1] if is_plain else KINDS)}
        failure = None
        try:
            faults += run_batch(me, arenas, batch, algorithms)
        except covey.Error as error:
            failure = f"rank {me.rank}: {error!r}"
            me.comm.abort()
        failures = list(filter(None, me.exchange(failure)))
        if not failures:
            continue
        if me.rank == 0:
            faults.append("\n  ".join([*failures[:3], "somewhere in this batch:", *map(str, batch)]))
        me.drain()
        with contextlib.suppress(covey.Error):
            me.comm.close()
        breakdowns += 1
        if breakdowns == MOST_BREAKDOWNS:
            break
        me.comm, arenas = me.connect(), None
    return faults, algorithms
