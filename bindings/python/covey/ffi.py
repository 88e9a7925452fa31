"""The whole C ABI through CFFI, read from its headers.

    from covey.ffi import check, ffi, lib

    comm = ffi.new("covey_comm **")
    check(lib.covey_comm_create_from_environment(ffi.NULL, comm))

It is the same core that the rest of the package uses, so handles pass between them.
"""

import os
import re
from typing import Any

import cffi

from covey import _core, _library
from covey._communicator import Communicator
from covey._window import Window

__all__ = ["FUNCTIONS", "check", "ffi", "handle", "lib", "new_config", "new_options"]


def _declarations(header: str) -> str:
    """A header as CFFI reads it: with no comments, no C++, and of the macros only the integers."""
    with open(os.path.join(_library.include_dir(), header), encoding="utf-8") as file:
        text = re.sub(r"/\*.*?\*/", "", file.read(), flags=re.DOTALL).replace("\\\n", "")
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    integers = re.findall(r"^#define (\w+) \(?(-?\d+)\)?\s*$", text, flags=re.MULTILINE)
    macros = "".join(f"#define {name} {value}\n" for name, value in integers)
    return macros + re.sub(r"^#.*$", "", text, flags=re.MULTILINE)


_HEADERS = ("covey.h", "covey_models.h", "covey_profiler.h", "covey_plugin.h")  # each after those that it includes
_text = "".join(map(_declarations, _HEADERS))
ffi = cffi.FFI()
ffi.cdef(_text)
lib: Any = ffi.dlopen(_library.library_path())

FUNCTIONS: tuple[str, ...] = tuple(re.findall(r"\b(covey_\w+)\((?!\*)", _text))


def check(status: int) -> int:
    """Raises a failure as the rest of the package does. It returns COVEY_OK and COVEY_IN_PROGRESS."""
    _core.raise_status(status)
    return status


def new_config(**fields: Any) -> Any:
    """COVEY_CONFIG_INIT, with these fields changed."""
    return ffi.new("covey_config *", {"size": ffi.sizeof("covey_config"), "device": lib.COVEY_DEVICE_AUTO, **fields})


def new_options(**fields: Any) -> Any:
    """COVEY_OPTIONS_INIT, with these fields changed."""
    return ffi.new("covey_options *", {"size": ffi.sizeof("covey_options"), **fields})


def handle(owner: Communicator | Window) -> Any:
    """The covey_comm or covey_window pointer of an object, which still owns it."""
    return ffi.cast("covey_window *" if isinstance(owner, Window) else "covey_comm *", owner.handle_address)
