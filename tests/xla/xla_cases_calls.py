"""Calls on a communicator of three processes."""

import contextlib

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from xla_reference import assert_close, data, in_one_process, inputs, on_a_rank, part, slowly

import covey.jax as cj


def check_every_operation_under_jit(comm):
    program = jax.jit(on_a_rank(comm.size, comm=comm))
    for iteration in range(3):
        xs = inputs(comm.size, seed=100 * iteration)
        assert_close(program(part(xs, comm.rank)), part(in_one_process(comm.size)(xs), comm.rank))


def check_every_operation_eagerly(comm):
    xs = inputs(comm.size)
    results = on_a_rank(comm.size, comm=comm)(part(xs, comm.rank))
    cj.barrier(comm)
    assert_close(results, part(in_one_process(comm.size)(xs), comm.rank))
    assert {y.device for y in results.values()} == {jax.local_devices()[0]}


def check_every_operation_under_vmap(comm):
    xs = inputs(comm.size, 4)
    axis = comm.rank  # the ranks need not lay their batches out alike
    mine = jax.tree.map(lambda x: np.moveaxis(x[comm.rank], 0, axis), xs)
    results = jax.jit(jax.vmap(on_a_rank(comm.size, comm=comm), axis))(mine)
    for index in range(4):
        expected = in_one_process(comm.size)(part(xs, (slice(None), index)))
        assert_close(part(jax.device_get(results), index), part(expected, comm.rank))


def check_pytrees_of_many_types(comm):
    types = [np.int8, np.uint32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.complex64]
    values = np.arange(3).reshape(3, 1) % 2 + np.arange(2)
    tree = {"arrays": [values[comm.rank].astype(each) for each in types], "empty": np.zeros((0, 2)), "none": None}

    @jax.jit
    def program(tree, key):
        flags = cj.all_reduce(jnp.arange(4) >= comm.rank, comm, "and")
        keys = cj.broadcast(key, comm, 1), cj.all_gather(key, comm)
        return cj.all_reduce(tree, comm), cj.all_gather(comm.rank, comm), flags, keys, cj.all_reduce({}, comm)

    sums, ranks, flags, (key, keys), nothing = program(tree, jax.random.key(comm.rank))
    assert [(y.dtype, np.asarray(y).tolist()) for y in sums["arrays"]] == [(each, [1, 4]) for each in types]
    assert (sums["empty"].shape, sums["none"], nothing) == ((0, 2), None, {})
    assert (ranks.tolist(), flags.tolist()) == ([0, 1, 2], [False, False, True, True])
    assert jax.random.key_data(key).tolist() == [0, 1]
    assert jax.random.key_data(keys).tolist() == [[0, 0], [0, 1], [0, 2]]
    with jax.enable_x64(True):
        assert cj.all_reduce(np.int64(2**40 + comm.rank), comm, "max").item() == 2**40 + 2


def check_uneven_rows(comm):
    rank, counts, whole = comm.rank, [2, 0, 3], data(3, 5, 2)
    rows = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    sent, received = [(rank + 2 * peer) % 3 for peer in range(3)], [(peer + 2 * rank) % 3 for peer in range(3)]

    def calls(x):
        return (
            cj.all_gather(x[rows], comm, counts=counts),
            cj.gather(x[rows], comm, 2, counts=counts),
            cj.reduce_scatter(x, comm, counts=counts),
            cj.scatter(x, comm, 1, counts=counts),
            cj.all_to_all(x[:3], comm, send_counts=sent, recv_counts=received),
        )

    def with_transpose(x):
        results, pull_back = jax.vjp(calls, x)
        return results, pull_back(results)[0]

    results, back = jax.device_get(jax.jit(with_transpose)(whole[rank]))
    joined = np.concatenate([whole[0, :2], whole[2, 2:]])
    starts = [sum((peer + 2 * earlier) % 3 for earlier in range(rank)) for peer in range(3)]
    exchanged = np.concatenate([whole[peer, starts[peer] :][: received[peer]] for peer in range(3)])
    assert_close(results, (joined, joined * (rank == 2), whole.sum(0)[rows], whole[1, rows], exchanged))
    # For a linear map A, x . (At A x) is the square of A x.
    square = sum(float((y * y).sum()) for y in results)
    assert comm.all_reduce(float((back * whole[rank]).sum())) == comm.all_reduce(square)


def check_control_flow(comm):
    def program(x):
        def body(carry, step):
            carry = jax.lax.cond(step % 2, lambda: cj.all_reduce(carry, comm), lambda: cj.broadcast(carry, comm, 1))
            return carry + comm.rank, carry

        _, seen = jax.lax.scan(body, x, jnp.arange(4))
        return seen, jax.lax.while_loop(lambda y: cj.all_reduce(y, comm, "max") < 9, lambda y: y + 2, x)

    seen, last = jax.jit(program)(np.float32(comm.rank))
    assert (seen.tolist(), last.item()) == ([1, 6, 7, 24], 8 + comm.rank)


