# Windows, registered buffers and shareable allocations, as bare handles. covey.Window gives them shapes and arrays.

cdef int wait_for_gpu(int device) except -1:
    # Kernels that Covey never saw may still use the memory, and unmapping does not wait for them as cudaFree does.
    if device >= 0 and not sys.is_finalizing():
        from covey._driver import synchronize
        synchronize(device)
    return 0


@cython.final
cdef class Allocation:
    """Zeroed memory that can always be shared."""

    cdef void *memory
    cdef int device
    cdef int process

    def __cinit__(self, int device, size_t size):
        self.device = device
        self.process = getpid()
        with nogil:
            status = covey_memory_allocate(device, size or 1, &self.memory)
        check(status)

    def __dealloc__(self):
        if self.memory == NULL or self.process != getpid():
            return
        wait_for_gpu(self.device)
        with nogil:
            covey_memory_free(self.memory)

    @property
    def address(self):
        return <uintptr_t>self.memory


@cython.final
@cython.no_gc
cdef class Region:
    """A window or a registered buffer. Its communicator holds it until it is freed; arrays hold it after that."""

    cdef covey_window *window
    cdef covey_buffer *buffer
    cdef View view  # of the caller's memory
    cdef int process
    cdef bint open  # until free(); closing the communicator ends it too
    cdef readonly int device
    cdef readonly bint shared

    def __dealloc__(self):
        if self.window == NULL or self.process != getpid():
            return
        wait_for_gpu(self.device)
        with nogil:
            covey_window_release(self.window)

    @property
    def layout(self):
        """The shape and type of the caller's memory."""
        return self.view.shape(), self.view.type

    def part(self, int rank):
        """That rank's size in bytes, and the type and the label that it stated."""
        return (covey_window_bytes(self.window, rank), covey_window_type(self.window, rank),
                <bytes>covey_window_label(self.window, rank))

    def is_open(self, Communicator comm not None):
        return comm.handle != NULL and self.open

    def address(self, Communicator comm not None, rank):
        cdef int chosen = comm.rank_of(rank, "rank")
        if self.window == NULL or not self.is_open(comm):
            raise _errors.StateError("the window has been freed")
        if chosen == comm.rank:
            return <uintptr_t>covey_window_local(self.window)
        return <uintptr_t>covey_window_peer(self.window, chosen)

    def free(self, Communicator comm not None, streams=()):
        """It first waits for the streams, under the claim, which keeps other extensions from queueing more."""
        cdef uintptr_t stream
        if not self.is_open(comm):
            return
        if self.window != NULL:
            refuse_in_group("free")
        comm.claim(None)
        for stream in streams:
            with nogil:
                status = covey_stream_synchronize(self.device, <void *>stream)
            if status == COVEY_ERROR_STATE:  # it is capturing. After any other error it runs no work
                comm.unclaim()
                check(status)
        self.open = False
        comm.regions.remove(self)
        with nogil:
            status = covey_window_free(self.window) if self.window != NULL else covey_buffer_deregister(self.buffer)
        comm.unclaim()
        check(status)

    def settle(self, Communicator comm not None, double seconds):
        """Whether the peers have answered the offer of a buffer within that time."""
        if self.buffer == NULL or not self.is_open(comm):
            raise _errors.StateError("the registration has ended")
        comm.claim(None)
        with nogil:
            status = covey_buffer_settle(self.buffer, seconds)
        self.describe()
        comm.unclaim()
        if status == COVEY_IN_PROGRESS:
            return False
        check(status)
        return True

    cdef void describe(self) noexcept:
        self.process = getpid()
        if self.window != NULL:
            covey_window_retain(self.window)
            self.device = covey_window_device(self.window)
            self.shared = covey_window_is_shared(self.window)
        elif self.buffer != NULL:
            self.shared = covey_buffer_is_shared(self.buffer)

    cdef Region opened(self, Communicator comm, covey_status status):
        comm.unclaim()
        self.describe()
        if status == COVEY_OK:
            self.open = True
            comm.regions.append(self)
        check(status)
        return self


cdef extern from * nogil:
    """
    typedef struct orphan { struct orphan *next; void *view; } orphan;
    static orphan *_Atomic orphans;
    static orphan *take_orphans(void) { return atomic_exchange(&orphans, NULL); }
    static void add_orphan(orphan *added)
    {
        added->next = orphans;
        while (!atomic_compare_exchange_weak(&orphans, &added->next, added)) {}
    }
    """
    ctypedef struct orphan:  # a reference to a view, which a thread without the GIL has given up
        orphan *next
        void *view
    orphan *take_orphans()
    void add_orphan(orphan *)


cdef int drop_orphans(void *unused) except -1:
    cdef orphan *remaining = take_orphans()
    while remaining != NULL:
        dropped, remaining = remaining, remaining.next
        Py_DECREF(<object>dropped.view)
        free(dropped)
    return 0


cdef void release_view(void *view) noexcept nogil:
    # Another binding may end its window after the interpreter, or on a thread that must not wait for the GIL.
    if not Py_IsInitialized():
        return
    if PyGILState_GetThisThreadState() != NULL:
        drop_owner(view)
        return
    cdef orphan *added = <orphan *>calloc(1, sizeof(orphan))
    if added != NULL:
        added.view = view
        add_orphan(added)
        Py_AddPendingCall(drop_orphans, NULL)  # Python queues only a few, so any one of them drops all


cdef Region create_window(Communicator comm, View view, shape, covey_type type, size_t size, int device):
    """Of the view's memory, or with None of new memory."""
    cdef Region region = Region.__new__(Region)
    cdef bytes label = "".join([f"{extent}," for extent in shape] or ",").encode()[:COVEY_WINDOW_LABEL_BYTES - 1]
    cdef covey_window_config config
    memset(&config, 0, sizeof(config))
    config.size, config.bytes, config.device, config.type, config.label = sizeof(config), size, device, type, label
    region.view = view
    cdef covey_comm *handle = comm.claim(None)
    if view is not None:
        # Ranks of this process reach the array at its own address, so their windows hold it too.
        Py_INCREF(view)
        config.flags, config.memory = COVEY_WINDOW_REGISTER, view.data
        config.release, config.context = release_view, <void *>view
    with nogil:
        status = covey_window_create(handle, &config, &region.window)
    return region.opened(comm, status)


def allocate_window(Communicator comm not None, shape, covey_type type, size_t size, int device):
    return create_window(comm, None, shape, type, size, device)


def register(Communicator comm not None, x, bint as_window, bint waits=True):
    cdef View view = view_of(x, producer_of(x), "x", True, 0)
    cdef size_t size = view.count * covey_type_size(view.type)
    if as_window:
        return create_window(comm, view, view.shape(), view.type, size, COVEY_DEVICE_AUTO)
    cdef Region region = Region.__new__(Region)
    region.view = view
    cdef covey_comm *handle = comm.claim(None)
    with nogil:
        if waits:
            status = covey_buffer_register(handle, view.data, size, &region.buffer)
        else:
            status = covey_buffer_offer(handle, view.data, size, &region.buffer)
    return region.opened(comm, status)
