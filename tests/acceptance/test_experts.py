"""Expert dispatch and combine, against NumPy."""

import dataclasses
import os

import numpy as np
import pytest
from harness import routing
from harness.observe import failure_of, raised, wait_for_failure
from harness.placements import placed
from harness.reference import dtype_of

import covey

SEED = int(os.environ.get("PROPERTY_SEED", "0"))
ROOM = 4 << 20
WIDE, NARROW = ["bfloat16", "float16", "float32"], ["float8_e4m3fn", "float8_e5m2"]
STYLES = ["even", "skewed", "one expert", "dropped", "none"]


@dataclasses.dataclass
class Shape:
    tokens: tuple  # of each rank
    max_tokens: int
    capacity: int
    expert_count: int
    top_k: int = 2
    hidden: int = 8
    type: str = "bfloat16"
    result: str = "bfloat16"
    scales: int = 0  # a row
    index: str = "int64"
    weighted: bool = True
    skew: int = 0


def draw_experts(random, shape, style):
    def of_rank(tokens):
        chosen = random.choice(shape.expert_count, (tokens, shape.top_k), p=odds)
        dropped = random.random(chosen.shape) < {"dropped": 0.6, "none": 1}.get(style, 0)
        return np.where(dropped, random.integers(-3, 0, chosen.shape), chosen).astype(shape.index)

    odds = random.dirichlet(np.full(shape.expert_count, 0.2 if style == "skewed" else 50))
    odds = np.eye(shape.expert_count)[odds.argmax()] if style == "one expert" else odds
    return [of_rank(tokens) for tokens in shape.tokens]