def check_a_large_ring_does_not_deadlock(comm):
    x = np.arange(1 << 20, dtype=np.float32)
    ring = [(rank, (rank + 1) % 3) for rank in range(3)]
    moved, total = jax.jit(lambda x: (cj.permute(x, comm, ring), cj.all_reduce(x, comm)))(x + comm.rank)
    np.testing.assert_array_equal(moved, x + (comm.rank - 1) % 3)
    np.testing.assert_array_equal(total, 3 * x + 3)


def check_a_result_whose_pages_other_threads_fault_in(comm):
    """Alone, a rank has cores to spare."""
    with comm.split(0 if comm.rank == 0 else None) or contextlib.nullcontext() as alone:
        if alone:
            xs = [np.arange(count, dtype=np.int32) for count in (5_000_001, 7, 6_000_003)]
            assert all(map(np.array_equal, cj.all_gather(xs, alone), xs))


def check_a_result_whose_pages_the_caller_faults_in(comm):
    """Only the root has one."""
    count = 2_900_001
    x = np.arange(count, dtype=np.int32)
    whole = np.asarray(cj.gather(x + comm.rank * count, comm, 1))
    assert np.array_equal(whole, np.arange(3 * count, dtype=np.int32)) if comm.rank == 1 else not whole.any()


def check_order_within_a_program(comm):
    """The calls are alike and independent, and each rank's operands are ready in another order."""

    @jax.jit
    def program(xs):
        results = [cj.all_reduce(slowly(x) if index == comm.rank else x, comm) for index, x in enumerate(xs)]
        return results[::-1] if comm.rank else results

    for iteration in range(3):
        xs = data(3, 3, 50_000, seed=iteration)
        results = program(list(xs[comm.rank]))
        np.testing.assert_array_equal(results[::-1] if comm.rank else results, xs.sum(0))


def check_no_call_is_merged_or_dropped(comm):
    """Rank 0 makes its calls directly, so it fails if a program makes any others."""
    x = np.ones(2, np.float32)
    if comm.rank == 0:
        like = jnp.ones(2)
        assert [cj.all_reduce(like, comm)[0].item() for _ in range(7)] == [3] * 7
    else:
        jax.jit(lambda x: (cj.all_reduce(x, comm), cj.all_reduce(x, comm), cj.all_reduce(x, comm))[1])(x)
        jax.jit(lambda x: jax.lax.fori_loop(0, 4, lambda *_: [cj.all_reduce(x, comm)][1:], []))(x)
    assert comm.all_gather(comm.rank).tolist() == [0, 1, 2]


def check_order_between_programs(comm):
    """On one rank, the first program waits for its argument, while the second could start."""
    delay, program = jax.jit(slowly), jax.jit(lambda x: cj.all_reduce(x, comm))
    for iteration in range(6):
        xs = data(3, 2, 8, seed=iteration)
        first, second = jax.device_put(list(xs[comm.rank]))
        results = program(delay(first) if comm.rank == iteration % 3 else first), program(second)
        assert comm.all_reduce(iteration) == 3 * iteration  # a direct call comes after them too
        np.testing.assert_array_equal(results, xs.sum(0))


def check_effects_barrier_waits_for_programs(comm):
    before, late = comm.last_algorithm, jax.jit(lambda x: slowly(x, 300))
    program = jax.jit(lambda x: cj.all_reduce(x, comm)).lower(np.float32(0)).compile()
    result = program(late(np.float32(comm.rank)))
    jax.effects_barrier()
    assert comm.last_algorithm != before
    assert result.item() == 3


def check_close_waits_for_programs(comm):
    child = comm.split(0)
    if comm.rank == 0:
        jax.jit(lambda x: cj.send(slowly(x, 300), child, 1))(np.arange(3, dtype=np.float32))
    if comm.rank == 1:
        assert cj.recv(jax.ShapeDtypeStruct((3,), np.float32), child, 0).tolist() == [0, 1, 2]
    child.close()


def check_programs_copy_nothing_and_take_the_fast_path(comm):
    def loop(x):
        return jax.lax.fori_loop(0, 3, lambda _, y: cj.all_reduce(y, comm), x)

    def once(x):
        return cj.all_reduce(x, comm)

    for function, donated in ((once, ()), (once, 0), (loop, 0)):
        x = jnp.ones(1000)
        compiled = jax.jit(function, donate_argnums=donated).lower(x).compile()
        assert "f32[1000]{0} copy(" not in compiled.as_text()
        assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes
        assert compiled(x)[0] == (27 if function is loop else 3)
        assert donated == 0 or x[0] == 1
    program = jax.jit(once)
    program(x := jnp.ones(1000))
    with jax.no_tracing(True):  # which refuses whatever would be dispatched in Python
        program(x)
