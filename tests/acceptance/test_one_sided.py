"""Puts, gets, signals and additions, on host and GPU windows, whether or not loads and stores reach the peers."""

import runpy
import time
from pathlib import Path

import numpy as np
import pytest
from harness import reference
from harness.placements import placed
from harness.reference import assert_same_bits

import covey

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/python"
COUNT = 40_009

by_every_route = placed(
    host="processes threads",
    simulator="own turns threads unmapped-turns",
    gpu="mps turns threads unmapped-mps unmapped-threads",
)
in_graphs = placed(simulator="own threads unmapped-turns", gpu="mps threads unmapped-mps")
once_each = placed(host="processes", simulator="own", gpu="mps")


def open_window(me, count, dtype="uint32"):
    window = me.comm.window(count, dtype, me.device)
    return window, me.adopt(window.local)


def values(seed, rank, count=COUNT):
    return reference.data("uint32", seed, rank, count)


def neighbours(me):
    return (me.rank + 1) % me.size, (me.rank - 1) % me.size


@by_every_route
def test_puts_have_arrived_after_a_flush_and_gets_read_them(run, placement):
    def work(me):
        window, local = open_window(me, me.size * COUNT + me.rank)
        is_mapped = placement.peer_access and placement.linked
        assert [window.reaches(peer) for peer in range(me.size)] == [
            is_mapped or peer == me.rank for peer in range(me.size)
        ]
        x, fetched = me.empty(COUNT, np.uint32), me.empty(COUNT, np.uint32)
        me.meet()
        for seed in range(2):
            me.write(x, values(seed, me.rank))
            for peer in range(me.size):
                window.put(x, peer, me.rank * COUNT, **me.on)
            window.flush(**me.on)
            me.finish()
            me.meet()
            expected = [*(values(seed, rank) for rank in range(me.size)), np.zeros(me.rank, np.uint32)]
            assert_same_bits(me.get(local), np.concatenate(expected))
            following, previous = neighbours(me)
            window.get(fetched[1:], following, previous * COUNT + 1, **me.on)
            assert_same_bits(me.get(fetched[1:]), values(seed, previous)[1:])
            me.meet()
        window.free()

    run(3, work)


@by_every_route
def test_a_signal_arrives_after_the_puts_before_it(run):
    """Only signals order the ranks, and on a GPU only the stream orders a rank's own calls."""
    counts = [1, 3, 1000, COUNT, 0, COUNT - 2]
    arrived, consumed = 0, 1023

    def work(me):
        window, _ = open_window(me, COUNT)
        inputs = [me.put(values(seed, me.rank)) for seed in range(len(counts))]
        outputs = [me.empty(count, np.uint32) for count in counts]
        following, previous = neighbours(me)
        me.meet()
        for step, (count, x, out) in enumerate(zip(counts, inputs, outputs, strict=True), 1):
            time.sleep(0.005 * (step % me.size == me.rank))
            if step % 2:
                window.put(x[:count], following, COUNT - count, **me.on)
                window.signal(following, arrived, step, "set", **me.on)
            else:
                window.put(x[:count], following, COUNT - count, signal=arrived, **me.on)
            window.wait(arrived, step, **me.on)
            window.get(out, me.rank, COUNT - count, **me.on)
            window.signal(previous, consumed, 1 << 40, **me.on)
            window.wait(consumed, step << 40, **me.on)
        me.finish()
        for seed, out in enumerate(outputs):
            assert_same_bits(me.get(out), values(seed, previous)[: len(out)], seed)
        assert [window.read_signal(index) for index in (arrived, 1, consumed)] == [len(counts), 0, len(counts) << 40]
        window.free()

    run(3, work)


@by_every_route
def test_additions_from_all_ranks_are_atomic(run):
    draws, width = 4, 67

    def work(me):
        for dtype in ("int32", "uint64", "float32", "float64"):
            window, local = open_window(me, width + 2, dtype)
            step = np.arange(1, width + 1).astype(dtype)
            x, before = me.put(step), me.empty(draws * width, dtype)
            me.meet()
            for draw in range(draws):
                window.atomic_add(x, 1, 1, fetch=before[draw * width : (draw + 1) * width], **me.on)
                window.atomic_add(me.rank + 1, 1, **me.on)
            window.flush(**me.on)
            me.finish()
            tickets = np.sort(np.concatenate(me.exchange(me.get(before).reshape(draws, width))), axis=0)
            np.testing.assert_array_equal(tickets, np.outer(range(draws * me.size), step))
            totals = draws * np.array([sum(range(me.size + 1)), *(me.size * step), 0])
            np.testing.assert_array_equal(me.get(local), totals * (me.rank == 1))
            window.free()

    run(3, work)


