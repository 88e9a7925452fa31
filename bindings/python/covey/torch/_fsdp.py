"""Puts the calls on lists under FSDP2.

FSDP2 has no hook that could spare its copies, so four of its functions are wrapped, once for the process. The wrappers
pass on whatever is not of a model that has asked, or is not served.
"""

import functools
import inspect
from typing import Any

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_common, _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from covey._errors import UnavailableError
from covey.torch import _fsdp_reduce
from covey.torch._fsdp_gather import Gathered, Gatherer
from covey.torch._group import Group

# The leading parameters of each, which FSDP2 passes by position.
_EXPECTED = {
    "foreach_all_gather": (
        "fsdp_params group async_op all_gather_copy_in_stream all_gather_stream device all_gather_comm"
    ),
    "foreach_all_gather_copy_out": "all_gather_result fsdp_params",
    "foreach_reduce": "fsdp_params unsharded_grads reduce_scatter_group reduce_scatter_stream reduce_scatter_comm",
    "foreach_reduce_scatter_copy_in": "unsharded_grads reduce_scatter_input",
}
_OWN_PACKING = getattr(_fsdp_collectives, "_default_reduce_scatter_input_fn", None)
_OWN_UNPACKING = getattr(_fsdp_collectives, "_default_all_gather_output_fn", None)


def _gatherer_of(parameters: list[Any], group: Any) -> Gatherer | None:
    if torch.compiler.is_compiling() or not parameters or not isinstance(group, Group) or group.size() == 1:
        return None
    if hasattr(_fsdp_common, "compiled_autograd_enabled") and _fsdp_common.compiled_autograd_enabled():
        return None
    gatherer: Gatherer | None = getattr(parameters[0], "_covey_gatherer", None)
    return gatherer


def _gather(stock: Any, parameters: Any, group: Any, is_async: bool, *rest: Any, **named: Any) -> Any:
    copy_stream, stream, device, comm = rest[:4]
    gatherer = _gatherer_of(parameters, group) if type(comm) is DefaultAllGather else None
    if gatherer and getattr(gatherer.owner, "_all_gather_output_fn", None) is _OWN_UNPACKING:
        # FSDP2 passes either two streams of its own, or the current one twice.
        result = gatherer.start(parameters, group, is_async, None if stream is copy_stream else stream, device)
        if result is not None:
            return result
    return stock(parameters, group, is_async, *rest, **named)


def _copy_out(stock: Any, result: Any, parameters: Any, *rest: Any, **named: Any) -> None:
    if isinstance(result, Gathered):
        parameters[0]._covey_gatherer.finish(result)
    else:
        stock(result, parameters, *rest, **named)


def _reduce(
    stock: Any, parameters: Any, gradients: Any, group: Any, stream: Any, comm: Any, *rest: Any, **named: Any
) -> Any:
    is_plain = type(comm) is DefaultReduceScatter and named.get("prepare_reduce_scatter_inputs") is _OWN_PACKING
    if is_plain and _gatherer_of(parameters, group):
        comm = _fsdp_reduce.Reducer(comm)
    return stock(parameters, gradients, group, stream, comm, *rest, **named)


def _copy_in(stock: Any, gradients: Any, buffer: Any, *rest: Any, **named: Any) -> None:
    if torch.compiler.is_compiling() or not _fsdp_reduce.hold(gradients, buffer):
        stock(gradients, buffer, *rest, **named)


def _wrap(module: Any, name: str, wrapper: Any) -> None:
    stock = getattr(module, name)

    @functools.wraps(stock)
    def wrapped(*arguments: Any, **named: Any) -> Any:
        return wrapper(stock, *arguments, **named)

    setattr(module, name, wrapped)


@functools.cache
def _install() -> None:
    for name, expected in _EXPECTED.items():
        function = getattr(_fsdp_collectives, name, None)
        found = " ".join(inspect.signature(function).parameters) if function else ""
        if not found.startswith(expected):
            raise UnavailableError(
                f"fsdp_in_place does not know the FSDP2 of PyTorch {torch.__version__}, whose {name} differs; "
                "leave the call out, or use zero_copy"
            )
    _wrap(_fsdp_param_group, "foreach_all_gather", _gather)
    _wrap(_fsdp_param_group, "foreach_all_gather_copy_out", _copy_out)
    _wrap(_fsdp_param_group, "foreach_reduce", _reduce)
    _wrap(_fsdp_collectives, "foreach_reduce_scatter_copy_in", _copy_in)


def _owners_in(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    owners = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [owner for owner in owners if owner is not None and owner.fsdp_params]


def turn_on(modules: list[Any]) -> None:
    owners = [owner for module in modules for owner in _owners_in(module)]
    for owner in owners:
        group = getattr(owner.mesh_info, "shard_process_group", None)
        if group is not None and not (isinstance(group, Group) and owner.device.type in group.kinds):
            raise ValueError(
                f"the model is sharded over a group whose {owner.device.type} tensors Covey does not serve; make its "
                'mesh after init_process_group("covey")'
            )
    _install()
    for owner in owners:
        if not hasattr(owner.fsdp_params[0], "_covey_gatherer"):
            gatherer = Gatherer(owner)
            for parameter in owner.fsdp_params:
                parameter._covey_gatherer = gatherer
