"""covey path: where the parts that other builds need are."""

import argparse

from covey import _library, _nccl

_PARTS = {"include": _library.include_dir, "library": _library.library_path, "nccl": _nccl.path}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "part", choices=_PARTS, help="the folder of covey.h and covey_device.h, the core's file, or libnccl.so.2"
    )


def main(arguments: argparse.Namespace) -> int:
    print(_PARTS[arguments.part]())
    return 0
