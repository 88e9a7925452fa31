# Requests. Each stays in `unfinished`, with its arrays, until its work is seen to be done, whoever else holds it.

cdef object unfinished = collections.deque()


cdef void signal_descriptor(void *context) noexcept nogil:
    # It owns the descriptor, so a waiter that has given up leaves nothing dangling. It never needs the GIL.
    cdef uint64_t one = 1
    write_descriptor(<int><intptr_t>context, &one, sizeof(one))
    close_descriptor(<int><intptr_t>context)


@cython.final
cdef class Request:
    """Work that was started with wait=False. It goes on, and keeps its arrays alive, even if this is dropped."""

    cdef covey_request *handle
    cdef list calls
    cdef Call single  # None for a group

    def __init__(self):
        raise TypeError("requests come from calls with wait=False")

    def __dealloc__(self):
        if self.handle != NULL:
            covey_request_free(self.handle)

    @classmethod
    def __class_getitem__(cls, item):
        return cls

    cdef int forget(self) except -1:
        if unfinished and unfinished[-1] is self:
            unfinished.pop()
        forget_finished(False)
        return 0

    def done(self):
        """Whether the work has ended, well or not. Never waits; wait() then gives the result or raises the failure."""
        if self.handle == NULL or covey_request_test(self.handle) == COVEY_IN_PROGRESS:
            return False
        self.forget()
        return True

    def wait(self, stream=None):
        """Returns the call's result, once host work is done and the stream is ordered after GPU work.

        The stream is by default the framework's current one, or if the arrays have no framework, the call's.
        """
        cdef covey_status status
        cdef void *handle = NULL
        cdef Call call
        cdef list streams = []
        for call in self.calls:
            if call.options.memory != COVEY_MEMORY_GPU:
                continue
            if stream is not None:
                handle = <void *><uintptr_t>_streams.stream_handle(stream)
            elif call.first is None or call.first.producer.kind == OTHER or not call.first.current_stream(&handle):
                handle = call.options.stream
            if <uintptr_t>handle not in streams:
                streams.append(<uintptr_t>handle)
        if not streams:
            return self.synchronize()
        for address in streams:
            handle = <void *><uintptr_t>address
            with nogil:
                status = covey_request_order(self.handle, handle)
            check(status)
        return None if self.single is None else self.single.result()

    def synchronize(self):
        """Blocks this thread until the work is done, on the GPU too, and returns the call's result."""
        cdef covey_status status
        with nogil:
            status = covey_request_wait(self.handle)
        check(status)
        self.forget()
        return None if self.single is None else self.single.result()

    def __await__(self):
        from covey._awaiting import completion
        return completion(self).__await__()

    def _notify(self, int descriptor):
        """Takes over an eventfd, and signals it when the work is done."""
        cdef covey_status status
        with nogil:
            status = covey_request_notify(self.handle, signal_descriptor, <void *><intptr_t>descriptor)
        if status != COVEY_OK:
            close_descriptor(descriptor)
        check(status)


cdef Request request_of(covey_request *handle, list calls, Call single):
    cdef Request request = Request.__new__(Request)
    request.handle = handle
    request.calls = calls
    request.single = single
    unfinished.append(request)
    return request


cdef int forget_finished(bint thorough) except -1:
    """Unless thorough, it stops at the first unfinished request, so a call costs the same however many there are."""
    cdef Request request
    for _ in range(len(unfinished)):
        if not unfinished:  # freeing arrays runs foreign code, and so other threads
            break
        request = unfinished.popleft()
        if covey_request_test(request.handle) == COVEY_IN_PROGRESS:
            unfinished.append(request)
            if not thorough:
                break
    return 0


def communicators_with_requests():
    """The communicators that unfinished requests use."""
    forget_finished(True)
    return {(<Call>call).comm for request in list(unfinished) for call in (<Request>request).calls}
