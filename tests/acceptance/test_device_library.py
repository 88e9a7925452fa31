"""The functions of covey_device.h, called from kernels. test_device_failures.py has the ways in which they fail."""

import itertools

import numpy as np
import pytest
from harness import reference
from harness.device_kernels import BLOCK, THREAD, WARP, library_kernels
from harness.placements import placed

import covey

# For each scope, a grid and a block that hold several of them, and how many.
SHAPES = {THREAD: (2, 3, 6), WARP: (2, 64, 4), BLOCK: (3, (16, 3), 3)}
GUARD = 0xEE
with_and_without_reach = placed(simulator="own unmapped-turns", gpu="mps threads unmapped-mps")


def noise(seed, rank, size):
    return np.random.default_rng([seed, rank]).integers(0, 256, size, np.uint8)


@with_and_without_reach
def test_a_kernel_knows_its_rank_teams_and_peers(run, placement):
    def work(me):
        (describe,) = library_kernels(me, "describe")
        window = me.comm.window(3 + me.rank, "int32", me.device)
        me.write(me.adopt(window.local), np.arange(3 + me.rank, dtype=np.int32) + 10 * me.rank)
        facts = me.put(np.full(32, -7, np.int64))
        me.meet()
        describe.launch(me.comm, window, facts, **me.on)
        found = [fact for fact in me.get(facts).tolist() if fact != -7]
        me.meet()
        return found

    for rank, found in enumerate(run(3, work)):
        near = [0, 1, 2] if placement.peer_access else [rank]
        parts = [
            fact for peer in range(3) for fact in (12 + 4 * peer, peer in near, 10 * peer + 1 if peer in near else -1)
        ]
        assert found == [1, 1, 0, rank, *parts, 10 * rank + 2, rank, 0, 1, 2, near.index(rank), *near, 0, rank]


@placed(simulator="own unmapped-turns", gpu="mps turns threads unmapped-mps")
def test_barriers_order_each_round_at_every_scope_and_go_on_in_the_next_kernel(run, placement):
    rounds = 200 if placement.backend == "gpu" and placement.peer_access and not placement.takes_turns else 2

    def work(me):
        (pass_around,) = library_kernels(me, "pass_around")
        window = me.comm.window(256, "int32", me.device)
        for scope, (grid, block, _) in SHAPES.items():
            threads = grid * np.prod(block)
            sums = me.put(np.zeros(threads, np.int32))
            me.meet()
            for first in (0, rounds):
                pass_around.launch(window, sums, first, rounds, scope, grid=grid, block=block, **me.on)
            previous = (me.rank - 1) % me.size
            expected = sum((previous + 1) * 1000 * round + np.arange(threads) for round in range(2 * rounds))
            reference.assert_same_bits(me.get(sums), expected.astype(np.int32), f"scope {scope}")
        me.finish()

    run(3, work)


@with_and_without_reach
def test_puts_arrive_before_their_signals_and_gets_end_before_their_counters(run):
    def work(me):
        (put_and_get,) = library_kernels(me, "put_and_get")
        for scope, (grid, block, groups) in SHAPES.items():
            window = me.comm.window(64 + groups * 5008, "uint8", me.device)
            for round, (size, offset) in enumerate([(5008, 0), (1, 3), (0, 64), (1003, 5), (4100, 4)], 1):
                sent = noise(round, me.rank, groups * size + 1)
                x, arrived, returned = (me.put(each) for each in (sent, *np.full((2, sent.size), GUARD, np.uint8)))
                me.meet()
                put_and_get.launch(
                    window, x, arrived, returned, size, offset, round, scope, grid=grid, block=block, **me.on
                )
                previous = noise(round, (me.rank - 1) % me.size, sent.size)
                for found, expected in (arrived, previous), (returned, sent + 1):
                    expected[-1] = GUARD
                    reference.assert_same_bits(me.get(found), expected, f"scope {scope}, {size} bytes")
                me.meet()
        me.finish()

    run(3, work)


