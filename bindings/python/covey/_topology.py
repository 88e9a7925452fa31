"""covey topology: this host's GPUs and NICs."""

import argparse

from covey import _core


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "COVEY_TOPOLOGY_FILE reads what this prints."


def main(arguments: argparse.Namespace) -> int:
    print(_core.describe_topology(), end="")
    return 0
