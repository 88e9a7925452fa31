"""All-reduce and reduce-scatter with `wire=`: their bits, their error, their traffic and their failures."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import cuda, narrow
from harness.cases import TIGHT
from harness.narrow import BLOCK, FORMATS
from harness.observe import failure_of, raised, wait_for_failure
from harness.placements import placed
from harness.reference import assert_same_bits, bits_of, dtype_of, special_values

import covey

ROOT = Path(__file__).resolve().parents[2]
SEED = int(os.environ.get("PROPERTY_SEED", "0"))
MARGIN = 40  # elements on either side of a buffer, which must stay as they are
CHEAP = [("bfloat16", "float8")]  # each format is a kernel, which takes the simulator seconds to compile
SLOW = pytest.mark.slow


def draw(seed, size, count, type, finite=False):
    """Each rank's input. Runs of elements have one flavour, so that NaNs do not drown the rest."""
    random = np.random.default_rng([SEED, seed])
    shape, runs = (size, count), count // 200 + 1

    def by_run(values):
        return np.repeat(values, 200)[:count]

    normal = random.standard_normal(shape, np.float32)
    flavours = [
        normal * by_run(2.0 ** random.integers(-140, 110, runs)),
        normal * 2.0 ** random.integers(-24, 1, shape),
        random.integers(-254, 255, shape) / 2,  # ties
        np.where(normal > -0.5, -0.0, 0.0),
    ]
    if not finite:
        specials = special_values(type).astype(np.float64)
        flavours.append(np.where(random.random(shape) < 0.01, random.choice(specials, shape), normal))
    values = np.choose(by_run(random.integers(0, len(flavours), runs)), flavours).astype(dtype_of(type))
    if not finite and count and seed % 2:  # a signalling NaN, with a payload that rounding would lose
        bits_of(values)[seed % size, seed % count] = 0xFF800001 if type == "float32" else 0xFF81
    return list(values)


class Trial:
    """One call. `counts` makes it a reduce-scatter, and `shift` misaligns its buffers."""

    def __init__(self, me, inputs, wire, op="sum", counts=None, in_place=False, shift=0, kind="plain", comm=None):
        self.me, self.comm, self.wire, self.op, self.counts = me, comm or me.comm, wire, op, counts
        count = inputs[0].size
        self.mine = slice(0, count) if counts is None else narrow.pieces_of(count, me.size, counts)[me.rank]
        self.first = MARGIN + shift
        self.source = me.put(np.full(count + 3 * MARGIN, 7, inputs[0].dtype), kind, comm)
        self.target = self.source if in_place else me.put(np.full(count + 3 * MARGIN, 7, inputs[0].dtype), kind, comm)
        self.x = self.source[self.first : self.first + count]
        self.written = slice(self.first + self.mine.start, self.first + self.mine.stop)
        self.out = self.target[self.written]
        self.title = f"{inputs[0].dtype} as {wire}, {op}, {count=}, {counts=}, {in_place=}, {shift=}, {kind}"
        self.give(inputs)

    def give(self, inputs):
        self.me.write(self.x, inputs[self.me.rank])
        self.before = self.me.get(self.source), self.me.get(self.target)
        self.expected = narrow.reduce(inputs, self.wire, self.op, self.me.hosts, self.counts)[self.mine]

    def call(self, **options):
        options = self.me.on | {"out": self.out, "wire": self.wire} | options
        if self.counts is None:
            return self.comm.all_reduce(self.x, self.op, **options)
        counts = self.counts if len(set(self.counts)) > 1 else None
        return self.comm.reduce_scatter(self.x, self.op, counts=counts, **options)

    def check(self):
        self.me.finish(self.comm)
        source, target = (each.copy() for each in self.before)
        target[self.written] = self.expected
        assert_same_bits(self.me.get(self.target), target, f"{self.title}; the output starts at {self.written.start}")
        if self.target is not self.source:
            assert_same_bits(self.me.get(self.source), source, f"the input of {self.title}")

    def run(self, **options):
        result = self.call(**options)
        if options.get("wait") is False:
            result.wait()
        self.check()
        return self


