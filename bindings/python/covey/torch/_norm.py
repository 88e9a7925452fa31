"""All-reduce, residual and RMSNorm, as custom ops. There are two, since an op declares which arguments it writes."""

from typing import Any

import torch
from torch import Tensor

from covey._communicator import Communicator
from covey.torch._custom import call, name_of


def _run(x: Tensor, residual: Tensor, weight: Tensor, group: str, **keywords: Any) -> None:
    x, residual, weight = (each.detach() if each.requires_grad else each for each in (x, residual, weight))
    call(group, [x], Communicator.all_reduce_rms_norm, x, residual, weight, **keywords)


@torch.library.custom_op("covey::all_reduce_rms_norm_", mutates_args=("x", "residual"))  # type: ignore[untyped-decorator]
def _in_place(x: Tensor, residual: Tensor, weight: Tensor, eps: float, group: str) -> None:
    _run(x, residual, weight, group, eps=eps)


@torch.library.custom_op("covey::all_reduce_rms_norm_into", mutates_args=("residual", "out", "token_scales"))  # type: ignore[untyped-decorator]
def _into(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    out: Tensor,
    scale: Tensor | None,
    token_scales: Tensor | None,
    eps: float,
    group: str,
) -> None:
    out, scale, token_scales = (each if each is None else each.detach() for each in (out, scale, token_scales))
    _run(x, residual, weight, group, eps=eps, out=out, scale=scale, token_scales=token_scales)


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    out: Tensor | None = None,
    scale: Tensor | None = None,
    token_scales: Tensor | None = None,
    group: Any = None,
) -> Tensor:
    """As the communicator's method: adds the group's sum of x into `residual`, and leaves its norm in x, or `out`.

    It has no gradient.
    """
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, residual, weight, out)):
        raise ValueError("all_reduce_rms_norm has no gradient; call it under torch.no_grad() or torch.inference_mode()")
    if out is not None and out is not x:
        _into(x, residual, weight, out, scale, token_scales, eps, name_of(group))
        return out
    if scale is not None or token_scales is not None:
        raise ValueError("scale= and token_scales= need a float8 tensor as out=")
    _in_place(x, residual, weight, eps, name_of(group))
    return x
