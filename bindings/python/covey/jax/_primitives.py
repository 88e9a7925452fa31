"""The two primitives, their types, and what they do eagerly and under vmap."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from covey.jax import _failures, _private, _registry
from covey.jax._call import ALONG_ROWS, NOBODY, Call, Kind, Ranks

# All the leaves of a pytree, in one group. On a rank that gets no result, the results hold anything.
call_p = Primitive("covey")
call_p.multiple_results = True

# From one value to a copy on each device. It moves nothing, and its transpose is Covey's all-reduce.
vary_p = Primitive("covey_pvary")
vary_p.multiple_results = True


def vary(leaves: Sequence[Any], axes: tuple[Any, ...]) -> list[Any]:
    results = list(leaves)
    if not axes or not _private.tracks_varying():
        return results
    lacking = [tuple(axis for axis in axes if axis not in _private.varying_axes(leaf)) for leaf in leaves]
    for missing in filter(None, dict.fromkeys(lacking)):
        chosen = [index for index, each in enumerate(lacking) if each == missing]
        ranks = Ranks(jax.lax.axis_size(missing), axes=missing)
        for index, result in zip(chosen, vary_p.bind(*(leaves[each] for each in chosen), ranks=ranks), strict=True):
            results[index] = result
    return results


def only_on(chosen: Sequence[bool], ranks: Ranks, leaves: Sequence[Any]) -> list[Any]:
    """Zeros on the other ranks. `chosen` has one value for each rank, or one for all."""
    if ranks.rank is not None or len(set(chosen)) == 1:
        kept = chosen[(ranks.rank or 0) % len(chosen)]
        return [leaf if kept else jnp.zeros_like(leaf) for leaf in leaves]
    mine = jnp.asarray(numpy.array(chosen))[ranks.index()]
    return [jnp.where(mine, leaf, jnp.zeros_like(leaf)) for leaf in leaves]


def only_on_root(call: Call, leaves: Sequence[Any]) -> list[Any]:
    return only_on([rank == call.root for rank in range(call.ranks.size)], call.ranks, leaves)


def apply(call: Call, leaves: Sequence[Any]) -> list[Any]:
    results = call_p.bind(*vary(leaves, call.ranks.axes), call=call)
    if call.kind in (Kind.reduce, Kind.gather):
        return only_on_root(call, results)
    if call.sources:
        return only_on([source != NOBODY for source in call.sources], call.ranks, results)
    return list(results)


def _result_type(aval: Any, call: Call) -> Any:
    if call.kind in ALONG_ROWS:
        aval = aval.update(shape=(call.result_rows(aval.shape[0]), *aval.shape[1:]))
    return _private.invariant(aval, call.ranks.axes) if call.invariant else aval


def _result_types(*avals: Any, call: Call) -> tuple[list[Any], set[Any]]:
    return [_result_type(aval, call) for aval in avals if call.kind != Kind.send], {_private.ORDER}


@functools.lru_cache(maxsize=1024)
def _program(call: Call) -> Any:
    def covey_call(*leaves: Any) -> Any:
        return call_p.bind(*leaves, call=call), jnp.int8(0)  # something to wait for, even after a send

    return jax.jit(covey_call, keep_unused=True)


def _run_eagerly(*leaves: Any, call: Call) -> Any:
    """As the communicator's own methods do, it blocks on the host, and on a GPU only queues."""
    entry = _registry.entry_of(call.ranks.key)
    entry.comm.check()  # a GPU's program would raise that only where its result is needed
    device = entry.device or jax.config.jax_default_device
    with _failures.errors(), jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        with jax.default_device(device):
            results, done = _program(call)(*leaves)
        if done.device.platform == "cpu":
            done.block_until_ready()
    return results


def _batch(leaves: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, list[int | None]]:
    """The whole batch goes in one call, and lies the same way on every rank."""
    target = int(call.kind in ALONG_ROWS)
    moved = [x if axis is None else jnp.moveaxis(x, axis, target) for x, axis in zip(leaves, axes, strict=True)]
    results = call_p.bind(*moved, call=call)
    return results, [None if axis is None else target for axis in axes][: len(results)]


call_p.def_effectful_abstract_eval(_result_types)
call_p.def_impl(_run_eagerly)
batching.primitive_batchers[call_p] = _batch
_private.needs_devices(call_p)

vary_p.def_abstract_eval(lambda *avals, ranks: [_private.varying(aval, ranks.axes) for aval in avals])
batching.primitive_batchers[vary_p] = lambda leaves, axes, *, ranks: (vary_p.bind(*leaves, ranks=ranks), axes)
mlir.register_lowering(vary_p, lambda _, *values, ranks: values)
