"""All-reduce, residual and RMSNorm. The simulator compiles slowly, so only slow tests use all of its kernels."""

import contextlib
import dataclasses
import os
import signal

import ml_dtypes
import numpy as np
import pytest
from harness import cuda, norm, reference
from harness.norm import Case, Trial
from harness.observe import failure_of, raised, wait_for_failure
from harness.placements import placed

import covey

SEED = int(os.environ.get("PROPERTY_SEED", "0"))
TIGHT = {"COVEY_GPU_SMALL_LIMIT": "64K", "COVEY_GPU_STAGING": "48K"}

# With those settings the first two go by packets, and the last in several chunks. Only the first has uneven rows.
FEW, SOME, MANY = Case(2, 1000), Case(5, 4096), Case(13, 4096)
QUANTIZED = {"output": "float8_e4m3fn", "scale": "token"}


def sweep(run, size, types, count, most_elements, settings=None):
    def work(me):
        random = np.random.default_rng([SEED, size])
        for _ in range(count):
            Trial(me, norm.draw(random, types, most_elements)).run()

    run(size, work, settings)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@placed(host="processes tcp-uneven")
def test_it_matches_the_reference_on_host_memory(run, size):
    sweep(run, size, norm.TYPES, 16, 30_000)


@pytest.mark.parametrize("simd", ["portable", "avx2"])
@placed(host="threads")
def test_narrower_instructions_give_the_same_bits(run, simd):
    sweep(run, 2, norm.TYPES, 10, 40_000, {"COVEY_SIMD": simd})


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
@placed(simulator="own mps turns threads mixed own-unlinked tcp-uneven")
def test_it_matches_the_reference_on_the_simulator(run, size):
    sweep(run, size, norm.TYPES, 16, 100_000, TIGHT)


@pytest.mark.parametrize("size", [8, 9])
@placed(slow="own")
def test_it_matches_the_reference_on_many_gpus(run, size):
    sweep(run, size, norm.TYPES, 16, 100_000, TIGHT)


@pytest.mark.parametrize("size", [2, 3])
@placed(simulator="own turns", slow="threads unmapped-mps")
def test_each_algorithm_matches_the_reference(run, size, placement):
    def work(me):
        cases = [FEW, SOME, MANY, dataclasses.replace(MANY, kind="window"), Case(0, 8)]
        cases += [dataclasses.replace(case, wild=True, **QUANTIZED) for case in (Case(1, 8200, shift=1), SOME, MANY)]
        cases.append(dataclasses.replace(MANY, kind="mixed", output="float8_e5m2", scale=1e-5, max_blocks=2))
        return [Trial(me, case).run().comm.last_algorithm for case in cases][:4]

    algorithms = run(size, work, TIGHT)[0]
    if placement.name == "own":
        assert algorithms == ["one-hop" if size == 2 else "two-hop"] * 2 + ["staged", "direct"]


@pytest.mark.parametrize("size", [2, 3, pytest.param(4, marks=pytest.mark.slow)])
@placed(simulator="own", slow="mps")
def test_a_row_has_the_same_bits_whole_or_split_among_blocks(run, size):
    def work(me):
        cases = [Case(1, 4096), Case(5, 1536, wild=True, **QUANTIZED), Case(1, 8192), Case(2, 8192, wild=True)]
        cases.append(Case(2, 5120, output="float8_e5m2", scale=0.004))
        # Some ranks lack the blocks or the alignment for the quick kernel, and their peers do not.
        cases += [Case(2, 7168, max_blocks=3, **QUANTIZED), Case(1, 8192, shift=1)]
        return {Trial(me, case).run().comm.last_algorithm for case in cases}

    assert run(size, work)[0] == {"one-hop"}


@placed(simulator="own")
def test_a_split_row_fails_with_nan_when_a_peer_disagrees(run):
    def work(me):
        comm = me.connect()
        Trial(me, Case(1, 8192), comm).run()
        each = Trial(me, Case(2, 4096) if me.rank else Case(1, 8192), comm)  # the same packets, so all arrive
        failure_of(me, covey.MismatchError, each.call, comm)
        assert each.is_marked()

    run(2, work)


