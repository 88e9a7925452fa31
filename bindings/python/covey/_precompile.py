"""covey precompile: fills a kernel cache, with no GPU."""

import argparse
import contextlib
import fnmatch
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from covey import _core, _devices


def _architectures(text: str) -> list[int]:
    with contextlib.suppress(ValueError):
        if found := [_devices.parse_architecture(item) for item in text.split(",") if item.strip()]:
            return found
    raise argparse.ArgumentTypeError(f"{text!r} is not a list of architectures, such as 80,90 or sm_100")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="part of a name, or a pattern; by default all")
    parser.add_argument("--arch", type=_architectures, action="extend", help="such as 90, or 80,90,100")
    parser.add_argument("-o", "--output", metavar="FOLDER", help="by default the writable cache")
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="by default one a core")
    parser.add_argument("--list", action="store_true", help="print the kernels' names, and compile nothing")


def _select(patterns: list[str]) -> list[str]:
    names = _core.kernel_names()
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        matching = fnmatch.filter(names, pattern if set("*?[") & set(pattern) else f"*{pattern}*")
        if not matching:
            raise ValueError(f"no kernel matches {pattern!r}; --list gives their names")
        chosen.update(matching)
    return [name for name in names if name in chosen]


def main(arguments: argparse.Namespace) -> int:
    names = _select(arguments.kernels)
    if arguments.list:
        print("\n".join(names))
        return 0
    if not arguments.arch:
        raise ValueError("name the GPUs' architectures, as in --arch 90 for an H100")
    if arguments.jobs < 1:
        raise ValueError("--jobs must be at least 1")
    work = [(name, arch) for arch in dict.fromkeys(arguments.arch) for name in names]
    start = time.monotonic()
    pool = ThreadPoolExecutor(arguments.jobs)
    try:
        for done, _ in enumerate(pool.map(lambda item: _core.precompile(item[0], item[1], arguments.output), work), 1):
            if sys.stderr.isatty():
                print(f"{done} of {len(work)}", end="\r", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{len(work)} kernels are in {arguments.output or 'the cache'} ({time.monotonic() - start:.1f} s)")
    return 0
