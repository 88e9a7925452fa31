"""A channel is one of a group's communicators, made safe for threads, with the ways to run a job on it."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _core
from covey._communicator import Communicator
from covey._errors import Error
from covey.torch import _blocks, _futures, _segments, _watchdog
from covey.torch._failures import Roster
from covey.torch._job import Job
from covey.torch._shortcuts import REFUSALS, Direct, all_reduce
from covey.torch._work import DONE, ReductionWork, RequestWork, StreamWork, Work

Options = dict[str, Any]  # those that every call of a communicator takes

_FEW_BYTES = 1 << 16  # such a call takes few blocks anyway
_AS_REQUEST = {"wait": False}


def _new_event() -> Any:
    """torch.cuda.Event only wraps each of its methods, and a call uses four."""
    return torch._C._CudaEventBase(enable_timing=False)


class Channel:
    """For host memory."""

    def __init__(self, comm: Communicator, roster: Roster) -> None:
        self.comm = comm
        self.roster = roster
        self.lock = threading.RLock()  # so that a signal handler's call is refused, and does not hang
        self.is_reported = False  # the script knows of its failure
        self._sharing = _segments.Sharing(comm, self.lock)
        self.uncopied: dict[Work, None] = {}  # whose results are not in place until somebody looks

    def report(self, error: Error) -> Exception:
        try:
            self.comm.check()
        except Error:  # else it was a refusal, and a failure that comes later is still news
            self.is_reported = True
            _watchdog.note_report()
        return self.roster.translate(error)

    def check(self) -> None:
        try:
            if not self.comm.closed:
                self.comm.check()
        except Error as error:
            raise self.report(error) from error

    def _submit(self, job: Job, options: Options, wait: bool = True) -> Any:
        """Returns the request, unless it is to `wait`."""
        comm = self.comm
        try:
            with self.lock:
                if _segments.in_use:
                    self._sharing.cover(*job.buffers)
                if len(job.steps) == 1:
                    method, arguments, rest = job.steps[0]
                    if wait:
                        return method(comm, *arguments, **rest, **options)
                    return method(comm, *arguments, **rest, **options, wait=False)
                with _core.Group(wait=wait) as together:
                    for method, arguments, rest in job.steps:
                        method(comm, *arguments, **rest, **options)
                return None if wait else together.request
        except Error as error:
            raise self.report(error) from error

    def call(self, buffers: Sequence[Tensor], method: Callable[..., Any], arguments: Any, options: Options) -> Any:
        """What any method of the communicator returns."""
        try:
            with self.lock:
                if _segments.in_use:
                    self._sharing.cover(*buffers)
                return method(self.comm, *arguments, **options)
        except Error as error:
            raise self.report(error) from error

    def start(self, job: Job, options: Options, source: int | None = None) -> Work:
        """Runs the job as a request, which waits for no other."""
        kind = ReductionWork if job.steps[0][0] is Communicator.all_reduce else RequestWork
        work = kind(self, self._submit(job, options, wait=False), job, source)
        if job.copies:
            self.catch_up()
            self.uncopied[work] = None
        return work

    def catch_up(self) -> None:
        """Puts the results of the work that has ended in place, for scripts that follow it with a barrier."""
        for work in tuple(self.uncopied):
            work.is_completed()

    def run(self, job: Job, options: Options, is_async: bool) -> Work:
        if is_async:
            return self.start(job, options)
        self._submit(job, options)
        if self.uncopied:
            self.catch_up()
        if job.copies:
            job.copy_out()
        return DONE

    def _take(self, direct: Direct, options: Options) -> Any:
        """What the communicator returns, or None if it refuses the call."""
        shortcut, tensor, result, given = direct
        try:
            with self.lock:
                if _segments.in_use:
                    self._sharing.cover(*([tensor] if tensor is result else [tensor, result]))
                return shortcut(self.comm, tensor, result, given, options)
        except Error as error:
            raise self.report(error) from error
        except REFUSALS:
            return None

    def try_shortcut(self, direct: Direct, options: Options, is_async: bool) -> Work | None:
        """None means that nothing was sent."""
        if self.uncopied:
            return None
        if not is_async:
            return None if self._take(direct, options) is None else DONE
        request = self._take(direct, _AS_REQUEST | options)
        if request is None:
            return None
        job = Job()
        job.results.append(direct[2])
        return (ReductionWork if direct[0] is all_reduce else RequestWork)(self, request, job)

    def abort(self) -> None:
        self.is_reported = True
        _watchdog.note_report()
        with contextlib.suppress(Error):
            self.comm.abort()

    def close(self) -> None:
        with self.lock, contextlib.suppress(Error):  # a failure belongs to the work that it ended
            self.comm.close()
        self.catch_up()


class CudaChannel(Channel):
    """Runs a call on the current stream, or an asynchronous one on a side stream."""

    def __init__(self, comm: Communicator, roster: Roster) -> None:
        super().__init__(comm, roster)
        self.is_blocking = _watchdog.waits_block()
        self.created_at = time.monotonic()
        self.device: Any = None
        self.index: Any = None
        self.side: Any = None
        self._beside: Options = {}
        self._local_size = comm.local_size
        self._has_own_budget = _blocks.is_set_by_user()
        self._budget: _blocks.Budget | None = None
        self._priorities: dict[int, int] = {}
        self._streams: dict[int, Any] = {}  # by handle, since making the object costs more than a launch
        self._fork: Any = None
        self.spare_events: list[Any] = []
        self._latest: Any = None  # the event that ends the side stream. A weak reference to one would dangle
        self._is_watched = _watchdog.ends_process()

    def _bind(self, device: Any) -> None:
        with self.lock:
            if self.device is None:
                self.side, self._fork = torch.cuda.Stream(device, priority=-1), _new_event()
                self._beside = {"stream": self.side.cuda_stream}
                self._budget = None if self._has_own_budget else _blocks.budget_for(device.index, self._local_size)
                self.index, self.device = device.index, device
                if self._is_watched:
                    _watchdog.watch(self)
        if self.device != device:
            raise ValueError(
                f"this group's CUDA tensors have been on {self.device}, and this one is on {device}; a rank has one "
                "GPU in a group, so call torch.cuda.set_device first, or make another group"
            )

    def current_stream(self) -> Any:
        handle = torch._C._cuda_getCurrentRawStream(self.index)
        stream = self._streams.get(handle)
        if stream is None:
            stream = self._streams[handle] = torch.cuda.current_stream(self.index)
        return stream

    def _has_high_priority(self, stream: Any) -> bool:
        handle = stream.cuda_stream
        if handle not in self._priorities and not torch.cuda.is_current_stream_capturing():  # which a query may spoil
            self._priorities[handle] = stream.priority
        return self._priorities.get(handle, 0) < 0

    def _budgeted(self, budget: _blocks.Budget, options: Options, is_async: bool) -> Options:
        """DDP overlaps asynchronous calls in the backward pass, and FSDP2 blocking ones on high-priority streams."""
        overlaps = (
            torch._C._current_graph_task_id() != -1 if is_async else self._has_high_priority(self.current_stream())
        )
        return options | (budget.overlapping if overlaps else budget.alone)

    def call(self, buffers: Sequence[Tensor], method: Callable[..., Any], arguments: Any, options: Options) -> Any:
        if buffers[0].device != self.device:
            self._bind(buffers[0].device)
        if self._budget:
            options = self._budgeted(self._budget, {}, False) | options
        result = super().call(buffers, method, arguments, options)
        if self.is_blocking and not torch.cuda.is_current_stream_capturing():
            self.drain()
        return result

    def start(self, job: Job, options: Options, source: int | None = None) -> Work:
        if job.device != self.device:
            self._bind(job.device)
        if self._budget:
            options = options | self._budget.alone
        return RequestWork(self, self._submit(job, options, wait=False), job, source)

    def run(self, job: Job, options: Options, is_async: bool) -> Work:
        if job.device != self.device:
            self._bind(job.device)
        if self._budget:
            options = self._budgeted(self._budget, options, is_async)
        if not is_async and not self.is_blocking:
            self._submit(job, options)
            if job.copies:
                job.copy_out()
            return DONE
        work = self._run_beside(self._submit_and_copy, job, options, job.buffers, job.results)
        assert work is not None
        if not is_async:
            work.wait()
        return work

    def _submit_and_copy(self, job: Job, options: Options) -> bool:
        self._submit(job, options)
        if job.copies:
            with torch.cuda.stream(self.side):
                job.copy_out()
        return True

    def try_shortcut(self, direct: Direct, options: Options, is_async: bool) -> Work | None:
        _, tensor, result, _ = direct
        if self.is_blocking or result.get_device() != self.index:
            return None
        if self._budget and tensor.nbytes > _FEW_BYTES:
            options = self._budgeted(self._budget, options, is_async)
        if is_async:
            buffers = [result] if tensor is result else [result, tensor]
            return self._run_beside(self._take, direct, options, buffers, [result])
        return None if self._take(direct, options) is None else DONE

    def _run_beside(
        self, launch: Callable[..., Any], call: Any, options: Options, buffers: list[Tensor], results: list[Tensor]
    ) -> Work | None:
        origin, side = self.current_stream(), self.side
        with self.lock:
            self._fork.record(origin)
            self._fork.wait(side)
            try:
                if launch(call, self._beside | options) is None:
                    return None
            except BaseException:
                origin.wait_stream(side)  # a failed call may still write, and a capture must be joined
                raise
            self._latest = end = self.spare_events.pop() if self.spare_events else _new_event()
            end.record(side)
        return StreamWork(self, buffers, results, origin, end)

    def _stream_after(self, end: Any) -> Any:
        """A stream that has reached `end`, and if possible holds nothing later."""
        if self._latest is end:
            return self.side
        stream = torch.cuda.Stream(self.device)
        end.wait(stream)
        return stream

    def future_after(self, end: Any, results: list[Tensor]) -> Any:
        """This does what torch.cuda.stream does, which takes longer than the launch to find out the device."""
        stream = self._stream_after(end)
        with torch.cuda.device(self.index):
            before = torch.cuda.current_stream(self.index)
            torch.cuda.set_stream(stream)
            try:
                return _futures.completed(results, self.device)
            finally:
                torch.cuda.set_stream(before)

    def drain(self) -> None:
        """Blocks until the current stream and the side stream are done."""
        if self.device is not None:
            self.current_stream().synchronize()
            self.side.synchronize()
            self.check()

    def close(self) -> None:
        try:
            _watchdog.require_sound(self)
        finally:
            super().close()
