"""All-gather and reduce-scatter over lists of arrays."""

import functools
import os
import signal

import numpy as np
import pytest
from harness.lists import ListTrial
from harness.observe import failure_of, raised, wait_for_failure
from harness.placements import placed
from harness.reference import dtype_of

import covey

SEED = int(os.environ.get("PROPERTY_SEED", "0")) * 1000
FEW_TILES = {"COVEY_GPU_STAGING": "256K"}  # so that a short list takes several stages

REDUCTIONS = [
    ("avg", "float32", "bfloat16"),
    ("sum", "float32", None),
    ("premul_sum", "float32", "float16"),
    ("avg", "bfloat16", None),
    ("premul_sum", "bfloat16", "bfloat16"),
    ("sum", "float16", "float32"),
]
COMPOSED = [
    ("max", "float32", None),
    ("sum", "int8", None),
    ("avg", "complex128", None),
    ("premul_sum", "float64", None),
]


def sweep(me, large, reductions):
    ListTrial(me, SEED, None, "bfloat16", "float32", large=large).run()
    ListTrial(me, SEED + 1, length=12, kind="mixed").run(max_blocks=1 + me.rank % 3)
    for seed, reduction in enumerate(reductions):
        ListTrial(me, SEED + seed, *reduction, length=5, large=large if seed < 2 else 0).run()
    return me.comm.last_algorithm


@placed(host="processes", simulator="own", gpu="mps")
def test_both_calls_match_numpy(run, placement):
    large = 400_000 if placement.backend == "host" else 40_000
    names = run(3, lambda me: sweep(me, large, REDUCTIONS), FEW_TILES)
    assert names == ["fused" if placement.is_gpu else "composed"] * 3


@placed(host="tcp-shuffled", simulator="threads", gpu="threads", slow="turns own-unlinked mixed tcp-shuffled")
def test_every_way_of_waiting_gives_the_same_bits(run):
    run(3, lambda me: sweep(me, 40_000, REDUCTIONS[:3]), FEW_TILES)


@pytest.mark.parametrize("size", [1, 2, 5])
@placed(host="threads", slow="own threads tcp-even")
def test_other_numbers_of_ranks_and_other_ops(run, size):
    run(size, lambda me: sweep(me, 20_000, REDUCTIONS + COMPOSED), FEW_TILES)


@placed(gpu="mps")
def test_arrays_larger_than_the_staging_and_an_op_without_a_kernel(run):
    run(2, lambda me: sweep(me, 3_000_000, [REDUCTIONS[0], COMPOSED[0]]))


@placed(host="threads", simulator="own", slow="turns tcp-even")
def test_lists_that_are_empty_or_take_several_launches_and_requests(run):
    def work(me):
        for op in None, "sum":
            long = ListTrial(me, SEED, op, "float32", length=67)
            long.call(wait=False).wait()
            long.check()
        nothing = [me.empty(0, np.float32)]
        assert me.comm.all_gather_list([], **me.on) == me.comm.reduce_scatter_list([], **me.on) == []
        assert me.comm.all_gather_list(nothing, out=nothing, **me.on) == nothing
        me.finish()

    run(2, work)


@placed(slow="own turns")
def test_a_split_that_shares_its_staging_runs_beside_its_parent(run):
    def work(me):
        ListTrial(me, SEED).run()
        child = me.comm.split(0, share=True)
        me.comms.append(child)
        for op in None, "sum":
            ListTrial(me, SEED, op, "float32", comm=child).run()
            trials = [ListTrial(me, SEED, op, "float32", large=150_000, comm=comm) for comm in (me.comm, child)]
            requests = [trial.call(wait=False, max_blocks=2) for trial in trials]
            for request, trial in zip(requests, trials, strict=True):
                request.wait()
                trial.check()

    run(2, work)


@placed(host="threads", simulator="own")
def test_an_entry_may_be_in_place(run):
    def work(me):
        values = [np.arange(3 * 1500, dtype=np.float32) * (rank + 1) for rank in range(3)]
        whole = me.put(values[me.rank])
        piece = whole[me.rank * 1500 : (me.rank + 1) * 1500]
        me.comm.reduce_scatter_list([whole], out=[piece], **me.on)
        me.comm.all_gather_list([piece], out=[whole], **me.on)
        assert (me.get(whole) == sum(values)).all()

    run(3, work)


@placed(simulator="own", gpu="mps", slow="turns tcp-even")
def test_a_graph_replays_and_a_deadline_leaves_nan(run):
    def work(me):
        for op in None, "avg":
            comm = me.connect()
            trial = ListTrial(me, SEED, op, "float32", "bfloat16", large=5000, comm=comm).run()
            with me.capture() as graph:
                trial.call()
            with me.capture() as hasty:
                trial.call(timeout=0.2)
            for _ in range(2):
                trial.reset()
                me.meet()
                graph.replay()
                trial.check()
            me.meet()
            if me.rank == 0:
                assert failure_of(me, covey.TimeoutError, hasty.replay, comm).ranks == [1]
                assert trial.is_all_nan()
            me.meet()
            raised(covey.TimeoutError, lambda comm=comm: wait_for_failure(comm))

    run(2, work)


