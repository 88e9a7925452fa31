"""What each call does with its arguments: where the result goes, its shape, and rows becoming elements."""

import asyncio
import gc
import itertools
import math
import os
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import covey
from covey import _types


def rows(rank, count):
    return np.arange(count * 6, dtype=np.int32).reshape(count, 2, 3) + 1000 * rank


def same(actual, expected):
    assert_array_equal(actual, expected, strict=True)


def test_calls_are_in_place_unless_out_is_given(on_ranks):
    def work(comm):
        total = rows(0, 4) + rows(1, 4) + rows(2, 4)
        for call, expected in (
            (comm.all_reduce, total),
            (lambda x, **options: comm.broadcast(x, root=2, **options), rows(2, 4)),
            (lambda x, **options: comm.reduce(x, root=1, **options), total if comm.rank == 1 else None),
        ):
            x, out = rows(comm.rank, 4), rows(9, 4)
            assert call(x, out=out) is (None if expected is None else out)
            same(x, rows(comm.rank, 4))
            same(out, rows(9, 4) if expected is None else expected)
            assert call(x) is (None if expected is None else x)
            same(x, rows(comm.rank, 4) if expected is None else expected)
        same(comm.broadcast(rows(1, 2) if comm.rank == 1 else None, 1, out=rows(9, 2)), rows(1, 2))

    on_ranks(3, work)


@pytest.mark.parametrize("counts", [None, [3, 0, 2], np.array([1, 4, 1])], ids=["even", "list", "array"])
def test_axis_zero_is_split_and_joined(on_ranks, counts):
    sizes = [2, 2, 2] if counts is None else list(counts)

    def work(comm):
        mine = slice(sum(sizes[: comm.rank]), sum(sizes[: comm.rank + 1]))
        piece, whole = rows(comm.rank, sizes[comm.rank]), rows(comm.rank, sum(sizes))
        joined = np.concatenate([rows(rank, size) for rank, size in enumerate(sizes)])
        same(comm.all_gather(piece, counts=counts), joined)
        gathered = comm.gather(piece, root=1, counts=counts)
        same(gathered, joined if comm.rank == 1 else None)
        same(comm.reduce_scatter(whole, "max", counts=counts), rows(2, sum(sizes))[mine])
        same(comm.scatter(whole, root=1, counts=counts), rows(1, sum(sizes))[mine])
        out = np.empty_like(piece)
        assert comm.scatter(whole if comm.rank == 2 else None, root=2, out=out, counts=counts) is out
        same(out, rows(2, sum(sizes))[mine])
        in_place = np.zeros_like(joined)
        in_place[mine] = piece
        same(comm.all_gather(in_place[mine], out=in_place, counts=counts), joined)

    on_ranks(3, work)


@pytest.mark.parametrize("given", [(), ("send_counts",), ("recv_counts",), ("send_counts", "recv_counts")], ids=str)
def test_all_to_all_exchanges_the_counts_it_lacks(on_ranks, given):
    table = np.array([[0, 0, 0], [1, 2, 3], [4, 0, 1]]) if given else np.full((3, 3), 2)

    def work(comm):
        counts = {"send_counts": table[comm.rank], "recv_counts": table[:, comm.rank]}
        result = comm.all_to_all(rows(comm.rank, table[comm.rank].sum()), **{name: counts[name] for name in given})
        pieces = [np.split(rows(rank, sent.sum()), sent.cumsum())[comm.rank] for rank, sent in enumerate(table)]
        same(result, np.concatenate(pieces))

    on_ranks(3, work)


