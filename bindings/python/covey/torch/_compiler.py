"""What torch.compile must know of the backend. None of it imports the compiler, which takes seconds."""

import types
from typing import Any, TypeVar

import torch.distributed as dist
from torch._C._dynamo import eval_frame

_T = TypeVar("_T")

_SKIP_ALL = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def untraced(target: _T) -> _T:
    """A function, or a class's, runs as it is, with all that it calls, even when compiled code calls it."""
    for function in vars(target).values() if isinstance(target, type) else [target]:
        if isinstance(function, types.FunctionType):
            eval_frame.set_code_exec_strategy(function.__code__, _SKIP_ALL)
            function.__dict__["_torchdynamo_disable"] = True
    return target


class LikeProcessGroup(type(dist.ProcessGroup)):  # type: ignore[misc]
    """Older releases know a process group only if its class equals theirs."""

    def __eq__(cls, other: Any) -> bool:
        return other is cls or other is dist.ProcessGroup

    __hash__ = type.__hash__
