"""Every operation twice: as a rank calls it, and as one process computes it from all ranks' arrays."""

import functools
import re
import runpy
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.lib import xla_client

import covey.jax as cj


def keep_gloo_on_loopback():
    """JAX starts Gloo for any job of several processes, by default on the host's own address."""
    native = xla_client._xla
    native.make_gloo_tcp_collectives = functools.partial(native.make_gloo_tcp_collectives, hostname="127.0.0.1")


def data(size, *shape, seed=0):
    """For each rank, an array of small multiples of 1/4, whose sums are exact."""
    return np.random.default_rng(seed).integers(-8, 9, (size, *shape)).astype(np.float32) / 4


def operations(size, xp=np):
    """By name: a function of x and of `comm=` or `axis_name=`, and one of the stack of all ranks' x."""
    root = size - 1
    chain = [(rank, rank + 1) for rank in range(size - 1)]

    def everywhere(y):
        return xp.stack([y] * size)

    def on_root(y):
        return xp.stack([y * (rank == root) for rank in range(size)])

    def joined(xs):
        return xs.reshape(-1, *xs.shape[2:])

    def split(y):
        return y.reshape(size, -1, *y.shape[1:])

    def shifted(xs):
        return xp.concatenate([xs[:1] * 0, xs[:-1]])

    def relay(x, **over):
        cj.send(x, peer=np.array([*range(1, size), None]), tag=5, **over)
        return cj.recv(x, peer=[None, *range(size - 1)], tag=5, **over)

    bind = functools.partial
    return {
        "sum": (cj.all_reduce, lambda xs: everywhere(xs.sum(0))),
        "avg": (bind(cj.all_reduce, op="avg"), lambda xs: everywhere(xs.mean(0))),
        "max": (bind(cj.all_reduce, op="max"), lambda xs: everywhere(xs.max(0))),
        "reduce": (bind(cj.reduce, root=root), lambda xs: on_root(xs.sum(0))),
        "reduce_min": (bind(cj.reduce, op="min", root=root), lambda xs: on_root(xs.min(0))),
        "broadcast": (bind(cj.broadcast, root=root), lambda xs: everywhere(xs[root])),
        "all_gather": (cj.all_gather, lambda xs: everywhere(joined(xs))),
        "gather": (bind(cj.gather, root=root), lambda xs: on_root(joined(xs))),
        "reduce_scatter": (bind(cj.reduce_scatter, op="avg"), lambda xs: split(xs.mean(0))),
        "scatter": (bind(cj.scatter, root=root), lambda xs: split(xs[root])),
        "all_to_all": (cj.all_to_all, lambda xs: xp.stack([split(x) for x in xs], 1).reshape(xs.shape)),
        "permute": (bind(cj.permute, perm=chain), shifted),
        "messages": (relay, shifted),
    }


def inputs(size, *batch, seed=0):
    names = operations(size)
    return {name: data(size, *batch, 2 * size, 3, seed=seed + index) for index, name in enumerate(names)}


def on_a_rank(size, **over):
    return lambda xs: {name: call(xs[name], **over) for name, (call, _) in operations(size).items()}


def in_one_process(size, xp=np):
    return lambda xs: {name: call(xs[name]) for name, (_, call) in operations(size, xp).items()}


def loss(results, rank):
    """A rank's own, which tells ranks and positions apart."""
    flat = jnp.concatenate([y.ravel() for y in jax.tree.leaves(results)])
    return jnp.sin(flat + np.arange(flat.size) % 7 + rank).sum()


def total_loss(size):
    return lambda xs: jax.vmap(loss)(in_one_process(size, jnp)(xs), np.arange(size)).sum()


def part(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected), (actual, expected)
    for (path, x), y in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(x) == np.shape(y), (path, np.shape(x), np.shape(y))
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=2e-5, err_msg=jax.tree_util.keystr(path))


def collectives_of_xla(lowered):
    return re.findall(r"stablehlo\.(?:all_\w+|reduce_scatter|collective_\w+)", lowered.as_text())


def slowly(x, steps=60):
    """The same values, after work that XLA cannot skip."""
    square = jnp.eye(128) * (1 + 0 * x.ravel()[0].astype(jnp.float32))
    return x * jax.lax.fori_loop(0, steps, lambda _, m: m @ m, square)[0, 0].astype(x.dtype)


def once(comm, compute):
    """What is the same for all ranks, so that only one need compile it."""
    return comm.broadcast_object(jax.device_get(compute()) if comm.rank == 0 else None)


def example():
    return types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/jax/data_parallel.py")))


def assert_follows_one_process(losses, training, comm):
    """One rank trains on whole batches, with no call of Covey's."""
    alone = once(comm, lambda: training.train(jax.value_and_grad(training.loss_of), np.asarray, len(losses)))
    np.testing.assert_allclose(losses, alone, rtol=2e-3)
    assert losses[-1] < losses[0] / 2
