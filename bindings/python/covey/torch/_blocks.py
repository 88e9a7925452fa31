"""How many thread blocks a group's calls take under MPS.

A block that waits for a rank keeps half of a multiprocessor, and a matrix product often needs whole ones. So the calls
that wait for a rank that is still computing must leave multiprocessors empty, or it never comes. On an H200, a backward
pass went on beside 64 waiting blocks and stopped beside 96, so they are kept to less than half of the multiprocessors.
"""

import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from covey import _driver, _settings

_BESIDE_COMPUTE = 16  # which leaves most of the GPU to the computation


class Budget(NamedTuple):
    """The options of a call that has the GPU to itself, and of one that overlaps computation."""

    alone: dict[str, Any]
    overlapping: dict[str, Any]


def most_waiting(multiprocessors: int) -> int:
    """The blocks that may wait on a GPU while a rank computes there."""
    return (multiprocessors - 1) // 2


def divide(multiprocessors: int, gpus: int, in_job: int, in_group: int) -> Budget:
    """The last two count the ranks on this host. A rank of a mesh may wait in two subgroups at once."""
    sharers = -(-in_job // gpus)
    is_subgroup = sharers > 1 and in_group < in_job
    waiting_calls = max(1, sharers - 1) * (2 if is_subgroup else 1)
    share = max(1, most_waiting(multiprocessors) // waiting_calls)
    return Budget({"max_blocks": share} if is_subgroup else {}, {"max_blocks": min(share, _BESIDE_COMPUTE)})


def _ranks_of_job_here() -> int:
    """Or 0, if nothing tells."""
    channels = getattr(dist.group.WORLD, "channels", None)
    if channels and not channels[0].comm.closed:
        return int(channels[0].comm.local_size)
    stated = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(stated) if stated.isdecimal() else 0


def is_set_by_user() -> bool:
    return _settings.get_setting("max_blocks").value != "0"


def budget_for(index: int, in_group: int) -> Budget | None:
    """For that GPU, and a group with that many ranks on this host."""
    if not _driver.is_under_mps(index):
        return None
    multiprocessors = torch.cuda.get_device_properties(index).multi_processor_count
    return divide(multiprocessors, torch.cuda.device_count(), max(_ranks_of_job_here(), in_group), in_group)
