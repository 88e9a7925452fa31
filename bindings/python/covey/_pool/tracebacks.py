"""A rank's exceptions as reports, without the pool's own frames."""

import itertools
import os
import time
import traceback
from collections.abc import Iterable
from types import FrameType

from covey import _outcome
from covey._rank_process import Report

_FOLDER = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(_FOLDER) + os.sep


def _of_the_user(frames: Iterable[traceback.FrameSummary], was_stopped: bool) -> traceback.StackSummary:
    """Where inside Covey a rank was stopped is of no interest, and would keep the ranks' tracebacks from folding."""

    def is_noise(frame: traceback.FrameSummary) -> bool:
        name = frame.filename
        if name.startswith(_PACKAGE):
            return was_stopped or os.path.dirname(name) == _FOLDER or name == _outcome.__file__
        return frame.name.startswith("covey._core.")

    return traceback.StackSummary.from_list([frame for frame in frames if not is_noise(frame)])


def report(error: BaseException, stopped: bool = False) -> Report:
    whole = Report.of(error)
    consequence = whole.consequence or (stopped and isinstance(error, KeyboardInterrupt))
    described = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = described
    while part:
        part.stack = _of_the_user(part.stack, consequence)
        part = part.__cause__ or part.__context__
    return whole._replace(trace="".join(described.format()), consequence=consequence)


def left_running(frame: FrameType | None) -> Report:
    frames = traceback.extract_stack(frame) if frame else ()
    stack = _of_the_user(itertools.dropwhile(lambda each: not each.filename.startswith(_FOLDER), frames), True)
    summary = "KeyboardInterrupt: the call has not returned"
    trace = "".join(["Traceback (most recent call last):\n", *stack.format(), summary])
    return Report(time.monotonic(), True, None, summary, trace)