class Layer:
    """The arrays of a dispatch, and of a combine of other rows with its routing."""

    def __init__(self, me, arena, shape):
        self.me, self.arena, self.shape = me, arena, shape
        tokens, dtype = shape.tokens[me.rank], dtype_of(shape.type)
        arena.clear()
        layout = {
            "x": ((tokens, shape.hidden), dtype),
            "experts": ((tokens, shape.top_k), shape.index),
            "out": ((shape.capacity, shape.hidden), dtype),
            "counts": ((shape.expert_count // me.size,), np.int32),
            "rows": ((me.size, shape.max_tokens, shape.top_k), np.int32),
            "h": ((shape.capacity, shape.hidden), dtype),
            "y": ((tokens, shape.hidden), dtype_of(shape.result)),
        }
        if shape.weighted:
            layout["weights"] = (tokens, shape.top_k), np.float32
        if shape.scales:
            layout["scales"] = (tokens, shape.scales), np.float32
            layout["out_scales"] = layout["h_scales"] = (shape.capacity, shape.scales), np.float32
        self.arrays = {name: arena.add(name, *form, skew=shape.skew) for name, form in layout.items()}

    def load(self, experts, seed=0):
        shape, me = self.shape, self.me

        def of_all(name, salt, rows, width):
            return [routing.rows_of(name, seed + salt, rank, each, width) for rank, each in enumerate(rows)]

        def factors(salt, rows, width):
            """Special ones would make nearly every sum a NaN, so they are rare."""
            random = np.random.default_rng([seed, salt])
            return [
                np.where(random.random(odd.shape) < 0.05, odd, random.normal(size=odd.shape).astype(np.float32))
                for odd in of_all("float32", salt, rows, width)
            ]

        self.given = {
            "experts": experts,
            "x": of_all(shape.type, 0, shape.tokens, shape.hidden),
            "h": of_all(shape.type, 1, [shape.capacity] * me.size, shape.hidden),
            "weights": factors(2, shape.tokens, shape.top_k),
            "scales": factors(3, shape.tokens, shape.scales),
            "h_scales": factors(4, [shape.capacity] * me.size, shape.scales),
        }
        for name in self.given.keys() & self.arrays.keys():
            self.arena.expect(name, self.given[name][me.rank])
        self.arena.upload()
        return self

    def dispatch(self, comm=None, **options):
        arrays, shape = self.arrays, self.shape
        options |= {name: arrays.get(name) for name in ("scales", "out", "counts", "rows", "out_scales")} | self.me.on
        method = (comm or self.me.comm).dispatch
        return method(arrays["x"], arrays["experts"], shape.expert_count, max_tokens=shape.max_tokens, **options)

    def combine(self, **options):
        arrays = self.arrays
        way = covey.Routing(arrays["experts"], arrays["rows"], self.shape.expert_count)
        options |= {"scales": arrays.get("h_scales"), "out": arrays["y"]} | self.me.on
        return self.me.comm.combine(arrays["h"], way, arrays.get("weights"), **options)

    def check(self, context=""):
        shape, me, given, expect = self.shape, self.me, self.given, self.arena.expect
        routes = [routing.route(given["experts"], shape.expert_count, shape.max_tokens, r) for r in range(me.size)]
        rows, counts = zip(*routes, strict=True)
        expect("rows", rows[me.rank])
        expect("counts", counts[me.rank])
        expect("out", routing.dispatch(given["x"], rows[me.rank]))
        if shape.scales:
            expect("out_scales", routing.dispatch(given["scales"], rows[me.rank]))
        weights = given["weights"][me.rank] if shape.weighted else np.ones_like(given["weights"][me.rank])
        scales = given["h_scales"] if shape.scales else None
        expect("y", routing.combine(given["h"], scales, rows, weights, me.rank, shape.result))
        me.finish()
        self.arena.check(f"{shape}, {context}")


def draw_case(random, size, style, types):
    name = str(random.choice(types))
    scales = int(random.choice([0, 1, 4])) if name in NARROW else 0
    most = int(random.choice([0, 1, 9, 40], p=[0.05, 0.15, 0.4, 0.4]))
    shape = Shape(
        tokens=tuple(random.integers(0, most + 1, size).tolist()) if random.random() < 0.5 else (most,) * size,
        max_tokens=most,
        capacity=0,
        expert_count=size * int(random.choice([1, 3, 32])),
        top_k=int(random.choice([1, 2, 3, 8])),
        hidden=int(random.choice([1, 13, 64, 300])) * max(scales, 1) if random.random() < 0.8 or scales else 1100,
        type=name,
        result=name if name in WIDE else str(random.choice([each for each in types if each in WIDE])),
        scales=scales,
        index=str(random.choice(["int32", "int64"])),
        weighted=random.random() < 0.8,
        skew=int(random.choice([0, 0, 1, 3])),
    )
    while True:
        experts = draw_experts(random, shape, style)
        every = np.concatenate(experts)
        needed = np.bincount(every[every >= 0] // (shape.expert_count // size), minlength=1).max()
        shape.capacity = int(needed + random.choice([0, 2]))
        if shape.capacity * shape.hidden * dtype_of(name).itemsize < ROOM // 4:
            return shape, experts
        shape.top_k //= 2


def sweep(me, kinds, rounds, types=WIDE + NARROW):
    random = np.random.default_rng([SEED, me.size])
    for kind in kinds:
        arena = routing.Arena(me, ROOM, kind)
        for seed in range(rounds):
            style = STYLES[seed % len(STYLES)]
            shape, experts = draw_case(random, me.size, style, types)
            layer = Layer(me, arena, shape).load(experts, seed)
            options = {"max_blocks": int(random.integers(1, 6, me.size)[me.rank]), "wait": random.random() > 0.2}
            for step in layer.dispatch, layer.combine:
                result = step(**options)
                result = result if options["wait"] else result.wait()
            assert result is layer.arrays["y"]
            layer.check(f"{style}, {kind}, {options}")


@pytest.mark.parametrize("size", [1, 3, 5])
@placed(host="processes tcp-shuffled", slow="own")
def test_random_layers_match_numpy(run, size):
    run(size, lambda me: sweep(me, ["plain", "mixed"], 10))


@placed(host="threads", simulator="own", gpu="mps", slow="turns threads mps mixed unmapped-mps tcp-shuffled")
def test_random_layers_match_numpy_however_ranks_wait(run):
    run(3, lambda me: sweep(me, ["plain", "mixed", "window"], 5, ["bfloat16", "bfloat16", "float8_e4m3fn"]))


@placed(host="processes tcp-even", slow="own")
def test_more_tokens_than_one_round_holds(run):
    def work(me):
        shape = Shape((150, 0, 131), 150, 150, 6, hidden=7168, type="float32", result="float32")
        experts = draw_experts(np.random.default_rng(1), shape, "dropped")
        layer = Layer(me, routing.Arena(me, 18 << 20), shape).load(experts)
        layer.dispatch(), layer.combine()
        layer.check()

    run(3, work)


@placed(gpu="mps turns threads tcp-even", slow="own turns")
def test_blocks_reuse_their_staging_over_many_steps(run):
    def work(me):
        random, shape = np.random.default_rng(SEED), Shape((36, 29, 36, 36), 36, 400, 256, top_k=8, hidden=2312)
        layer = Layer(me, routing.Arena(me, ROOM + (1 << 20)), shape).load(draw_experts(random, shape, "even"))
        for _ in range(2):
            layer.dispatch(max_blocks=3), layer.combine(max_blocks=3)
        layer.check()

    run(4, work, {"COVEY_GPU_STAGING": "256K"})


@placed(simulator="own", gpu="mps", slow="turns threads tcp-even")
def test_a_replay_reads_the_routing_that_it_finds(run):
    def work(me):
        random, shape = np.random.default_rng(SEED), Shape((20, 7, 20), 20, 188, 12, top_k=4, hidden=256)
        layer = Layer(me, routing.Arena(me, ROOM), shape)
        with me.capture() as graph:
            layer.dispatch(), layer.combine()
        for seed, style in enumerate(STYLES):
            layer.load(draw_experts(random, shape, style), seed)
            me.meet()
            graph.replay()
            layer.check(f"a replay, {style}")
            me.meet()

    run(3, work)


@placed(host="processes", simulator="own", gpu="mps", slow="tcp-even")
def test_a_token_whose_row_was_cut_off_is_nan(run):
    def work(me):
        arena, experts = routing.Arena(me, 8192), [np.array([[0, 1], [1, -1], [0, 1]]), np.array([[0, 0], [-1, -1]])]
        for hidden in 8, 5:
            layer = Layer(me, arena, Shape((3, 2), 3, 4, 2, hidden=hidden)).load(experts)
            layer.dispatch(), layer.combine()
            layer.check()
            layer.arrays["h"] = arena.put("short", layer.given["h"][me.rank][:2])
            arena.upload()
            layer.combine()
            me.finish()
            place, dtype = arena.places["y"]
            arena.expected[place].view(dtype).reshape(-1, hidden)[[2, 0][me.rank]] = np.nan
            arena.check(f"rows of {hidden}")

    run(2, work)


@placed(host="processes tcp-shuffled", simulator="own", slow="turns threads tcp-shuffled")
def test_an_overflow_or_a_wrong_expert_fails_all_ranks_and_overwrites_nothing(run):
    def work(me):
        arena, shape = routing.Arena(me, 8192), Shape((2, 2, 2), 2, 6, 6, type="float8_e4m3fn", scales=2)
        for last, words in [
            ([[3, 2], [0, 2]], "rank 1 would receive 7 rows, but the capacity is 6"),
            ([[0, 0], [1 << 32, 6]], "element 2 of rank 2's experts is 4294967296, but there are 6"),
        ]:
            experts = [np.array(each) for each in ([[2, 3], [4, -1]], [[2, 5], [3, 0]], last)]
            comm, layer = me.connect(), Layer(me, arena, shape).load(experts)
            me.meet()
            with pytest.raises(ValueError, match=words):
                layer.dispatch(comm)
                me.finish(comm)
            arena.expect("counts", np.zeros(2))
            arena.check(words)
            me.meet()

    run(3, work)


@pytest.mark.parametrize("step", ["dispatch", "combine"])
@placed(host="processes")
def test_a_deadline_names_the_absent_rank(run, step):
    def work(me):
        layer = Layer(me, routing.Arena(me, 8192), Shape((2, 2), 2, 8, 2)).load([np.array([[0, 1], [1, 1]])] * 2)
        layer.dispatch(), layer.combine()
        layer.check()
        me.meet()
        if me.rank == 0:
            assert failure_of(me, covey.TimeoutError, lambda: getattr(layer, step)(timeout=0.2)).ranks == [1]
            assert me.get(layer.arrays["counts"]).any() == (step == "combine")
        me.meet()
        raised(covey.TimeoutError, lambda: wait_for_failure(me.comm))

    run(2, work)


@placed(host="processes")
def test_ranks_with_other_numbers_of_tokens_are_named(run):
    def work(me):
        tokens = 2 + (me.rank == 2)
        x, experts = np.ones((tokens, 4), np.float32), np.zeros((tokens, 1), np.int32)
        error = raised(covey.MismatchError, lambda: me.comm.dispatch(x, experts, 3, capacity=9))
        assert error.ranks == [2] and "dispatch" in str(error) and "max_tokens" in str(error), error

    run(3, work)


@placed(host="threads")
def test_bad_arguments_are_refused_and_results_are_made(run):
    def work(me):
        x, experts = (
            np.array([[1, 2], [3, 4], [5, 6]], np.float32) * (me.rank + 1),
            np.array([[0, 3], [-1, -1], [3, 2]]),
        )
        for kind, words, change in [
            (TypeError, "pass capacity=", {"capacity": None}),
            (ValueError, "two axes", {"x": x.ravel()}),
            (ValueError, "two axes", {"experts": experts[:, 0].copy()}),
            (ValueError, "experts has 2 rows, but x has 3", {"experts": experts[:2]}),
            (ValueError, "last axis of experts", {"experts": experts[:, :0]}),
            (ValueError, "top_k", {"experts": np.zeros((3, 33), np.int32)}),
            (TypeError, "int32 or int64", {"experts": experts.astype(np.int16)}),
            (ValueError, "2 ranks cannot share 5 experts", {"expert_count": 5}),
            (ValueError, "max_tokens", {"max_tokens": 2}),
            (TypeError, "scales is float64", {"scales": np.ones(3)}),
            (ValueError, "a row for each", {"scales": np.ones(4, np.float32)}),
            (ValueError, "needs scales=", {"out_scales": np.ones(6, np.float32)}),
            (ValueError, "overlap", {"capacity": 3, "out": x}),
        ]:
            with pytest.raises(kind, match=words):
                me.comm.dispatch(**{"x": x, "experts": experts, "expert_count": 4, "capacity": 6} | change)
        sent, weights = me.comm.dispatch(x, experts, 4, capacity=6), np.full((3, 2), [1, 0.5], np.float32)
        for kind, words, change in [
            (TypeError, "what dispatch returned", {"routing": sent}),
            (ValueError, "routing.rows", {"routing": sent.routing._replace(rows=np.zeros(5, np.int32))}),
            (TypeError, "weights is float64", {"weights": np.ones((3, 2))}),
            (ValueError, "weights has the shape", {"weights": weights.T.copy()}),
            (ValueError, "out has the shape", {"out": np.empty((2, 3), np.float32)}),
            (ValueError, "float16", {"dtype": "float16"}),
            (ValueError, "float8", {"scales": np.ones(6, np.float32)}),
        ]:
            with pytest.raises(kind, match=words):
                me.comm.combine(**{"x": sent.tokens, "routing": sent.routing, "weights": weights} | change)
        assert me.comm.combine(sent.tokens, sent.routing, weights).tolist() == (x * [[1.5], [0], [1.5]]).tolist()
        return sent.counts.tolist(), sent.tokens[: sent.counts.sum(), 0].tolist(), sent.scales

    assert run(2, work) == [([2, 0], [1, 2], None), ([2, 4], [5, 10, 1, 5, 2, 10], None)]
