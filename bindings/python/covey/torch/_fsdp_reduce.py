"""FSDP2's reduce-scatter, straight from the gradients.

FSDP2's own function still runs, with all that it does afterwards: HSDP, hooks, scaling and accumulation. In place of
the buffer that it would fill it gets a tensor without elements, which holds the gradients. It keeps that until their
stream has waited for the reduce-scatter, which is just how long they must live.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from covey.torch import _lists
from covey.torch._calls import OPS

_SERVED = (torch.float32, torch.bfloat16)  # FSDP2 scales a buffer of any other type before it is reduced


def _usable(gradient: Tensor, dtype: Any) -> Tensor:
    """A gradient's type and layout may differ between ranks, so they must not decide which call is made."""
    if type(gradient) is Tensor and gradient.is_contiguous() and _lists.converts(gradient.dtype, dtype):
        return gradient.detach() if gradient.requires_grad else gradient
    return torch.empty(gradient.shape, dtype=dtype, device=gradient.device).copy_(gradient)


def hold(gradients: list[Tensor], buffer: Any) -> bool:
    """In place of the copy into the buffer. False if the buffer is a real one."""
    if not hasattr(buffer, "_covey_gradients"):
        return False
    buffer._covey_gradients = [_usable(gradient, buffer.dtype) for gradient in gradients]
    return True


class Reducer:
    """Stands for FSDP2's ReduceScatter, for one call. It is asked for the input first, and then for the output."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._was_asked = False

    def allocate(self, size: Sequence[int], *, dtype: Any, device: Any) -> Any:
        is_input, self._was_asked = not self._was_asked, True
        if not is_input or dtype not in _SERVED:
            return self._stock.allocate(size, dtype=dtype, device=device)
        holder: Any = torch.empty(0, dtype=dtype, device=device)
        holder._covey_gradients = None
        return holder

    def __call__(self, output_tensor: Tensor, input_tensor: Any, group: Any, op: Any, async_op: bool = False) -> Any:
        if not hasattr(input_tensor, "_covey_gradients"):
            return self._stock(output_tensor, input_tensor, group, op, async_op)
        gradients = input_tensor._covey_gradients
        if gradients is None or async_op or (not input_tensor.is_inference() and input_tensor._version):
            raise RuntimeError(
                f"the FSDP2 of PyTorch {torch.__version__} reduces in a way that fsdp_in_place does not know"
            )
        size, op = group.size(), op if isinstance(op, dist.ReduceOp) else dist.ReduceOp(op)
        counts = [-(-each.shape[0] // size) * each.shape[1:].numel() for each in gradients]
        name = OPS.get(hash(op), "premul_sum")
        scalar = float(op.__getstate__()[1]) if name == "premul_sum" else None
        _lists.reduce(group, output_tensor.split_with_sizes(counts), gradients, name, scalar)
        return None
