"""Covey's collectives and messages in JAX programs, on the CPU and the GPU.

total = covey.jax.all_reduce(x, comm)  # a rank for each process
total = covey.jax.all_reduce(x, axis_name="data")  # under shard_map, a rank for each device
"""

import importlib.util

if not importlib.util.find_spec("jax"):
    raise ModuleNotFoundError('covey.jax needs JAX: pip install "covey[jax]"', name="jax")

from covey.jax import _derivatives, _lowering, _private, _registry, _starts, _turns  # noqa: F401
from covey.jax._distributed import init, init_distributed
from covey.jax._failures import errors, synchronize
from covey.jax._meshes import close_meshes
from covey.jax._operations import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    gather,
    permute,
    pvary,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "close_meshes",
    "errors",
    "gather",
    "init",
    "init_distributed",
    "permute",
    "pvary",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
    "synchronize",
]

_private.step_in(_lowering.spare_arguments, _registry.wait_for_programs)
_starts.listen(_turns.before_program)
