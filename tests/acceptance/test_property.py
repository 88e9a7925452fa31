"""Every collective, type and op on 1 to 9 ranks, against NumPy, bit for bit.

All backends are compared with the same reference, so host and GPU results are equal. PROPERTY_SEED draws other cases.
"""

import dataclasses
import itertools
import os
import random

import pytest
from harness import reference
from harness.cases import FORMS, REDUCTIONS, TIGHT, VERBS, WHOLE, Case
from harness.placements import placed
from harness.pool import TIME_SCALE
from harness.sweep import KINDS, Step, sweep

from covey.ffi import lib

pytestmark = pytest.mark.timeout(400 * TIME_SCALE)

SEED = int(os.environ.get("PROPERTY_SEED", "1"))
KIB = 1024
ALGORITHMS = ("direct", "ring", "tree", "logarithmic", "butterfly")
SIZES = [pytest.param(size, marks=[pytest.mark.slow] * (size in (6, 7))) for size in range(1, 10)]

# The simulator runs a C++ compiler for each kernel, so it reaches the other pairs through the general one.
FEW_PAIRS = [
    *[("float32", "sum"), ("complex64", "sum"), ("bfloat16", "sum"), ("float8_e4m3fn", "max"), ("int8", "avg")],
    *[("float16", "premul_sum"), ("uint64", "xor")],
]


