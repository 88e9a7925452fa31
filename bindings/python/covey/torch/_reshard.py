"""Resharding of tensors and DTensors. In a compiled graph a sharding is a constant string."""

import functools
import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch._library.effects import EffectType

from covey._communicator import Communicator
from covey._sharding import Sharding
from covey.torch._custom import call, name_of, rank_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _constant(function: _Function) -> _Function:
    """As torch.compiler.assume_constant_result, which would import the compiler."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Sharding:
    ranks, lengths, dimensions, counts = json.loads(text)
    for length in reversed(lengths):
        ranks = [ranks[start : start + length] for start in range(0, len(ranks), length)]
    return Sharding(ranks[0], dimensions, counts)


@_constant
def _spell(*fields: Any) -> str:
    return json.dumps(fields)


def _fixed(numbers: Any) -> Any:
    """The compiler makes a symbol of an integer that has changed between calls, unless it is used as an index."""
    if isinstance(numbers, tuple):
        return tuple(_fixed(each) for each in numbers)
    return None if numbers is None else operator.index(numbers)


def _text_of(sharding: Sharding) -> str:
    return _spell(*_fixed((sharding.ranks, sharding.lengths, sharding.dimensions, sharding.counts)))


@_constant
def _text_of_placements(mesh: Any, placements: Sequence[Any], shape: Sequence[int], name: str) -> str:
    members = dist.get_process_group_ranks(_resolve_process_group(name))
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return _text_of(Sharding.of_placements(mesh, placements, shape, {rank: at for at, rank in enumerate(members)}))


@_constant
def _extents_of(text: str, shape: Sequence[int], name: str) -> tuple[int, ...] | None:
    part = _parse(text).locate(shape, rank_of(name))
    return None if part is None else tuple(each.stop - each.start for each in part)


def _new_part(x: Tensor, shape: Sequence[int], source: str, target: str, name: str) -> Tensor:
    extents = _extents_of(target, shape, name)
    return x.new_empty((0,) if extents is None else extents)


def _fill(out: Tensor, x: Tensor, shape: Sequence[int], source: str, target: str, name: str) -> Tensor:
    x = x.detach().contiguous()
    call(name, [x, out], Communicator.reshard, x, _parse(source), _parse(target), shape=shape, out=out.detach())
    return out


@torch.library.custom_op("covey::reshard", mutates_args=())  # type: ignore[untyped-decorator]
def _reshard(x: Tensor, shape: Sequence[int], source: str, target: str, name: str) -> Tensor:
    return _fill(_new_part(x, shape, source, target, name), x, shape, source, target, name)


_reshard.register_fake(_new_part)
# A rank that only sends never uses the result, and its graph must keep the call and its place all the same.
_reshard.register_effect(EffectType.ORDERED)


def _is_distributed(x: Any) -> bool:
    return hasattr(x, "device_mesh")


def _describe(layout: Any, what: str, shape: tuple[int, ...], name: str) -> str:
    if isinstance(layout, Sharding):
        return _text_of(layout)
    if _is_distributed(layout):
        return _text_of_placements(layout.device_mesh, layout.placements, shape, name)
    if isinstance(layout, tuple) and len(layout) == 2:
        return _text_of_placements(layout[0], tuple(layout[1]), shape, name)
    raise TypeError(f"{what} must be a covey.Sharding or (DeviceMesh, placements), unless a DTensor gives it")


def _check_place(place: Tensor, x: Tensor, extents: tuple[int, ...] | None) -> None:
    """For an `out` that the result is copied to, and which the communicator therefore never sees."""
    if place.dtype != x.dtype or place.device != x.device:
        raise TypeError(f"out is {place.dtype} on {place.device}, but x is {x.dtype} on {x.device}")
    if extents is not None and list(place.shape) not in (list(extents), [math.prod(extents)]):
        raise ValueError(
            f"out has the shape {tuple(place.shape)}, but this rank's part has {extents}; pass that shape, or a flat "
            "tensor of its size"
        )


def _as_distributed(part: Tensor, mesh: Any, placements: Sequence[Any], shape: tuple[int, ...]) -> Any:
    from torch.distributed.tensor import DTensor

    strides = [1] * len(shape)
    for dimension in reversed(range(len(shape) - 1)):
        strides[dimension] = strides[dimension + 1] * max(shape[dimension + 1], 1)
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def reshard(
    x: Any,
    target: Any = None,
    *,
    source: Any = None,
    shape: Sequence[int] | None = None,
    out: Any = None,
    group: Any = None,
) -> Any:
    """Moves a tensor from one layout to another. Every rank of the group calls it. Autograd does not see it.

    A layout is a covey.Sharding of the group's ranks, or (DeviceMesh, placements). A DTensor as `x` gives `source` and
    `shape`, and one as `out` gives `target` and `shape`. Outside `source`, x may be None if there is an `out`.

    It returns `out`, or a DTensor if `target` has a DeviceMesh, or else this rank's part, which is None outside it.
    """
    name = name_of(group)
    if x is None and out is None:
        raise TypeError("reshard needs a dtype and a device on every rank: pass out=, or an empty tensor as x")
    for each in (x, out):
        if _is_distributed(each):
            if shape is not None and tuple(shape) != tuple(each.shape):
                raise ValueError(f"a DTensor has the shape {tuple(each.shape)}, but the other shape is {tuple(shape)}")
            shape = each.shape
    if shape is None:
        raise TypeError("reshard needs the whole tensor's shape=, unless a DTensor gives it")
    if (_is_distributed(x) and source is not None) or (_is_distributed(out) and target is not None):
        raise TypeError("a DTensor has its own layout; pass its to_local() to give it another")
    whole = _fixed(tuple(shape))
    held = _describe(x if _is_distributed(x) else source, "source", whole, name)
    wanted = _describe(out if _is_distributed(out) else target, "target", whole, name)
    extents = _extents_of(wanted, whole, name)

    with torch.no_grad():
        place = out.to_local() if _is_distributed(out) else out
        local = place.new_empty(0) if x is None else x.to_local() if _is_distributed(x) else x
        if place is not None and place.is_contiguous() and not torch.compiler.is_compiling():
            _fill(place, local, whole, held, wanted, name)
            torch.autograd.graph.increment_version(place)
            return out
        if place is not None:
            _check_place(place, local, extents)
        part = _reshard(local.detach(), whole, held, wanted, name)
        if place is not None:
            if extents is not None:
                place.copy_(part.view(place.shape))
            return out
        if isinstance(target, tuple):
            return _as_distributed(part, target[0], target[1], whole)
        return None if extents is None else part
