"""The objects that calls return."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import WorkResult

from covey._core import Request
from covey._errors import Error
from covey.torch import _futures
from covey.torch._compiler import untraced
from covey.torch._job import Job

if TYPE_CHECKING:
    from covey.torch._channels import Channel, CudaChannel

Timeout = timedelta | float | None  # as PyTorch's own work takes it: 0 is no limit


def seconds_of(timeout: Timeout) -> float:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout or 0


def timed_out(timeout: Timeout) -> Exception:
    error: Exception = dist.DistBackendError(
        f"Covey caught collective operation timeout: the wait timed out after {seconds_of(timeout):g} s, and the work "
        "goes on"
    )
    return error


@untraced
class Work(dist.Work):  # type: ignore[misc]
    """Work that has ended, and the base of the rest."""

    def __init__(self, results: list[Tensor]) -> None:
        dist.Work.__init__(self)
        self._results = results

    def wait(self, timeout: Timeout = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def _check(self) -> None:
        """Raises the failure, if one is known by now."""

    def exception(self) -> Exception | None:
        try:
            self._check()
        except dist.DistBackendError as error:
            failure: Exception = error
            return failure
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Any:
        return _futures.completed(self._results, self._results[0].device if self._results else None)

    def _value(self) -> list[Tensor]:
        self.wait()
        return self._results

    def _finish(self) -> None:
        """Blocks until the work has ended, on the GPU too."""
        self.wait()

    def _outcome(self) -> Any:
        try:
            self._finish()
        except dist.DistBackendError as error:
            return WorkResult.TIMEOUT if isinstance(error.__cause__, TimeoutError) else WorkResult.COMM_ERROR
        return WorkResult.SUCCESS

    def get_future_result(self) -> Any:
        return _futures.after(self._outcome)


@untraced
class RequestWork(Work):
    """Work on the host, and messages on the GPU."""

    def __init__(self, channel: "Channel", request: Request[Any], job: Job, source: int | None = None) -> None:
        Work.__init__(self, job.results)
        self._channel = channel
        self._request = request
        self._job = job
        self._source = source
        self._copying = threading.Lock() if job.copies else None
        self._future = None

    def _ends_within(self, seconds: float) -> bool:
        descriptor = os.eventfd(0, os.EFD_CLOEXEC)
        try:
            self._request._notify(os.dup(descriptor))
            poller = select.poll()
            poller.register(descriptor, select.POLLIN)
            return bool(poller.poll(min(seconds * 1000, 2**31 - 1)))
        finally:
            os.close(descriptor)

    def wait(self, timeout: Timeout = None) -> bool:
        try:
            if timeout and not self._request.done() and not self._ends_within(seconds_of(timeout)):
                raise timed_out(timeout)
            self._request.wait()
        except Error as error:
            self._channel.uncopied.pop(self, None)
            raise self._channel.report(error) from error
        if self._copying is not None:
            with self._copying:
                self._job.copy_out()
            self._channel.uncopied.pop(self, None)
        return True

    def is_completed(self) -> bool:
        if not self._request.done():
            return False
        if self._copying is not None:
            self.exception()  # makes the copies
        return True

    def _check(self) -> None:
        if self._request.done():
            self.wait()

    def source_rank(self) -> int:
        if self._source is None:
            raise ValueError("only the work of a receive has a source rank")
        return self._source

    _source_rank = source_rank

    def get_future(self) -> Any:
        device = self._job.device
        if device is not None and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return _futures.completed(self._value(), device)
        if self._request.done() and self.exception() is None:  # C++ reads the value without waiting for the future
            if self._future is None or not self._future.done():
                self._future = _futures.completed(self._results, device)
        elif self._future is None:
            self._future = _futures.after(self._value, device)
        return self._future


@untraced
class ReductionWork(RequestWork):
    """An all-reduce on the host, which may be DDP's."""

    def get_future(self) -> Any:
        # A future keeps only the text of a failure. DDP waits for its futures at the end of the backward pass, so a
        # wait that comes just before that raises the failure itself.
        if self._future is None and torch._C._current_graph_task_id() != -1:
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        return super().get_future()


@untraced
class StreamWork(Work):
    """Work on the channel's side stream.

    The caching allocator knows only the caller's stream. So the buffers are held until that stream has waited, and if
    it never does the allocator is told of the side stream, which costs more and delays their reuse.
    """

    def __init__(
        self, channel: "CudaChannel", buffers: list[Tensor], results: list[Tensor], origin: Any, end: Any
    ) -> None:
        dist.Work.__init__(self)
        self._results = results
        self._channel = channel
        self._buffers = buffers
        self._origin = origin
        self._end = end
        self._future = None

    def __del__(self) -> None:
        self._channel.spare_events.append(self._end)  # a wait that is queued keeps to the record that it saw
        for buffer in self._buffers:
            with contextlib.suppress(RuntimeError):  # its storage may be gone, or CUDA itself
                buffer.record_stream(self._channel.side)

    def wait(self, timeout: Timeout = None) -> bool:
        channel = self._channel
        stream = channel.current_stream()
        self._end.wait(stream)
        if stream is self._origin:
            self._buffers = []
        if (timeout or channel.is_blocking) and not torch.cuda.is_current_stream_capturing():
            self._block(timeout)
        channel.check()
        return True

    def _block(self, timeout: Timeout) -> None:
        start = time.monotonic()
        while not self._end.query():  # a wait in the driver could not be interrupted
            waited = time.monotonic() - start
            if timeout and waited > seconds_of(timeout):
                raise timed_out(timeout)
            time.sleep(0 if waited < 0.001 else min(waited / 16, 0.01))

    def _finish(self) -> None:
        self._block(None)
        self._channel.check()

    def is_completed(self) -> bool:
        is_done: bool = self._end.query()
        return is_done

    def _check(self) -> None:
        self._channel.check()

    def get_future(self) -> Any:
        if self._future is None:
            if self._channel.is_blocking:
                self.wait()
            self._future = self._channel.future_after(self._end, self._results)
        return self._future


@untraced
class JointWork(Work):
    """Several works as one. Waiting for them ends with `then`."""

    def __init__(self, parts: list[Work], then: Callable[[], None] = lambda: None) -> None:
        Work.__init__(self, [tensor for part in parts for tensor in part.result()])
        self._parts = parts
        self._then = then

    def wait(self, timeout: Timeout = None) -> bool:
        for part in self._parts:
            part.wait(timeout)
        self._then()
        return True

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def exception(self) -> Exception | None:
        return next(filter(None, (part.exception() for part in self._parts)), None)

    def get_future(self) -> Any:
        parts = torch.futures.collect_all([part.get_future() for part in self._parts])
        return parts.then(lambda done: [tensor for part in done.value() for tensor in part.wait()])


@untraced
class RegisteredWork(JointWork):
    """Work that PyTorch has noted for `wait_tensor`. The note holds the tensors, and only that function drops it."""

    def __init__(self, work: Work, tensors: list[Tensor]) -> None:
        def forget() -> None:
            while tensors:
                torch.ops._c10d_functional.wait_tensor(tensors.pop())

        JointWork.__init__(self, [work], forget)
        self.get_future = work.get_future  # type: ignore[method-assign]
        self.source_rank = self._source_rank = work._source_rank


DONE = Work([])
