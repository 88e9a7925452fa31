"""covey device-library: the device library as a file, for other toolchains."""

import argparse

from covey import _core, _devices
from covey._kernel import Build, Code

FORMATS = {"lto-ir": Code.LTO_IR, "ptx": Code.PTX, "source": Code.SOURCE, "bitcode": Code.BITCODE}


def write(path: str, arch: _devices.Architecture, form: str, checked: bool) -> None:
    _core.write_device_library(_devices.parse_architecture(arch), FORMATS[form], Build.CHECKED if checked else 0, path)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="where to write it")
    parser.add_argument("--arch", required=True, help="such as 90 for an H100")
    parser.add_argument("--format", choices=FORMATS, default="lto-ir", help="by default lto-ir; bitcode needs clang")
    parser.add_argument("--checked", action="store_true", help="the build that checks its arguments")


def main(arguments: argparse.Namespace) -> int:
    write(arguments.file, arguments.arch, arguments.format, arguments.checked)
    return 0
