# The ways to create a communicator. Each takes the subclass to make, and checks its arguments before it joins.

@cython.final
cdef class Config:
    cdef covey_config config
    cdef bytes name

    def __cinit__(self, *, timeout=None, connect_timeout=None, name=None, device=None, max_blocks=None,
                  copy_engine=False, blocking=True, share=False):
        self.config.size = sizeof(covey_config)
        self.config.timeout = seconds(timeout, "timeout")
        self.config.connect_timeout = seconds(connect_timeout, "connect_timeout")
        self.config.interrupt = poll_interrupt
        self.config.device = COVEY_DEVICE_AUTO if device is None else small_integer(device, "device", 0)
        self.config.max_blocks = 0 if max_blocks is None else small_integer(max_blocks, "max_blocks", 1)
        self.config.flags = ((COVEY_CONFIG_COPY_ENGINE if copy_engine else 0) | (COVEY_CONFIG_SHARE if share else 0) |
                             (0 if blocking else COVEY_CONFIG_NONBLOCKING))
        if name is not None:
            self.name = c_string(name, "name")
            self.config.name = self.name


cdef Communicator adopt(kind, covey_comm *handle, covey_status status):
    cdef Communicator comm = None
    if handle != NULL:
        comm = kind.__new__(kind)
        comm.take_over(handle, weakref.ref(comm))
    check(status)
    return comm


def unique_id():
    """Names a communicator that is about to exist, for covey.connect. It holds a secret, so pass it on privately."""
    cdef covey_unique_id made
    with nogil:
        status = covey_unique_id_create(&made)
    check(status)
    return (<char *>made.bytes)[:COVEY_UNIQUE_ID_BYTES]


def create_from_environment(kind, Config config not None):
    cdef covey_comm *handle = NULL
    with nogil:
        status = covey_comm_create_from_environment(&config.config, &handle)
    return adopt(kind, handle, status)


cdef int run_all_gather(void *context, const void *mine, void *everyone, size_t size) noexcept with gil:
    cdef list state = <list>context
    try:
        function, ranks = state
        pieces = [bytes(piece) for piece in function((<const char *>mine)[:size])]
        if [len(piece) for piece in pieces] != [size] * ranks:
            raise ValueError(f"the all-gather function must return {ranks} pieces of {size} bytes")
        # Not by joining: some releases of Cython cannot compile a module whose only bytes constant is empty.
        for rank, piece in enumerate(pieces):
            memcpy(<char *>everyone + <size_t>rank * size, <char *>piece, size)
    except BaseException as error:
        state.append(error)
        return 1
    return 0


def create(kind, through, rank, size, Config config not None):
    cdef int ranks = small_integer(size, "size", 1)
    cdef int mine = <int>integer(rank, "rank", 0, ranks - 1)
    cdef covey_comm *handle = NULL
    cdef covey_unique_id known
    cdef const char *address
    if isinstance(through, str):
        encoded = c_string(through, "the address")
        address = encoded
        with nogil:
            status = covey_comm_connect(address, mine, ranks, &config.config, &handle)
    elif isinstance(through, bytes):
        if len(through) != COVEY_UNIQUE_ID_BYTES:
            raise ValueError(f"a unique id has {COVEY_UNIQUE_ID_BYTES} bytes, not {len(through)}")
        memcpy(known.bytes, <char *>through, COVEY_UNIQUE_ID_BYTES)
        with nogil:
            status = covey_comm_create(&known, mine, ranks, &config.config, &handle)
    elif callable(through):
        state = [through, ranks]
        with nogil:
            status = covey_comm_create_from_callback(run_all_gather, <void *>state, mine, ranks, &config.config,
                                                     &handle)
        if len(state) > 2:
            raise state[2]
    else:
        raise TypeError(f"connect takes an address, a unique id or a function, not {type(through).__name__}")
    return adopt(kind, handle, status)


def create_all(kind, list devices, Config config not None):
    cdef int size = len(devices)
    cdef covey_comm **handles = <covey_comm **>calloc(size, sizeof(covey_comm *) + sizeof(int))
    if handles == NULL:
        raise MemoryError()
    cdef int *ordinals = <int *>(handles + size)
    try:
        for rank, device in enumerate(devices):
            ordinals[<int>rank] = COVEY_DEVICE_AUTO if device is None else small_integer(device, "device", 0)
        with nogil:
            status = covey_comm_create_all(size, ordinals, &config.config, handles)
        check(status)
        return [adopt(kind, handles[index], COVEY_OK) for index in range(size)]
    finally:
        free(handles)


def split(Communicator parent not None, color, key, Config config not None):
    cdef int chosen = COVEY_COLOR_NONE if color is None else small_integer(color, "color", 0)
    cdef int order = small_integer(key, "key", -0x80000000)
    cdef covey_comm *child = NULL
    cdef covey_comm *handle = parent.claim(None)
    with nogil:
        status = covey_comm_split(handle, chosen, order, &config.config, &child)
    parent.unclaim()
    return adopt(type(parent), child, status)
