"""Functions for custom ops on host memory: their addresses, and their signatures where those are known."""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from covey import _types

COMBINE_FORM = "void f(void *accumulated, const void *next, uint64_t count, covey_type type, void *context)"
MAP_FORM = (
    "void f(void *output, const void *input, uint64_t first, uint64_t count, const void *const *arguments, "
    "void *context)"
)

_NAMES = {entry.name for entry in _types.TYPES}
_SCALARS = {entry.name for entry in _types.TYPES if entry.kind in "biuf"} - {"float16"}
_CTYPES_KINDS = {"?": "b"} | {
    letter: kind for kind, letters in (("i", "bhilq"), ("u", "BHILQ"), ("f", "fd")) for letter in letters
}


class Signature(NamedTuple):
    """Each type is "void", an element's name, either of those followed by "*", or else as its library spells it."""

    result: str
    parameters: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.result} f({', '.join(self.parameters)})"


def _element(kind: str, size: int, otherwise: str) -> str:
    index = _types.from_kind(kind, size)
    return otherwise if index is None else _types.TYPES[index].name


def _pointer_to(name: str) -> str:
    return f"{name}*" if name in _NAMES else "void*"


def _of_ctypes(kind: Any) -> str:
    if kind is None:
        return "void"
    if kind in (ctypes.c_void_p, ctypes.c_char_p):
        return "void*"
    inner = getattr(kind, "_type_", None)
    if isinstance(inner, str):
        return _element(_CTYPES_KINDS.get(inner, ""), ctypes.sizeof(kind), kind.__name__)
    return getattr(kind, "__name__", str(kind)) if inner is None else _pointer_to(_of_ctypes(inner))


def _of_cffi(ffi: Any, kind: Any) -> str:
    name: str = kind.cname
    if kind.kind == "pointer":
        return _pointer_to(_of_cffi(ffi, kind.item))
    if kind.kind not in ("primitive", "enum") or name == "char" or "complex" in name.lower():
        return name
    if name == "_Bool":
        return "bool"
    letter = "f" if name in ("float", "double", "long double") else "i" if int(ffi.cast(kind, -1)) < 0 else "u"
    return _element(letter, ffi.sizeof(kind), name)


def _of_numba(kind: Any) -> str:
    name = str(kind)
    return "void" if name == "none" else _pointer_to(name[:-1]) if name.endswith("*") else name


def _is_numba(function: object) -> bool:
    return isinstance(function, getattr(sys.modules.get("numba.core.ccallback"), "CFunc", ()))


def is_python(function: object) -> bool:
    native = isinstance(function, ctypes._CFuncPtr) or type(function).__module__ == "_cffi_backend"  # type: ignore[attr-defined]
    return callable(function) and not native and not _is_numba(function)


def on_blocks(function: Callable[[Any, Any], Any], index: int, record: Any) -> Callable[[int, int, int], None]:
    """Turns a Python function of two NumPy arrays into a combine of two addresses and a count."""
    import numpy

    dtype = numpy.dtype(_as_seen(index)) if record is None else record

    def combine(accumulated: int, next: int, count: int) -> None:
        # The function gets copies, since it may keep what it is given.
        mine, theirs, combined = (numpy.empty(count, dtype) for _ in range(3))
        ctypes.memmove(mine.ctypes.data, accumulated, mine.nbytes)
        ctypes.memmove(theirs.ctypes.data, next, theirs.nbytes)
        result = function(mine, theirs)
        if numpy.shape(result) != (count,):
            raise TypeError(f"host must return an array of the shape of its two, not {type(result).__name__}")
        numpy.copyto(combined, result)
        ctypes.memmove(accumulated, combined.ctypes.data, combined.nbytes)

    return combine


def _inspect(function: Any, what: str) -> tuple[int, Signature | None]:
    if isinstance(function, int) and not isinstance(function, bool):
        return function, None
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        if function.argtypes is None:
            raise TypeError(f"{what} has no argtypes; set them and restype, so that its form is known")
        signature = Signature(_of_ctypes(function.restype), tuple(map(_of_ctypes, function.argtypes)))
        return ctypes.cast(function, ctypes.c_void_p).value or 0, signature
    if _is_numba(function):
        return function.address, Signature(
            _of_numba(function._sig.return_type), tuple(map(_of_numba, function._sig.args))
        )
    if type(function).__module__ == "_cffi_backend":
        ffi = sys.modules["_cffi_backend"].FFI()
        kind = ffi.typeof(function)
        if kind.kind == "function" and not kind.ellipsis:
            signature = Signature(_of_cffi(ffi, kind.result), tuple(_of_cffi(ffi, each) for each in kind.args))
            return int(ffi.cast("uintptr_t", function)), signature
    raise TypeError(
        f"{what} must be a native function: a Numba cfunc, a CFFI callback or function pointer, a ctypes function, or "
        f"an address; not {type(function).__name__}"
    )


