"""One call of PyTorch's, as Covey's calls on flat and dense tensors, and the copies that must follow them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _types

Step = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]  # a method of Communicator, and its arguments

NATIVE_TYPES = frozenset(getattr(torch, entry.name) for entry in _types.TYPES)

_STRIDED = torch.strided
_NO_DISPATCH = torch._C._disabled_torch_dispatch_impl


class ForeignTensorError(TypeError):
    """Only PyTorch's dispatcher knows what to do with this tensor."""


def _plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
        raise ForeignTensorError(f"Covey takes plain tensors, not {type(tensor).__name__}")
    return tensor.detach().as_subclass(Tensor)


def _is_usable(tensor: Tensor) -> bool:
    """As it lies. One that is mapped from a file may start at any address."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or tensor.data_ptr() % tensor.itemsize)


class Job:
    __slots__ = ("buffers", "copies", "device", "results", "steps")

    def __init__(self) -> None:
        self.device: Any = None
        self.steps: list[Step] = []
        self.buffers: list[Tensor] = []  # all that the steps and the copies use
        self.copies: list[tuple[Tensor, Tensor]] = []  # each target, and the flat tensor that holds its value
        self.results: list[Tensor] = []

    def admit(self, tensor: Tensor) -> Tensor:
        """The tensor, outside autograd."""
        if type(tensor) is not Tensor:
            tensor = _plain(tensor)
        elif tensor.requires_grad:
            tensor = tensor.detach()
        if self.device is None:
            self.device = tensor.device
        elif self.device != tensor.device:
            raise ValueError(f"a call's tensors must be on one device, but are on {self.device} and {tensor.device}")
        if tensor.layout is not _STRIDED:
            raise ValueError(f"only all_reduce takes sparse tensors, and this one is {tensor.layout}; use to_dense()")
        return tensor

    def _flat(self, dense: Tensor) -> Tensor:
        if dense.dim() != 1:
            dense = dense.view(-1)
        if dense.dtype not in NATIVE_TYPES:
            dense = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)  # one element may have any stride
        self.buffers.append(dense)
        return dense

    def _empty_like(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)

    def read(self, tensor: Tensor) -> Tensor:
        tensor = self.admit(tensor)
        return self._flat(tensor if _is_usable(tensor) else self._empty_like(tensor).copy_(tensor))

    def write(self, tensor: Tensor, is_read: bool = False) -> Tensor:
        self.results.append(tensor)
        tensor = self.admit(tensor)
        if _is_usable(tensor):
            return self._flat(tensor)
        dense = self._empty_like(tensor)
        self._copy_back(tensor, dense)
        return self._flat(dense.copy_(tensor) if is_read else dense)

    def apart(self, source: Tensor, target: Tensor, in_place_at: int | None) -> Tensor:
        """A flat input, copied if it overlaps the flat output, unless it lies that many bytes into it."""
        offset = source.data_ptr() - target.data_ptr()
        if offset == in_place_at or not -source.nbytes < offset < target.nbytes:
            return source
        return self._flat(source.clone())

    def _copy_back(self, target: Tensor, source: Tensor) -> None:
        if not target.is_contiguous() and torch._debug_has_internal_overlap(target) == 1:
            raise ValueError("elements of this tensor share memory, as after expand(), so it cannot take a result")
        self.buffers.append(target)
        self.copies.append((target, source))

    def _admit_alike(self, tensors: Sequence[Tensor], like: Tensor) -> list[Tensor]:
        admitted = [self.admit(tensor) for tensor in tensors]
        for tensor in admitted:
            if tensor.dtype != like.dtype:
                raise TypeError(f"a call's tensors must have one type, but have {like.dtype} and {tensor.dtype}")
        return admitted

    def read_joined(self, tensors: Sequence[Tensor], like: Tensor) -> tuple[Tensor, list[int]]:
        """The tensors back to back, and the length of each."""
        pieces = [self.read(tensor) for tensor in self._admit_alike(tensors, like)]
        counts = [piece.numel() for piece in pieces]
        return self._flat(torch.cat(pieces, out=pieces[0].new_empty(sum(counts)))), counts  # autocast skips out=

    def write_joined(self, tensors: Sequence[Tensor], like: Tensor) -> tuple[Tensor, list[int]]:
        self.results += tensors
        tensors = self._admit_alike(tensors, like)
        counts = [tensor.numel() for tensor in tensors]
        whole = torch.empty(sum(counts), dtype=like.dtype, device=self.device)
        for tensor, piece in zip(tensors, whole.split_with_sizes(counts), strict=True):
            self._copy_back(tensor, piece)
        scale = 1 if like.dtype in NATIVE_TYPES else like.element_size()
        return self._flat(whole), [count * scale for count in counts]

    def absorb(self, other: "Job") -> None:
        if self.device not in (None, other.device):
            raise ValueError(f"coalesced calls must be on one device, but are on {self.device} and {other.device}")
        self.device = other.device
        self.steps += other.steps
        self.buffers += other.buffers
        self.copies += other.copies
        self.results += other.results

    def copy_out(self) -> None:
        with torch.inference_mode():  # in which alone tensors that were made in it may be written
            for target, source in self.copies:
                target.copy_(source if source.shape == target.shape else source.view(target.shape))
        self.copies = []


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []
