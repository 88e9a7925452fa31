"""The tests of PyTorch's that do not pass, how each fails, and why."""

import fnmatch
import re
from typing import NamedTuple


class Known(NamedTuple):
    names: str  # with shell wildcards
    failure: str  # a regular expression; a test that fails in any other way is a surprise
    why: str


RANK_0 = "It wants Gloo's message that blames rank 0 for another rank's absence. Covey names the absent rank to all."
UNANSWERED = "It leaves a CUDA call that a peer never makes. Covey reports that as the group is destroyed."
CLOSED = "closed the communicator before .* GPU waits in"

KNOWN = [
    Known("test_monitored_barrier_allreduce_hang*", CLOSED, UNANSWERED),
    Known("test_ddp_model_diff_shape_across_ranks", CLOSED, UNANSWERED),
    Known(
        "test_ddp_profiling_torch_profiler",
        "is_async",
        "It wants a CUDA call's range marked as asynchronous, which Python can do only by upsetting the GPU's ranges.",
    ),
    Known("test_monitored_barrier_gloo", 'successfully reached.*match "Rank 1 failed', RANK_0),
    Known("test_monitored_barrier_failure_order", 'successfully reached.*match "Rank 2 failed', RANK_0),
    Known(
        "test_DistributedDataParallel",
        r"not close.*assertEqual\(p_gpu, p_DDP\)",
        "PyTorch's fault: with a static graph, a DDP that is pickled in mid-training stops reducing, on any backend.",
    ),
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
