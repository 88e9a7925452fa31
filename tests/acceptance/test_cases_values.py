"""Inputs on which collective libraries have given wrong values."""

import contextlib
import ctypes
import itertools
import mmap
import os

import numpy as np
import pytest
from harness import cuda, reference
from harness.cases import LARGE, SMALL, TIGHT, VERBS, Case, Trial, trial
from harness.observe import raised
from harness.placements import anywhere, on_gpus, placed
from harness.reference import assert_same_bits

import covey

PAGE = mmap.PAGESIZE


def fenced(me, size):
    """At least `size` bytes, with unmapped memory directly before and after."""
    if me.placement.is_gpu:
        base, segment = cuda.map_segments(me.device, 1, False, me.cleanup.callback, fenced=True)
        assert segment >= size
        return cuda.Array(base, segment, np.uint8, me.device)
    memory = np.frombuffer(mmap.mmap(-1, -(-size // PAGE) * PAGE + 2 * PAGE), np.uint8)
    for guard in (memory[:PAGE], memory[-PAGE:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(PAGE), 0) == 0
    return memory[PAGE:-PAGE]


@pytest.mark.parametrize(("name", "op"), [("int8", "avg"), ("bfloat16", "sum"), ("float32", "sum")])
@placed(host="processes threads", simulator="own", gpu="mps", across=True)
def test_awkward_counts_touch_nothing_outside_their_buffers(run, name, op):
    """An odd count that ends at a guard page starts at an address that is aligned only to its element."""

    def work(me):
        regions = [fenced(me, 1 << 20).view(reference.dtype_of(name)) for _ in range(2)]
        sizes = [0, 1, 3, me.size - 1, 13, 255, 257, 4099, 256 * 257 - 1, 256 * 1024 - 1, 256 * 1024 + 1]
        sizes = sizes if name == "int8" else [1, 13, 4099]
        for seed, (count, verb) in enumerate(itertools.product(sizes, [*VERBS, "messages"])):
            by_messages = verb == "messages"
            verb = "all_to_all" if by_messages else verb
            case = Case(
                verb, me.size, count, name, op, root=seed % me.size, seed=seed, by_messages=by_messages, hosts=me.hosts
            )
            given, expected = case.input(me.rank), case.output(me.rank)
            for at_end in (False, True) if count < 5000 else (True,):
                x, out = (
                    None if values is None else region[len(region) - values.size if at_end else 0 :][: values.size]
                    for region, values in zip(regions, (given, expected), strict=True)
                )
                me.write(x, given)
                with covey.group() if by_messages else contextlib.nullcontext():
                    case.call(me.comm, x, out, **me.on)
                me.finish()
                if out is not None:
                    assert_same_bits(me.get(out), expected, case)

    run(3, work, {"COVEY_GPU_SMALL_LIMIT": "4K"})


@placed(host="processes", simulator="own", gpu="mps")
def test_one_rank_alone_is_right_to_the_last_element(run):
    def work(me):
        for verb, count in itertools.product(("all_reduce", "reduce", "reduce_scatter"), (1, 4099, 1_000_003)):
            trial(me, verb, count, type="int8", op="avg").run()
            trial(me, verb, count, type="float16", op="premul_sum").run()

    run(1, work)


@anywhere
def test_averages_and_groups_of_small_calls_on_windows(run):
    def work(me):
        trial(me, count=LARGE, kind="window", op="avg").run()
        trials = [trial(me, verb, 5 + seed, kind="window", op="avg", seed=seed) for seed, verb in enumerate(VERBS)]
        with covey.group():
            for each in trials:
                each.call()
        for each in trials:
            each.check()

    run(3, work, TIGHT)


@placed(host="processes", simulator="own", gpu="mps", across=True)
def test_every_triple_of_special_values(run, placement):
    pairs = reference.PAIRS
    if placement.backend == "simulator":
        pairs = [pair for pair in pairs if pair[1] != "premul_sum" or pair[0] in ("float16", "int32")]

    def special_values(name):
        if name in reference.PARTS:
            parts = reference.special_values(reference.PARTS[name])
            return np.stack([parts, np.roll(parts, 3)], 1).view(name).ravel()
        return np.array([0, 1, 2, 128, 255], np.uint8).view(bool) if name == "bool" else reference.special_values(name)

    def work(me):
        for name, op in pairs:
            specials = special_values(name)
            inputs = [np.ascontiguousarray(each).ravel() for each in np.meshgrid(*[specials] * me.size)]
            scalars = [reference.scalar(name, 0, rank) for rank in range(me.size)]
            x, options = me.put(inputs[me.rank]), {"scalar": scalars[me.rank]} if op == "premul_sum" else {}
            with covey.group():
                if placement.backend == "simulator":  # the general kernel, which spares a compilation
                    me.comm.broadcast(me.empty(1), **me.on)
                me.comm.all_reduce(x, op, **options, **me.on)
            assert_same_bits(me.get(x), reference.reduce(op, inputs, scalars, me.hosts), f"{op} of {name}")

    run(3, work)


@placed(host="processes", simulator="shuffled visible paired", gpu="mps shuffled", across=True)
def test_output_is_in_rank_order_after_a_shuffling_split(run):
    def work(me):
        trial(me, "all_gather").run()
        keys = [3, 0, 4, 1, 2]
        with me.comm.split(me.rank % 2, keys[me.rank]) as child:
            members = sorted(range(me.rank % 2, me.size, 2), key=keys.__getitem__)
            out = me.empty(child.size, np.int32)
            child.all_gather(me.put(np.array([me.rank], np.int32)), out=out, **me.on)
            assert me.get(out).tolist() == members
            for verb, count in itertools.product(("all_gather", "all_to_all", "reduce_scatter"), (SMALL, LARGE)):
                trial(
                    me, verb, count, child, "mixed", hosts=me.hosts and tuple(me.hosts[rank] for rank in members)
                ).run()
            me.meet()

    run(5, work, TIGHT)


@pytest.mark.parametrize("bits", [31, 32, 63, 64])
@placed(host="processes", simulator="own turns", gpu="mps turns", across=True)
def test_sequence_counters_wrap(run, bits):
    def work(me):
        trials = [trial(me, count=SMALL), trial(me, count=LARGE), trial(me, "all_gather", LARGE, kind="window")]
        x, inbox = trials[0].x, me.empty(SMALL, np.float32)
        for seed in range(9):
            for each in trials:
                each.reseed(seed)
                each.run(copy_engine=seed % 2 == 1)
            with covey.group():
                me.comm.send(x, 1 - me.rank, **me.on)
                me.comm.recv(inbox, 1 - me.rank, **me.on)
            assert_same_bits(me.get(inbox), trials[0].case.input(1 - me.rank), f"message {seed}")

    run(2, work, TIGHT | {"COVEY_FIRST_SEQUENCE": str(2**bits - 5)})


def foreign_memory(me, source, size):
    undo = me.cleanup.callback
    if source == "pool":
        address = cuda.make("cuMemAllocAsync", size, me.stream)
        undo(cuda.call, "cuMemFreeAsync", address, me.stream)
    elif source == "managed":
        address = cuda.make("cuMemAllocManaged", size, 1)
        undo(cuda.call, "cuMemFree_v2", address)
    elif source == "pinned":
        address = cuda.make("cuMemAllocHost_v2", size)
        undo(cuda.call, "cuMemFreeHost", address)
    elif source == "inner":
        address = me.empty(size + 4100).address + 4100
    else:
        base, segment = cuda.map_segments(me.device, 2, source == "segments", undo)
        address = base + segment - size // 8 * 4
    me.drain()
    return cuda.Array(address, size, np.uint8, me.device)


@placed(simulator="own threads", gpu="mps turns threads", across=True)
def test_gpu_memory_of_every_origin_works_registered_or_not(run):
    def work(me):
        sources = ["pool", "segments", "private segments", "managed", "pinned", "inner"]
        trials = []
        for source, verb in itertools.product(sources, ("all_reduce", "all_to_all")):
            each = trial(me, verb, LARGE)
            each.x, each.out = (foreign_memory(me, source, each.x.nbytes).view(np.float32) for _ in range(2))
            trials.append((source, each))
        trial(me).run()
        for seed, (source, each) in enumerate(trials):
            for way, register in enumerate((None, me.comm.register, me.comm.register_window)):
                held = [register(array) for array in (each.x, each.out)] if register else []
                if source in ("segments", "inner") and not me.hosts:
                    assert all(registration.shared for registration in held), source
                each.reseed(3 * seed + way)
                try:
                    each.run()
                except Exception as error:
                    raise AssertionError(f"in {source} memory, with {register}") from error
                me.meet()
                for registration in held:
                    registration.free()

    run(2, work, TIGHT | {"COVEY_LOG": "error"})


@anywhere
def test_a_window_on_one_rank_meets_a_plain_buffer_on_another(run):
    def work(me):
        for seed, verb in enumerate(VERBS):
            Trial(me, Case(verb, me.size, LARGE, root=seed % me.size, seed=seed, kinds=("mixed", "mixed"))).run()

    run(3, work, TIGHT)


@on_gpus
def test_a_gpu_array_that_cannot_be_used_as_it_lies_is_refused(run):
    class Described:
        def __init__(self, array, **changes):
            self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes

    def work(me):
        good = trial(me)
        flaws = [
            {"shape": (8,), "strides": (8,)},
            {"shape": (4, 4), "strides": (4, 16)},
            {"shape": (8,), "strides": (0,)},
            {"typestr": ">f4" if np.little_endian else "<f4"},
            {"data": (good.x.address + 1, False), "shape": (8,)},
            {"data": (good.x.address, True)},
            {"mask": good.out},
        ]
        for flaw in flaws:
            raised((ValueError, TypeError), me.comm.all_reduce, Described(good.x, **flaw), **me.on)
        good.run()

    run(2, work)


def aliased(count, tile):
    """`count` bytes that cost three tiles: all but the first and the last tile are the same memory."""
    tiles = -(-count // tile)
    memory = np.frombuffer(mmap.mmap(-1, tiles * tile), np.uint8)
    map_at = ctypes.CDLL(None).mmap
    map_at.restype = ctypes.c_size_t
    map_at.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_int64]
    fixed, protection = 0x10, mmap.PROT_READ | mmap.PROT_WRITE
    with open(os.memfd_create("tile"), "wb") as file:
        file.truncate(tile)
        for address in range(memory.ctypes.data + tile, memory.ctypes.data + (tiles - 1) * tile, tile):
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | fixed
            assert map_at(address, tile, protection, flags, file.fileno(), 0) == address
    return memory[:count]


@placed(host="processes")
def test_host_counts_above_32_bits(run):
    tile, tail = 4 << 20, 70_001

    def work(me):
        x, out = aliased(2**32 + tail, tile), aliased(2**32 + tail, tile)
        parts = slice(0, tile), slice(2**31, 2**31 + tile), slice(2**32, None)
        for seed, part in enumerate(parts):
            x[part] = reference.data("uint8", seed, me.rank, x[part].size)
        me.comm.all_reduce(x, out=out, timeout=90)
        for seed, part in enumerate(parts):
            inputs = [reference.data("uint8", seed, rank, x[part].size) for rank in range(me.size)]
            assert_same_bits(out[part], reference.reduce("sum", inputs), part)

    run(2, work)


@pytest.mark.alone  # it takes 24 GiB
@placed(gpu="mps")
def test_gpu_counts_above_32_bits(run):
    count, probe = 2**32 + 2**20 + 3, 4099
    marks = [0, 2**31 - 2000, 2**32 - 2000, count - probe]

    def work(me):
        if min(me.exchange(cuda.free_bytes())) < 8 * count:
            return False
        x, out = me.empty(count), me.empty(2 * count)

        def given(rank, at):
            return reference.data("uint8", 0, rank, probe, at)

        for registered in (False, True):
            if registered:
                me.comm.register(x), me.comm.register(out)
            for array, value in ((x, 1 + me.rank), (out, 0)):
                cuda.call("cuMemsetD8Async", array.address, value, array.nbytes, me.stream)
            for at in marks:
                me.write(x[at : at + probe], given(me.rank, at))
            me.comm.all_gather(x, out=out, **me.on)
            me.comm.all_reduce(x, **me.on)
            me.finish()
            for at in marks:
                assert_same_bits(me.get(x[at : at + probe]), given(0, at) + given(1, at), f"the sum at {at}")
                for rank in range(2):
                    assert_same_bits(me.get(out[rank * count + at :][:probe]), given(rank, at), f"{rank}'s at {at}")
            for at in range(2**20, count - 2**21, 2**27 + 12_345):
                assert [set(me.get(each[at : at + probe])) for each in (x, out, out[count:])] == [{3}, {1}, {2}]
        return True

    if not all(run(2, work)):
        pytest.skip("needs 35 GB of free GPU memory")