def _has_form(signature: Signature, form: str) -> bool:
    """In `form`, p is a pointer, and a digit an integer of that many bytes."""
    letters = {"int32": "4", "uint32": "4", "int64": "8", "uint64": "8"}
    found = "".join("p" if name.endswith("*") else letters.get(name, "?") for name in signature.parameters)
    return signature.result == "void" and found == form


def _takes_one_element(signature: Signature, maps: bool) -> bool:
    result, parameters = signature
    if result not in _SCALARS or not parameters or parameters[0] not in _SCALARS:
        return False
    return parameters[1:2] in ((), ("uint64",), ("int64",)) if maps else parameters == (result, result)


def _declared(parameters: str) -> tuple[str, ...] | None:
    """The types in a C parameter list, or None if it names one that only CUDA knows."""
    import cffi

    ffi = cffi.FFI()
    try:
        return tuple(_of_cffi(ffi, each) for each in ffi.typeof(f"void(*)({parameters or 'void'})").args)
    except (cffi.CDefError, cffi.FFIError):
        return None


def _agree(taken: str, declared: str) -> bool:
    return taken == declared or (taken[-1] == declared[-1] == "*" and "void*" in (taken, declared))


def _as_seen(index: int) -> str:
    """Narrow floats reach the caller's code as float32."""
    entry = _types.TYPES[index]
    return "float32" if entry.kind in "fV" and entry.bytes < 4 else entry.name


def _compile_numba(signature: Any, function: Any) -> Any:
    import numba

    return numba.cfunc(signature)(function)


def _load_symbol(library: str, name: str) -> int:
    return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0


class _Deferred:
    """Pickles as a call."""

    def __init__(self, *call: Any) -> None:
        self._call = call

    def __reduce__(self) -> Any:
        return self._call[0], self._call[1:]


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


class HostFunction:
    """A combine, or with `maps` a prologue or an epilogue. It keeps the caller's object alive."""

    def __init__(self, function: Any, what: str, maps: bool, signature: Signature | None = None) -> None:
        self._function, self._what, self._maps = function, what, maps
        self.address, found = _inspect(function, what)
        self._signature = known = found or signature
        self.is_scalar = known is not None and _takes_one_element(known, maps)
        if not 4096 <= self.address < 2**64:
            raise ValueError(f"{what} is {self.address}, which is no function's address")
        if known and not self.is_scalar and not _has_form(known, "pp88pp" if maps else "pp84p"):
            forms = ("R f(T x, uint64_t i, parameters...)", MAP_FORM) if maps else ("T f(T a, T b)", COMBINE_FORM)
            raise TypeError(f"{what} is {known}, but must be {forms[0]}, of bools, integers or floats, or {forms[1]}")

    def check_parameters(self, parameters: str) -> None:
        """Refuses a function of one element whose further parameters are not the op's."""
        taken = self._signature.parameters[2:] if self._signature and self.is_scalar else ()
        declared = _declared(parameters) if taken else None
        if declared is not None and (len(taken) > len(declared) or not all(map(_agree, taken, declared))):
            raise TypeError(f"{self._what} is {self._signature}, but after x and i the op has ({', '.join(declared)})")

    def check_types(self, output: int, input: int, records: bool) -> None:
        """Refuses a function that was declared for other types than it would be given."""
        known = self._signature
        if known is None or (records and not self.is_scalar):
            return
        if records:
            raise TypeError(f"{self._what} is {known}, but for a structured dtype it must take blocks")
        declared = (known.result, known.parameters[0]) if self.is_scalar else known.parameters[:2]
        wanted = _as_seen(output), _as_seen(input)
        if any(name.removesuffix("*") not in ("void", seen) for name, seen in zip(declared, wanted, strict=True)):
            raise TypeError(f"{self._what} is {known}, but in this call it gets {wanted[1]} and gives {wanted[0]}")

    def __reduce__(self) -> Any:
        return HostFunction, (self._portable(), self._what, self._maps, self._signature)

    def _portable(self) -> _Deferred:
        if _is_numba(self._function):
            return _Deferred(_compile_numba, self._function._sig, self._function._pyfunc)
        info = _SymbolInfo()
        found = ctypes.CDLL(None).dladdr(ctypes.c_void_p(self.address), ctypes.byref(info))
        if not found or not info.name or info.address != self.address:
            raise TypeError(
                f"{self._what} exists only in this process, so its Op cannot be pickled; make the Op inside each rank, "
                "or use a Numba cfunc or a function that a shared library exports"
            )
        return _Deferred(_load_symbol, os.path.abspath(os.fsdecode(info.file)), info.name.decode())
