"""Tangents and transposes. The function that is differentiated is that of all ranks together."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from covey.jax._call import JOINING, Call, Kind, Ranks
from covey.jax._primitives import apply, call_p, only_on_root, vary, vary_p

_TRANSPOSES = {
    Kind.all_reduce: Kind.all_reduce,
    Kind.reduce: Kind.broadcast,
    Kind.broadcast: Kind.reduce,
    Kind.all_gather: Kind.reduce_scatter,
    Kind.reduce_scatter: Kind.all_gather,
    Kind.all_to_all: Kind.all_to_all,
    Kind.gather: Kind.scatter,
    Kind.scatter: Kind.gather,
    Kind.send: Kind.recv,
    Kind.recv: Kind.send,
    Kind.permute: Kind.permute,
}


def _is_zero(value: Any) -> bool:
    return type(value) is ad.Zero


def _may_skip_zeros(call: Call) -> bool:
    """Only if the peers trace the same code, and so skip them too."""
    return bool(call.ranks.axes) and call.kind not in (Kind.send, Kind.recv)


def _zero_tangent(x: Any) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _placed(values: Sequence[Any], chosen: Sequence[int], others: Sequence[Any]) -> list[Any]:
    found = dict(zip(chosen, values, strict=False))  # a send has no values
    return [found.get(index, other) for index, other in enumerate(others)]


def _shares(call: Call, leaves: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """The derivative of a maximum or minimum by this rank's elements. Ranks that tie share it evenly."""
    everywhere = Call(Kind.all_reduce, call.ranks, call.op, timeout=call.timeout, max_blocks=call.max_blocks)
    leaves = jax.lax.stop_gradient(leaves)
    best = jax.lax.stop_gradient(results) if call.kind == Kind.all_reduce else apply(everywhere, leaves)
    wins = [(x == y).astype(jnp.int32) for x, y in zip(leaves, best, strict=True)]
    ties = apply(everywhere.but(op="sum"), wins)
    return [
        win.astype(x.dtype) / jnp.maximum(tie, 1).astype(x.dtype)
        for x, win, tie in zip(leaves, wins, ties, strict=True)
    ]


def _jvp(leaves: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, list[Any]]:
    if call.op == "product":
        raise NotImplementedError(
            f'{call.kind.name} with op="product" has no derivative; use jnp.prod of all_gather, or stop_gradient'
        )
    results = call_p.bind(*leaves, call=call)
    chosen = [
        index
        for index, leaf in enumerate(leaves)
        if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)
        and not (_may_skip_zeros(call) and _is_zero(tangents[index]))
    ]
    moving = [ad.instantiate_zeros(tangents[index]) for index in chosen]
    if chosen and call.op in ("max", "min"):
        shares = _shares(call, [leaves[index] for index in chosen], [results[index] for index in chosen])
        moving = [tangent * share for tangent, share in zip(moving, shares, strict=True)]
        call = call.but(op="sum")
    moved = call_p.bind(*vary(moving, call.ranks.axes), call=call) if chosen else []
    return results, _placed(moved, chosen, [_zero_tangent(result) for result in results])


def _from_one_value(call: Call, cotangents: Sequence[Any]) -> list[Any]:
    """Every device has the whole cotangent of an invariant result, so nothing moves."""
    copies = vary(cotangents, call.ranks.axes)
    if call.kind == Kind.broadcast:
        return only_on_root(call, copies)
    if call.kind in JOINING:
        rows = [len(copy) // call.ranks.size for copy in copies]
        index = call.ranks.index()
        return [jax.lax.dynamic_slice_in_dim(x, index * count, count) for x, count in zip(copies, rows, strict=True)]
    return copies


def _reversed(call: Call) -> Call:
    back = call.but(kind=_TRANSPOSES[call.kind], op="sum", destinations=call.sources, sources=call.destinations)
    if call.kind == Kind.all_to_all:
        return back.but(counts=call.recv_counts, recv_counts=call.counts)
    # A cotangent must not be taken for a message that the program itself sends the other way.
    return back.but(tag=~call.tag) if call.destinations or call.sources else back


def _transpose(cotangents: Sequence[Any], *leaves: Any, call: Call) -> list[Any]:
    if call.op not in ("sum", "avg"):
        raise NotImplementedError(f'{call.kind.name} with op="{call.op}" is not linear, so it has no transpose')
    if call.kind == Kind.send:
        cotangents = [ad.Zero(leaf.aval if ad.is_undefined_primal(leaf) else jax.typeof(leaf)) for leaf in leaves]
    chosen = [index for index, each in enumerate(cotangents) if not (_may_skip_zeros(call) and _is_zero(each))]
    moving = [ad.instantiate_zeros(cotangents[index]) for index in chosen]
    if not chosen:
        return [None] * len(leaves)
    moved = _from_one_value(call, moving) if call.invariant else apply(_reversed(call), moving)
    if call.op == "avg":
        moved = [each / call.ranks.size for each in moved]
    placed = _placed(moved, chosen, [None] * len(leaves))
    return [each if ad.is_undefined_primal(leaf) else None for each, leaf in zip(placed, leaves, strict=True)]


def _vary_jvp(leaves: Sequence[Any], tangents: Sequence[Any], *, ranks: Ranks) -> tuple[Any, list[Any]]:
    results = vary_p.bind(*leaves, ranks=ranks)
    chosen = [index for index, tangent in enumerate(tangents) if not _is_zero(tangent)]
    moved = vary_p.bind(*(tangents[index] for index in chosen), ranks=ranks)
    return results, _placed(moved, chosen, [_zero_tangent(result) for result in results])


def _vary_transpose(cotangents: Sequence[Any], *leaves: Any, ranks: Ranks) -> list[Any]:
    chosen = [index for index, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)]
    chosen = [index for index in chosen if not _is_zero(cotangents[index])]
    moving = [cotangents[index] for index in chosen]
    moved = apply(Call(Kind.all_reduce, ranks, invariant=True), moving) if chosen else []
    return _placed(moved, chosen, [None] * len(leaves))


ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
ad.primitive_jvps[vary_p] = _vary_jvp
ad.primitive_transposes[vary_p] = _vary_transpose