@pytest.mark.parametrize("size", [2, 3, 4])
@placed(gpu="mps")
def test_it_matches_the_reference_at_a_models_sizes(run, size):
    def work(me):
        cases = [
            Case(1, 4096),
            Case(3, 8192),
            Case(16, 8192, wild=True),
            Case(5, 1001, wild=True, shift=1, **QUANTIZED),
        ]
        cases += [Case(150, 8192, kind="window", wild=True), Case(140, 8192, wild=True, **QUANTIZED)]
        cases += [Case(9, 4096, wild=True, output="float8_e5m2", scale=1e-5)]
        cases += [Case(7, 4096, name, wild=True, **more) for name in norm.TYPES[1:] for more in ({}, QUANTIZED)]
        if size > 2:
            cases.append(Case(60, 12296, wild=True))
        for case in cases:
            each = Trial(me, case).run()
            with me.capture() as graph:
                each.call()
            me.meet()
            graph.replay()
            each.check()

    run(size, work)


@placed(gpu="turns threads tcp-even")
def test_it_matches_the_reference_however_ranks_wait(run):
    def work(me):
        for case in (FEW, SOME, MANY):
            Trial(me, dataclasses.replace(case, wild=True)).run()

    run(3, work, TIGHT)


@placed(host="processes", simulator="own")
def test_a_tokens_bits_are_those_of_an_all_reduce_and_of_any_batch(run):
    def work(me):
        results = [Trial(me, Case(tokens, 4096)).run().result for tokens in (1, 5, 13)]
        for result in results:
            reference.assert_same_bits(result.reshape(-1), results[-1][: len(result)].reshape(-1))
        each = Trial(me, SOME)
        total = me.comm.all_reduce(each.given.copy())
        expected = (total.astype(np.float32) + each.before.astype(np.float32)).astype(total.dtype)
        reference.assert_same_bits(each.run().residual.get().reshape(-1), expected.reshape(-1))

    run(3, work, TIGHT)


@placed(host="threads")
def test_it_is_the_usual_norm_and_float8_saturates(run):
    def work(me):
        plain = Trial(me, Case(6, 3000, "float32")).run()
        wide = plain.before.astype(np.float64)
        exact = wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5) * plain.weights
        np.testing.assert_allclose(plain.result, exact, rtol=1e-6)

        scaled = Trial(me, Case(6, 3000, "float32", **QUANTIZED)).run()
        codes, scales = scaled.result.astype(np.float64), scaled.scales.get()[:, None]
        assert (np.abs(codes).max(1) == 448).all()
        np.testing.assert_allclose(codes * scales, exact, rtol=2**-4, atol=scales.max() * 2**-10)

        clipped = Trial(me, Case(6, 3000, "float32", "float8_e5m2", 1e-30)).run()
        assert (clipped.result.astype(np.float64) == 57344 * np.sign(exact)).all()

    run(2, work)


@pytest.mark.slow
@placed(host="processes", simulator="tcp-apart")
def test_a_large_call_goes_in_pieces_though_only_one_rank_quantizes(run):
    run(2, lambda me: Trial(me, Case(520, 16384, **(QUANTIZED if me.rank else {}))).run() and None)


@placed(host="processes", simulator="own", slow="turns threads tcp-even")
def test_requests_and_replays_mix_with_eager_calls(run):
    def work(me):
        for case in (FEW, SOME, MANY):
            each = Trial(me, case)
            assert each.call(wait=False).wait() is each.x.array
            each.check()
            if me.device is None:
                continue
            with me.capture() as graph:
                each.call()
            for _ in range(2):
                me.meet()
                graph.replay()
                each.check().run()

    run(3, work, TIGHT)


@placed(slow="own turns")
def test_a_split_that_shares_takes_any_row(run):
    def work(me):
        Trial(me, FEW).run()
        with me.comm.split(0, share=True) as child:
            Trial(me, Case(9, 32768, **QUANTIZED), child).run()

    run(3, work)


@pytest.mark.parametrize("size", [2, 3, pytest.param(5, marks=pytest.mark.slow)])
@placed(simulator="own")
def test_many_tokens_cross_between_gpus_no_more_than_in_an_all_reduce(run, size):
    def work(me):
        for kind in ("plain", "window"):
            # One tile for each block: a pair reads its next tile again if a receipt is slow to come.
            each = Trial(me, Case(16, 4096, kind=kind))
            me.meet()
            with cuda.counting(me.device) as counted:
                each.call()
                me.finish()
            each.check()
            crossed = (counted["peer_read"] + counted["peer_written"]) / each.given.nbytes
            assert crossed == pytest.approx(2 * (size - 1) / size, rel=0.05), kind
            assert counted["launches"] == 1

    run(size, work, {"COVEY_GPU_SMALL_LIMIT": "4K"})