def thresholds(placement, size, tight):
    """Bytes, of the whole or of a piece, near which an algorithm or its number of steps changes."""
    peers = max(size - 1, 1)
    if placement.hosts and not placement.is_gpu:
        return [256, 16 * KIB, 64 * KIB, 64 * KIB * size, 256 * KIB]
    if not placement.is_gpu:
        two_shots = [worth * KIB // max(size - 2, 1) for worth in (12, 96)]
        return [256, *two_shots, 16 * KIB, 16 * KIB // size, 96 * KIB, 256 * KIB // size, 256 * KIB]
    limits = [4 * KIB] if tight else [128 * KIB, KIB * KIB, 2 * KIB * KIB]
    small = [(limit // peers + extra) // 512 * 512 for limit in limits for extra in (0, 511)]
    return [*small, KIB * size, 32 * KIB // size, 20 * KIB] if tight else small


class Draw(random.Random):
    def __init__(self, placement, size, tight, purpose):
        super().__init__(f"{SEED} {size} {tight} {purpose}")
        self.placement, self.size = placement, size
        self.thresholds = thresholds(placement, size, tight)

    def count(self, element, large):
        if large:
            return max(self.choice(self.thresholds) // element + self.choice([-1, 0, 1, 1, 37]), 0)
        if self.random() < 0.25:
            return self.choice([0, 1, 3, self.size - 1, 256 // element - 1, 256 // element + 1])
        return self.choice([17, 31, 61, 127, 251])

    def counts(self, verb, count, in_place):
        def row():
            return [self.choice([0, 1, count // 3, count, count]) for _ in range(self.size)]

        if verb != "all_to_all":
            return tuple(row())
        rows, ranks = [row() for _ in range(self.size)], range(self.size)
        if in_place:
            rows = [[rows[min(a, b)][max(a, b)] for b in ranks] for a in ranks]
        return tuple(map(tuple, rows))

    def case(self, form, pair, large):
        (verb, uneven), (name, op) = form, pair
        count, in_place = self.count(reference.dtype_of(name).itemsize, large), self.random() < 0.4
        kinds = [self.choice([*KINDS, "mixed"]) for _ in range(2)]
        options = {}
        if self.random() < 0.2:
            options["max_blocks"] = self.choice([1, 2, 3, 7])
        if self.random() < 0.15 and verb not in REDUCTIONS:
            options["copy_engine"] = True
        return Case(
            verb,
            self.size,
            count,
            name,
            op if verb in REDUCTIONS else "sum",
            root=self.randrange(self.size),
            counts=self.counts(verb, count, in_place) if uneven else None,
            in_place=in_place,
            seed=self.randrange(1 << 20),
            kinds=tuple(kinds if self.random() < 0.3 else kinds[:1] * 2),
            shifts=self.choice([(0, 0), (0, 0), (1, 1), (self.randrange(16), self.randrange(16))]),
            options=tuple(options.items()),
            scalar_on_gpu=self.random() < 0.5 and op == "premul_sum" and verb in REDUCTIONS,
        )

    def step(self, cases):
        # Replays of ranks that share a context can deadlock, and the copy engines' meeting cannot be captured.
        can_capture = self.placement.is_gpu and self.placement.per_process == 1
        can_capture &= not any("copy_engine" in dict(case.options) for case in cases)
        grouped = len(cases) > 1 or cases[0].by_messages or self.random() < 0.05
        return Step(tuple(cases), grouped, self.random() < 0.15, self.random() < 0.1 and can_capture)

    def steps(self, cases):
        cases, steps = iter(cases), []
        while some := list(itertools.islice(cases, self.choice([1] * 12 + [2, 3, 6]))):
            steps.append(self.step(some))
        return steps


def combinations():
    for form in FORMS:
        pairs = reference.PAIRS if form[0] in REDUCTIONS else [(name, "sum") for name in reference.TYPES]
        yield from ((form, pair) for pair in pairs)


def check(run, size, steps, settings):
    """Returns the faults and the algorithms of all ranks."""
    outcomes = run(size, lambda me: sweep(me, steps), settings)
    return [fault for faults, _ in outcomes for fault in faults], set().union(*(seen for _, seen in outcomes))


def assert_no_faults(faults):
    if faults:
        pytest.fail("\n".join([f"{len(faults)} faults with PROPERTY_SEED={SEED}", *faults[:40]]), pytrace=False)


def covered(steps):
    cases = [case for step in steps for case in step.cases if case.count > 1 and case.counts != (0,) * case.size]
    return {((case.verb, case.counts is not None), (case.type, case.op)) for case in cases}


def filled(draw, form, pair, large):
    """A case that has elements, and so proves its combination."""
    while True:
        case = draw.case(form, pair, large)
        if case.count > 1 and all(case.input(rank).size for rank in {0, case.root}):
            return case


def test_the_reference_lists_the_pairs_that_the_library_supports():
    ops = ["sum", "product", "min", "max", "avg", "premul_sum", "and", "or", "xor"]
    supported = {
        (name, op)
        for (type_code, name), (op_code, op) in itertools.product(enumerate(reference.TYPES), enumerate(ops))
        if lib.covey_op_supports(op_code, type_code)
    }
    assert supported == set(reference.PAIRS)
    assert lib.covey_type_size(len(reference.TYPES)) == 0 and not lib.covey_op_name(len(ops))


@placed(host="processes", simulator="own")
def test_the_sweep_reports_each_faulty_case_and_no_other(run):
    class Forgetful(Case):
        def call(self, comm, x, out, **options):
            return super().call(comm, x[:-1], out[:-1], **options)

    steps = [Step((kind("all_reduce", 2, 17, seed=seed),)) for seed, kind in enumerate([Case, Forgetful, Case])]
    faults, _ = check(run, 2, steps, {})
    assert len(faults) == 2 and all("seed=1" in fault and "elements 16 to 16 of 17" in fault for fault in faults)


@pytest.mark.parametrize("size", SIZES)
@placed(host="processes", gpu="mps")
def test_every_collective_type_and_op(run, placement, size):
    draw = Draw(placement, size, True, "all")
    cases = [
        filled(draw, form, pair, draw.random() < (0.5 if placement.is_gpu else 0.15)) for form, pair in combinations()
    ]
    draw.shuffle(cases)
    steps = draw.steps(cases)
    assert covered(steps) == set(combinations())
    assert_no_faults(check(run, size, steps, TIGHT)[0])


@pytest.mark.parametrize("size", SIZES)
@placed(simulator="own")
def test_every_type_and_op_in_the_general_kernel(run, placement, size):
    """A group of small, even calls that differ in kernel shares a launch of the general one."""
    draw = Draw(placement, size, False, "general")
    wanted = [(form, pair) for form, pair in combinations() if not form[1] and pair[1] != "premul_sum"]
    cases = [dataclasses.replace(filled(draw, *each, False), options=()) for each in wanted]
    draw.shuffle(cases)
    opening = Case("broadcast", size, 1)
    steps = [Step((opening, *cases[at : at + 20]), grouped=True) for at in range(0, len(cases), 20)]
    assert covered(steps) == set(wanted)
    assert_no_faults(check(run, size, steps, {})[0])


def random_steps(placement, size, tight, rounds):
    draw = Draw(placement, size, tight, placement.name)
    pairs = FEW_PAIRS if placement.backend == "simulator" else reference.PAIRS
    cases = [draw.case(form, draw.choice(pairs), not tight or draw.random() < 0.6) for form in FORMS * rounds]
    for uneven in [False, True] * rounds:
        case = draw.case(("all_to_all", uneven), draw.choice(pairs), draw.random() < 0.6)
        cases.append(dataclasses.replace(case, in_place=False, by_messages=True))
    draw.shuffle(cases)
    return draw.steps(cases)


@pytest.mark.parametrize("size", [5, *(pytest.param(size, marks=pytest.mark.slow) for size in (2, 3, 4, 7, 8, 9))])
@placed(host="tcp-shuffled")
def test_every_collective_type_and_op_across_hosts(run, placement, size):
    draw = Draw(placement, size, True, "all")
    cases = [filled(draw, form, pair, draw.random() < 0.05) for form, pair in combinations()]
    draw.shuffle(cases)
    steps = draw.steps(cases)
    assert covered(steps) == set(combinations())
    assert_no_faults(check(run, size, steps, {})[0])


@pytest.mark.parametrize("size", [5, *(pytest.param(size, marks=pytest.mark.slow) for size in (2, 3, 6, 8, 9))])
@placed(host="tcp-apart tcp-even tcp-uneven tls-shuffled tls-apart tcp-threads tcp-driven")
def test_every_layout_of_hosts(run, placement, size):
    assert_no_faults(check(run, size, random_steps(placement, size, True, 2), {})[0])


@pytest.mark.parametrize("size", [5, *(pytest.param(size, marks=pytest.mark.slow) for size in (2, 3, 4, 7, 8, 9))])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@placed(host="tcp-apart tcp-uneven")
def test_every_algorithm_between_hosts_gives_the_same_bits(run, placement, algorithm, size):
    draw = Draw(placement, size, True, algorithm)
    cases = [filled(draw, form, ("bfloat16", "sum"), large) for form in FORMS for large in (False, True)]
    faults, seen = check(run, size, draw.steps(cases), {"COVEY_ALGORITHM": algorithm})
    assert_no_faults(faults)
    assert any(algorithm in name for name in seen), seen


@placed(host="tcp-even tls-uneven")
def test_buffers_of_many_chunks_across_hosts(run, placement):
    steps = [
        Step((Case(verb, 4, 600_011 * (4 if verb in WHOLE else 1), root=1, seed=seed, in_place=seed % 2 == 0),))
        for seed, verb in enumerate(VERBS)
    ]
    assert_no_faults(check(run, 4, steps, {})[0])
