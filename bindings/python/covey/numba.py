"""The device library in numba-cuda kernels.

    from covey import numba as cv

    @cv.jit
    def greet(comm, window):
        cv.peer(window, 0)[cv.rank(comm)] = 1
        cv.barrier(comm, cv.WORLD, 0, cv.ACQUIRE_RELEASE, cv.BLOCK)

    greet[1, 32](comm, window)

The functions and constants are those of covey_device.h, without their prefix.
"""

import contextlib
import functools
import importlib
import os
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any, overload

from covey import _core, _device_library, _devices, _driver, _frameworks, _kernel, _types
from covey._errors import CompileError
from covey._window import Window


def _import_numba_cuda() -> None:
    """numba-cuda 0.30 names numpy.row_stack in a module that every compile imports. NumPy 2.5 has none to give."""
    import numpy

    with contextlib.ExitStack() as undo:
        if "row_stack" not in vars(numpy):
            vars(numpy)["row_stack"] = lambda arrays: numpy.vstack(arrays)
            undo.callback(vars(numpy).pop, "row_stack")
        importlib.import_module("numba.cuda.np.arrayobj")


try:
    _import_numba_cuda()
    from cuda.bindings.nvvm import nvvmError
    from numba import cuda
    from numba.cuda import types
    from numba.cuda.extending import typeof_impl

    from covey import _numba_library
except ImportError as error:
    raise ImportError(f"covey.numba needs a recent numba-cuda: pip install 'numba-cuda[cu13]' ({error})") from error

__all__ = ["Kernel", "jit", "jit_options", "window_type"]

comm_type = _numba_library.COMM
flow_type = _numba_library.FLOW

_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double"} | {
    f"{prefix}int{bits}": f"{sign} {name}"
    for prefix, sign in (("", "signed"), ("u", "unsigned"))
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
}
_ELEMENTS = {name: getattr(types, name) for name in (*_C_TYPES, "float16", "complex64", "complex128")}


def __getattr__(name: str) -> Any:
    if name not in _numba_library.NAMES:
        raise AttributeError(f"module 'covey.numba' has no attribute {name!r}")
    return _numba_library.NAMES[name]


def __dir__() -> list[str]:
    return [*__all__, "comm_type", "flow_type", *_numba_library.NAMES]


def window_type(dtype: Any) -> Any:
    """The Numba type of a window of `dtype`, for signatures."""
    return _window_of(_types.parse(dtype))


@functools.cache
def _window_of(index: int) -> Any:
    return _numba_library.Handle(_numba_library.WINDOW.struct, _ELEMENTS.get(_types.TYPES[index].name))


@functools.cache
def _array_of(index: int, axes: int) -> Any:
    name = _types.TYPES[index].name
    if name not in _ELEMENTS:
        raise TypeError(f"Numba has no arrays of {name}; view it as integers")
    return types.Array(_ELEMENTS[name], axes, "C")


def _type_of_handle(value: object, _: object = None) -> Any:
    if isinstance(value, Window):
        return _window_of(value._element)
    return comm_type if isinstance(value, _core.Communicator) else flow_type


_HANDLES = (_core.Communicator, Window, _core.Flow)
for _handle in _HANDLES:
    typeof_impl.register(_handle)(_type_of_handle)


def _spread(arguments: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any], int]:
    """The Numba types of the arguments, the values for the kernel that _entry writes, and their GPU if any."""
    kinds: list[Any] = []
    values: list[Any] = []
    device = _frameworks.UNKNOWN_GPU
    for position, value in enumerate(arguments, 1):
        values.append(value)
        if isinstance(value, _HANDLES):
            kinds.append(_type_of_handle(value))
            found = getattr(value, "device", None)
        elif _frameworks.classify(type(value)) == _frameworks.Kind.SCALAR:
            builtin = "bool" if isinstance(value, bool) else "int64" if isinstance(value, int) else "float64"
            name = value.dtype.name if hasattr(value, "dtype") else "complex" if isinstance(value, complex) else builtin
            if name not in _C_TYPES:
                raise TypeError(f"argument {position} is a {name}; a number must be a bool, an integer or a real float")
            kinds.append(_ELEMENTS[name])
            found = None
        else:
            index, shape, found = _core.describe_array(value, f"argument {position}")
            kinds.append(_array_of(index, len(shape)))
            values.extend(shape)
        if device < 0 and found is not None and found >= 0:
            device = found
    return tuple(kinds), values, device


def _entry(name: str, kinds: Sequence[Any], max_threads: int | None) -> str:
    """A __global__ function that calls the body. Numba's C ABI passes an array as the fields of its struct."""
    parameters: list[str] = []
    passed: list[tuple[str, str]] = []
    for position, kind in enumerate(kinds):
        value = f"argument_{position + 1}"
        if isinstance(kind, types.Array) and kind.layout == "C" and str(kind.dtype) in _ELEMENTS:
            item = str(_types.TYPES[_types.parse(str(kind.dtype))].bytes)
            shape = [f"{value}_extent_{axis}" for axis in range(kind.ndim)]
            strides = [" * ".join([item, *shape[axis + 1 :]]) for axis in range(kind.ndim)]
            parameters += [f"void *{value}", *(f"long long {extent}" for extent in shape)]
            passed += [("void *", "nullptr")] * 2 + [("long long", " * ".join(["1", *shape])), ("long long", item)]
            passed += [("void *", value), *(("long long", each) for each in (*shape, *strides))]
        elif isinstance(kind, _numba_library.Handle) or str(kind) in _C_TYPES:
            declared = _C_TYPES.get(str(kind)) or f"{kind.struct} *"
            parameters.append(f"{declared} {value}")
            passed.append(("unsigned char" if kind == types.boolean else declared, value))
        else:
            raise TypeError(f"a kernel takes handles, numbers and contiguous arrays (such as float32[::1]), not {kind}")
    bounds = f"__launch_bounds__({max_threads:d}) " if max_threads else ""
    return (
        '#include "covey_device.h"\n'
        f'extern "C" __device__ void *covey_numba_body({", ".join(declared for declared, _ in passed)});\n'
        f'extern "C" __global__ void {bounds}{name}({", ".join(parameters)}) {{\n'
        f"    covey_numba_body({', '.join(value for _, value in passed)});\n"
        "}\n"
    )


