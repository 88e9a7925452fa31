"""Resharding gives each rank its part of the tensor, and moves no more than it must."""

import contextlib
import os
import pickle
import random
import signal
import socket
import struct

import numpy as np
import pytest
from harness import cuda
from harness.cases import TIGHT
from harness.observe import assert_no_growth, failure_of, usage, wait_for_failure
from harness.ordering import wait_for_ranks, waits_for
from harness.placements import placed
from harness.resharding import Reshard, Trial, draw_sharding, index_of, part_of

import covey
from covey import Sharding

SEED = int(os.environ.get("PROPERTY_SEED", "0"))
ROWS_TO_COLUMNS = Reshard((300, 256), Sharding([0, 1, 2], [0]), Sharding([2, 1], [1]))
GREETING = 1024  # more than the bytes of a handshake


def sweep(me, count, most):
    draws = random.Random(f"{SEED} {me.placement.name} {me.size}")
    for _ in range(count):
        trial = Trial(me, Reshard.draw(draws, me.size, most))
        blocks = draws.choice([{}, {}, {"max_blocks": 1 + me.rank}])
        if draws.random() < 0.2:
            trial.call(wait=False, **blocks).wait()
            trial.check()
        else:
            trial.run(**blocks)


@pytest.mark.parametrize("size", [1, 3, 5, pytest.param(8, marks=pytest.mark.slow)])
@placed(host="processes tcp-shuffled")
def test_host_memory_matches_the_reference(run, size):
    run(size, lambda me: sweep(me, 20, 60_000))


@placed(simulator="own turns threads tcp-even", gpu="mps turns threads tcp-even")
def test_gpu_memory_matches_the_reference(run, placement):
    count = 12 if placement.backend == "gpu" else 6
    run(4, lambda me: sweep(me, count, 40_000), TIGHT)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3, 5])
@placed(simulator="own mps turns threads mixed paired own-unlinked unmapped-turns tcp-shuffled tcp-threads")
def test_every_placement_matches_the_reference(run, size):
    run(size, lambda me: sweep(me, 20, 100_000), TIGHT)


@placed(host="processes", gpu="mps", slow="own tcp-even", across=True)
def test_a_tensor_that_needs_many_rounds(run, placement):
    rows = 4100 if placement.hosts or placement.backend == "gpu" else 1100
    target = Sharding([[3, 2]], [1, None]) if placement.hosts else Sharding([3, 2], [1])

    def work(me):
        Trial(me, Reshard((rows, 4096), Sharding([0, 1, 2], [0]), target, "bfloat16")).run()

    run(4, work)


@placed(simulator="own", gpu="mps", slow="turns tcp-even")
def test_a_graph_replays_with_new_data(run):
    def work(me):
        for kinds in (("plain", "plain"), ("window", "plain"), ("plain", "window")):
            trial = Trial(me, Reshard((301, 256), Sharding([0, 1, 2], [0]), Sharding([2, 3], [1]), kinds=kinds))
            with me.capture() as graph:
                trial.call()
            for step in (1, 2):
                trial.fill(step)
                graph.replay()
                trial.check()
            trial.fill(3)
            trial.run()

    run(4, work, TIGHT)


@pytest.mark.slow
@placed(simulator="threads")
def test_routes_that_do_not_fit_one_kernel_are_composed(run):
    def work(me):
        everyone = range(me.size)
        Trial(me, Reshard((180, 170), Sharding(everyone, [0]), Sharding(everyone, [1]))).run()
        assert me.comm.last_algorithm == "composed"

    run(17, work)


