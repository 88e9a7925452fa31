"""Covey for PyTorch: the backend behind `init_process_group("covey")`, its communicators, and shared tensors."""

import _covey_torch
from covey.torch._experts import all_to_all_dynamic, combine, dispatch
from covey.torch._group import communicator
from covey.torch._lists import all_gather_list, fsdp_in_place, reduce_scatter_list
from covey.torch._memory import MemPool, empty, empty_cache, window, zeros
from covey.torch._models import zero_copy
from covey.torch._narrow import all_reduce, reduce_scatter
from covey.torch._norm import all_reduce_rms_norm
from covey.torch._reshard import reshard

__all__ = [
    "MemPool",
    "all_gather_list",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all_dynamic",
    "combine",
    "communicator",
    "dispatch",
    "empty",
    "empty_cache",
    "fsdp_in_place",
    "reduce_scatter",
    "reduce_scatter_list",
    "reshard",
    "window",
    "zero_copy",
    "zeros",
]

_covey_torch.register()  # for a process in which PyTorch's entry points are turned off
