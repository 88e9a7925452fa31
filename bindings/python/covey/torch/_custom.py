"""What the custom ops of the calls for models share. An op takes its group by name, which a graph can hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group

from covey.torch._group import served
from covey.torch._job import ForeignTensorError


def name_of(group: Any) -> str:
    """For a group, or None for the default one. The compiler traces this, as it does `dist.get_world_size`."""
    group = dist.group.WORLD if group is None else group
    if group is None:
        raise ValueError('there is no default process group; call torch.distributed.init_process_group("covey") first')
    name: str = group.group_name
    return name


def size_of(name: str) -> int:
    """For an op's body, and for its fake one."""
    size: int = _resolve_process_group(name).size()
    return size


def rank_of(name: str) -> int:
    rank: int = _resolve_process_group(name).rank()
    return rank


def call(name: str, buffers: Sequence[Tensor], method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Calls a method of Communicator as one of the group's collectives, on the current stream.

    `buffers` are the tensors that peers may use where they lie, and the first gives the device. No argument may
    require a gradient.
    """
    group = served(_resolve_process_group(name))
    try:
        channel = group.channel_of(buffers[0].device)
    except ForeignTensorError as error:
        raise ValueError(*error.args) from None
    return channel.call(buffers, method, arguments, group.default_options | keywords)
