"""Custom ops: the caller's code inside the built-in reductions."""

import re
from typing import TYPE_CHECKING, Any, NamedTuple

from covey import _core, _devices, _types

if TYPE_CHECKING:
    from covey._host_functions import HostFunction


class _Recipe(NamedTuple):
    name: str | None
    base: str
    type: int | None
    texts: tuple[str | None, ...]  # the combine, the prologue, the epilogue and the parameters
    functions: "tuple[HostFunction | None, ...]"  # the first three, for the host
    in_python: Any  # stands in for the first of those


class Op(_core.Op):
    """A reduction of the caller's, for the `op` of all_reduce, reduce and reduce_scatter.

    For GPU arrays, `source` combines `a` and `b`; `prologue` and `epilogue` map `x`, with its index `i` and the
    `parameters`, whose values a call passes as `args`. Each is a C expression, or source that defines a function named
    combine, prologue or epilogue. For host arrays, `host`, `host_prologue` and `host_epilogue` are native functions;
    `host` may also be a Python function of two NumPy arrays. With no combine, the built-in op `base` reduces.

    `dtype` is the type that is reduced, if the arrays hold others. By default it is that of x, or if there is a
    prologue and no epilogue, that of out.
    """

    __module__ = "covey"

    def __init__(
        self,
        source: str | None = None,
        *,
        host: object = None,
        prologue: str | None = None,
        epilogue: str | None = None,
        host_prologue: object = None,
        host_epilogue: object = None,
        parameters: str | None = None,
        base: str = "sum",
        dtype: Any = None,
        name: str | None = None,
    ) -> None:
        from covey._host_functions import HostFunction, is_python

        texts = {"source": source, "prologue": prologue, "epilogue": epilogue, "parameters": parameters}
        for what, text in texts.items():
            if text is not None and not isinstance(text, str):
                raise TypeError(
                    f"{what} must be C source as a str, not {type(text).__name__}; functions go in host=, "
                    "host_prologue= and host_epilogue="
                )
            if text is not None and what != "parameters" and not text.strip():
                raise ValueError(f"{what} is blank; give it code, or leave it out")
        native, in_python = (None, host) if is_python(host) else (host, None)
        given = {"host": native, "host_prologue": host_prologue, "host_epilogue": host_epilogue}
        functions = tuple(
            None if function is None else HostFunction(function, what, what != "host")
            for what, function in given.items()
        )
        for function in filter(None, functions):
            function.check_parameters(parameters or "")
        index = None if dtype is None else _types.parse(dtype)
        self.__setstate__(_Recipe(name, base, index, tuple(texts.values()), functions, in_python))

    def __setstate__(self, recipe: _Recipe) -> None:
        if hasattr(self, "_recipe"):
            raise TypeError("an op cannot be changed")
        self._recipe = recipe
        declarations = (recipe.texts[3] or "").split(",")
        self._written = frozenset(
            index for index, text in enumerate(declarations) if not re.search(r"\bconst\b", text.partition("*")[0])
        )
        index = _types.parse("float32")
        self._create(index, index, index, None)  # so that the core refuses a bad one now

    def __getstate__(self) -> _Recipe:
        return self._recipe

    def __repr__(self) -> str:
        recipe = self._recipe
        otherwise = "custom" if self._has(0) or recipe.in_python else recipe.base
        return f"<covey.Op {recipe.name or recipe.texts[0] or otherwise!r}>"

    def compile(self, dtype: Any, arch: _devices.Architecture, *, out: Any = None) -> None:
        """Compiles its kernels for an x of `dtype`, and an out of dtype `out`, into the cache. It needs no GPU."""
        record = dtype if getattr(dtype, "names", None) else None
        index = _types.parse(dtype if record is None else _types.carrier(record.itemsize))
        variant = self._variant(index, index if out is None else _types.parse(out), False, record)
        variant.compile(_devices.parse_architecture(arch))

    def _has(self, stage: int) -> bool:
        return self._recipe.texts[stage] is not None or self._recipe.functions[stage] is not None

    def _variant(self, input: int, output: int, on_host: bool, record: Any) -> _core.OpVariant:
        """The core's op for arrays of these types, which may carry a structured dtype."""
        recipe = self._recipe
        combines, before, after = map(self._has, range(3))
        if record is not None and (not (combines or recipe.in_python) or recipe.type is not None):
            raise TypeError("a structured dtype needs an op with a combine of its own, and no dtype=")
        if record is not None and record.itemsize != _types.TYPES[input].bytes:
            raise TypeError(f"an element must have 1, 2, 4, 8 or 16 bytes, but {record} has {record.itemsize}; pad it")
        reduced = recipe.type
        if reduced is None:
            if input != output and not before and not after:
                names = _types.TYPES[output].name, _types.TYPES[input].name
                raise TypeError(f"out is {names[0]}, but x is {names[1]}; give the op dtype=, or code that converts")
            reduced = output if before and not after else input
        stages = ((reduced, reduced), (reduced, input), (output, reduced))
        for function, types in zip(recipe.functions, stages, strict=True):
            if function and on_host:
                function.check_types(*types, record is not None)
        return self._create(input, reduced, output, record)

    def _create(self, input: int, reduced: int, output: int, record: Any) -> _core.OpVariant:
        from covey._host_functions import on_blocks

        name, base, _, texts, functions, in_python = self._recipe
        types = (_types.NONE if input == reduced else input, reduced, _types.NONE if output == reduced else output)
        addresses = [(function.address, function.is_scalar) if function else (0, False) for function in functions]
        combine = None if in_python is None else on_blocks(in_python, reduced, record)
        return _core.OpVariant(name, base, texts, types, addresses, combine)
