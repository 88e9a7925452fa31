"""The kernels that exercise the device library."""

from pathlib import Path

import covey

THREAD, WARP, BLOCK = range(3)
SOURCE = Path(__file__).parents[1] / "kernels" / "device_library.cu"


def library_kernels(me, *names, **options):
    """Loads them on every rank before any can wait."""
    kernels = [covey.Kernel(SOURCE, name, **options) for name in names]
    for kernel in kernels:
        kernel.load(me.device)
    me.meet()
    return kernels
