"""Derivatives on a communicator of three processes, against those of one process."""

import jax
import jax.numpy as jnp
import numpy as np
from xla_reference import (
    assert_close,
    assert_follows_one_process,
    data,
    example,
    in_one_process,
    inputs,
    loss,
    on_a_rank,
    once,
    part,
    total_loss,
)

import covey.jax as cj


def check_the_gradient_is_that_of_the_sum_of_all_losses(comm):
    xs, calls = inputs(comm.size), on_a_rank(comm.size, comm=comm)
    assert (xs["max"] == xs["max"].max(0)).sum(0).max() > 1  # ranks tie
    gradient = jax.jit(jax.grad(lambda x: loss(calls(x), comm.rank)))(part(xs, comm.rank))
    assert_close(gradient, part(once(comm, lambda: jax.jit(jax.grad(total_loss(comm.size)))(xs)), comm.rank))


def check_tangents(comm):
    xs, tangents = inputs(comm.size), inputs(comm.size, seed=50)
    actual = jax.jit(lambda *pair: jax.jvp(on_a_rank(comm.size, comm=comm), *pair))(
        (part(xs, comm.rank),), (part(tangents, comm.rank),)
    )
    reference = jax.jit(lambda *pair: jax.jvp(in_one_process(comm.size, jnp), *pair))
    assert_close(actual, part(once(comm, lambda: reference((xs,), (tangents,))), comm.rank))


def check_eager_gradients_and_unused_results(comm):
    """Only the root has a loss, but the others take part in the backward pass."""
    gradient = jax.grad(lambda x: cj.reduce(x * x, comm, root=1) * 2)(np.float32(comm.rank))
    assert gradient.item() == 4 * comm.rank


def check_scan_remat_vmap_and_second_derivatives(comm):
    def model(total):
        def layer(x, weight):
            return jnp.tanh(total(x * weight)) + x, None

        def value(weights, x):
            return jnp.sum(jax.lax.scan(jax.checkpoint(layer), x, weights)[0] ** 2)

        return jax.jit(jax.vmap(jax.grad(lambda *both: jnp.sum(jnp.sin(jax.grad(value)(*both))))))

    weights, x = data(2, 3, 3, 4) / 4, data(2, 3, 4, seed=1)  # batch, layer, rank, position
    actual = model(lambda y: cj.all_reduce(y, comm))(weights[:, :, comm.rank], x[:, comm.rank])
    expected = once(comm, lambda: model(lambda y: y.sum(0, keepdims=True))(weights, x))[:, :, comm.rank]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def check_a_pipeline_in_a_loop(comm):
    """Each rank has one layer. Every receive has the same operands, and must still run in every iteration."""
    weights, batches = data(3, 4), data(5, 4, seed=1)

    def stage(weight):
        def step(total, x):
            if comm.rank > 0:
                x = cj.recv(jax.ShapeDtypeStruct((4,), np.float32), comm, comm.rank - 1, wrt=weight)
            y = jnp.sin(x * weight)
            if comm.rank < 2:
                cj.send(y, comm, comm.rank + 1)
            return total + y.sum() * (comm.rank == 2), None

        return jax.lax.scan(step, 0.0, batches)[0]

    def whole(weights):
        return jnp.sin(jnp.sin(jnp.sin(batches * weights[0]) * weights[1]) * weights[2]).sum()

    expected = once(comm, lambda: jax.jit(jax.grad(whole))(weights))[comm.rank]
    for function in (stage, jax.checkpoint(stage)):
        assert_close(jax.jit(jax.grad(function))(weights[comm.rank]), expected)


def check_training_follows_one_process(comm):
    training = example()
    assert_follows_one_process(training.train_on_communicator(comm, 25), training, comm)
