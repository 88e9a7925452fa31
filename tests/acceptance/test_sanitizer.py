"""Every GPU path under compute-sanitizer. It runs one kernel at a time, so it suits ranks whose kernels never wait."""

import functools
import os
import re
import shutil

import numpy as np
import pytest
from harness import reference
from harness.cases import SMALL, TIGHT, VERBS, trial
from harness.placements import placed

import covey

SIZE = 3
MEDIUM = 3001


def every_path(me, brief=False):
    """Each plain or registered buffer is an allocation of exactly its size."""
    uneven = {"all_gather": (MEDIUM, 0, 5), "reduce_scatter": (1, MEDIUM, 0)}
    uneven["all_to_all"] = ((1, MEDIUM, 0), (7, 0, 300), (0, 2, MEDIUM))
    trials = [trial(me, verb, count, root=1) for verb in VERBS for count in (SMALL, MEDIUM)]
    trials += [trial(me, verb, counts=counts, type="bfloat16") for verb, counts in uneven.items()]
    trials += [trial(me, count=count, type="int8", op="avg") for count in (SMALL, 40_003)]
    trials += [trial(me, count=MEDIUM, type="float16", op="premul_sum")]
    trials += [trial(me, "all_to_all", MEDIUM, options=(("copy_engine", True),))]
    direct = [trial(me, verb, 4 * MEDIUM + extra, seed=1) for verb in VERBS for extra in (0, 1)]
    grouped = [trial(me, verb, 7, type=name) for verb, name in zip(VERBS, reference.TYPES[1::2], strict=True)]
    if brief:  # a sample, for a tool that follows every access to shared memory
        trials, direct = trials[::5], direct[::7]
    for each in trials:
        each.run()
    for each in direct:
        for array in filter(len, (each.x, each.out)):
            me.comm.register(array)
    me.meet()  # the tool knows only the memory that was mapped when a kernel was queued
    for each in direct:
        each.run()
    with covey.group():
        for each in grouped:
            each.call()
    for each in grouped:
        each.check()
    for count in (SMALL, 70_001 if brief else 300_007):
        x, inbox = me.put(reference.data("uint8", 0, me.rank, count)), me.empty(count, np.uint8)
        me.meet()  # likewise
        with covey.group():
            me.comm.send(x, (me.rank + 1) % SIZE, **me.on)
            me.comm.recv(inbox, (me.rank - 1) % SIZE, **me.on)
        reference.assert_same_bits(me.get(inbox), reference.data("uint8", 0, (me.rank - 1) % SIZE, count))
    me.comm.barrier(**me.on)
    me.finish()


def assert_clean(run, pool, tool, processes):
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if program is None:
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    work = functools.partial(every_path, brief=tool == "racecheck")
    settings = TIGHT | {"COVEY_MAX_BLOCKS": "2"}
    run(SIZE, work, settings, timeout=30, wrapper=[program, "--tool", tool, "--error-exitcode", "9"])
    assert re.findall(r"SUMMARY: (\d+) (?:error|hazard)", pool.output) == ["0"] * processes


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@placed(gpu="threads")
def test_threads_are_clean(run, pool, tool):
    assert_clean(run, pool, tool, 1)


@placed(gpu="turns")
def test_processes_that_take_turns_are_clean(run, pool):
    assert_clean(run, pool, "memcheck", SIZE)


@placed(simulator="threads turns")
def test_the_same_program_is_clean_on_the_simulator(run):
    run(SIZE, every_path, TIGHT)