@in_graphs
def test_calls_replay_in_a_graph(run):
    """A captured wait keeps its value, so each rank sets its signal back before it lets the sender go on."""
    count, arrived, room = 5003, 0, 1

    def work(me):
        window, _ = open_window(me, count + 1)
        x, out, one = me.empty(count, np.uint32), me.empty(count, np.uint32), me.put(np.ones(1, np.uint32))
        following, previous = neighbours(me)
        me.meet()
        window.signal(previous, room, **me.on)
        with me.capture() as graph:
            window.wait(room, **me.on)
            window.signal(me.rank, room, 0, "set", **me.on)
            window.flush(**me.on)
            window.atomic_add(one, following, count, **me.on)
            window.put(x, following, signal=arrived, **me.on)
            window.wait(arrived, **me.on)
            window.signal(me.rank, arrived, 0, "set", **me.on)
            window.get(out, me.rank, **me.on)
            window.flush(**me.on)
            window.signal(previous, room, **me.on)
        me.meet()
        for seed in range(5):
            me.write(x, values(seed, me.rank, count))
            graph.replay()
            assert_same_bits(me.get(out), values(seed, previous, count), seed)
        window.get(one, me.rank, count, **me.on)
        assert me.get(one)[0] == 5
        me.finish()
        window.free()

    run(2, work)


@once_each
def test_a_new_window_has_its_own_signals_at_zero(run):
    """There are more windows than a slab has slots, so the slots come round again."""

    def work(me):
        lasting, _ = open_window(me, 0)
        lasting.signal(1 - me.rank, 3, 99, **me.on)
        memory = me.shareable(64)
        for turn in range(260 if me.device is None else 175):
            with me.comm.register_window(memory) as window:
                assert window.read_signal(3) == 0, turn
                if turn < 10:
                    window.signal(me.rank, 3, **me.on)
        assert lasting.read_signal(3) == 99

    run(2, work)


@placed(host="processes", simulator="own turns threads unmapped-turns", gpu="mps threads unmapped-mps")
def test_a_signal_that_never_comes_is_a_timeout_on_every_rank(run):
    def work(me):
        window, _ = open_window(me, 1)
        window.signal(me.rank, 5, 2, **me.on)
        me.finish()
        me.meet()
        with pytest.raises(covey.TimeoutError, match=r"signal 5\b"):
            window.wait(5, 3, timeout=0.2 if me.rank == 0 else 20, **me.on)
            me.finish()
        me.meet()
        x = me.put(np.ones(3, np.int32))
        fresh = me.connect()
        fresh.all_reduce(x, **me.on)
        assert list(me.get(x)) == [2, 2, 2]

    run(2, work)


@placed(host="processes", simulator="own threads", gpu="mps threads")
def test_abort_ends_a_wait(run):
    def work(me):
        window, _ = open_window(me, 1)
        window.flush(**me.on)
        me.finish()
        me.meet()
        if me.rank == 1:
            time.sleep(0.05)
            me.comm.abort()
        with pytest.raises(covey.Error, match="rank 1 aborted"):
            window.wait(**me.on)
            me.finish()

    run(2, work)


@once_each
def test_mistakes_are_refused_and_cost_nothing(run):
    def work(me):
        window, local = open_window(me, 8 - 4 * me.rank)
        freed, _ = open_window(me, 8)
        halves, _ = open_window(me, 8, "float16")
        freed.free()
        x = me.put(np.ones(4, np.uint32))
        mistakes = [
            (ValueError, lambda: window.put(x, 2)),
            (ValueError, lambda: window.get(x, -1)),
            (ValueError, lambda: window.put(x, 1, 1, signal=0)),
            (ValueError, lambda: window.put(x, 0, -1)),
            (ValueError, lambda: window.get(x, 0, 2**62)),
            (ValueError, lambda: window.put(x, 0, signal=1024)),
            (ValueError, lambda: window.put(local[1:3], me.rank)),
            (ValueError, lambda: window.wait(-1)),
            (ValueError, lambda: window.atomic_add(x, 1, 1)),
            (TypeError, lambda: window.put(x.view(np.float32), 0)),
            ((TypeError, ValueError), lambda: halves.atomic_add(x.view(np.float16), 0)),
            (covey.StateError, lambda: freed.put(x, 0)),
            (covey.StateError, lambda: freed.wait()),
            (covey.StateError, lambda: freed.read_signal()),
        ]
        if me.device is not None:
            on_host = me.comm.window(4, "uint32", "cpu")
            mistakes += [
                (ValueError, lambda: window.put(np.ones(4, np.uint32), 0)),
                (ValueError, lambda: on_host.get(x, 0)),
                (ValueError, lambda: on_host.device_handle),
            ]
        for kind, mistake in mistakes:
            with pytest.raises(kind):
                mistake()
        with pytest.raises(covey.StateError, match="group"), me.comm.group():
            window.signal(0)
        me.comm.all_reduce(x, **me.on)
        assert list(me.get(x)) == [2] * 4
        assert not me.get(local).any() and window.read_signal() == 0

    run(2, work)


@placed(host="processes")
@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_ring_all_reduce_example_runs_twice(run, size):
    path = str(EXAMPLES / "ring_all_reduce.py")

    def work(me):
        example = runpy.run_path(path)["work"]
        assert [example(me.comm), example(me.comm)] == [6 * (me.size - 1)] * 2

    run(size, work)


@placed(host="processes", simulator="own", gpu="mps")
@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_halo_exchange_example_runs_twice(run, size):
    path = str(EXAMPLES / "halo_exchange.py")

    def work(me):
        example = runpy.run_path(path)["work"]
        assert example(me.comm, me.device, me.stream) == example(me.comm, me.device, me.stream)

    run(size, work)
