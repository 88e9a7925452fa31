"""Ranges for PyTorch's profiler, named as NCCL's and Gloo's are, and with the inputs.

A range spans its call. That of asynchronous work on the host goes on until the work has ended, and a thread ends it.
The profiler then counts it as asynchronous, which Python has no other way to ask for.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._profiler import ActiveProfilerType, _RecordFunctionFast
from torch.autograd import profiler

from covey.torch import _futures
from covey.torch._job import tensors_in
from covey.torch._work import Work

_TITLES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "recv_anysource": "recvAnySource",
}


class _OpenRanges:
    """Each is a future, whose completion ends the range, on any thread."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer may make a call
        self._ends: set[Any] = set()

    def follow(self, record: Any, work: Work) -> None:
        end = torch.futures.Future()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, end)
        with self._lock:
            self._ends.add(end)
        _futures.start(functools.partial(self._end_after, work, end))

    def _end_after(self, work: Work, end: Any) -> None:
        with contextlib.suppress(Exception):  # the script's own wait raises it
            work.wait()
        self._end(end)

    def _end(self, end: Any) -> None:
        with self._lock:
            if end in self._ends:
                self._ends.remove(end)
                end.set_result(None)

    def _end_all(self) -> None:
        with self._lock:
            for end in tuple(self._ends):
                self._end(end)

    def cut_short(self) -> None:
        with self._lock:  # which also waits for a range that is ending now
            if not self._ends:
                return
        thread = threading.Thread(target=self._end_all, name="covey-profiler")
        thread.start()
        thread.join()


_open = _OpenRanges()
os.register_at_fork(after_in_child=_open.__init__)  # type: ignore[misc]


@functools.cache
def _end_ranges_before_profilers() -> None:
    """A range that ended after its profiler would write into the records that the profiler has freed."""
    original = profiler._disable_profiler

    def disable_profiler(*arguments: Any, **named: Any) -> Any:
        _open.cut_short()
        return original(*arguments, **named)

    profiler._disable_profiler = disable_profiler


def _may_change_threads() -> bool:
    """NVTX, and the records that tie CUDA kernels to ranges, keep a stack for each thread, which that would upset."""
    return bool(torch._C._autograd._profiler_type() == ActiveProfilerType.KINETO and not torch.cuda.is_initialized())


def record(call: str, arguments: Sequence[Any], serve: Callable[[], Work]) -> Work:
    """Makes the call. A collective's arguments end with its options, and a message's with its tag."""
    title = call.removesuffix("_coalesced").removesuffix("_single")
    name = f"covey:{_TITLES.get(title, title)}"
    is_message = type(arguments[-1]) is int
    inputs = tensors_in(arguments[0 if is_message or len(arguments) < 3 else 1])
    if not (is_message or arguments[-1].asyncOp) or not _may_change_threads():
        with _RecordFunctionFast(name, inputs):
            return serve()
    _end_ranges_before_profilers()
    opened = torch.autograd._record_function_with_args_enter(name, *inputs)
    try:
        work = serve()
    except BaseException:
        torch.autograd._record_function_with_args_exit(opened)
        raise
    _open.follow(opened, work)
    return work
