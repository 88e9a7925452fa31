"""The all-to-all whose counts lie with its data, against NumPy."""

import os

import numpy as np
import pytest
from harness import routing
from harness.cases import TIGHT
from harness.observe import failure_of, raised, wait_for_failure
from harness.placements import placed
from harness.reference import dtype_of

import covey

SEED = int(os.environ.get("PROPERTY_SEED", "0"))
ROOM = 3 << 20


class Exchange:
    """The arrays of one call, whose counts and data can be drawn again and again."""

    def __init__(self, me, arena, name="float32", width=3, rows=20, capacity=None, skews=(0, 0)):
        self.me, self.arena, self.name, self.width, self.rows = me, arena, name, width, rows
        self.capacity = capacity
        self.what = f"{name}, {rows} rows of {width}, a capacity of {capacity}, skewed by {skews}"
        arena.clear()
        self.x = arena.add("x", (rows, width), dtype_of(name), skew=skews[0])
        self.out = arena.add("out", (capacity, width), dtype_of(name), skew=skews[1])
        self.sent, self.received = (arena.add(each, (me.size,), np.int64) for each in ("sent", "received"))

    def load(self, counts, seed=0):
        self.counts = np.asarray(counts, np.int64)
        self.seed = seed
        self.arena.expect("x", routing.rows_of(self.name, seed, self.me.rank, self.rows, self.width))
        self.arena.expect("sent", self.counts[self.me.rank])
        self.arena.upload()
        return self

    def call(self, comm=None, **options):
        method = (comm or self.me.comm).all_to_all_dynamic
        return method(self.x, self.sent, out=self.out, recv_counts=self.received, **self.me.on, **options)

    def check(self, context=""):
        self.me.finish()
        inputs = [routing.rows_of(self.name, self.seed, r, sum(sent), self.width) for r, sent in enumerate(self.counts)]
        self.arena.expect("out", routing.all_to_all(inputs, self.counts, self.me.rank))
        self.arena.expect("received", self.counts[:, self.me.rank])
        self.arena.check(f"{self.what}, {context}, counts {self.counts.tolist()}")


def draw_counts(random, size, rows):
    """Some ranks send nothing, some all to one, and most keep a few rows back."""
    odds = random.dirichlet(np.full(size + 1, random.choice([0.05, 0.5, 5])), size)
    return np.array([random.multinomial(rows * (random.random() > 0.15), each)[:size] for each in odds])


def sweep(me, kinds, rounds, most_bytes):
    random = np.random.default_rng([SEED, me.size])
    for kind in kinds:
        arena = routing.Arena(me, ROOM, kind)
        for seed in range(rounds):
            name = str(random.choice(["uint8", "bfloat16", "float32", "float8_e4m3fn", "complex128"]))
            width = int(random.choice([0, 1, 7, 64, 1024, 1031], p=[0.05, 0.15, 0.2, 0.2, 0.2, 0.2]))
            most = most_bytes // (max(width, 1) * dtype_of(name).itemsize)
            rows = int(random.choice([0, 5, min(most, 300), most], p=[0.1, 0.2, 0.3, 0.4]))
            counts = draw_counts(random, me.size, rows)
            capacity = int(counts.sum(0).max() + random.choice([0, 3]))
            skews = tuple(random.choice([0, 0, 1, 3], 2).tolist())
            options = {"max_blocks": int(random.integers(1, 6, me.size)[me.rank]), "wait": random.random() > 0.2}
            rows = int(counts[me.rank].sum()) if seed % 2 else rows
            exchange = Exchange(me, arena, name, width, rows, capacity, skews).load(counts, seed)
            result = exchange.call(**options)
            out, received = result if options["wait"] else result.synchronize()
            assert out is exchange.out and received is exchange.received
            exchange.check(f"{kind}, {options}")


@pytest.mark.parametrize("size", [1, 3, 5])
@placed(host="processes tcp-shuffled", slow="own")
def test_random_exchanges_match_numpy(run, size):
    run(size, lambda me: sweep(me, ["plain", "mixed", "window"], 12, 200_000))


@placed(
    host="threads",
    simulator="own turns threads",
    gpu="mps threads tcp-even",
    slow="mps mixed default-stream unmapped-mps unmapped-turns unmapped-threads tcp-shuffled tcp-turns tcp-threads",
)
def test_random_exchanges_match_numpy_however_ranks_wait(run):
    run(3, lambda me: sweep(me, ["plain", "mixed", "window"], 4, 80_000), TIGHT)


@placed(slow="own turns")
def test_a_split_that_shares_its_staging_gets_the_same_rows(run):
    def work(me):
        me.comm = me.comm.split(0, share=True)
        me.comms.append(me.comm)
        sweep(me, ["plain"], 6, 400_000)

    run(3, work)


@placed(simulator="own", gpu="mps turns", slow="turns")
def test_windows_on_one_side_are_enough_to_go_directly(run):
    def work(me):
        counts = np.array([[700, 0, 300], [1, 998, 0], [333, 333, 333]])
        inputs = [routing.rows_of("float32", 1, rank, 1000, 32) for rank in range(3)]
        for kinds in ("window", "plain"), ("plain", "window"):
            sources, targets = (routing.Arena(me, 1 << 18, kind) for kind in kinds)
            x, sent = sources.put("x", inputs[me.rank]), sources.put("sent", counts[me.rank])
            out, received = targets.add("out", (1331, 32), np.float32), targets.add("received", (3,), np.int64)
            sources.upload(), targets.upload()
            me.comm.all_to_all_dynamic(x, sent, out=out, recv_counts=received, **me.on)
            me.finish()
            assert me.comm.last_algorithm == "direct"
            targets.expect("out", routing.all_to_all(inputs, counts, me.rank))
            targets.expect("received", counts[:, me.rank])
            sources.check(kinds), targets.check(kinds)

    run(3, work)


