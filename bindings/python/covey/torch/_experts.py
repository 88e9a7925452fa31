"""Expert dispatch and combine, and the all-to-all with counts in a tensor, as custom ops with gradients.

Each gradient is made of these same ops, so the compiler sees all of its arithmetic, and nothing waits for the host.
"""

from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from covey._communicator import Communicator
from covey._experts import Dispatched, Routing
from covey.torch._custom import call, name_of, size_of


def _plain(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().contiguous()


def _new_rows(like: Tensor, rows: int, zeroed: bool) -> Tensor:
    shape = (rows, *like.shape[1:])
    return like.new_zeros(shape) if zeroed else like.new_empty(shape)


@torch.library.custom_op("covey::use", mutates_args=())  # type: ignore[untyped-decorator]
def _use(result: Tensor) -> None:
    """Uses a result, as far as the compiler can tell."""


_use.register_fake(lambda result: None)
_use.register_effect(EffectType.ORDERED)


def _kept(result: Tensor, rows: int) -> Tensor:
    """Inductor drops an op of whose result no rows are used, but the peers wait for it. The ops have no effect of their
    own, since torch 2.11 cannot compile one inside a checkpoint."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow, until an op has been called

    if statically_known_true(rows == 0):
        _use(result.detach())
    return result


@torch.library.custom_op("covey::all_to_all_dynamic", mutates_args=())  # type: ignore[untyped-decorator]
def _all_to_all(
    x: Tensor, send_counts: Tensor, capacity: int, max_rows: int, zeroed: bool, group: str
) -> tuple[Tensor, Tensor]:
    if len(x) > max_rows:
        raise ValueError(f"x has {len(x)} rows, but max_rows is {max_rows}; pass the most that any rank has")
    x, out = _plain(x), _new_rows(x, capacity, zeroed)
    result: tuple[Tensor, Tensor] = call(
        group, [x, out], Communicator.all_to_all_dynamic, x, _plain(send_counts), out=out
    )
    return result


@_all_to_all.register_fake  # type: ignore[untyped-decorator]
def _(x: Tensor, send_counts: Tensor, capacity: int, max_rows: int, zeroed: bool, group: str) -> tuple[Tensor, Tensor]:
    return _new_rows(x, capacity, False), x.new_empty(size_of(group), dtype=torch.int64)


def _keep_counts(ctx: Any, inputs: Any, output: Any) -> None:
    x, _, ctx.capacity, ctx.max_rows, _, ctx.group = inputs
    ctx.rows = x.shape[0]
    ctx.save_for_backward(output[1])


def _all_to_all_gradient(ctx: Any, gradient: Tensor, _: Any) -> Any:
    returned, _ = _all_to_all(gradient, *ctx.saved_tensors, ctx.max_rows, ctx.capacity, True, ctx.group)
    return _kept(returned, ctx.rows)[: ctx.rows], None, None, None, None, None


_all_to_all.register_autograd(_all_to_all_gradient, setup_context=_keep_counts)


def all_to_all_dynamic(
    x: Tensor,
    send_counts: Tensor,
    capacity: int,
    *,
    max_rows: int | None = None,
    zeroed: bool = True,
    group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Sends each rank `send_counts[rank]` rows of x, and returns `capacity` rows and how many came from each rank.

    The counts are int64 tensors on x's device. The rows past the last received are zeroes, or without `zeroed`
    undefined. If the ranks' x differ in length, the gradient needs the greatest as `max_rows`.
    """
    rows = x.shape[0] if max_rows is None else max_rows
    result: tuple[Tensor, Tensor] = _all_to_all(x, send_counts, capacity, rows, zeroed, name_of(group))
    return result


@torch.library.custom_op("covey::dispatch", mutates_args=())  # type: ignore[untyped-decorator]
def _dispatch(
    x: Tensor,
    scales: Tensor | None,
    experts: Tensor,
    expert_count: int,
    capacity: int,
    max_tokens: int,
    zeroed: bool,
    group: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, out = _plain(x), _new_rows(x, capacity, zeroed)
    out_scales = None if scales is None else _new_rows(scales, capacity, zeroed)
    rest = {"max_tokens": max_tokens, "scales": _plain(scales), "out": out, "out_scales": out_scales}
    sent = call(group, [x, out], Communicator.dispatch, x, _plain(experts), expert_count, **rest)
    return out, x.new_empty(0, dtype=torch.float32) if scales is None else sent.scales, sent.counts, sent.routing.rows


@_dispatch.register_fake  # type: ignore[untyped-decorator]
def _(
    x: Tensor,
    scales: Tensor | None,
    experts: Tensor,
    expert_count: int,
    capacity: int,
    max_tokens: int,
    zeroed: bool,
    group: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    size = size_of(group)
    return (
        _new_rows(x, capacity, False),
        x.new_empty(0, dtype=torch.float32) if scales is None else _new_rows(scales, capacity, False),
        x.new_empty(expert_count // size, dtype=torch.int32),
        x.new_empty((size, max_tokens, experts.shape[-1]), dtype=torch.int32),
    )


@torch.library.custom_op("covey::combine", mutates_args=())  # type: ignore[untyped-decorator]
def _combine(
    x: Tensor,
    scales: Tensor | None,
    weights: Tensor | None,
    experts: Tensor,
    rows: Tensor,
    expert_count: int,
    dtype: torch.dtype,
    group: str,
) -> Tensor:
    x, routing = _plain(x), Routing(_plain(experts), _plain(rows), expert_count)
    out: Tensor = call(
        group, [x], Communicator.combine, x, routing, _plain(weights), scales=_plain(scales), dtype=dtype
    )
    return out


@_combine.register_fake  # type: ignore[untyped-decorator]
def _(
    x: Tensor,
    scales: Tensor | None,
    weights: Tensor | None,
    experts: Tensor,
    rows: Tensor,
    expert_count: int,
    dtype: torch.dtype,
    group: str,
) -> Tensor:
    return x.new_empty((experts.shape[0], x.shape[-1]), dtype=dtype)


def _combined(x: Tensor, *rest: Any) -> Tensor:
    result = _combine(x, *rest)
    return _kept(result, result.shape[0])


def _keep_routing(ctx: Any, inputs: Any, output: Any) -> None:
    _, scales, experts, ctx.expert_count, _, _, _, ctx.group = inputs
    ctx.save_for_backward(experts, output[3])
    if scales is None or not scales.requires_grad:
        ctx.mark_non_differentiable(output[1])


def _add_up_copies(ctx: Any, gradient: Tensor) -> Tensor:
    experts, rows = ctx.saved_tensors
    dtype = torch.float32 if gradient.dtype.itemsize == 1 else gradient.dtype
    flat = gradient.reshape(gradient.shape[0], gradient.shape[1:].numel())
    total = _combined(flat, None, None, experts, rows, ctx.expert_count, dtype, ctx.group)
    return total.reshape(experts.shape[0], *gradient.shape[1:]).to(gradient.dtype)


def _dispatch_gradient(ctx: Any, of_tokens: Tensor, of_scales: Tensor, *_: Any) -> Any:
    return (
        _add_up_copies(ctx, of_tokens) if ctx.needs_input_grad[0] else None,
        _add_up_copies(ctx, of_scales) if ctx.needs_input_grad[1] else None,
        *[None] * 6,
    )


_dispatch.register_autograd(_dispatch_gradient, setup_context=_keep_routing)


def _keep_factors(ctx: Any, inputs: Any, output: Any) -> None:
    x, scales, weights, experts, rows, ctx.expert_count, _, ctx.group = inputs
    ctx.capacity, ctx.dtype = x.shape[0], x.dtype
    needs_x = any(each is not None and each.requires_grad for each in (scales, weights))
    ctx.save_for_backward(x if needs_x else None, scales, weights, experts, rows)


def _slots_of_rows(rows: Tensor, capacity: int) -> Tensor:
    """[capacity, top_k]: whether a row is its token's choice of that slot. An unused row is none."""
    places = torch.where(rows >= 0, rows, capacity).flatten(0, 1).long()
    chosen = rows.new_zeros((capacity + 1, rows.shape[2]), dtype=torch.bool)
    return chosen.scatter(0, places, True)[:capacity]


def _in_blocks(values: Tensor, scales: Tensor) -> Tensor:
    return values.unflatten(1, (scales.shape[1:].numel(), -1))


def _scaled(values: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return values
    blocks = _in_blocks(values, scales)
    return (blocks * scales.reshape(*blocks.shape[:2], 1)).flatten(1)


def _combine_gradient(ctx: Any, gradient: Tensor) -> Any:
    """A token's weights travel with its gradient as scales, and theirs return as rows with one element each."""
    x, scales, weights, experts, rows = ctx.saved_tensors
    arrived, all_weights, _, _ = _dispatch(
        gradient, weights, experts, ctx.expert_count, ctx.capacity, rows.shape[1], False, ctx.group
    )
    slots = _slots_of_rows(rows, ctx.capacity)
    is_used = slots.any(1, keepdim=True)
    weighted = arrived if weights is None else arrived * torch.where(slots, all_weights, 0).sum(1, keepdim=True)
    of_x = of_scales = of_weights = None
    if ctx.needs_input_grad[0]:
        of_x = torch.where(is_used, _scaled(weighted, scales), 0).to(ctx.dtype)
    if ctx.needs_input_grad[1]:
        of_scales = torch.where(is_used, _in_blocks(weighted * x.float(), scales).sum(2), 0).reshape(scales.shape)
    if ctx.needs_input_grad[2]:
        products = torch.where(slots, (arrived * _scaled(x.float(), scales)).sum(1, keepdim=True), 0)
        of_weights = _combined(products, None, None, experts, rows, ctx.expert_count, torch.float32, ctx.group)
    return of_x, of_scales, of_weights, *[None] * 5


_combine.register_autograd(_combine_gradient, setup_context=_keep_factors)


def dispatch(
    x: Tensor,
    experts: Tensor,
    expert_count: int,
    *,
    capacity: int,
    max_tokens: int | None = None,
    scales: Tensor | None = None,
    zeroed: bool = True,
    group: Any = None,
) -> Dispatched:
    """As Communicator.dispatch, with gradients for x and `scales`.

    The rows past the last expert's are zeroes, or without `zeroed`, which saves a pass over them all, undefined.
    """
    most = x.shape[0] if max_tokens is None else max_tokens
    tokens, arrived, counts, rows = _dispatch(x, scales, experts, expert_count, capacity, most, zeroed, name_of(group))
    return Dispatched(tokens, counts, Routing(experts, rows, expert_count), None if scales is None else arrived)


def combine(
    x: Tensor,
    routing: Routing,
    weights: Tensor | None = None,
    *,
    scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
    group: Any = None,
) -> Tensor:
    """As Communicator.combine, with gradients for x, `weights` and `scales`. The weights may be of any float type."""
    factors = None if weights is None else weights.float()
    experts, rows, expert_count = routing
    return _combined(x, scales, factors, experts, rows, expert_count, dtype or x.dtype, name_of(group))
