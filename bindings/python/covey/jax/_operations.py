"""The collectives and messages.

Each takes a pytree, whose leaves move as one group, and either a communicator or the `axis_name` of a shard_map: one
name, or a tuple. The options are `timeout=` in seconds, and `max_blocks=`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from covey._communicator import Communicator
from covey.jax import _arguments
from covey.jax._arguments import new_call
from covey.jax._call import JOINING, Call, Kind
from covey.jax._primitives import apply, vary

Comm = Communicator | None
Counts = Sequence[int] | None
Peer = int | Sequence[int | None]
To = Literal["varying", "invariant"]

_PERMUTE_TAG = 0x636F766579000000  # apart from the tags that programs use


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and bool(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))


def _data_of_key(call: Call, key: Any) -> Any:
    if call.kind in (Kind.all_reduce, Kind.reduce, Kind.reduce_scatter):
        raise TypeError(f"{call.kind.name} cannot combine random keys")
    if not key.ndim and call.kind in (Kind.scatter, Kind.all_to_all):
        raise ValueError(f"{call.kind.name} splits axis 0, which a single key lacks")
    return jax.random.key_data(key[None] if call.kind in JOINING and not key.ndim else key)


def _run(call: Call, tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    arrays = [_arguments.checked(call, _data_of_key(call, x) if _is_key(x) else x) for x in leaves]
    results = apply(call, arrays) if arrays else []
    if call.kind == Kind.send:
        return None
    return structure.unflatten(
        jax.random.wrap_key_data(result, impl=jax.random.key_impl(x)) if _is_key(x) else result
        for x, result in zip(leaves, results, strict=True)
    )


def _run_rows(call: Call, tree: Any, counts: Counts) -> Any:
    return _run(call.but(counts=_arguments.counts(counts, "counts", call.ranks)), tree)


def all_reduce(
    x: Any, comm: Comm = None, op: str = "sum", *, axis_name: Any = None, to: To = "invariant", **options: Any
) -> Any:
    """The reduction of all ranks' x. `to` is the result's type under shard_map's check_vma."""
    return _run(new_call(Kind.all_reduce, comm, axis_name, options, op=op, to=to), x)


def reduce(x: Any, comm: Comm = None, op: str = "sum", *, root: int = 0, axis_name: Any = None, **options: Any) -> Any:
    """The reduction of all ranks' x on the root, and zeros on the others."""
    return _run(new_call(Kind.reduce, comm, axis_name, options, op=op, root=root), x)


def broadcast(
    x: Any, comm: Comm = None, root: int = 0, *, axis_name: Any = None, to: To = "invariant", **options: Any
) -> Any:
    """The root's x. The others pass one like it."""
    return _run(new_call(Kind.broadcast, comm, axis_name, options, root=root, to=to), x)


def all_gather(
    x: Any, comm: Comm = None, *, counts: Counts = None, axis_name: Any = None, to: To = "varying", **options: Any
) -> Any:
    """All ranks' x, joined along axis 0. A scalar counts as one row."""
    return _run_rows(new_call(Kind.all_gather, comm, axis_name, options, to=to), x, counts)


def gather(
    x: Any, comm: Comm = None, root: int = 0, *, counts: Counts = None, axis_name: Any = None, **options: Any
) -> Any:
    """As all_gather on the root, and zeros of that shape on the others."""
    return _run_rows(new_call(Kind.gather, comm, axis_name, options, root=root), x, counts)


def reduce_scatter(
    x: Any, comm: Comm = None, op: str = "sum", *, counts: Counts = None, axis_name: Any = None, **options: Any
) -> Any:
    """This rank's rows of the reduction of all ranks' x."""
    return _run_rows(new_call(Kind.reduce_scatter, comm, axis_name, options, op=op), x, counts)