@placed(simulator="own", gpu="mps", slow="turns threads tcp-even")
def test_a_replay_reads_the_counts_that_it_finds(run):
    def work(me):
        random = np.random.default_rng(SEED)
        exchange = Exchange(me, routing.Arena(me, ROOM), "bfloat16", 64, 300, 900)
        with me.capture() as graph:
            exchange.call()
        for seed in range(4):
            exchange.load(draw_counts(random, 3, 300), seed)
            me.meet()
            graph.replay()
            exchange.check(f"replay {seed}")
            me.meet()

    run(3, work, TIGHT)


REFUSALS = [
    ([[0, 0, 8], [1, 1, 8], [0, 0, 9]], 2, "rank 2 would receive 25 rows, but the capacity is 24"),
    ([[1, 1, 1], [1, -1, 1], [1, 1, 1]], 1, "element 1 of rank 1's send_counts is -1;"),
    ([[10, 10, 1], [1, 1, 1], [1, 1, 1]], 0, "element 2 of rank 0's send_counts is 1;.* 20 rows"),
    ([[1, 1, 1], [1, 1, 1], [1 << 32, 0, 0]], 2, "element 0 of rank 2's send_counts is 4294967296;"),
]


@placed(host="processes tcp-shuffled", simulator="own", gpu="mps", slow="turns threads tcp-shuffled")
def test_an_overflow_or_a_wrong_count_fails_all_ranks_and_overwrites_nothing(run, placement):
    def work(me):
        arena = routing.Arena(me, 4096)
        for counts, culprit, words in REFUSALS[: 2 if placement.backend == "gpu" else None]:
            comm, exchange = me.connect(), Exchange(me, arena, capacity=24).load(counts)
            me.meet()
            with pytest.raises(ValueError, match=words) as caught:
                exchange.call(comm)
                me.finish(comm)
            assert f"rank {culprit}" in str(caught.value)
            arena.expect("received", np.zeros(3))
            arena.check(words)
            me.meet()
        me.comm = comm.shrink()
        me.comms.append(me.comm)
        exchange.load([[1, 2, 3]] * 3).call()
        exchange.check("after a shrink")

    run(3, work)


@placed(host="processes", simulator="own", slow="turns tcp-even")
def test_a_deadline_names_the_absent_rank_and_leaves_nan_and_no_rows(run, placement):
    def work(me):
        exchange = Exchange(me, routing.Arena(me, 4096), capacity=24).load([[3, 4], [5, 6]])
        exchange.call()
        exchange.check()
        me.meet()
        if me.rank == 0:
            assert failure_of(me, covey.TimeoutError, lambda: exchange.call(timeout=0.2)).ranks == [1]
            assert not me.get(exchange.received).any()
            assert not placement.is_gpu or np.isnan(me.get(exchange.out)).all()
        me.meet()
        raised(covey.TimeoutError, lambda: wait_for_failure(me.comm))

    run(2, work)


@placed(host="processes", simulator="own")
def test_ranks_that_state_other_capacities_are_named(run):
    def work(me):
        exchange = Exchange(me, routing.Arena(me, 4096), capacity=24 + (me.rank == 2)).load(np.ones((3, 3)))
        error = failure_of(me, covey.MismatchError, exchange.call)
        assert error.ranks == [2] and "all_to_all_dynamic" in str(error) and "capacity 25" in str(error), error

    run(3, work)


@placed(host="threads")
def test_bad_arguments_are_refused_and_results_are_made(run):
    def work(me):
        x, counts = np.arange(12, dtype=np.int16).reshape(3, 2, 2) + me.rank, np.array([1, 2])
        for kind, words, change in [
            (TypeError, "pass capacity=", {"capacity": None}),
            (ValueError, "capacity", {"capacity": -1}),
            (TypeError, "send_counts is int32, but must be int64", {"send_counts": counts.astype(np.int32)}),
            (ValueError, "send_counts has 3 elements, but must have 2", {"send_counts": np.ones(3, np.int64)}),
            (TypeError, "send_counts must be an array", {"send_counts": [1, 2]}),
            (TypeError, "out is int8", {"capacity": None, "out": np.empty((4, 2, 2), np.int8)}),
            (ValueError, "the rows of x have the shape", {"out": np.empty((4, 4), np.int16)}),
            (ValueError, "overlap", {"capacity": 3, "out": x}),
            (ValueError, "overlap", {"recv_counts": counts}),
        ]:
            with pytest.raises(kind, match=words):
                me.comm.all_to_all_dynamic(**{"x": x, "send_counts": counts, "capacity": 4} | change)
        out, received = me.comm.all_to_all_dynamic(x, counts, capacity=4)
        assert (out.shape, out.dtype, received.dtype) == ((4, 2, 2), np.int16, np.int64)
        return out[: received.sum(), 0, 0].tolist(), received.tolist()

    assert run(2, work) == [([0, 1], [1, 1]), ([4, 8, 5, 9], [2, 2])]
