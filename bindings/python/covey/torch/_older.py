"""Older releases of PyTorch keep two functions for backends that they know by name. These add Covey's groups."""

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from covey.torch._group import Group


def _chosen(group: Any) -> Any:
    return dist.group.WORLD if group is None else group


def _admit_to_monitored_barrier(original: Any) -> None:
    @functools.wraps(original)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        if isinstance(_chosen(group), Group):
            timeout = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
            _chosen(group).monitored_barrier(timeout, wait_all_ranks)
        else:
            original(group, timeout, wait_all_ranks)

    dist.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier


def _admit_to_set_timeout(original: Any) -> None:
    @functools.wraps(original)
    def set_timeout(timeout: timedelta, group: Any = None) -> None:
        if isinstance(_chosen(group), Group):
            _chosen(group).set_timeout(timeout)
        else:
            original(timeout, group)

    distributed_c10d._set_pg_timeout = set_timeout


@functools.cache
def admit_covey() -> None:
    if "_device_types" not in dist.monitored_barrier.__code__.co_names:
        _admit_to_monitored_barrier(dist.monitored_barrier)
    if not hasattr(dist, "set_timeout"):
        _admit_to_set_timeout(distributed_c10d._set_pg_timeout)
