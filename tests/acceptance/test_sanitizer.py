"""Every GPU path under compute-sanitizer. It runs one kernel at a time, so it suits ranks whose kernels never wait."""

import functools
import itertools
import os
import re
import shutil

import numpy as np
import pytest
from harness import reference
from harness.cases import SMALL, TIGHT, VERBS, trial
from harness.device_kernels import BLOCK, THREAD, WARP, library_kernels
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


def copy_and_reduce(me):
    """With scratch they use TMA. The sizes end in a part of a tile and a part of a packet."""
    (copy,) = library_kernels(me, "copy")
    (reduce,) = library_kernels(me, "reduce", options=["-DTYPE=13"])
    inputs, stride = 3, 2052
    for (scope, block), scratch in itertools.product({THREAD: 1, WARP: 32, BLOCK: 96}.items(), (0, 16384)):
        for size in 1003, 40_003:
            values = reference.data("uint8", scope, me.rank, size)
            first = me.empty(size, np.uint8)
            # racecheck forgets that a TMA load has ended once its mbarrier is initialised again, as a second copy does.
            second = None if scratch else me.empty(size, np.uint8)
            copy.launch(first, second, me.put(values), size, scope, scratch, block=block, **me.on)
            reference.assert_same_bits(me.get(first if scratch else second), values)
        rows = [reference.data("float32", scope, row, stride) for row in range(inputs)]
        x, out = me.put(np.concatenate(rows)[:-1]), me.empty(stride - 1, np.float32)
        reduce.launch(out, x, 4 * stride, inputs, stride - 1, 13, 0, scope, scratch, block=block, **me.on)
        reference.assert_same_bits(me.get(out), reference.reduce("sum", rows)[:-1])


def put_to_itself(me):
    (put_and_get,) = library_kernels(me, "put_and_get")
    size, offset = 1003, 5
    for scope, block, groups in (THREAD, 2, 2), (WARP, 64, 2), (BLOCK, 48, 1):
        window = me.comm.window(offset + groups * size, "uint8", me.device)
        values = reference.data("uint8", scope, me.rank, groups * size)
        arrived, returned = me.empty(values.size, np.uint8), me.empty(values.size, np.uint8)
        put_and_get.launch(window, me.put(values), arrived, returned, size, offset, 1, scope, block=block, **me.on)
        reference.assert_same_bits(me.get(arrived), values)
        reference.assert_same_bits(me.get(returned), values + 1)


def alone(me):
    copy_and_reduce(me)
    put_to_itself(me)
    me.finish()


def flows_in_turn(me):
    """Each round takes 7 of the 8 slots, so the second needs credit and wraps."""
    (one_way,) = library_kernels(me, "one_way")
    size, threads = 2103, 64
    for protocol in "bulk", "line16", "line128":
        flow = me.comm.flow(protocol, channels=1, slots=8, slot_bytes=16 * threads)
        for round in range(2):
            values = [reference.data("uint8", round, rank, size) for rank in range(2)]
            words = [reference.data("uint32", round, rank, 4 * threads) for rank in range(2)]
            x, packets = me.put(values[me.rank]), me.put(words[me.rank])
            kept, added = me.empty(size, np.uint8), me.empty(size, np.uint8)
            for turn in range(2):
                me.meet()
                if turn == me.rank:
                    one_way.launch(flow, x, kept, added, packets, size, block=threads, **me.on)
                    reference.assert_same_bits(me.get(packets), words[0])
            if me.rank == 1:
                reference.assert_same_bits(me.get(kept), values[0])
                reference.assert_same_bits(me.get(added), values[0] + values[1])
            me.meet()
    me.finish()


device_programs = pytest.mark.parametrize(("size", "work"), [(1, alone), (2, flows_in_turn)])
every_tool = pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])


def assert_clean(run, pool, tool, size, work, processes=1):
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if program is None:
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    settings = TIGHT | {"COVEY_MAX_BLOCKS": "2"}
    run(size, work, settings, timeout=30, wrapper=[program, "--tool", tool, "--error-exitcode", "9"])
    assert re.findall(r"SUMMARY: (\d+) (?:error|hazard)", pool.output) == ["0"] * processes


@every_tool
@placed(gpu="threads")
def test_threads_are_clean(run, pool, tool):
    assert_clean(run, pool, tool, SIZE, functools.partial(every_path, brief=tool == "racecheck"))


@every_tool
@device_programs
@placed(gpu="threads")
def test_the_device_library_is_clean(run, pool, tool, size, work):
    assert_clean(run, pool, tool, size, work)


@placed(gpu="turns")
def test_processes_that_take_turns_are_clean(run, pool):
    assert_clean(run, pool, "memcheck", SIZE, every_path, processes=SIZE)


@placed(simulator="threads turns")
def test_the_same_program_is_clean_on_the_simulator(run):
    run(SIZE, every_path, TIGHT)


@device_programs
@placed(simulator="threads")
def test_the_same_kernels_are_clean_on_the_simulator(run, size, work):
    run(size, work, TIGHT)
