"""The tests of PyTorch's that do not pass, how each fails, and why."""

import fnmatch
import re
from typing import NamedTuple


class Known(NamedTuple):
    names: str  # with shell wildcards
    failure: str  # a regular expression; a test that fails in any other way is a surprise
    why: str


KNOWN = [
    Known(
        "test_nccl_high_priority_stream",
        "MASTER_ADDR",
        "It builds a ProcessGroupNCCL itself, on a fixed port, and never calls the backend under test.",
    ),
    Known("test_ddp_profiling_execution_trace", "'covey' != 'nccl'", "It asserts that the backend's name is nccl."),
]


def is_listed(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, entry.names) for entry in KNOWN)


def explain(name: str, reason: str) -> str | None:
    entries = (entry for entry in KNOWN if fnmatch.fnmatchcase(name, entry.names))
    return next((entry.why for entry in entries if re.search(entry.failure, reason)), None)