def scatter(
    x: Any, comm: Comm = None, root: int = 0, *, counts: Counts = None, axis_name: Any = None, **options: Any
) -> Any:
    """This rank's rows of the root's x. The others pass an x like the root's."""
    return _run_rows(new_call(Kind.scatter, comm, axis_name, options, root=root), x, counts)


def all_to_all(
    x: Any,
    comm: Comm = None,
    *,
    send_counts: Counts = None,
    recv_counts: Counts = None,
    axis_name: Any = None,
    **options: Any,
) -> Any:
    """Splits axis 0 among the ranks, and joins the rows that they send here."""
    call = new_call(Kind.all_to_all, comm, axis_name, options)
    if (send_counts is None) != (recv_counts is None):
        raise ValueError("pass both send_counts and recv_counts, since JAX needs the result's shape before the call")
    sent = _arguments.counts(send_counts, "send_counts", call.ranks)
    return _run(call.but(counts=sent, recv_counts=_arguments.counts(recv_counts, "recv_counts", call.ranks)), x)


def barrier(comm: Comm = None, *, axis_name: Any = None, **options: Any) -> None:
    """No rank's later calls start until all have come here."""
    apply(new_call(Kind.barrier, comm, axis_name, options), [])


def send(
    x: Any, comm: Comm = None, peer: Peer | None = None, tag: int = 0, *, axis_name: Any = None, **options: Any
) -> None:
    """Sends x to `peer`: a rank, or a list that gives each rank its peer or None. A large one waits for its recv."""
    call = new_call(Kind.send, comm, axis_name, options, tag=tag)
    _run(call.but(destinations=_arguments.peers(peer, call.ranks)), x)


def _template(x: Any, anchor: Any) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        x = jnp.zeros(x.shape, x.dtype)
    if anchor is None or _is_key(x) or not jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        return x
    return x + anchor.astype(jnp.result_type(x))  # XLA never computes it


def recv(
    x: Any,
    comm: Comm = None,
    peer: Peer | None = None,
    tag: int = 0,
    *,
    wrt: Any = None,
    axis_name: Any = None,
    **options: Any,
) -> Any:
    """A message from `peer`, which is as for send, or zeros if that is None. Only the shapes and types of x matter.

    Derivatives cross a message if x or `wrt` depends on what is being differentiated, as the sender's x must too.
    """
    call = new_call(Kind.recv, comm, axis_name, options, tag=tag)
    floats = [jnp.asarray(leaf) for leaf in jax.tree.leaves(wrt) if not _is_key(leaf)]
    floats = vary([leaf.ravel()[:0] for leaf in floats if jnp.issubdtype(leaf.dtype, jnp.inexact)], call.ranks.axes)
    anchor = sum(leaf.real.astype(jnp.float32).sum() for leaf in floats) if floats else None
    like = jax.tree.map(lambda leaf: _template(leaf, anchor), x)
    return _run(call.but(sources=_arguments.peers(peer, call.ranks)), like)


def permute(
    x: Any, comm: Comm = None, perm: Iterable[tuple[int, int]] | None = None, *, axis_name: Any = None, **options: Any
) -> Any:
    """For each pair in `perm`, the first rank's x goes to the second. A rank that gets none gets zeros.

    No rank's send waits for its own receive, so a ring cannot deadlock.
    """
    call = new_call(Kind.permute, comm, axis_name, options, tag=_PERMUTE_TAG)
    if not isinstance(perm, Iterable):
        raise TypeError(f"perm must be a list of pairs of a source and a destination, not {type(perm).__name__}")
    destinations, sources = _arguments.routes(perm, call.ranks)
    return _run(call.but(destinations=destinations, sources=sources), x)


def pvary(x: Any, axis_name: Any) -> Any:
    """Makes x varying along the axes, as jax.lax.pcast does, but it is Covey that sums its gradient, in one group."""
    leaves, structure = jax.tree.flatten(x)
    return structure.unflatten(vary([jnp.asarray(leaf) for leaf in leaves], _arguments.axes_of(axis_name)))
