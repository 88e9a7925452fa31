"""Trains a small transformer data-parallel. Any number of ranks gives the loss curve of one process.

covey run -n 4 examples/jax/data_parallel.py          # a communicator: each process has its own arrays
covey run -n 4 examples/jax/data_parallel.py --mesh   # shard_map: one program on the devices of all processes
"""

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import covey
import covey.jax

TOKENS, WIDTH, LENGTH, BATCH = 16, 32, 12, 48
OPTIMIZER = optax.adam(1e-2)


def new_weights() -> dict[str, Any]:
    random = np.random.default_rng(0)
    shapes = {
        "token": (TOKENS, WIDTH),
        "position": (LENGTH, WIDTH),
        "attention": (WIDTH, 3 * WIDTH),
        "up": (WIDTH, 4 * WIDTH),
        "down": (4 * WIDTH, WIDTH),
        "output": (WIDTH, TOKENS),
    }
    return {name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}


def batches(steps: int) -> Iterator[Any]:
    """Sequences that count upward, each with its own start and stride."""
    random = np.random.default_rng(1)
    for _ in range(steps):
        start, stride = random.integers(TOKENS, size=(BATCH, 1)), random.integers(1, 4, size=(BATCH, 1))
        yield ((start + stride * np.arange(LENGTH + 1)) % TOKENS).astype(np.int32)


def loss_of(weights: Any, batch: Any) -> Any:
    x = jax.nn.one_hot(batch[:, :-1], TOKENS) @ weights["token"] + weights["position"]
    queries, keys, values = jnp.split((x @ weights["attention"])[:, :, None], 3, -1)
    x += jax.nn.dot_product_attention(queries, keys, values, is_causal=True)[:, :, 0]
    x += jax.nn.gelu(x @ weights["up"]) @ weights["down"]
    return optax.softmax_cross_entropy(x @ weights["output"], jax.nn.one_hot(batch[:, 1:], TOKENS)).mean()


def train(loss_and_gradients: Callable[..., Any], place: Callable[[Any], Any], steps: int) -> list[float]:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, state: Any, batch: Any) -> Any:
        loss, gradients = loss_and_gradients(weights, batch)
        updates, state = OPTIMIZER.update(gradients, state)
        return optax.apply_updates(weights, updates), state, loss

    weights, losses = new_weights(), []
    state = jax.device_get(jax.jit(OPTIMIZER.init)(weights))
    with covey.jax.errors():
        for batch in batches(steps):
            weights, state, loss = step(weights, state, place(batch))
            losses.append(loss)
        covey.jax.synchronize()
    return [loss.item() for loss in losses]


def train_on_communicator(comm: covey.Communicator, steps: int) -> list[float]:
    def loss_and_gradients(weights: Any, batch: Any) -> Any:
        return covey.jax.all_reduce(jax.value_and_grad(loss_of)(weights, batch), comm, "avg")

    return train(loss_and_gradients, lambda batch: np.split(batch, comm.size)[comm.rank], steps)


def train_on_mesh(steps: int) -> list[float]:
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    rows = jax.NamedSharding(mesh, jax.P("data"))

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def mean_loss(weights: Any, batch: Any) -> Any:
        loss = loss_of(covey.jax.pvary(weights, "data"), batch)  # whose transpose sums the gradients
        return covey.jax.all_reduce(loss, op="avg", axis_name="data")

    def place(batch: Any) -> Any:
        return jax.make_array_from_callback(batch.shape, rows, batch.__getitem__)

    return train(jax.value_and_grad(mean_loss), place, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mesh", action="store_true", help="use shard_map")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or each rank takes most of a GPU that they share
    with covey.init() as comm:
        if options.mesh:
            covey.jax.init_distributed(comm)
        ranks = jax.device_count() if options.mesh else comm.size
        if BATCH % ranks:
            parser.error(f"{ranks} ranks cannot share a batch of {BATCH} evenly")
        with jax.default_device(jax.local_devices()[comm.local_rank % jax.local_device_count()]):
            losses = train_on_mesh(options.steps) if options.mesh else train_on_communicator(comm, options.steps)
        if comm.rank == 0:
            for step, loss in enumerate(losses):
                print(f"step {step:3}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