@placed(simulator="own unmapped-turns", gpu="mps unmapped-mps")
def test_atomic_additions_lose_nothing_and_values_of_each_size_land(run):
    threads = 32

    def work(me):
        (add_up,) = library_kernels(me, "add_up")
        steps = {"int32": -3, "uint64": 2**40 + 1, "float32": 2.0**-149, "float64": 0.5}
        for (name, step), number in zip(steps.items(), (5, 8, 13, 14), strict=True):
            window = me.comm.window(16 * (me.size + 1), "uint8", me.device)
            before, added = me.empty(threads, np.uint64), np.array([step], name)
            me.meet()
            add_up.launch(window, before, int(reference.bits_of(added)[0]), number, block=threads, **me.on)
            seen = np.concatenate(me.exchange(me.get(before))).astype(f"u{added.itemsize}").view(name)
            assert sorted(seen) == sorted(np.arange(threads * me.size, dtype=name) * added), name
            if me.rank == 0:
                found = me.get(me.adopt(window.local))
                assert found.view(name)[0] == threads * me.size * added[0]
                for rank, size in itertools.product(range(me.size), (1, 2, 4, 8)):
                    value = (0x0807060504030201 * (rank + size)).to_bytes(8, "little")
                    assert found[16 * (rank + 1) + size :][:size].tobytes() == value[:size]
        me.finish()

    run(3, work)


def guarded(me, values, skew):
    """Gives the whole allocation, and the part of it that holds the values."""
    whole = me.put(
        np.concatenate([np.full(16 + skew, GUARD, np.uint8), values.view(np.uint8), np.full(32, GUARD, np.uint8)])
    )
    return whole, whole[16 + skew :]


def assert_guarded(me, whole, expected, skew, context):
    found = me.get(whole)
    reference.assert_same_bits(found[16 + skew : -32].copy().view(expected.dtype), expected, context)
    assert (found[: 16 + skew] == GUARD).all() and (found[-32:] == GUARD).all(), context


@placed(simulator="own", gpu="turns")
def test_copies_of_any_size_and_alignment_with_and_without_tma(run):
    def work(me):
        (copy,) = library_kernels(me, "copy")
        random = np.random.default_rng(1)
        skews = [(0, 0), (0, 0), (0, 0), (3, 3), (4, 8), (1, 2)]
        for seed, (size, scope) in enumerate(itertools.product([0, 1, 15, 512, 4096, 4099, 20_000, 70_007], SHAPES)):
            for scratch in 0, 4224, 16384:
                into, out_of = skews[random.integers(len(skews))]
                values = noise(seed, scratch, size)
                outputs = [guarded(me, ~values, into) for _ in range(2)]
                block = (1, 32, (20, 5))[scope]
                copy.launch(
                    outputs[0][1],
                    outputs[1][1],
                    guarded(me, values, out_of)[1],
                    size,
                    scope,
                    scratch,
                    block=block,
                    **me.on,
                )
                for whole, _ in outputs:
                    assert_guarded(me, whole, values, into, f"{size} bytes, scope {scope}, scratch {scratch}")

    run(1, work)


TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", *reference.FLOATS]
OPS = {"sum": 0, "product": 1, "min": 2, "max": 3, "avg": 4, "and": 6, "or": 7, "xor": 8}


