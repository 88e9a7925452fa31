"""Calls with axis_name=, on four devices of several processes."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from xla_reference import (
    assert_close,
    assert_follows_one_process,
    collectives_of_xla,
    data,
    example,
    in_one_process,
    inputs,
    keep_gloo_on_loopback,
    loss,
    on_a_rank,
    once,
    part,
    slowly,
    total_loss,
)

import covey
import covey.jax as cj

P = jax.P
BOTH = ("a", "b")


def prepare(comm):
    if not jax.distributed.is_initialized():
        keep_gloo_on_loopback()
        cj.init_distributed(comm, shutdown_timeout_seconds=20)


def square(order=(0, 1, 2, 3), **options):
    return jax.sharding.Mesh(np.array(jax.devices())[list(order)].reshape(2, 2), BOTH, **options)


def spread(tree, mesh, spec):
    sharding = jax.NamedSharding(mesh, spec)
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree)


def assert_shards(actual, expected):
    for (path, x), y in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert x.shape == y.shape
        for shard in x.addressable_shards:
            assert_close({str(path): shard.data}, {str(path): np.asarray(y)[shard.index]})


def each_device(function, mesh, axes, **options):
    """The function takes and gives one row of each array."""

    def body(*trees):
        return jax.tree.map(lambda y: y[None], function(*part(trees, 0)))

    return jax.shard_map(body, mesh=mesh, in_specs=P(axes), out_specs=P(axes), **options)


def check_every_operation_along_each_axis(_):
    for order, axes in (((0, 1, 2, 3), "a"), ((0, 1, 2, 3), "b"), ((2, 0, 3, 1), ("b", "a"))):
        mesh, size = square(order), 2 ** len(axes)
        xs = inputs(size)
        program = jax.jit(each_device(on_a_rank(size, axis_name=axes), mesh, axes))
        assert_shards(program(spread(xs, mesh, P(axes))), in_one_process(size)(xs))


def check_gradients_need_no_collective_of_xla(comm):
    mesh, xs = square(), inputs(4)
    expected = once(comm, lambda: jax.jit(jax.grad(total_loss(4)))(xs))

    def total(x):
        results = cj.pvary(on_a_rank(4, axis_name=BOTH)(x), BOTH)
        return loss(results, jax.lax.axis_index(BOTH))

    for check_vma in (True, False):
        program = jax.jit(each_device(jax.grad(total), mesh, BOTH, check_vma=check_vma))
        lowered = program.lower(spread(xs, mesh, P(BOTH)))
        assert not collectives_of_xla(lowered)
        assert_shards(lowered.compile()(spread(xs, mesh, P(BOTH))), expected)


def check_a_gradient_from_outside_with_replicated_weights(_):
    mesh = square(axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    weights, x = {"w": data(3, 2), "b": data(2, seed=1)}, data(8, 3, seed=2)

    def rows(weights, x):
        return jnp.sin(x @ weights["w"] + weights["b"])

    @functools.partial(jax.shard_map, in_specs=(P(), P(BOTH)), out_specs=P())
    def value(weights, x):
        y = rows(cj.pvary(weights, BOTH), x)
        everyone = cj.all_gather(y, axis_name=BOTH, to="invariant")
        return cj.all_reduce(y.mean(), op="avg", axis_name=BOTH) + (everyone * cj.broadcast(y[0], axis_name=BOTH)).sum()

    def reference(weights):
        return rows(weights, x).mean() + (rows(weights, x) * rows(weights, x)[0]).sum()

    expected = jax.device_get(jax.jit(jax.value_and_grad(reference))(weights))
    arguments = spread(weights, mesh, P()), spread(x, mesh, P(BOTH))
    with jax.set_mesh(mesh):
        lowered = jax.jit(jax.value_and_grad(value)).lower(*arguments)
        assert not collectives_of_xla(lowered)
        actual = lowered.compile()(*arguments)
    assert_shards(actual, expected)


def check_varying_axes(_):
    def body(x):
        results = on_a_rank(2, axis_name="a")(dict.fromkeys(inputs(2), x))
        results["constant"] = cj.all_reduce(1.0, axis_name="a")
        results["kept"] = cj.all_reduce(x, axis_name="a", to="varying")
        results["gathered"] = cj.all_gather(x, axis_name=BOTH, to="invariant")
        found.update({name: "".join(sorted(jax.typeof(y).mat.varying)) for name, y in results.items()})

    found = {}
    jax.eval_shape(jax.shard_map(body, mesh=square(), in_specs=P(*BOTH), out_specs=None), np.ones((4, 2), np.float32))
    invariant = dict.fromkeys(["sum", "avg", "max", "broadcast"], "b") | {"constant": "", "gathered": ""}
    assert found == dict.fromkeys([*inputs(2), "kept"], "ab") | invariant


def check_without_jit(_):
    mesh, x = square(), data(4, 3)

    def body(x):
        cj.barrier(axis_name="b")
        return cj.all_reduce(x, axis_name="a")

    result = jax.shard_map(body, mesh=mesh, in_specs=P(BOTH), out_specs=P("b"), check_vma=False)
    assert_shards(result(spread(x, mesh, P(BOTH))), x[:2] + x[2:])


def check_order_on_two_axes_and_between_programs(_):
    """Independent calls alternate between the axes, while each device is late with another operand."""
    mesh, axes = square(), ["a", "b", BOTH, "a"]

    def calls(x):
        def step(_, row):
            index = jax.lax.axis_index(BOTH)
            late = [jax.lax.cond(index == each, slowly, lambda y: y, row[each]) for each in range(4)]
            return None, jnp.stack(
                [cj.all_reduce(y, axis_name=a, to="varying") for y, a in zip(late, axes, strict=True)]
            )

        return jax.lax.scan(step, None, x)[1]

    program = jax.jit(each_device(calls, mesh, BOTH))
    quick = jax.jit(each_device(lambda x: cj.all_reduce(x[0, 0], axis_name="a"), mesh, BOTH))
    xs = [data(4, 2, 4, 1000, seed=iteration) for iteration in range(4)]
    results = [(program(x), quick(x)) for x in [spread(x, mesh, P(BOTH)) for x in xs]]
    cj.synchronize()
    for x, result in zip(xs, results, strict=True):
        grid = x.reshape(2, 2, *x.shape[1:])
        sums = [np.broadcast_to(grid.sum(over, keepdims=True), grid.shape) for over in (0, 1, (0, 1), 0)]
        expected = np.stack([y.reshape(x.shape)[:, :, index] for index, y in enumerate(sums)], 2)
        assert_shards(result, (expected, expected[:, 0, 0]))


def check_one_program_on_two_orders_of_devices(_):
    x = data(4, 2)
    program = jax.jit(jax.shard_map(lambda y: cj.all_gather(y, axis_name="a"), in_specs=P(BOTH), out_specs=P(BOTH)))
    for order in ((0, 1, 2, 3), (3, 0, 1, 2)):
        mesh = square(order)
        spread_x = spread(x, mesh, P(BOTH))
        with jax.set_mesh(mesh):
            result = program(spread_x)
        assert_shards(result, x[[0, 2, 1, 3] * 2])


def check_a_communicator_from_jax_distributed(_):
    with cj.init(timeout=80) as comm:
        assert (comm.rank, comm.size) == (jax.process_index(), jax.process_count())
        assert cj.all_reduce(comm.rank + 1, comm, "product").item() == math.factorial(comm.size)


def check_a_disagreement_reaches_every_device_and_new_communicators_work(comm):
    mesh = square()

    def calls(x, odd):
        odd = odd & (jax.lax.axis_index(BOTH) == 3)
        first = functools.partial(cj.all_reduce, axis_name="b", to="varying")
        x = jax.lax.cond(odd, functools.partial(first, op="max"), first, x)
        return cj.all_reduce(x, axis_name="a")

    program, x = jax.jit(each_device(calls, mesh, BOTH)), data(4, 3)
    run = lambda odd: program(*spread((x, np.full(4, odd)), mesh, P(BOTH)))  # noqa: E731
    assert_shards(run(False), np.stack([x.sum(0)] * 4))
    comm.barrier()
    with pytest.raises(covey.Error, match="disagrees"), cj.errors():
        for _ in range(50):  # a GPU's failure is raised by a later call
            run(True).block_until_ready()
    cj.close_meshes()
    assert_shards(run(False), np.stack([x.sum(0)] * 4))


def check_a_process_that_never_comes_is_named(comm):
    mesh = square()
    body = jax.shard_map(lambda: cj.all_reduce(1, axis_name="a"), mesh=mesh, in_specs=(), out_specs=jax.P())
    program = jax.jit(body).lower().compile()
    cj.close_meshes()
    if jax.process_index() == 0:
        covey.set_setting("connect_timeout", "100ms")
        for _ in range(2):
            with pytest.raises(covey.TimeoutError, match=r"rank 1, in JAX's process \d, did not come"), cj.errors():
                program().block_until_ready()
        covey.set_setting("connect_timeout", None)
    comm.barrier()
    cj.close_meshes()
    assert program().item() == 2


def check_nested_maps(_):
    mesh, x = square(), data(4, 2)
    inner = jax.shard_map(lambda y: cj.all_reduce(y, axis_name=BOTH), in_specs=P("b"), out_specs=P(), axis_names={"b"})
    program = jax.jit(jax.shard_map(inner, mesh=mesh, in_specs=P("a"), out_specs=P(), axis_names={"a"}))
    if jax.__version_info__ >= (0, 11):
        assert_shards(program(spread(x, mesh, P(BOTH))), x.sum(0, keepdims=True))
        return
    with pytest.raises(ValueError, match="nested shard_maps need"):
        program(spread(x, mesh, P(BOTH)))


def check_a_program_with_no_result(_):
    """Only the second program, a receive, shows that the first has run."""
    mesh, x = square(), data(4, 2)
    mapped = functools.partial(jax.shard_map, in_specs=P(BOTH))
    spread_x = spread(x, mesh, P(BOTH))
    with jax.set_mesh(mesh):
        jax.jit(mapped(lambda y: cj.send(y, peer=[1, 0], axis_name="a"), out_specs=None))(spread_x)
        result = jax.jit(mapped(lambda y: cj.recv(y, peer=[1, 0], axis_name="a"), out_specs=P(BOTH)))(spread_x)
    assert_shards(result, x[[2, 3, 0, 1]])


def check_refusals(comm):
    mesh, x = square(), np.ones((4, 2), np.float32)

    def lower(body, **options):
        mapped = jax.shard_map(body, mesh=mesh, in_specs=P("a"), out_specs=P("a"), **options)
        jax.jit(mapped).lower(spread(x, mesh, P("a")))

    with pytest.raises(ValueError, match=r"'c' is no axis of an enclosing jax\.shard_map, which has 'a', 'b'"):
        lower(lambda y: cj.all_reduce(y, axis_name="c"))
    with pytest.raises(ValueError, match="each once"):
        lower(lambda y: cj.all_reduce(y, axis_name=("a", "a")))
    with pytest.raises(ValueError, match="make every axis of the mesh manual"):
        lower(lambda y: cj.all_reduce(y, axis_name="a"), axis_names={"a"})
    with pytest.raises(ValueError, match=r"inside jax\.set_mesh"):
        jax.jit(jax.shard_map(lambda: cj.barrier(axis_name="a"), mesh=mesh, in_specs=(), out_specs=None)).lower()
    with pytest.raises(ValueError, match="counts needs a communicator"):
        lower(lambda y: cj.all_gather(y, axis_name="a", counts=[2, 2]))
    with pytest.raises(ValueError, match="the program runs on 4 devices"):
        lower(lambda y: cj.all_reduce(y, comm))


def check_training_follows_one_process(comm):
    training = example()
    assert_follows_one_process(training.train_on_mesh(25), training, comm)


def span_hosts(comm):
    cj.close_meshes()
    covey.set_setting("pretend_hosts", "2")
    try:
        check_order_on_two_axes_and_between_programs(comm)
        assert {each.host_count for each in cj._meshes._comms.values()} == {2}
    finally:
        covey.set_setting("pretend_hosts", None)
        cj.close_meshes()