@placed(host="processes", simulator="own", slow="tcp-apart")
def test_ranks_that_disagree_are_named(run):
    def work(me):
        for counts, op in ([6, 3], "sum"), ([3, 6, 0], "sum"), ([3, 6], "avg"):
            comm = me.connect()
            counts, op = (counts, op) if me.rank == 2 else ([3, 6], "sum")
            xs, outs = ([me.empty(count * times, np.float32) for count in counts] for times in (3, 1))
            call = functools.partial(comm.reduce_scatter_list, xs, op, out=outs, **me.on)
            error = failure_of(me, covey.MismatchError, call, comm)
            assert error.ranks == [2] and "reduce_scatter_list" in str(error), error

    run(3, work)


@placed(host="processes", slow="own")
def test_a_dead_peer_ends_the_call(run):
    def work(me):
        trial = ListTrial(me, SEED, type="float32").run()
        me.meet()
        if me.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        assert failure_of(me, covey.PeerLostError, trial.call).ranks == [1]

    run(2, work, dying=[1])


@placed(host="threads")
def test_new_outputs_are_cut_as_torch_chunk_cuts(run):
    def work(me):
        wholes = [np.arange(rows * 2, dtype=np.float32).reshape(rows, 2) for rows in (7, 1)]
        pieces = me.comm.reduce_scatter_list(wholes, "avg", dtype="bfloat16")
        assert [piece.shape for piece in pieces] == [([3, 3, 1][me.rank], 2), ([1, 0, 0][me.rank], 2)]
        assert {piece.dtype for piece in pieces} == {dtype_of("bfloat16")}
        again = me.comm.all_gather_list(pieces, out=[np.empty_like(whole) for whole in wholes])
        assert all((one == other).all() for one, other in zip(again, wholes, strict=True))
        (joined,) = me.comm.all_gather_list([wholes[1] + me.rank], dtype=np.float16)
        assert joined.dtype == np.float16 and joined.tolist() == [[0, 1], [1, 2], [2, 3]]

    run(3, work)


@placed(host="threads")
def test_a_bad_argument_costs_nothing(run):
    def work(me):
        gather, scatter = me.comm.all_gather_list, me.comm.reduce_scatter_list
        piece, whole, other = np.ones(2, np.float32), np.ones(4, np.float32), np.ones(4, np.float32)
        for message, call in [
            ("must be a list or a tuple", lambda: gather(piece)),
            ("out has 1 arrays, but xs has 2", lambda: gather([piece, piece], out=[whole])),
            (r"xs\[0\] has 4 elements", lambda: gather([other], out=[whole])),
            (r"out\[0\] has 4 elements", lambda: scatter([whole], out=[other])),
            ("only float32 is converted", lambda: gather([piece], dtype="int32")),
            ("dtype= is for new arrays", lambda: gather([piece], out=[whole], dtype="float32")),
            ("output of entry . overlaps the output of entry", lambda: gather([piece, piece], out=[whole, whole])),
            ("overlaps the input of entry 0", lambda: gather([whole[1:3]], out=[whole])),
            ("a call for each type", lambda: scatter([whole, other.astype(np.float16)])),
            ("xor does not take float32", lambda: scatter([whole], "xor")),
            ("needs scalar=", lambda: scatter([whole], "premul_sum")),
            ("not contiguous", lambda: scatter([whole], out=[other[::2]])),
            ("along axis 0", lambda: gather([np.ones((3, 2))], out=[np.ones((4, 3))])),
        ] * (me.rank == 0):
            with pytest.raises((ValueError, TypeError), match=message):
                call()
        with pytest.raises(covey.StateError, match="group"), covey.group():
            gather([piece])
        ListTrial(me, SEED).run()

    run(2, work)


@placed(host="threads")
def test_the_c_interface_checks_its_entries(run):
    def work(me):
        from covey.ffi import ffi, lib

        comm, data = ffi.cast("covey_comm *", me.comm.handle_address), ffi.new("float[8]", [1, 2, 9, 9, 9, 9, 9, 9])

        def gather(**changes):
            fields = {"size": ffi.sizeof("covey_list_entry"), "input": data, "output": data + 4, "count": 2}
            fields |= {"input_count": 1, "output_count": 3, "input_type": lib.COVEY_FLOAT32}
            entry = ffi.new("covey_list_entry *", fields | {"output_type": lib.COVEY_FLOAT32} | changes)
            status = lib.covey_all_gather_list(comm, entry, 1, ffi.NULL)
            return status and ffi.string(lib.covey_error_message()).decode()

        assert "COVEY_LIST_ENTRY_INIT" in gather(size=0)
        assert "input_count of 3" in gather(input_count=3)
        assert "output_count of 5" in gather(output_count=5)
        assert "no covey_type" in gather(output_type=99)
        assert "NULL" in gather(input=ffi.NULL)
        assert "aligned" in gather(input=ffi.cast("char *", data) + 1)
        assert gather(count=1 << 62) and gather(count=1 << 45)
        assert lib.covey_all_gather_list(comm, ffi.NULL, 1, ffi.NULL) == lib.COVEY_ERROR_ARGUMENT
        assert (gather(), list(data)[4:]) == (0, [1, 0, 1, 9])

    run(2, work)