def _bytes_of(code: Any) -> bytes:
    """Numba gives bytes, an object of cuda.core, or one of its own."""
    data = code if isinstance(code, bytes | str) else getattr(code, "code", None) or code.data
    return data.encode() if isinstance(data, str) else bytes(data)


class Kernel:
    """A Python function that Numba compiles, and that Covey links and launches as it does a covey.Kernel."""

    def __init__(
        self,
        function: Callable[..., None],
        checked: bool | None = None,
        fastmath: bool = False,
        max_threads: int | None = None,
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._checked, self._fastmath, self._max_threads = function, checked, fastmath, max_threads
        self._kernels: dict[tuple[tuple[Any, ...], int], _kernel.Kernel] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return Kernel, (self._function, self._checked, self._fastmath, self._max_threads)

    def __call__(self, *_: object) -> None:
        raise TypeError("a kernel is launched as kernel[grid, block](...), or with its method launch")

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        """As in Numba: kernel[grid, block, stream, shared], of which the last two may be left out."""
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ValueError("a launch needs [grid, block], and may add a stream and the bytes of shared memory")
        options = dict(zip(("grid", "block", "stream", "shared"), configuration, strict=False))
        return functools.partial(self.launch, **options)

    def compile(self, signature: Sequence[Any], arch: _devices.Architecture) -> _kernel.Kernel:
        """Compiles and links for these Numba types, with no GPU. The result gives the cubin and the PTX."""
        key = tuple(signature), _devices.parse_architecture(arch)
        with self._lock:
            if key not in self._kernels:
                self._kernels[key] = self._build(*key)
        return self._kernels[key]

    def load(self, *args: Any, device: _devices.Device = None) -> None:
        """Compiles and loads it, as its first launch with these arguments would."""
        kernel, _, ordinal = self._prepare(args, device)
        kernel.load(ordinal)

    def launch(self, *args: Any, device: _devices.Device = None, **options: Any) -> None:
        """As covey.Kernel.launch. Arrays must be contiguous."""
        kernel, values, ordinal = self._prepare(args, device)
        kernel.launch(*values, device=ordinal, **options)

    def _prepare(self, args: Sequence[Any], device: _devices.Device) -> tuple[_kernel.Kernel, list[Any], int]:
        kinds, values, found = _spread(args)
        ordinal = _devices.parse_gpu(device)
        if ordinal < 0:
            ordinal = found if found >= 0 else _devices.current()
        key = kinds, _driver.architecture(ordinal)
        return self._kernels.get(key) or self.compile(*key), values, ordinal

    def _build(self, kinds: tuple[Any, ...], arch: int) -> _kernel.Kernel:
        name = "numba_" + re.sub(r"\W", "_", self._function.__name__, flags=re.ASCII)
        entry = _entry(name, kinds, self._max_threads)
        try:
            codes, result = cuda.compile_all(
                self._function,
                kinds,
                device=True,
                abi="c",
                abi_info={"abi_name": "covey_numba_body"},
                cc=divmod(arch, 10),
                output="ltoir",
                forceinline=True,
                fastmath=self._fastmath,
            )
        except nvvmError as error:
            raise CompileError(
                f"NVVM refused {self._function.__name__} ({error}); a kernel cannot use raise or assert, "
                "so if it does, return instead"
            ) from error
        if result != types.void:
            raise TypeError(f"a kernel returns nothing, but {self._function.__name__} returns {result}")
        kernel = _kernel.Kernel([entry, *map(_bytes_of, codes)], name, checked=self._checked)
        kernel.compile(arch)
        return kernel


@overload
def jit(function: Callable[..., None], /) -> Kernel: ...
@overload
def jit(
    *, checked: bool | None = None, fastmath: bool = False, max_threads: int | None = None
) -> Callable[[Callable[..., None]], Kernel]: ...
def jit(function: Callable[..., None] | None = None, /, **options: Any) -> Any:
    """Makes a kernel of a function. `checked` is as for covey.Kernel, and `max_threads` bounds its blocks."""
    return functools.partial(Kernel, **options) if function is None else Kernel(function, **options)


class _PassHandles:
    """An extension of cuda.jit."""

    def prepare_args(self, kind: Any, value: Any, **_: object) -> tuple[Any, Any]:
        return (types.uint64, value.device_handle) if isinstance(kind, _numba_library.Handle) else (kind, value)


@functools.cache
def _library(arch: int, checked: bool) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "covey_device.ltoir")
        _device_library.write(path, arch, "lto-ir", checked)
        with open(path, "rb") as file:
            return cuda.LTOIR(file.read(), name="covey_device.ltoir")


def jit_options(arch: _devices.Architecture | None = None, *, checked: bool | None = None) -> dict[str, Any]:
    """For Numba's own launcher: @cuda.jit(**jit_options()). `arch` is by default that of the current GPU."""
    number = _driver.architecture(_devices.current()) if arch is None else _devices.parse_architecture(arch)
    checked = _kernel.checked_by_default if checked is None else checked
    return {"link": [_library(number, checked)], "extensions": [_PassHandles()], "lto": True}
