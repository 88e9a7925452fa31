# Groups. The core collects a thread's calls; this holds their arrays and communicators until the outermost one ends.

cdef dict open_groups = {}  # the outermost of each thread
cdef bint extensions_open_groups = False  # one has looked up covey_group_begin in the capsule


cdef inline Group current_group():
    if not open_groups:
        return None
    return <Group>open_groups.get(PyThread_get_thread_ident())


cdef inline int refuse_foreign_group() except -1:
    """The core would defer a call to the end of an extension's group, and nothing would keep its arrays.

    A program that opens one itself, through covey.ffi, knows of that.
    """
    if extensions_open_groups and covey_group_depth() != 0:
        raise _errors.StateError("code outside Python has a group open on this thread; make the call once it has ended")
    return 0


cdef object current_task():
    asyncio = sys.modules.get("asyncio")
    return None if asyncio is None or asyncio._get_running_loop() is None else asyncio.current_task()


@cython.final
cdef class Group:
    """A `with` block whose collectives and messages run together when it ends. An exception drops them."""

    cdef list calls
    cdef list communicators
    cdef Group outermost  # None while this one is not open
    cdef Request started
    cdef object task  # asyncio's that opened it, if any
    cdef Py_ssize_t first_call
    cdef bint detached
    cdef bint in_core  # so that a signal handler or a host function cannot add a call

    def __cinit__(self, *, wait=True):
        self.detached = wait is not None and not wait

    cdef int require_own_task(self) except -1:
        """The core collects all of a thread's calls, but another task's would expect their results at once."""
        if self.task is not None and self.task is not current_task():
            raise _errors.StateError("another task of this thread awaits inside an open group; await after its block")
        return 0

    @property
    def request(self):
        """The request of a group with wait=False, once its block has ended."""
        if self.started is None:
            raise _errors.StateError("a group has a request only with wait=False, and once its block has ended")
        return self.started

    def wait(self, stream=None):
        """Waits as its request does."""
        self.request.wait(stream)

    def synchronize(self):
        """Blocks as its request does."""
        self.request.synchronize()

    def done(self):
        """Whether its request is done."""
        return self.request.done()

    def __await__(self):
        return self.request.__await__()

    def __enter__(self):
        cdef Group outermost = current_group()
        if self.outermost is not None:
            raise _errors.StateError("this group is already open")
        if outermost is not None:
            outermost.require_own_task()
        else:
            refuse_foreign_group()
        task = current_task()
        if outermost is not None and self.detached:
            raise ValueError("only the outermost group takes wait=False")
        check(covey_group_begin())
        if outermost is None:
            outermost = open_groups[PyThread_get_thread_ident()] = self
            self.calls = []
            self.communicators = []
            self.started = None
            self.task = task
        self.outermost = outermost
        self.first_call = len(outermost.calls)
        return self

    def __exit__(self, kind, error, traceback, /):
        cdef covey_request *request = NULL
        cdef covey_request **wanted = &request if self.detached else NULL
        cdef covey_status status
        cdef Group outermost = self.outermost
        if outermost is None or outermost is not current_group():
            raise _errors.StateError("a group must end on the thread that began it")
        self.outermost = None
        if kind is not None:
            status = covey_group_cancel()
            del outermost.calls[self.first_call:]
        elif outermost is not self:
            status = covey_group_end(NULL)
        else:
            self.in_core = True
            with nogil:
                status = covey_group_end(wanted)
            self.in_core = False
        if outermost is self:
            del open_groups[PyThread_get_thread_ident()]
            for comm in self.communicators:
                (<Communicator>comm).group = None
                (<Communicator>comm).unclaim()
            if request != NULL:
                self.started = request_of(request, self.calls, None)
        try:
            check(status)
        finally:
            if outermost is self:
                self.calls = self.communicators = self.task = None


def refuse_in_group(str what):
    if covey_group_depth() != 0:
        raise _errors.StateError(f"{what} needs its answer at once, so it cannot be in a group")
