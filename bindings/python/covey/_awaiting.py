"""Awaits a request on an asyncio loop, through an eventfd, so that no thread waits for it."""

import asyncio
import os
from typing import TypeVar

from covey._core import Request

_T = TypeVar("_T")


async def completion(request: "Request[_T]") -> _T:
    """Cancelling this leaves the work running."""
    if not request.done():
        loop = asyncio.get_running_loop()
        finished = asyncio.Event()
        descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        try:
            request._notify(os.dup(descriptor))
            loop.add_reader(descriptor, finished.set)
            await finished.wait()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)
    return request.synchronize()
