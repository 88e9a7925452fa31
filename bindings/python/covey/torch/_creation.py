"""From init_process_group or new_group to a group, beside the other backends that they name."""

import functools
import os
import string
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

import _covey_torch
from covey import _settings
from covey.torch import _ddp, _older, _watchdog
from covey.torch._failures import Roster
from covey.torch._group import Group

_KINDS = ("cpu", "cuda")
_SECONDS = {"": 1, "ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400}


def _seconds(timeout: timedelta) -> float:
    """COVEY_TIMEOUT stands in for PyTorch's default."""
    setting = _settings.get_setting("timeout")
    if timeout == distributed_c10d.default_pg_timeout and setting.source != "default":
        number = setting.value if setting.value == "inf" else setting.value.rstrip(string.ascii_letters)
        return float(number) * _SECONDS[setting.value.removeprefix(number)]
    return timeout.total_seconds()


def _companion(name: str, store: Any, roster: Roster, timeout: timedelta, options: Any) -> Any:
    if name == "gloo":
        return dist.ProcessGroupGloo(store, roster.rank, roster.size, timeout=timeout)
    if name != "nccl":
        raise ValueError(f'Covey shares a group only with Gloo or NCCL; give "{name}" a group of its own')
    options = options or dist.ProcessGroupNCCL.Options()
    options._timeout, options.global_ranks_in_group = timeout, list(roster.global_ranks)
    return dist.ProcessGroupNCCL(store, roster.rank, roster.size, options)


def _make(
    backends: Mapping[str, str],
    options: Any,
    store: Any,
    roster: Roster,
    timeout: timedelta,
    devices: Sequence[Any] | None = None,
    made: Any = None,
) -> Group:
    """`made` is the group that PyTorch has begun, and that this one replaces."""
    if devices is not None:
        backends = {device.type: backends[device.type] for device in devices}
    kinds = [kind for kind in backends if backends[kind] == _covey_torch.NAME]
    if not set(kinds) <= set(_KINDS):
        raise ValueError(f"Covey serves cpu and cuda tensors, not {' or '.join(set(kinds) - set(_KINDS))}")
    group = Group(store, roster, _seconds(timeout), sorted(kinds))
    group.make_child = functools.partial(_make, backends, options)
    group.bound_device_id = getattr(made, "bound_device_id", None)
    for kind in sorted(backends.keys() - kinds):
        device, name = torch.device(kind), backends[kind]
        if made is not None and device in made._device_types:
            backend = made._get_backend(device)
        else:
            backend = _companion(name, dist.PrefixStore(f"{kind}/", store), roster, timeout, options)
        group._register_backend(device, dist.Backend.backend_type_map[name], backend)
        group.companions[kind] = backend
    return group


def create(request: Any, options: Any, caller: Mapping[str, Any]) -> Group:
    """A Python group replaces PyTorch's whole. Only its caller's variables tell which other backends were named."""
    _watchdog.ends_process()  # refuses bad values before any rank waits
    _watchdog.prepare_exit(os.getpid())
    _older.admit_covey()
    _ddp.admit_covey()
    config = caller.get("backend_config")
    backends = config.get_device_backend_map() if config else dict.fromkeys(_KINDS, _covey_torch.NAME)
    description = caller.get("group_desc", "undefined")
    roster = Roster(
        request.group_id if description == "undefined" else description,
        request.group_rank,
        tuple(request.global_ranks_in_group or range(request.group_size)),
    )
    return _make(backends, options, request.store, roster, request.timeout, made=caller.get("pg"))
