"""Where the core, its headers and NVIDIA's compilers are."""

import contextlib
import os
import sys
import warnings

from covey import _core

# CUDA 13's wheels share a folder, and CUDA 12's have one each.
_NVIDIA_FOLDERS = ("cu13", "cuda_nvrtc", "nvjitlink")


def library_path() -> str:
    """The file of the core that this process has loaded. Other bindings must use this one, to share its handles."""
    return _core.library_path()


def include_dir() -> str:
    """The folder that holds covey.h, covey_device.h and covey_python.h."""
    return os.path.join(os.path.dirname(__file__), "include")


def announce_nvidia_wheels() -> None:
    """Tells the core where to look, without loading anything."""
    for entry in dict.fromkeys(map(os.path.abspath, sys.path)):
        for folder in _NVIDIA_FOLDERS:
            path = os.path.join(entry, "nvidia", folder, "lib")
            if os.path.isdir(path):
                _core.add_library_path(path)


def warn_of_another_core() -> None:
    """A process has one core, the first to be loaded, and another installation's libnccl.so.2 brings its own."""
    loaded = library_path()
    own = os.path.join(os.path.dirname(__file__), "lib", os.path.basename(loaded))
    with contextlib.suppress(OSError):
        if os.path.getsize(own) == os.path.getsize(loaded):
            return
        with open("/proc/self/maps", "rb") as maps:
            if b"/libnccl.so" not in maps.read():
                return
        warnings.warn(
            f"covey runs on the core {loaded}, and not on its own, {own}; if another installation's libnccl.so.2 "
            f"loaded that, start the program with {sys.executable} -m covey run --nccl",
            RuntimeWarning,
            stacklevel=2,
        )
