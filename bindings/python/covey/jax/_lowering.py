"""From a traced call to XLA's custom call, which xla/call_read.c reads."""

import math
from collections.abc import Iterator
from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from covey import _types
from covey.jax import _markers, _meshes, _private, _registry, _starts
from covey.jax._arguments import OPS
from covey.jax._call import Call, Kind
from covey.jax._native import TARGET
from covey.jax._primitives import call_p

_IN_PLACE = (Kind.all_reduce, Kind.reduce, Kind.broadcast)


def _placement(context: Any, call: Call) -> dict[str, Any]:
    devices = _private.program_devices(context)
    local = tuple(device for device in devices if device.process_index == device.client.process_index())
    if not call.ranks.axes:
        if len(devices) > 1:
            raise ValueError(
                f"{call.kind.name} was given a communicator, which is one rank, but the program runs on "
                f"{len(devices)} devices; call it under jax.shard_map, with axis_name="
            )
        _registry.bind(call.ranks.key, devices[0])
        return {"key": call.ranks.key, "family": call.ranks.key, "rank": call.ranks.rank if call.counts else None}
    shape = context.module_context.axis_context.mesh.shape
    if math.prod(shape.values()) != len(devices):
        raise ValueError(
            "JAX cannot tell this program's devices, since its shard_map uses no argument and has no result; "
            "call it inside jax.set_mesh(mesh)"
        )
    if local:
        _markers.expect_programs_on(tuple(sorted(local, key=lambda device: device.id)))
    return _meshes.address(devices, shape, call.ranks.axes, call.ranks.size)._asdict() | {"threaded": len(local) > 1}


def _attribute(value: Any) -> Any:
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, tuple):
        return ir.DenseI64ArrayAttr.get(value)
    if isinstance(value, float):
        return ir.FloatAttr.get(ir.F64Type.get(), value)
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(value))


def _row_major(avals: list[Any]) -> list[list[int]]:
    return [*(list(reversed(range(aval.ndim))) for aval in avals), []]


def _lower(context: Any, *leaves: Any, call: Call) -> Any:
    plain = ("kind", "root", "tag", "counts", "recv_counts", "destinations", "sources", "timeout", "max_blocks")
    attributes = {name: getattr(call, name) for name in plain} | _placement(context, call)
    _starts.note_communicator(context, attributes["key"])
    attributes |= {
        "op": OPS[call.op],
        "size": call.ranks.size,
        "types": tuple(_types.from_dtype(aval.dtype) for aval in context.avals_in),
    }
    operands, avals = ([], []) if call.kind == Kind.recv else (list(leaves), list(context.avals_in))
    token = context.tokens_in.get(_private.ORDER)
    tensors = [ir.RankedTensorType.get(each.shape, mlir.dtype_to_ir_type(each.dtype)) for each in context.avals_out]
    *results, token = _private.custom_call(
        TARGET,
        result_types=[*tensors, token.type],
        operands=[*operands, token],
        backend_config={name: _attribute(value) for name, value in attributes.items() if value not in (None, ())},
        has_side_effect=True,
        api_version=4,
        operand_output_aliases={index: index for index in range(len(leaves))} if call.kind in _IN_PLACE else None,
        operand_layouts=_row_major(avals),
        result_layouts=_row_major(list(context.avals_out)),
    ).results
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_private.ORDER: token})))
    return results


for _platform in ("cpu", "cuda"):
    mlir.register_lowering(call_p, _lower, platform=_platform)


def _calls_on(value: Any, functions: Any) -> Iterator[tuple[Any, int]]:
    """Covey's calls that get this very buffer, and as which operand."""
    for use in value.uses:
        user, index = use.owner.operation, use.operand_number
        if user.name == "stablehlo.custom_call" and user.attributes["call_target_name"].value == TARGET:
            yield user, index
        elif user.name == "sdy.manual_computation":
            yield from _calls_on(user.regions[0].blocks[0].arguments[index], functions)
        elif user.name == "func.call":
            yield from _calls_on(functions[user.attributes["callee"].value].arguments[index], functions)
        elif user.name in ("stablehlo.reshape", "sdy.sharding_constraint"):
            yield from _calls_on(user.results[0], functions)


def spare_arguments(module: Any) -> None:
    """Working in place saves a buffer, and in a loop a copy. But an argument that was not donated must survive, so XLA
    would copy it first: such calls go out of place."""
    with module.context:
        functions = ir.SymbolTable(module.operation)
        main = functions["main"]
        marks = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else [()] * len(main.arguments)
        for argument, mark in zip(main.arguments, marks, strict=True):
            if "tf.aliasing_output" in mark or "jax.buffer_donor" in mark:
                continue
            for call, index in _calls_on(argument, functions):
                if "output_operand_aliases" in call.attributes:
                    aliases = call.attributes["output_operand_aliases"]
                    kept = [each for each in aliases if stablehlo.OutputOperandAlias(each).operand_index != index]
                    call.attributes["output_operand_aliases"] = ir.ArrayAttr.get(kept)
