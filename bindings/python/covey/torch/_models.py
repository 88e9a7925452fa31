"""Moves the communication buffers of DDP and FSDP2 into the pool."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from covey.torch._memory import empty

_Model = TypeVar("_Model")


class _BucketsInPool(TorchDispatchMode):  # type: ignore[misc]
    """DDP's reducer has no hook for this. It makes each bucket with `empty`, flat and of the gradients' type."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is torch.ops.aten.empty.memory_format and len(args[0]) == 1 and not options.get("pin_memory"):
            dtype, device = options.get("dtype"), options.get("device")
            if dtype and (dtype.is_floating_point or dtype.is_complex) and device and device.type in ("cpu", "cuda"):
                return empty(args[0], dtype=dtype, device=device)
        return function(*args, **options)


@_disable_dynamo  # type: ignore[untyped-decorator]
def _pre_forward_until_rebuilt(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _BucketsInPool():
        result = type(model)._pre_forward(model, *args, **kwargs)
    if model._has_rebuilt_buckets:
        del model._pre_forward
    return result


def _replace_reducer(model: Any) -> None:
    if model._get_ddp_logging_data().get("comm_hook"):
        raise ValueError(
            "with find_unused_parameters=True, zero_copy makes DDP's reducer anew, which would lose its "
            "communication hook; call zero_copy before registering one"
        )
    model._remove_autograd_hooks()
    parameters, are_sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    with _BucketsInPool():
        model._ddp_init_helper(parameters, are_sparse, names, model.static_graph)


def _move_buckets(model: Any) -> None:
    """DDP makes its lasting buckets once it has seen the order of the gradients, unless that order may change."""
    if not hasattr(model, "reducer"):  # all its parameters are in delay_all_reduce_named_params
        return
    if model._has_rebuilt_buckets:
        raise ValueError("DDP has made its buckets already; call zero_copy before the first training step")
    if model.find_unused_parameters and not model.static_graph:
        _replace_reducer(model)
    else:
        model._pre_forward = functools.partial(_pre_forward_until_rebuilt, model)


def _move_fsdp_buffers(module: Any) -> None:
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

    def allocate(size: Sequence[int], *, dtype: Any, device: Any) -> Any:
        return empty(tuple(size), dtype=dtype, device=device)

    all_gather, reduce_scatter = DefaultAllGather(), DefaultReduceScatter()
    all_gather.allocate = reduce_scatter.allocate = allocate
    module.set_custom_all_gather(all_gather)
    module.set_custom_reduce_scatter(reduce_scatter)


def zero_copy(model: _Model) -> _Model:
    """Makes the DDP and FSDP2 modules in `model` communicate from Covey's pool, with no staging copy, and returns it.

    Call it after wrapping or sharding, and before training. It is not collective.
    """
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    fsdp_module = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    replicated = [module for module in modules if isinstance(module, DistributedDataParallel)]
    sharded = [module for module in modules if isinstance(module, fsdp_module)]
    if not replicated and not sharded:
        raise TypeError(
            f"zero_copy found no DDP or FSDP2 module in the {type(model).__name__}; pass it the result of "
            "DistributedDataParallel(model), or the model after fully_shard"
        )
    for module in replicated:
        _move_buckets(module)
    for module in sharded:
        _move_fsdp_buffers(module)
    return model
