"""Two places in which DDP's C++ side expects a backend written in C++."""

import functools
import weakref
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from covey.torch._group import Group

_held: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def _hold_the_work_of_join(original: Any) -> None:
    """The reducer keeps only the C++ half of a work. Once the Python half is gone, waiting for it never ends."""

    def set_forward_pass_work_handle(reducer: Any, work: Any, use_static_world_size: bool) -> None:
        original(reducer, work, use_static_world_size)
        _held[reducer] = work

    dist.Reducer._set_forward_pass_work_handle = set_forward_pass_work_handle


def _compress_in_python(original: Any) -> None:
    """The built-in hook that compresses cannot read a Python future's value."""

    @functools.wraps(original)
    def register_builtin_comm_hook(model: Any, comm_hook_type: Any) -> None:
        if isinstance(model.process_group, Group) and comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            model.register_comm_hook(model.process_group, fp16_compress_hook)
        else:
            original(model, comm_hook_type)

    DistributedDataParallel._register_builtin_comm_hook = register_builtin_comm_hook


@functools.cache
def admit_covey() -> None:
    _hold_the_work_of_join(dist.Reducer._set_forward_pass_work_handle)
    _compress_in_python(DistributedDataParallel._register_builtin_comm_hook)
