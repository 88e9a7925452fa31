"""The kernels that the benchmark runs. As a program it compiles them, so that no rank has to wait for that."""

import fnmatch
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import covey
from covey import _core, _devices, _driver

BUILT_IN = "any messages mark sum_float32 norm_*_bfloat16 dispatch combine_bfloat16 all_gather_list reshard"
VALUES_A_THREAD = 8


@functools.cache
def peers_kernel() -> covey.Kernel:
    return covey.Kernel(Path(__file__).with_name("add_and_norm.cu"), "add_and_norm")


def add_and_norm(x: Any, residual: Any, weight: Any, eps: float) -> None:
    """On bfloat16. `hidden` is a multiple of 256, up to 8,192."""
    tokens, hidden = x.shape
    peers_kernel().launch(x, residual, weight, eps, grid=tokens, block=hidden // VALUES_A_THREAD, early=True)


def compile_all(arch: int) -> None:
    names = [name for pattern in BUILT_IN.split() for name in fnmatch.filter(_core.kernel_names(), pattern)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        work = [pool.submit(_core.precompile, name, arch, None) for name in names]
        peers_kernel().compile(arch)
        for each in work:
            each.result()


if __name__ == "__main__" and _devices.gpu_count():
    compile_all(_driver.architecture(0))