def test_numbers_and_objects_travel_by_value(on_ranks):
    def work(comm):
        results = [
            comm.all_reduce(comm.rank + 1),
            comm.all_reduce(comm.rank + 0.5, "max"),
            comm.all_reduce(comm.rank**2, "avg"),
            comm.all_reduce(comm.rank > 0),
            comm.all_reduce(comm.rank > 0, "and"),
            comm.all_reduce(1j * comm.rank),
            comm.all_reduce(np.float16(comm.rank)),
            comm.broadcast(comm.rank, root=2, wait=False).wait(),
            comm.all_gather(comm.rank).tolist(),
            comm.broadcast_object({"from": comm.rank}, root=1),
            comm.all_gather_object("é" * comm.rank),
        ]
        assert comm.reduce(comm.rank, root=1) == (3 if comm.rank == 1 else None)
        return [(type(result), result) for result in results]

    expected = [6, 2.5, 5 / 3, 2, False, 3j, np.float16(3), 2, [0, 1, 2], {"from": 1}, ["", "é", "éé"]]
    assert on_ranks(3, work) == [[(type(value), value) for value in expected]] * 3


def test_python_integers_never_wrap(on_ranks):
    values = [2**63 - 1, 2**62, -3]

    def work(comm):
        mine = values[comm.rank]
        assert comm.all_reduce(mine) == sum(values)
        assert comm.all_reduce(mine, "product", wait=False).wait() == math.prod(values)
        assert comm.reduce(mine, root=2) == (sum(values) if comm.rank == 2 else None)
        assert comm.all_reduce(mine, "max") == values[0]
        assert comm.all_reduce(comm.rank, "premul_sum", scalar=0.5) == 1.5

    on_ranks(3, work)


def test_mixing_int_and_float_says_what_to_do(on_ranks):
    with pytest.raises(covey.MismatchError, match="same kind of number"):
        on_ranks(2, lambda comm: comm.all_reduce(comm.rank and 1.5))


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_premul_sum_takes_a_number_or_an_array(on_ranks, dtype):
    def work(comm):
        for scalar in (comm.rank + 1, np.array([comm.rank + 1], dtype)):
            result = comm.all_reduce(np.array([1, 2, -1], dtype), "premul_sum", scalar=scalar)
            assert result.tolist() == [3, 6, -3]

    on_ranks(2, work)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32"])
def test_scalars_round_as_numpy_rounds(name):
    index = _types.parse(name)
    random = np.random.default_rng(index)
    values = random.integers(0, 2**32, 2000, np.uint32).view(np.float32)
    ties = np.ldexp(random.integers(-64, 64, 2000), random.integers(-30, 14, 2000)).astype(np.float32)
    with np.errstate(all="ignore"):
        for value in [*values, *ties, *np.float32([-0.0, math.inf, -math.inf, 464, 465, 65519, 65520])]:
            expected = value.astype(_types.to_numpy(index))
            actual = np.frombuffer(_types.encode(float(value), index), expected.dtype)[0]
            assert actual.tobytes() == expected.tobytes() or (np.isnan(actual) and np.isnan(expected)), value


