"""Where the core, its headers and NVIDIA's compilers are."""

import os
import sys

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