def sweep(me, formats, longest, rounds):
    random = np.random.default_rng([SEED, me.size])
    edges = [0, 1, BLOCK - 1, BLOCK + 1, 4 * BLOCK, 2048]
    for seed in range(rounds * len(formats)):
        type, wire = formats[seed % len(formats)]
        turn = seed // len(formats)
        piece = int(random.choice(edges) if turn % 4 == 3 else random.integers(longest // 2, longest))
        uneven = [int(random.choice([0, 1, piece, piece // 3 + 5])) for _ in range(me.size)]
        counts = [None, [piece] * me.size, None, uneven, None][turn % 5]
        count = sum(counts) if counts else max(piece * me.size - int(random.integers(0, 3)), 0)
        trial = Trial(
            me,
            draw(seed, me.size, count, type),
            wire,
            op=("sum", "avg")[random.integers(2)],
            counts=counts,
            in_place=random.random() < 0.5,
            shift=int(random.choice([0, 0, 1 + me.rank % 3])) if turn else 0,
            kind="mixed" if seed % 7 == 6 else "plain",
        )
        trial.run(wait=random.random() < 0.7, max_blocks=[None, 1 + me.rank, 3][random.integers(3)])


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@placed(host="processes")
def test_host_memory_matches_the_reference(run, size):
    run(size, lambda me: sweep(me, FORMATS, 1500, 5))


@pytest.mark.parametrize("size", [3, pytest.param(5, marks=SLOW), pytest.param(9, marks=SLOW)])
@placed(host="tcp-apart tcp-uneven tcp-shuffled")
def test_across_hosts_it_matches_the_reference(run, size):
    run(size, lambda me: sweep(me, FORMATS, 1500, 5))


@pytest.mark.parametrize("simd", ["portable", "avx2"])
@placed(host="processes")
def test_ranks_may_differ_in_their_instruction_sets(run, simd):
    def work(me):
        me.comm = connect_with(me, simd if me.rank else "auto")
        sweep(me, FORMATS, 1500, 3)

    run(2, work)


def connect_with(me, simd):
    from covey.ffi import check, ffi, lib

    check(lib.covey_setting_set(b"simd", simd.encode()))
    try:
        return me.connect()
    finally:
        check(lib.covey_setting_set(b"simd", ffi.NULL))


def check_many_chunks(me, piece):
    """A pattern of prime length spares the reference's time, and still shows a misplaced chunk."""
    uneven = [piece + 77, *[piece // 3] * (me.size - 1)]
    for seed, (count, counts) in enumerate([(piece * me.size + 5, None), (sum(uneven), uneven)]):
        inputs = [np.resize(each, count) for each in draw(seed, me.size, 8191, "bfloat16")]
        Trial(me, inputs, "float8", counts=counts, in_place=True).run(wait=seed == 0)


@placed(host="processes")
def test_a_call_of_many_chunks(run):
    run(2, lambda me: check_many_chunks(me, 800_000))


@placed(host="tcp-shuffled tcp-apart")
def test_a_long_piece_is_converted_while_the_network_works(run):
    def work(me):
        inputs = [np.resize(each, 3_001_000) for each in draw(0, me.size, 8191, "bfloat16")]
        Trial(me, inputs, "float8", counts=[1000, 3_000_000, 0], in_place=True).run()

    run(3, work)


@SLOW
@pytest.mark.parametrize("size", [2, 4])
@placed(host="tcp-even tcp-apart", simulator="tcp-even")
def test_a_call_of_many_chunks_across_hosts(run, size):
    run(size, lambda me: check_many_chunks(me, 14_000_000 // size))


@placed(simulator="own turns threads", slow="unmapped-mps mixed-mps paired tcp-shuffled tcp-turns tcp-threads")
def test_gpu_memory_matches_the_reference(run):
    run(3, lambda me: sweep(me, CHEAP, 30_000, 5), TIGHT)


@placed(simulator="own")
def test_the_least_staging_is_enough(run):
    run(3, lambda me: sweep(me, CHEAP, 3000, 2), {"COVEY_GPU_STAGING": "4K"})


@SLOW
@pytest.mark.parametrize("size", [1, 2, 5])
@placed(simulator="own tcp-uneven")
def test_every_format_matches_on_the_simulator(run, size):
    run(size, lambda me: sweep(me, FORMATS, 20_000, 5), TIGHT)


@placed(gpu="mps")
def test_every_format_matches_on_a_gpu(run):
    def work(me):
        sweep(me, [(type, wire) for type, wire in FORMATS if type != wire], 30_000, 4)
        check_many_chunks(me, 1_500_000)

    run(3, work, {"COVEY_GPU_STAGING": "2M"})


@placed(gpu="turns threads tcp-uneven")
def test_the_other_ways_to_wait_match_on_a_gpu(run):
    run(3, lambda me: sweep(me, CHEAP, 30_000, 5), TIGHT)


@placed(simulator="own", gpu="mps", slow="turns threads tcp-shuffled")
def test_a_graph_replays_among_eager_calls(run):
    def work(me):
        trials = [
            Trial(me, draw(0, me.size, 36_000, "bfloat16"), "float8", counts=counts) for counts in (None, [12_000] * 3)
        ]
        with me.capture() as graph:
            for trial in trials:
                trial.call()
        for seed in range(1, 4):
            for trial in trials:
                trial.give(draw(seed, me.size, 36_000, "bfloat16"))
            me.meet()
            graph.replay()
            for trial in trials:
                trial.check()
            Trial(me, draw(seed, me.size, 999, "bfloat16"), "float8").run()

    run(3, work, TIGHT)


@placed(simulator="own")
def test_only_packed_bytes_cross_between_gpus(run):
    def work(me):
        trial = Trial(me, draw(0, me.size, 300_000, "bfloat16"), "float8")
        me.meet()
        with cuda.counting(me.device) as counted:
            trial.run()
        blocks = 2 / 3 * 300_000 / BLOCK
        assert counted["peer_written"] / blocks == pytest.approx(BLOCK + 4, rel=0.02)
        # Eight threads read a scale at once. A GPU fetches it once, but the simulator counts each.
        assert counted["peer_read"] / blocks == pytest.approx(BLOCK + 8 * 4, rel=0.02)

    run(3, work)


# ---- The error ----


def result_of(me, inputs, wire, op="sum", counts=None):
    """The whole result, as Covey gives it."""
    x = inputs[me.rank].copy()
    if counts is None:
        return me.comm.all_reduce(x, op, wire=wire).astype(np.float64)
    return me.comm.all_gather(me.comm.reduce_scatter(x, op, counts=counts, wire=wire), counts=counts).astype(np.float64)


@placed(host="processes tcp-shuffled")
def test_every_element_keeps_the_documented_bound(run):
    def work(me):
        for seed, (type, wire) in enumerate(FORMATS):
            for op, counts in [("sum", None), ("avg", None), ("sum", [3000, 0, 1, 2999, 4000])]:
                inputs = draw(seed, me.size, 10_000, type, finite=True)
                exact = sum(each.astype(np.float64) for each in inputs) / (me.size if op == "avg" else 1)
                errors = np.abs(result_of(me, inputs, wire, op, counts) - exact)
                share = (errors / narrow.bound(inputs, wire, op, me.hosts, counts)).max()
                assert share <= 1, (type, wire, op, counts)
                assert share > 0.2, f"the bound is idle for {type} as {wire}"

    run(5, work)


@pytest.mark.parametrize("size", [2, 5])
@placed(host="processes tcp-even")
def test_normal_data_keeps_the_documented_error_in_norm(run, size):
    each_packing = {"bfloat16": 0.0017, "float8": 0.027, "int8": 0.0066}

    def work(me):
        for type, wire in FORMATS:
            inputs = list(np.random.default_rng(SEED).standard_normal((size, 50_000)).astype(dtype_of(type)))
            exact = sum(each.astype(np.float64) for each in inputs)
            error = np.linalg.norm(result_of(me, inputs, wire) - exact) / np.linalg.norm(exact)
            last = each_packing["bfloat16"] * (type == "bfloat16")
            assert error <= np.hypot(each_packing[wire] * narrow.packings(me.hosts, True) ** 0.5, last), (type, wire)
            assert wire != "int8" or error < 0.012

    run(size, work)


@placed(host="processes tcp-shuffled", simulator="own")
def test_zeroes_stay_and_what_is_not_finite_spoils_only_its_block(run, placement):
    def work(me):
        for type, wire in CHEAP if placement.is_gpu else FORMATS:
            blocks = np.ones((9, BLOCK), np.float32)
            blocks[[1, 7]], blocks[2] = 0.0, -0.0
            for block, (rank, value) in {0: (0, np.inf), 3: (0, np.nan), 5: (2, -np.inf)}.items():
                blocks[block, 9] = value if me.rank == rank else 1
            x = me.put(blocks.ravel().astype(dtype_of(type)))
            result = me.get(me.comm.all_reduce(x, wire=wire, **me.on)).astype(np.float32).reshape(blocks.shape)

            expected = np.full(blocks.shape, 3, np.float32)
            expected[[1, 2, 7]] = 0
            expected[[0, 3, 5], 9] = np.inf, np.nan, -np.inf
            if wire != "bfloat16":
                expected[[0, 3, 5]] = np.nan
            np.testing.assert_allclose(result, expected, rtol=1e-6, err_msg=f"{type} as {wire}")
            assert (np.signbit(result[2]) == (wire != "int8")).all() and not np.signbit(result[1]).any()

    run(3, work)


# ---- Failures ----


@placed(host="processes")
def test_a_bad_argument_costs_nothing(run):
    def work(me):
        from covey.ffi import check, ffi, handle, lib

        comm, x = me.comm, np.ones(256, np.float32)
        for kind, words, call in [
            (ValueError, "'int4' is no wire", lambda: comm.all_reduce(x, wire="int4")),
            (TypeError, "wire must be", lambda: comm.reduce_scatter(x, wire=8)),
            (TypeError, "'wire'", lambda: comm.all_gather(x, wire="int8")),
            (ValueError, "not float64", lambda: comm.all_reduce(x.astype(np.float64), wire="int8")),
            (ValueError, "not max", lambda: comm.all_reduce(x, "max", wire="float8")),
            (ValueError, "not premul_sum", lambda: comm.reduce_scatter(x, "premul_sum", scalar=2, wire="float8")),
            (ValueError, "overlap", lambda: comm.all_reduce(x[1:], out=x[:-1], wire="int8")),
        ]:
            assert words in str(raised(kind, call))
        with pytest.raises(covey.StateError, match="group"), comm.group():
            comm.all_reduce(x, wire="int8")

        options = ffi.new("covey_options *", {"size": ffi.sizeof("covey_options"), "wire": 4})
        arguments = handle(comm), ffi.from_buffer(x), ffi.from_buffer(x), x.size, lib.COVEY_FLOAT32, lib.COVEY_SUM
        assert "pass a covey_wire" in str(raised(ValueError, check, lib.covey_all_reduce(*arguments, options)))
        options.wire = lib.COVEY_WIRE_INT8
        assert "only all_reduce and" in str(raised(ValueError, check, lib.covey_reduce(*arguments, 0, options)))
        options.size = ffi.offsetof("covey_options", "wire")  # from before the field, so what follows is not read
        x[0] = 1e6
        check(lib.covey_all_reduce(*arguments, options))
        assert x.tolist() == [2e6] + [2] * 255

    run(2, work)


@placed(host="processes tcp-shuffled tcp-apart", simulator="own", gpu="mps")
def test_ranks_that_disagree_are_named(run, placement):
    differences = [({"count": 1001}, "count 1001"), ({"op": "avg"}, "the same op")]
    if placement.backend != "simulator":
        differences += [({"wire": "int8"}, "wire int8"), ({"wire": None}, "called all_reduce with")]

    def work(me):
        for difference, words in differences:
            comm = me.connect()
            mine = {"count": 1000, "op": "sum", "wire": "float8"} | (difference if me.rank == 1 else {})
            x = me.put(np.ones(mine.pop("count"), dtype_of("bfloat16")))
            error = failure_of(me, covey.MismatchError, lambda: comm.all_reduce(x, **mine, **me.on), comm)  # noqa: B023
            assert error.ranks == [1] and words in str(error) and "wire float8" in str(error), error

    run(3, work)


@placed(host="processes tcp-apart", simulator="own turns", gpu="mps", slow="tcp-apart")
def test_a_deadline_names_the_absent_rank_and_leaves_nan_on_a_gpu(run, placement):
    def work(me):
        trial = Trial(me, draw(0, me.size, 30_000, "bfloat16", finite=True), "float8").run()
        me.meet()
        if me.rank == 0:
            assert failure_of(me, covey.TimeoutError, lambda: trial.call(timeout=0.2)).ranks == [1]
            assert not placement.is_gpu or np.isnan(me.get(trial.out).astype(np.float32)).all()
            assert_same_bits(me.get(trial.source), trial.before[0], "the input")
        me.meet()
        raised(covey.TimeoutError, wait_for_failure, me.comm)

    run(2, work, TIGHT)


@placed(host="processes tcp-apart", slow="own")
def test_a_death_ends_the_call(run):
    def work(me):
        trial = Trial(me, draw(0, me.size, 30_000, "bfloat16"), "float8").run()
        me.meet()
        if me.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        assert failure_of(me, covey.PeerLostError, trial.call).ranks == [1]

    run(2, work, dying=[1])


def test_the_example_runs():
    command = [sys.executable, ROOT / "examples/python/narrow_transport.py"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert [line.split()[0] for line in output.splitlines()] == ["bfloat16", "float8", "int8"]
