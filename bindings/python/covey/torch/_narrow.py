"""All-reduce and reduce-scatter with narrow transport, as custom ops. Their gradients are the exact sum's."""

from typing import Any

import torch
from torch import Tensor

from covey._communicator import Communicator
from covey.torch._custom import call, name_of, size_of


def _new_piece(x: Tensor, name: str) -> Tensor:
    size = size_of(name)
    if x.dim() == 0 or x.shape[0] % size != 0:
        raise ValueError(f"x has the shape {tuple(x.shape)}, but its rows must divide among {size} ranks")
    return x.new_empty((x.shape[0] // size, *x.shape[1:]))


@torch.library.custom_op("covey::all_reduce_narrow", mutates_args=())  # type: ignore[untyped-decorator]
def _all_reduce(x: Tensor, wire: str, op: str, name: str) -> Tensor:
    x, out = x.detach().contiguous(), x.new_empty(x.shape)
    call(name, [x, out], Communicator.all_reduce, x, op, out=out, wire=wire)
    return out


@torch.library.custom_op("covey::reduce_scatter_narrow", mutates_args=())  # type: ignore[untyped-decorator]
def _reduce_scatter(x: Tensor, wire: str, op: str, name: str) -> Tensor:
    x, out = x.detach().contiguous(), _new_piece(x, name)
    call(name, [x, out], Communicator.reduce_scatter, x, op, out=out, wire=wire)
    return out


def _keep_terms(ctx: Any, inputs: tuple[Tensor, str, str, str], output: Tensor) -> None:
    _, ctx.wire, ctx.op, ctx.group_name = inputs


def _all_reduce_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    return _all_reduce(gradient, ctx.wire, ctx.op, ctx.group_name), None, None, None


def _reduce_scatter_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    size, functional = size_of(ctx.group_name), torch.ops._c10d_functional
    piece = (gradient / size if ctx.op == "avg" else gradient).contiguous()
    return functional.wait_tensor(functional.all_gather_into_tensor(piece, size, ctx.group_name)), None, None, None


_all_reduce.register_fake(lambda x, wire, op, name: x.new_empty(x.shape))
_reduce_scatter.register_fake(lambda x, wire, op, name: _new_piece(x, name))
_all_reduce.register_autograd(_all_reduce_backward, setup_context=_keep_terms)
_reduce_scatter.register_autograd(_reduce_scatter_backward, setup_context=_keep_terms)


def _awaited(result: Tensor) -> Tensor:
    """The compiler drops an op whose result a rank does not use, but the peers wait for it. It never drops a wait."""
    if torch.compiler.is_compiling():
        torch.ops._c10d_functional.wait_tensor(result.detach())
    return result


def all_reduce(x: Tensor, wire: str, op: str = "sum", group: Any = None) -> Tensor:
    """The "sum" or "avg" of all ranks' x, in a new tensor. It travels as "bfloat16", "float8" or "int8".

    So does its gradient.
    """
    return _awaited(_all_reduce(x, wire, op, name_of(group)))


def reduce_scatter(x: Tensor, wire: str, op: str = "sum", group: Any = None) -> Tensor:
    """As all_reduce, but gives this rank only its share of the rows. Its gradient is gathered in x's own type."""
    return _awaited(_reduce_scatter(x, wire, op, name_of(group)))
