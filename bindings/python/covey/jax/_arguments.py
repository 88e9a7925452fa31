"""Checks a call's arguments while it is traced, before anything is sent."""

import datetime
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from covey import _core, _types
from covey._errors import StateError
from covey.jax import _private, _registry
from covey.jax._call import ALONG_ROWS, JOINING, NOBODY, Call, Kind, Ranks
from covey.jax._native import library

OPS = {"sum": 0, "product": 1, "min": 2, "max": 3, "avg": 4, "and": 6, "or": 7, "xor": 8}  # as covey_op
_INT32, _INT64 = 2**31, 2**63


def integer(value: Any, what: str, low: int, high: int) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{what} must be known when the program is traced; make it a static argument")
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    if not low <= operator.index(value) <= high:
        raise ValueError(f"{what} is {value}, but must be from {low} to {high}")
    return operator.index(value)


def axes_of(axis_name: Any) -> tuple[Any, ...]:
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    mesh = jax.sharding.get_abstract_mesh()
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis_name is {axis_name!r}, but must name one or more axes, each once")
    for axis in axes:
        if axis not in mesh.manual_axes:
            raise ValueError(
                f"axis_name {axis!r} is no axis of an enclosing jax.shard_map, "
                + (f"which has {', '.join(map(repr, mesh.manual_axes))}" if mesh.manual_axes else "and there is none")
            )
    if automatic := [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]:
        raise ValueError(
            f"XLA cannot divide a call among the devices of {', '.join(map(repr, automatic))}; "
            "make every axis of the mesh manual, by leaving out shard_map's axis_names"
        )
    return axes


def _ranks(comm: Any, axis_name: Any) -> Ranks:
    if (comm is None) == (axis_name is None):
        raise TypeError("pass either a communicator or axis_name=, " + ("not both" if comm else "but neither came"))
    if comm is None:
        axes = axes_of(axis_name)
        return Ranks(jax.lax.axis_size(axes), axes=axes)
    if not isinstance(comm, _core.Communicator):
        raise TypeError(f"comm must be a covey.Communicator, not {type(comm).__name__}; for an axis, pass axis_name=")
    return Ranks(comm.size, _registry.key_of(comm), comm.rank)


def seconds(timeout: Any) -> float:
    value = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if not isinstance(value, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if math.isnan(value) or value <= 0:
        raise ValueError(f"timeout is {timeout}, but must be positive; math.inf means never")
    return float(value)


def new_call(
    kind: Kind,
    comm: Any,
    axis_name: Any,
    options: dict[str, Any],
    *,
    op: Any = "sum",
    root: Any = 0,
    tag: Any = 0,
    to: str = "varying",
) -> Call:
    for name in options.keys() - {"timeout", "max_blocks"}:
        raise TypeError(f"{kind.name} has no option {name!r} in JAX; its options are timeout and max_blocks")
    if isinstance(op, _core.Communicator):
        raise TypeError("the communicator comes right after x, or as comm=")
    if library.covey_group_depth():
        raise StateError(f"JAX's {kind.name} cannot be in a Covey group; pass a pytree, whose leaves form one")
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op is {op!r}, but in JAX must be one of {', '.join(map(repr, OPS))}")
    if to not in ("varying", "invariant"):
        raise ValueError(f"to is {to!r}, but must be 'varying' or 'invariant'")
    ranks = _ranks(comm, axis_name)
    timeout, blocks = options.get("timeout"), options.get("max_blocks")
    return Call(
        kind,
        ranks,
        op,
        integer(root, "root", 0, ranks.size - 1),
        integer(tag, "tag", -_INT64, _INT64 - 1),
        invariant=to == "invariant" and bool(ranks.axes) and _private.tracks_varying(),
        timeout=None if timeout is None else seconds(timeout),
        max_blocks=None if blocks is None else integer(blocks, "max_blocks", 1, _INT32 - 1),
    )


def counts(values: Any, what: str, ranks: Ranks) -> tuple[int, ...]:
    if values is None:
        return ()
    if ranks.axes:
        raise ValueError(f"{what} needs a communicator, since under shard_map all devices have the same shapes")
    if not hasattr(values, "__len__") or len(values) != ranks.size:
        raise ValueError(f"{what} must hold one count for each of the {ranks.size} ranks")
    return tuple(integer(value, f"each of {what}", 0, _INT64 - 1) for value in values)


def peers(peer: Any, ranks: Ranks) -> tuple[int, ...]:
    if not isinstance(peer, Sequence) and not getattr(peer, "ndim", 0):
        return (integer(peer, "peer", 0, ranks.size - 1),)
    if len(peer) != ranks.size:
        raise ValueError(f"peer must be a rank, or hold a rank or None for each of the {ranks.size} ranks")
    return tuple(NOBODY if each is None else integer(each, "each peer", 0, ranks.size - 1) for each in peer)


def routes(pairs: Any, ranks: Ranks) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Each rank's destination, and each rank's source."""
    destinations, sources = [NOBODY] * ranks.size, [NOBODY] * ranks.size
    for pair in pairs:
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"perm must hold pairs of a source and a destination, not {pair!r}")
        source, destination = (integer(each, "each rank in perm", 0, ranks.size - 1) for each in pair)
        if destinations[source] != NOBODY or sources[destination] != NOBODY:
            raise ValueError(f"perm repeats a source or a destination at ({source}, {destination})")
        destinations[source], sources[destination] = destination, source
    return tuple(destinations), tuple(sources)


def _check_rows(call: Call, shape: tuple[int, ...]) -> None:
    name, size = call.kind.name, call.ranks.size
    if not shape:
        raise ValueError(f"{name} splits axis 0, which a scalar lacks")
    if call.counts:
        expected = call.counts[call.ranks.index()] if call.kind in JOINING else sum(call.counts)
        if shape[0] != expected:
            raise ValueError(f"{name} was given {shape[0]} rows, but its counts call for {expected}")
    elif call.kind not in JOINING and shape[0] % size:
        raise ValueError(f"{name} was given {shape[0]} rows, which {size} ranks cannot share evenly; pad them")


def checked(call: Call, x: Any) -> Any:
    """A leaf as an array that the call can take."""
    x = jnp.asarray(x)
    element = _types.from_dtype(x.dtype)
    if call.op != "sum" and not library.covey_op_supports(OPS[call.op], element):
        raise ValueError(f'op="{call.op}" does not apply to {x.dtype}')
    if call.kind in JOINING and not x.ndim:
        x = x[None]
    if call.kind in ALONG_ROWS:
        _check_rows(call, x.shape)
    return x
