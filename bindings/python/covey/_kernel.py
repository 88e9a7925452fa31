"""The caller's kernels: what their code may be, and what they compile to."""

import codecs
import enum
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from covey import _core, _devices

Source = str | bytes | os.PathLike[str]

_FILE_NAME = re.compile(r"[^\n{};]+\.(cu|ptx|ltoir)")
_PTX = re.compile(rb"^\s*\.version\s+\d", re.MULTILINE)
_LOCAL_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"\n]+)"', re.MULTILINE)


class Code(enum.IntEnum):
    """covey_code_kind"""

    SOURCE = 0
    LTO_IR = 1
    PTX = 2
    CUBIN = 3
    BITCODE = 4


class Build(enum.IntFlag):
    """covey_build_flag"""

    CHECKED = 1
    INLINE = 2


_AS_THE_PROCESS_PREFERS = 1 << 32  # in a recipe's flags, in place of a choice about CHECKED
checked_by_default = False  # true in a pool's ranks


class _Piece(NamedTuple):
    kind: Code
    file: str | None
    data: bytes


_Recipe = tuple[str, list[_Piece], list[str], int]  # a name, code, options and flags


def _read(source: Source) -> _Piece:
    path = None
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _FILE_NAME.fullmatch(source)):
        path = os.fsdecode(source)
        with open(path, "rb") as file:
            data = file.read()
    elif isinstance(source, str):
        if "\0" in source.rstrip("\0"):
            raise ValueError("source holds a NUL character")
        data = source.encode()
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    else:
        raise TypeError(f"source must be text, a path, bytes or a list of those, not {type(source).__name__}")
    if data.startswith(b"\x7fELF"):
        raise ValueError(f"{path or 'source'} is a cubin or an object file; pass CUDA source, LTO-IR or PTX")
    text = data.rstrip(b"\0").removeprefix(codecs.BOM_UTF8)  # nvcc takes that mark, but NVRTC does not
    if b"\0" in text:
        return _Piece(Code.LTO_IR, path, data)
    return _Piece(Code.PTX if _PTX.search(text) else Code.SOURCE, path, text)


def _include_options(pieces: Iterable[_Piece]) -> list[str]:
    """As for nvcc, a file finds the headers beside it."""
    folders = [
        folder
        for piece in pieces
        if piece.kind == Code.SOURCE and piece.file
        for folder in [os.path.dirname(os.path.abspath(piece.file))]
        if any(os.path.exists(os.path.join(folder, os.fsdecode(name))) for name in _LOCAL_INCLUDE.findall(piece.data))
    ]
    return [f"-I{folder}" for folder in dict.fromkeys(folders)]


class Kernel(_core.Kernel):
    """A __global__ function of the caller's, linked with the device library, covey_device.h.

    `source` is CUDA C++ or PTX as text, LTO-IR or PTX as bytes, the path of any of those, or a list to link together.
    `options` go to NVRTC. With `checked` the library checks ranks, offsets and handles; with `inline` it is compiled
    as part of the source. Nothing is compiled until it is needed. Any thread may use a kernel, and it pickles.
    Unless `checked` is given, it is true only in the ranks of a covey.Pool, wherever the kernel was made.
    """

    __module__ = "covey"

    def __init__(
        self,
        source: Source | Sequence[Source],
        name: str,
        *,
        options: Iterable[str] = (),
        checked: bool | None = None,
        inline: bool = False,
    ) -> None:
        if isinstance(options, str):
            raise TypeError(f"options must be a list of strings, such as [{options!r}]")
        sources: Any = source if isinstance(source, list | tuple) else [source]
        pieces = [_read(each) for each in sources]
        flags = (Build.CHECKED if checked else 0) | (Build.INLINE if inline else 0)
        flags |= _AS_THE_PROCESS_PREFERS if checked is None else 0
        self.__setstate__((name, pieces, [*options, *_include_options(pieces)], flags))

    def __setstate__(self, recipe: _Recipe) -> None:
        name, pieces, options, flags = recipe
        if flags & _AS_THE_PROCESS_PREFERS:
            flags = int(flags) & ~_AS_THE_PROCESS_PREFERS | (Build.CHECKED if checked_by_default else 0)
        self._create(name, pieces, options, flags)
        self._checked = bool(flags & Build.CHECKED)
        self._recipe = recipe

    def __getstate__(self) -> _Recipe:
        return self._recipe

    def __repr__(self) -> str:
        return f"<covey.Kernel {self.name}>"

    @property
    def name(self) -> str:
        return self._recipe[0]

    @property
    def checked(self) -> bool:
        """Whether it links the checked build of the device library."""
        return self._checked

    def compile(self, arch: _devices.Architecture) -> None:
        """Compiles and links for an architecture, such as 90, or finds the result in the cache. It needs no GPU."""
        self._compile(_devices.parse_architecture(arch))

    def load(self, device: _devices.Device = None) -> None:
        """Compiles and loads for a GPU, by default the current one, as its first launch would.

        Loading waits for the kernels that run in the context, so do it before one of them can wait for this one.
        """
        ordinal = _devices.parse_gpu(device)
        self._load(ordinal if ordinal >= 0 else _devices.current())

    def cubin(self, arch: _devices.Architecture) -> bytes:
        """The linked machine code."""
        return self._code(_devices.parse_architecture(arch), Code.CUBIN)

    def ptx(self, arch: _devices.Architecture) -> str:
        """The PTX, as it is after linking."""
        return self._code(_devices.parse_architecture(arch), Code.PTX).rstrip(b"\0").decode()

    def ir(self, arch: _devices.Architecture) -> bytes:
        """The LTO-IR of a kernel of one source, before linking. Later releases can link it."""
        return self._code(_devices.parse_architecture(arch), Code.LTO_IR)