BAD_CALLS = [
    (ValueError, "no op", lambda comm, x: comm.all_reduce(x, "mean")),
    (TypeError, "op must be", lambda comm, x: comm.all_reduce(x, np.add)),
    (ValueError, "xor", lambda comm, x: comm.all_reduce(x.astype(float), "xor")),
    (ValueError, "scalar=", lambda comm, x: comm.all_reduce(x, "premul_sum")),
    (ValueError, "scalar=", lambda comm, x: comm.all_reduce(x, scalar=2)),
    (ValueError, "cannot hold", lambda comm, x: comm.all_reduce(x, "premul_sum", scalar=0.5)),
    (TypeError, "scalar must", lambda comm, x: comm.all_reduce(x, "premul_sum", scalar=np.ones(1))),
    (TypeError, "out is float64", lambda comm, x: comm.all_reduce(x, out=x.astype(float))),
    (ValueError, "out has 6", lambda comm, x: comm.all_gather(x, out=rows(0, 1))),
    (ValueError, "overlap", lambda comm, x: comm.all_reduce(x[1:], out=x[:-1])),
    (ValueError, "root is 2", lambda comm, x: comm.broadcast(x, root=2)),
    (ValueError, "peer is -1", lambda comm, x: comm.send(x, -1)),
    (TypeError, "peer must", lambda comm, x: comm.recv(x, 1.0)),
    (ValueError, "tag", lambda comm, x: comm.send(x, 1, 2**63)),
    (ValueError, "3 rows", lambda comm, x: comm.reduce_scatter(x)),
    (ValueError, "3 rows", lambda comm, x: comm.all_to_all(x)),
    (ValueError, "1 entries", lambda comm, x: comm.all_gather(x, counts=[3])),
    (ValueError, "each of counts", lambda comm, x: comm.scatter(x, counts=[4, -1])),
    (ValueError, "any memory", lambda comm, x: comm.all_gather(x, counts=[3, 2**57])),
    (ValueError, "add up to 2", lambda comm, x: comm.all_to_all(x, send_counts=[1, 1])),
    (TypeError, "shape and type", lambda comm, x: comm.scatter(None, root=1)),
    (ValueError, "timeout", lambda comm, x: comm.barrier(timeout=math.nan)),
    (ValueError, "max_blocks", lambda comm, x: comm.all_reduce(x, max_blocks=-1)),
    (TypeError, "stream", lambda comm, x: comm.all_reduce(x, stream="default")),
    (TypeError, "async_op", lambda comm, x: comm.all_reduce(x, async_op=True)),
    (TypeError, "not list", lambda comm, x: comm.all_reduce([1, 2])),
    (ValueError, "int64", lambda comm, x: comm.all_reduce(2**63)),
    (ValueError, "bits does not fit", lambda comm, x: comm.all_reduce(10**5000, "avg")),
    (ValueError, "no float", lambda comm, x: comm.all_reduce(1.0, "premul_sum", scalar=10**400)),
    (ValueError, "axis 0", lambda comm, x: comm.all_gather(x, out=np.empty((3, 4, 3), x.dtype))),
    (ValueError, "axis 0", lambda comm, x: comm.all_reduce(x.reshape(3, 6), out=np.empty((6, 3), x.dtype))),
    (ValueError, "CUstream", lambda comm, x: comm.all_reduce(x, stream=3)),
    (ValueError, "CUevent", lambda comm, x: comm.all_reduce(x, launch_event=1)),
    (ValueError, "more than 2", lambda comm, x: comm.all_gather(x, counts=itertools.repeat(3))),
    (TypeError, "sequence", lambda comm, x: comm.scatter(x, counts={1, 2})),
    (TypeError, "sequence", lambda comm, x: comm.scatter(x, counts={1: 0, 2: 3})),
    (TypeError, "timout.*timeout", lambda comm, x: comm.barrier(timout=1)),
    (TypeError, "broadcast_object", lambda comm, x: comm.broadcast("text")),
    (TypeError, "shape must", lambda comm, x: comm.window((2, 2.0))),
    (ValueError, "color", lambda comm, x: comm.split(-1)),
    (ValueError, "shape", lambda comm, x: comm.window((2, -1))),
    (TypeError, "element type", lambda comm, x: comm.window(4, object)),
    (ValueError, "device", lambda comm, x: comm.window(4, device="tpu")),
]


def test_a_bad_argument_on_one_rank_costs_nothing(on_ranks):
    def work(comm):
        x = rows(comm.rank, 3)
        for kind, words, call in BAD_CALLS if comm.rank == 0 else ():
            with pytest.raises(kind, match=words):
                call(comm, x)
        same(comm.all_reduce(x, wait=None), rows(0, 3) + rows(1, 3))

    on_ranks(2, work)


@pytest.mark.parametrize("shape", [(36,), (6, 2, 3), (2, 3, 2, 3)])
def test_out_may_be_flat_joined_or_stacked(on_ranks, shape):
    for result in on_ranks(2, lambda comm: comm.all_gather(rows(comm.rank, 3), out=np.empty(shape, np.int32))):
        same(result, np.concatenate([rows(0, 3), rows(1, 3)]).reshape(shape))


def test_a_request_gives_its_result(pair):
    first = pair[0].all_gather(rows(0, 2), wait=False)
    assert not first.done()
    second = pair[1].all_gather(rows(1, 2), wait=False)
    same(first.wait(), np.concatenate([rows(0, 2), rows(1, 2)]))
    same(second.synchronize(), first.wait())
    assert first.done()


