"""covey path: where the parts that other builds need are."""

import argparse

from covey import _library

_PARTS = {"include": _library.include_dir, "library": _library.library_path}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", choices=_PARTS, help="the folder of covey.h and covey_device.h, or the core's file")


def main(arguments: argparse.Namespace) -> int:
    print(_PARTS[arguments.part]())
    return 0