@placed(simulator="own", gpu="turns")
def test_reduce_copy_gives_the_bits_of_a_collective_for_every_type_and_op(run, placement):
    def work(me):
        (general,) = library_kernels(me, "reduce")
        cases = [(general, name, op) for name, op in reference.PAIRS if name in TYPES and op in OPS]
        for name in ("bfloat16", "float32") * (placement.backend == "gpu"):
            cases += [(*library_kernels(me, "reduce", options=[f"-DTYPE={TYPES.index(name)}"]), name, "sum")] * 20
        random = np.random.default_rng(2)
        for seed, (kernel, name, op) in enumerate(cases):
            item = reference.dtype_of(name).itemsize
            inputs, scope, scratch = (int(random.choice(each)) for each in ([1, 2, 3, 9], [*SHAPES], [0, 6000, 16384]))
            count, skew = int(random.choice([1, 37, 512, 6001])) * 2 // item + 1, int(random.choice([0, 0, 0, item]))
            rows = [reference.data(name, seed, rank, count) for rank in range(inputs)]
            stride = -(-count * item // 16) * 16
            packed = np.concatenate([np.resize(row.view(np.uint8), stride) for row in rows])
            _, x = guarded(me, packed, skew)
            whole, out = guarded(me, rows[0], skew)
            arguments = out, x, stride, inputs, count, TYPES.index(name), OPS[op], scope, scratch
            kernel.launch(*arguments, block=(1, 32, 96)[scope], **me.on)
            expected, context = reference.reduce(op, rows), f"{op} of {name}: {arguments[2:]}"
            assert_guarded(me, whole, expected, skew, context)
            reference.assert_same_bits(me.get(x)[(inputs - 1) * stride :][: count * item], expected, context)

    run(1, work)


@pytest.mark.parametrize("first_step", [0, 2**31 - 5, 2**64 - 5])
@placed(simulator="own", gpu="mps")
def test_flows_carry_messages_of_any_size_in_order_across_kernels_and_the_wrap(run, placement, first_step):
    blocks, threads = 2, 64
    sizes = [1, 1000, 0, 16, 9001, 1040] + [300_000] * (placement.backend == "gpu")

    def work(me):
        (stream,) = library_kernels(me, "stream")
        previous = (me.rank - 1) % me.size
        for protocol in "bulk", "line16", "line128":
            flow = me.comm.flow(protocol, channels=blocks, slots=2, slot_bytes=1040)
            assert flow.protocol == protocol
            for seed, size in enumerate(sizes if first_step == 0 else sizes[:2] + sizes[4:5]):
                sent, theirs = (noise(seed, rank, blocks * size + 1) for rank in (me.rank, previous))
                x, kept, added = (me.put(each) for each in (sent, *np.full((2, sent.size), GUARD, np.uint8)))
                packets = me.put(noise(seed + 50, me.rank, 16 * blocks * threads).view(np.uint32))
                me.meet()
                stream.launch(flow, x, kept, added, packets, size, grid=blocks, block=threads, **me.on)
                sums = sent + theirs
                theirs[-1] = sums[-1] = GUARD
                if size % 2:
                    sums[size - 1 :: size] = GUARD
                context = f"{protocol}, {size} bytes"
                reference.assert_same_bits(me.get(kept), theirs, context)
                reference.assert_same_bits(me.get(added), sums, context)
                words = [noise(seed + 50, rank, packets.nbytes).view(np.uint32) for rank in range(3)]
                mixed = words[previous] + 2 * words[0] + 4 * words[1] + 8 * words[2]
                reference.assert_same_bits(me.get(packets), mixed, context)
            flow.free()

    run(3, work, {"COVEY_FIRST_SEQUENCE": str(first_step)})


@placed(simulator="own")
def test_wide_lines_give_way_to_narrow_ones_without_nvlink(run):
    assert run(2, lambda me: me.comm.flow("line128").protocol, environment={"SIMULATOR_NVLINK": "0"}) == ["line16"] * 2


@placed(simulator="unmapped-turns", gpu="unmapped-mps")
def test_a_flow_that_cannot_be_made_costs_nothing(run):
    def work(me):
        for bad in (
            {"channels": 0},
            {"channels": 513},
            {"slots": 3},
            {"slots": 1},
            {"slot_bytes": 24},
            {"slot_bytes": -16},
        ):
            with pytest.raises(ValueError, match=next(iter(bad))):
                me.comm.flow(**bad)
        with pytest.raises(covey.UnavailableError, match="use puts and signals"):
            me.comm.flow()
        assert me.comm.all_reduce(me.rank + 1) == 3

    run(2, work)