def test_a_dropped_request_keeps_its_arrays_until_it_is_done(pair):
    x = rows(0, 100_000)
    alive = weakref.ref(x)
    pair[0].all_reduce(x, wait=False)
    del x
    gc.collect()
    assert alive() is not None
    same(pair[1].all_reduce(rows(1, 100_000)), rows(0, 100_000) + rows(1, 100_000))
    pair[0].synchronize()
    assert alive() is None


@pytest.mark.parametrize("hosts", ["", "0,0,1"])
def test_a_probe_finds_what_has_come(monkeypatch, hosts):
    monkeypatch.setenv("COVEY_PRETEND_HOSTS", hosts)

    def work(comm):
        if comm.rank:
            comm.send(rows(comm.rank, 2), 0, tag=1)
            comm.send(rows(comm.rank, 100_000), 0, tag=2)
            return comm.close()
        for peer, (tag, count) in itertools.product((1, 2), [(2, 100_000), (1, 2)]):
            while not comm.probe(peer, tag):
                os.sched_yield()
            same(comm.recv(rows(9, count), peer, tag), rows(peer, count))
        for peer in 1, 2:
            with pytest.raises(covey.PeerLostError, match=f"rank {peer}"):
                while not comm.probe(peer, 1):
                    os.sched_yield()
        with pytest.raises(ValueError, match="peer"):
            comm.probe(3)
        assert not comm.probe(0)
        comm.check()

    covey.spawn(work, 3, threads=True)


def test_a_request_can_be_awaited_again_after_a_cancel(pair):
    async def work():
        request = pair[0].recv(rows(9, 2), 1, wait=False)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(request, 0.05)
        asyncio.get_running_loop().call_later(0.05, pair[1].send, rows(1, 2), 0)
        same(await request, rows(1, 2))
        failing = pair[0].barrier(wait=False)
        asyncio.get_running_loop().call_later(0.05, pair[1].abort)
        with pytest.raises(covey.AbortedError):
            await failing

    asyncio.run(work())


@pytest.mark.parametrize("wait", [True, False])
def test_a_group_spans_communicators_and_keeps_temporaries(pair, wait):
    with covey.group(wait=wait) as group:
        results = [comm.all_gather(rows(comm.rank, 1000)) for comm in pair]
        with pair[0].group():
            received = pair[0].recv(rows(9, 1000), 1, tag=-5)
        with pytest.raises(KeyError), covey.group():
            pair[0].barrier()
            raise KeyError
        pair[1].send(rows(7, 1000), 0, tag=-5)
        scribbles = [rows(8, 1000) for _ in range(8)]
    if not wait:
        group.wait()
        group.synchronize()
        assert group.done()
    for result in results:
        same(result, np.concatenate([rows(0, 1000), rows(1, 1000)]))
    same(received, rows(7, 1000))
    same(scribbles[-1], rows(8, 1000))


def test_a_group_does_not_swallow_another_tasks_call(alone):
    async def other():
        with pytest.raises(covey.StateError, match="another task"):
            alone.all_gather(rows(0, 1))
        with pytest.raises(covey.StateError, match="another task"), covey.group():
            pass

    async def work():
        with covey.group():
            result = alone.all_gather(rows(1, 1))
            await asyncio.create_task(other())
        same(result, rows(1, 1))

    asyncio.run(work())


def test_a_group_refuses_what_needs_an_answer_at_once(alone):
    with alone.group():
        for call in (
            lambda: alone.all_reduce(1),
            lambda: alone.all_gather_object(1),
            lambda: alone.broadcast_object(1),
            lambda: alone.window(1),
            lambda: alone.barrier(wait=False),
            lambda: alone.all_to_all(rows(0, 1), send_counts=[1]),
        ):
            with pytest.raises((TypeError, ValueError, covey.StateError), match="group"):
                call()
        alone.barrier()
        with pytest.raises(covey.StateError, match="group"):
            alone.close()
    assert alone.all_reduce(5) == 5
