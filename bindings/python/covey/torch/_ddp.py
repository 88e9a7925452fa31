"""Keeps alive the work that DDP hands to its C++ reducer under `join`.

The reducer holds only the C++ half of a work. Once the Python half is gone, waiting for it never ends.
"""

import functools
import weakref
from typing import Any

import torch.distributed as dist

_held: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@functools.cache
def hold_work() -> None:
    original = dist.Reducer._set_forward_pass_work_handle

    def set_forward_pass_work_handle(reducer: Any, work: Any, use_static_world_size: bool) -> None:
        original(reducer, work, use_static_world_size)
        _held[reducer] = work

    dist.Reducer._set_forward_pass_work_handle = set_forward_pass_work_handle
