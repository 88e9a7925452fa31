"""The device library for Numba: types for its handles, and its functions and constants, read from covey_device.h."""

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.errors import TypingError
from numba.cuda.extending import intrinsic, models, register_model

from covey import _library

_SHARED = 3  # NVVM's address space
_BYTE_POINTER = ir.IntType(8).as_pointer()
_NUMBERS = {"int": types.int32, "unsigned": types.uint32, "long long": types.int64, "unsigned long long": types.uint64}
# What a parameter points to, and the elements that an array must have to stand for it.
_POINTEES = {"void": None, "void *": 8, "unsigned long long": 8, "covey_device_packet": None}


class Handle(types.Type):  # type: ignore[misc]
    """A pointer to one of the header's structs. A window's knows the type of its elements."""

    def __init__(self, struct: str, dtype: Any = None) -> None:
        self.struct, self.element = struct, dtype
        super().__init__(struct if dtype is None else f"{struct}[{dtype}]")


@register_model(Handle)
class _HandleModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _BYTE_POINTER)


COMM, FLOW, CHANNEL, PATIENCE = (Handle(f"covey_device_{name}") for name in ("comm", "flow", "channel", "patience"))
WINDOW = Handle("covey_device_window")
_HANDLES = {f"{handle.struct} *": handle for handle in (COMM, WINDOW, FLOW, CHANNEL, PATIENCE)}


class _Function(NamedTuple):
    name: str
    result: str
    parameters: dict[str, str]  # the type of each name


def _plain(declared: str) -> str:
    """A C type with no qualifier, and an enum as an int."""
    words = " ".join(re.sub(r"\bconst\b", "", declared).replace("*", " * ").split())
    return "int" if f"typedef enum {words} " in _HEADER else words


def _read_header() -> str:
    with open(os.path.join(_library.include_dir(), "covey_device.h"), encoding="utf-8") as file:
        return re.sub(r"/\*.*?\*/", "", file.read(), flags=re.DOTALL)


_HEADER = _read_header()


def _functions() -> list[_Function]:
    """Those that need no covey_device_launch, and pass no struct by value."""

    def is_known(kind: str) -> bool:
        return kind in _NUMBERS or kind in _HANDLES or (kind.endswith("*") and kind[:-2] in _POINTEES)

    found = []
    for result, name, listed in re.findall(r"^COVEY_DEVICE_API ([^(;]*?)covey_device_(\w+)\(([^)]*)\);", _HEADER, re.M):
        parameters = {each: _plain(kind) for kind, each in re.findall(r"([^,]*[ *])(\w+)(?:,|$)", listed)}
        function = _Function(name, _plain(result), parameters)
        if all(map(is_known, parameters.values())) and (function.result == "void" or is_known(function.result)):
            found.append(function)
    return found


def _accepts(declared: str, given: Any) -> bool:
    if declared in _NUMBERS:
        return isinstance(given, types.Integer | types.Boolean)
    if declared in _HANDLES:
        return isinstance(given, Handle) and given.struct == _HANDLES[declared].struct
    if not isinstance(given, types.Array):
        return isinstance(given, types.RawPointer | types.CPointer | types.NoneType | types.Integer)
    size = _POINTEES[declared[:-2]]
    return given.layout == "C" and (size is None or given.dtype in (types.int64, types.uint64))


def _as_pointer(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.NoneType):
        return ir.Constant(_BYTE_POINTER, None)
    if isinstance(kind, types.Integer):
        return builder.inttoptr(context.cast(builder, value, kind, types.uint64), _BYTE_POINTER)
    if isinstance(kind, types.Array):
        value = context.make_array(kind)(context, builder, value).data
    return builder.bitcast(value, _BYTE_POINTER)


def _call(builder: Any, name: str, result: Any, values: list[Any]) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    callee = cgutils.get_or_insert_function(builder.module, kind, f"covey_device_{name}")
    callee.attributes.add("convergent")  # it may hold a barrier, so calls must not move into branches
    return builder.call(callee, values)


def _type_call(function: _Function, given: tuple[Any, ...]) -> tuple[Any, Callable[..., Any]]:
    for (name, declared), kind in zip(function.parameters.items(), given, strict=True):
        if not _accepts(declared, kind):
            hint = "; an array must be contiguous" if isinstance(kind, types.Array) and kind.layout != "C" else ""
            raise TypingError(f"covey.numba.{function.name} takes {declared} as {name}, not {kind}{hint}")
    # Numba makes a float of any sum of a uint64 and a signed integer, so results are signed.
    signed = {"void": types.void, "int": types.int32, "unsigned": types.int32, "unsigned long long": types.int64}
    result = (signed | _HANDLES).get(function.result, types.voidptr)

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
        values = [
            context.cast(builder, value, kind, _NUMBERS[declared])
            if declared in _NUMBERS
            else _as_pointer(context, builder, kind, value)
            for declared, kind, value in zip(function.parameters.values(), signature.args, arguments, strict=True)
        ]
        if result != types.void:
            return _call(builder, function.name, context.get_value_type(result), values)
        _call(builder, function.name, ir.VoidType(), values)
        return context.get_dummy_value()

    return result(*given), generate