@placed(host="processes", simulator="own", slow="turns threads tcp-apart")
def test_ranks_that_disagree_are_named(run):
    def work(me):
        for odd, words in ((Case(4, 500), "hidden 500"), (MANY, "tokens 13")):
            comm = me.connect()
            Trial(me, FEW, comm).run()
            error = failure_of(me, covey.MismatchError, Trial(me, odd if me.rank == 2 else FEW, comm).call, comm)
            assert error.ranks == [2] and "all_reduce_rms_norm" in str(error) and words in str(error), error

    run(3, work, TIGHT)


@placed(simulator="own", slow="turns tcp-apart")
@pytest.mark.parametrize("size", [2, 3])
def test_a_deadline_leaves_nan_in_all_that_is_written(run, size):
    def work(me):
        for case in (SOME, dataclasses.replace(MANY, kind="window")):
            comm = me.connect()
            each = Trial(me, dataclasses.replace(case, **QUANTIZED), comm).run()
            me.meet()
            if me.rank == 0:
                error = failure_of(me, covey.TimeoutError, lambda each=each: each.call(timeout=0.1), comm)
                assert 1 in error.ranks and 0 not in error.ranks and each.is_marked()
                reference.assert_same_bits(each.x.get().reshape(-1), each.given.reshape(-1))
            me.meet()
            with contextlib.suppress(covey.TimeoutError):
                wait_for_failure(comm)
            raised(covey.TimeoutError, each.call)

    run(size, work, TIGHT, connect=False)


@placed(host="processes", slow="own")
def test_a_dead_peer_ends_the_call(run):
    def work(me):
        each = Trial(me, FEW).run()
        me.meet()
        if me.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        assert failure_of(me, covey.PeerLostError, each.call).ranks == [1]

    run(2, work, dying=[1])


@placed(host="threads")
def test_a_bad_argument_costs_nothing(run):
    def work(me):
        x, residual, weight = np.ones((4, 8), np.float32), np.ones((4, 8), np.float32), np.ones(8, np.float32)
        codes, one = np.zeros((4, 8), ml_dtypes.float8_e4m3fn), np.ones(1, np.float32)
        frozen = np.frombuffer(bytes(128), np.float32).reshape(4, 8)
        wide = {name: np.ones(32769, np.float32) for name in ("x", "residual", "weight")}
        empty = {name: np.ones(0, np.float32) for name in wide}
        doubles = {name: np.ones(8) for name in wide}
        mistakes = [
            (ValueError, "float16, bfloat16 or float32", doubles),
            (ValueError, "hidden size is 32769", wide),
            (ValueError, "hidden size is 0", empty),
            (ValueError, "no axis", {"x": np.ones((), np.float32)}),
            (ValueError, "eps", {"eps": -1}),
            (ValueError, "eps", {"eps": np.nan}),
            (TypeError, "number", {"eps": "small"}),
            (TypeError, "weight is float16", {"weight": weight.astype(np.float16)}),
            (ValueError, "weight has 4 elements", {"weight": weight[:4]}),
            (ValueError, "residual has the shape", {"residual": residual.reshape(8, 4)}),
            (ValueError, "read-only", {"residual": frozen}),
            (ValueError, "read-only", {"x": frozen}),
            (ValueError, "overlap", {"residual": x}),
            (ValueError, "overlap", {"out": residual}),
            (ValueError, "overlap", {"weight": x[1]}),
            (ValueError, "overlap", {"out": x.reshape(-1).view(codes.dtype)[:32].reshape(4, 8)}),
            (ValueError, "overlap", {"out": codes, "token_scales": weight[:4]}),
            (TypeError, "out is float16", {"out": x.astype(np.float16)}),
            (ValueError, "float8", {"scale": one}),
            (TypeError, "scale must be an array", {"out": codes, "scale": 2.0}),
            (ValueError, "token_scales has 1 elements", {"out": codes, "token_scales": one}),
            (ValueError, "not both", {"out": codes, "scale": one, "token_scales": np.ones(4, np.float32)}),
        ]
        for kind, words, changes in mistakes if me.rank == 0 else ():
            with pytest.raises(kind, match=words):
                me.comm.all_reduce_rms_norm(**{"x": x, "residual": residual, "weight": weight} | changes)
        assert (x == 1).all() and (residual == 1).all()
        Trial(me, Case(0, 8, **QUANTIZED)).run()
        Trial(me, FEW).run()

    run(2, work)


@placed(simulator="tcp-apart")
def test_the_first_call_across_hosts_is_queued_without_waiting_for_a_peer(run):
    def work(me):
        each = Trial(me, FEW)
        me.comm.all_reduce(me.put(each.given.ravel()), **me.on)
        me.finish()
        for rank in range(me.size):
            if rank == me.rank:
                each.call()
            me.meet()
        each.check()

    run(2, work)