def tcp_connections():
    """The bytes that each of this process's connections has received, as the kernel counts, by its two ports."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            copy = os.dup(int(name))
            try:
                connection = socket.socket(fileno=copy)
            except OSError:
                os.close(copy)
                continue
            with connection:
                facts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                ports = connection.getsockname()[1], connection.getpeername()[1]
                found[ports] = struct.unpack_from("Q", facts, 128)[0]  # tcpi_bytes_received
    return found


def bytes_between_ranks(me, action):
    """Collective. A row for each sender, and a column for each receiver."""
    before = tcp_connections()
    me.meet()
    action()
    me.meet()
    everyones = me.exchange({ports: total - before.get(ports, 0) for ports, total in tcp_connections().items()})
    owners = {ports: rank for rank, connections in enumerate(everyones) for ports in connections}
    moved = np.zeros((me.size, me.size), int)
    for receiver, connections in enumerate(everyones):
        for (near, far), count in connections.items():
            if (far, near) in owners:
                moved[owners[far, near], receiver] += count
            else:  # lanes are dialed on demand, and this one's other end came after its rank had looked
                assert count < GREETING, (receiver, near, far)
    return moved


def bytes_missing_on(case, ranks):
    """What these ranks want, and none of them holds."""
    marks = np.zeros(case.shape, bool)
    for sharding, mark in ((case.target, True), (case.source, False)):
        for rank in set(ranks) & set(sharding.ranks):
            marks[np.ix_(*index_of(sharding, case.shape, rank))] = mark
    return int(marks.sum()) * case.dtype.itemsize


FRAMES = 16 << 10  # headers and heartbeats; the tensors have a MiB
HOSTS = np.array([0, 0, 1, 1, 1, 2])
SHAPE = (512, 512)
CROSSINGS = [
    Reshard(SHAPE, Sharding([0, 1], [0]), Sharding([2, 3, 4, 5], [None])),  # three replicas share a host
    Reshard(SHAPE, Sharding([0, 5], [0]), Sharding([[2, 3], [4, 1]], [None, 1])),
    Reshard(SHAPE, Sharding(range(6), [0]), Sharding(range(6), [None])),  # an all-gather
    Reshard(SHAPE, Sharding([[0, 1], [2, 3]], [None, 0]), Sharding([1, 4], [1])),  # nothing need cross
]


@placed(host="tcp-even", slow="tcp-even")
def test_a_byte_enters_a_host_once_and_only_if_no_rank_there_holds_it(run):
    def work(me):
        draws = random.Random(SEED)
        drawn = [Reshard(SHAPE, *(draw_sharding(draws, me.size, SHAPE) for _ in range(2))) for _ in range(12)]
        for case in CROSSINGS + drawn:
            moved = bytes_between_ranks(me, Trial(me, case).run)
            for host in set(HOSTS):
                here = host == HOSTS
                entered, missing = moved[~here][:, here].sum(), bytes_missing_on(case, np.flatnonzero(here).tolist())
                assert missing <= entered <= missing + FRAMES, f"host {host}: {case}"

    run(6, work, {"COVEY_PRETEND_HOSTS": ",".join(map(str, HOSTS))})


@placed(host="tcp-even")
def test_replicas_share_the_sending_and_the_receiving(run):
    def work(me):
        case = Reshard(SHAPE, Sharding([0, 1, 2, 3], [None]), Sharding([4, 5], [None]))
        crossed = bytes_between_ranks(me, Trial(me, case).run)[:4, 4:]
        assert me.comm.last_algorithm == "relayed"
        np.testing.assert_allclose(crossed.sum(axis=1), case.whole().nbytes / 4, atol=FRAMES)
        np.testing.assert_allclose(crossed.sum(axis=0), case.whole().nbytes / 2, atol=FRAMES)

    run(6, work)


@placed(simulator="own")
def test_between_gpus_a_byte_crosses_once_and_replicas_share_the_sending(run):
    def work(me):
        for kind in ("plain", "window"):
            trial = Trial(me, Reshard(SHAPE, Sharding([0, 1], [None]), Sharding([1, 2, 3], [1]), kinds=("plain", kind)))
            trial.run()
            with cuda.counting(me.device) as counted:
                trial.run()
            share = 4 * 512 * (512 - 171) / 2 if me.rank < 2 else 0
            assert abs(counted["peer_written"] - share) < FRAMES and counted["launches"] == 1, (kind, counted)

    run(4, work)


@placed(host="processes", simulator="own", across=True)
def test_ranks_that_disagree_are_named(run):
    def work(me):
        odd = Reshard((300, 256), Sharding([0, 1, 2], [0]), Sharding([1, 2], [1]))
        trial = Trial(me, odd if me.rank == 2 else ROWS_TO_COLUMNS)
        error = failure_of(me, covey.MismatchError, trial.call)
        assert error.ranks == [2] and "reshard" in str(error), error

    run(3, work)


@placed(host="processes", simulator="own", gpu="mps", slow="turns tcp-even")
def test_a_deadline_names_the_absent_rank_and_leaves_nan(run):
    def work(me):
        comm = me.connect(name="late")
        trial, queued = Trial(me, ROWS_TO_COLUMNS, comm).run(), []
        me.meet()
        if me.rank == 2:
            wait_for_ranks(1, holds=waits_for(0), name="late")
        if me.rank != 0:
            timeout = 0.1 if me.rank == 2 else None
            assert failure_of(
                me, covey.TimeoutError, lambda: queued.append(trial.call(timeout=timeout)), comm
            ).ranks == [0]
            assert not me.placement.is_gpu or (queued and np.isnan(me.get(trial.out)).all())
        me.meet()
        with pytest.raises(covey.TimeoutError):
            wait_for_failure(comm)

    run(3, work, TIGHT)


@placed(host="processes", slow="own")
def test_a_dead_rank_ends_the_call(run):
    def work(me):
        trial = Trial(me, ROWS_TO_COLUMNS).run()
        me.meet()
        if me.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        assert failure_of(me, covey.PeerLostError, trial.call).ranks == [0]

    run(3, work, dying=[0])


@placed(host="processes", slow="own tcp-even")
def test_nothing_is_left_behind(run):
    def work(me):
        def use_one():
            with me.connect() as comm:
                trial.comm = comm
                trial.call(wait=False).wait()
                trial.check()

        trial = Trial(me, ROWS_TO_COLUMNS).run()
        use_one()
        before = usage(me)
        use_one()
        assert_no_growth(me, before)

    run(3, work)


@placed(host="processes")
def test_a_bad_argument_is_refused_and_costs_nothing(run):
    def work(me):
        both, x = Sharding([0, 1], [0]), np.zeros((2, 6), np.float32)
        good = {"x": x, "source": both, "target": Sharding([0, 1], [1]), "shape": (4, 6)}
        for words, change in {
            "rank 2, but ranks go from 0 to 1": {"target": Sharding([0, 2], [0])},
            "rank 1 twice": {"target": Sharding([1, 1], [0])},
            "more places than": {"target": Sharding([0, 1, 2], [0])},
            "length 0": {"target": Sharding([], [0])},
            "dimension 2": {"source": Sharding([0, 1], [2])},
            "dimension -3": {"source": Sharding([0, 1], [-3])},
            "add up to 5": {"target": Sharding([0, 1], [0], [[2, 3]])},
            "takes no counts": {"target": Sharding([0, 1], [None], [[2, 2]])},
            "only the first": {"target": Sharding([[0, 1]], [0, 0], [None, [2, 2]])},
            "9 dimensions": {"shape": (4, 6) + (1,) * 7},
            "any memory": {"shape": (1 << 40, 1 << 40)},
            r"x has the shape \(6, 2\)": {"x": x.reshape(6, 2)},
            r"out has the shape \(11,\)": {"out": np.zeros(11, np.float32)},
            "out is float64": {"out": np.zeros((4, 3))},
            "overlap": {"out": x.reshape(4, 3)},
            "is in source": {"x": None, "out": np.zeros((4, 3), np.float32)},
            "dtype and": {"x": None, "source": Sharding(1 - me.rank)},
            "must be a covey.Sharding": {"source": [0, 1]},
        }.items():
            with pytest.raises((TypeError, ValueError), match=words):
                me.comm.reshard(**good | change)
        whole = np.arange(24, dtype=np.float32).reshape(4, 6)
        got = me.comm.reshard(part_of(whole, both, me.rank), both, Sharding([1, 0], [-1]), shape=whole.shape)
        assert np.array_equal(got, whole[:, :3] if me.rank else whole[:, 3:])
        alone = me.comm.reshard(None if me.rank else whole, Sharding(0), Sharding(1), shape=(4, 6), out=whole * 0)
        assert np.array_equal(alone, whole) if me.rank else alone is None

    run(2, work)


def test_a_sharding_locates_parts_as_the_reference_does():
    draws = random.Random(SEED)
    for _ in range(200):
        case = Reshard.draw(draws, 12, 300)
        whole, sharding = case.whole(), pickle.loads(pickle.dumps(case.source))
        assert sharding == case.source
        for rank in range(12):
            part, index = part_of(whole, sharding, rank), sharding.locate(case.shape, rank)
            assert (part is None) == (index is None)
            assert part is None or (whole[index].shape, whole[index].tobytes()) == (part.shape, part.tobytes())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([[0, 1], [2]], [0, 1]), "one length"),
        (([0, 1.5], [0]), "integers"),
        (([0, 1], 0), "an entry for each axis"),
        (([0, 1], [0, 1]), "2 entries"),
        (([0, 1], [0], [[4]]), "1 counts"),
    ],
)
def test_a_malformed_sharding_is_refused(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Sharding(*arguments)