def _declare(function: _Function) -> Any:
    names = "".join(f"{name}, " for name in function.parameters)
    # Numba reads the parameters from the function itself, so it must have the header's.
    typer = eval(f"lambda _, {names}: type_call(({names}))", {"type_call": lambda given: _type_call(function, given)})
    typer.__name__ = typer.__qualname__ = function.name
    typer.__module__, typer.__doc__ = __name__, f"covey_device_{function.name}, of covey_device.h."
    return intrinsic(typer)


def _words(struct: str) -> Any:
    match = re.search(rf"opaque\[(\d+)\];\s*\}} {struct};", _HEADER)
    assert match
    return ir.ArrayType(ir.IntType(64), int(match[1]))


def _part(context: Any, builder: Any, kind: Any, window: Any, rank: Any) -> Any:
    word = ir.IntType(64)
    data = _call(builder, "window_peer", _BYTE_POINTER, [window, rank, word(0)])
    item = word(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    count = builder.udiv(_call(builder, "window_bytes", word, [window, rank]), item)
    array = context.make_array(kind)(context, builder)
    context.populate_array(
        array,
        data=builder.bitcast(data, array.data.type),
        shape=[builder.select(cgutils.is_null(builder, data), word(0), count)],
        strides=[item],
        itemsize=item,
        meminfo=None,
    )
    return array._getvalue()


def _array_of(window: Any, name: str) -> Any:
    if not isinstance(window, Handle) or window.element is None:
        raise TypingError(f"covey.numba.{name} takes a window of a type that Numba has, not {window}")
    return types.Array(window.element, 1, "C")


def peer(_: Any, window: Any, rank: Any) -> Any:
    """That rank's part as a flat array, which is empty if loads and stores do not reach it."""
    kind = _array_of(window, "peer")
    if not isinstance(rank, types.Integer):
        raise TypingError(f"covey.numba.peer takes an integer as rank, not {rank}")
    return kind(window, types.int32), lambda context, builder, _, values: _part(context, builder, kind, *values)


def local(_: Any, window: Any) -> Any:
    """This rank's part as a flat array."""
    kind = _array_of(window, "local")

    def generate(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        rank = _call(builder, "rank", ir.IntType(32), [_call(builder, "window_comm", _BYTE_POINTER, list(values))])
        return _part(context, builder, kind, values[0], rank)

    return kind(window), generate


def channel(_: Any) -> Any:
    """A covey_device_channel in shared memory, for channel_open. Each place that calls this has its own."""

    def generate(_: Any, builder: Any, *__: Any) -> Any:
        kind = _words(CHANNEL.struct)
        state = cgutils.add_global_variable(builder.module, kind, "covey_channel", _SHARED)
        state.initializer, state.linkage, state.align = ir.Constant(kind, ir.Undefined), "internal", 16
        return builder.addrspacecast(state, _BYTE_POINTER)

    return CHANNEL(), generate


def patience(_: Any) -> Any:
    """A new covey_device_patience, for keep_waiting."""

    def generate(_: Any, builder: Any, *__: Any) -> Any:
        return builder.bitcast(
            cgutils.alloca_once_value(builder, ir.Constant(_words(PATIENCE.struct), None)), _BYTE_POINTER
        )

    return PATIENCE(), generate


def address(_: Any, pointer: Any) -> Any:
    """The address of a contiguous array, or a pointer, as an integer: for the lists that reduce_copy takes."""
    if not _accepts("void *", pointer):
        raise TypingError(f"covey.numba.address takes a contiguous array or a pointer, not {pointer}")

    def generate(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        return builder.ptrtoint(_as_pointer(context, builder, pointer, values[0]), ir.IntType(64))

    return types.int64(pointer), generate


NAMES: dict[str, Any] = {
    **{name: int(value) for name, value in re.findall(r"\bCOVEY_DEVICE_(\w+)(?: =)? (\d+)\b", _HEADER)},
    **{function.name: _declare(function) for function in _functions()},
    **{function.__name__: intrinsic(function) for function in (peer, local, channel, patience, address)},
}
