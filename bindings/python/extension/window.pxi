# One-sided calls, in elements, and flows. covey.Window adds the arrays.

cdef struct Part:
    uint64_t count
    covey_type type


cdef covey_signal_op signal_op_of(op) except -1:
    if op == "add":
        return COVEY_SIGNAL_ADD
    if op == "set":
        return COVEY_SIGNAL_SET
    raise ValueError(f"op is {op!r}, but a signal's is 'add' or 'set'")


cdef inline int signal_index_of(index, str what) except -1:
    return <int>integer(index, what, 0, COVEY_WINDOW_SIGNALS - 1)


cdef uint64_t signal_value_of(value) except? 0:
    try:
        return PyNumber_Index(value)
    except TypeError:
        raise TypeError(f"value must be an integer, not {type(value).__name__}") from None
    except OverflowError:
        raise ValueError(f"value is {value}, but must be from 0 to 2**64 - 1") from None


cdef class Window:
    cdef Communicator comm
    cdef Region region
    cdef Part *parts  # one for each rank
    cdef View framework  # of a GPU window's own array, whose framework gives the default stream
    cdef dict streams  # on which other extensions use it, each with its owner

    def __cinit__(self):
        self.streams = {}

    def __dealloc__(self):
        free(self.parts)

    def _attach(self, Communicator comm not None, Region region not None, layouts, local):
        if self.parts != NULL or region.window == NULL:
            raise TypeError("windows come from Communicator.window and register_window")
        self.parts = <Part *>calloc(comm.size, sizeof(Part))
        if self.parts == NULL:
            raise MemoryError()
        for rank in range(comm.size):
            shape, self.parts[rank].type = layouts[rank]
            self.parts[rank].count = math.prod(shape)
        if region.device != COVEY_DEVICE_HOST:
            self.framework = region.view or view_of(local, producer_of(local), "the window", False, 0)
        self.comm = comm
        self.region = region

    cdef covey_window *open_handle(self) except NULL:
        if self.region is None or not self.region.open or self.comm.handle == NULL:
            raise _errors.StateError("the window has been freed")
        return self.region.window

    cdef covey_window *claim(self) except NULL:
        """Reading arrays runs foreign code, and so other threads: only now is the handle safe. `finish` follows."""
        cdef covey_window *handle = self.open_handle()
        self.comm.claim(None)
        return handle

    cdef int finish(self, covey_status status) except -1:
        self.comm.unclaim()
        return check(status)

    cdef Call begin(self, stream, timeout):
        self.open_handle()
        cdef Call call = new_call(self.comm, None)
        call.options.memory = COVEY_MEMORY_HOST if self.framework is None else COVEY_MEMORY_GPU
        if timeout is not None:
            call.options.timeout = seconds(timeout, "timeout")
        if stream is not None:
            call.stream = stream
            call.options.stream = <void *><uintptr_t>_streams.stream_handle(stream)
        return call

    cdef int settle_stream(self, Call call) except -1:
        if self.framework is not None and call.stream is None and call.stream_source is None:
            self.framework.current_stream(&call.options.stream)
        return 0

    cdef int require_like(self, View view, int peer, str what) except -1:
        if view.type != self.parts[peer].type:
            raise TypeError(f"{what} is {_types.TYPES[view.type].name}, but rank {peer}'s part of the window is "
                            f"{_types.TYPES[self.parts[peer].type].name}")
        if (view.device == COVEY_DEVICE_HOST) != (self.framework is None):
            place = "host" if self.framework is None else "GPU"
            raise ValueError(f"{what} must be in {place} memory, as the window is")
        return 0

    cdef int64_t byte_offset(self, int peer, offset, uint64_t count) except -1:
        cdef int64_t first = integer(offset, "offset", INT64_MIN, INT64_MAX)
        cdef uint64_t size = self.parts[peer].count
        if first < 0 or <uint64_t>first > size or count > size - first:
            raise ValueError(f"{count} elements at offset {first} are outside rank {peer}'s part of the window, which "
                             f"has {size}")
        return first * covey_type_size(self.parts[peer].type)

    def put(self, x, peer, offset=0, *, signal=None, value=1, op="add", stream=None, timeout=None):
        """Writes x into the peer's part, from element `offset` on. With `signal`, an index, it then signals."""
        cdef Call call = self.begin(stream, timeout)
        cdef int chosen = self.comm.rank_of(peer, "peer")
        cdef int index = -1 if signal is None else signal_index_of(signal, "signal")
        cdef uint64_t amount = signal_value_of(value)
        cdef covey_signal_op change = signal_op_of(op)
        if index < 0 and (amount != 1 or change != COVEY_SIGNAL_ADD):
            raise ValueError("value= and op= describe a signal, so they need signal=, its index")
        if signal is True or signal is False:
            raise TypeError("signal is the index of one, not a bool")
        call.read(x)
        self.require_like(call.input, chosen, "x")
        cdef size_t start = self.byte_offset(chosen, offset, call.input.count)
        cdef size_t size = call.input.count * covey_type_size(call.input.type)
        self.settle_stream(call)
        cdef covey_window *handle = self.claim()
        with nogil:
            if index < 0:
                status = covey_window_put(handle, chosen, start, call.source, size, &call.options)
            else:
                status = covey_window_put_signal(handle, chosen, start, call.source, size, index, amount, change,
                                                 &call.options)
        self.finish(status)

    def get(self, out, peer, offset=0, *, stream=None, timeout=None):
        """Fills `out` from the peer's part, from element `offset` on, and returns it."""
        cdef Call call = self.begin(stream, timeout)
        cdef int chosen = self.comm.rank_of(peer, "peer")
        call.write(out, "out")
        self.require_like(call.output, chosen, "out")
        cdef size_t start = self.byte_offset(chosen, offset, call.output.count)
        cdef size_t size = call.output.count * covey_type_size(call.output.type)
        self.settle_stream(call)
        cdef covey_window *handle = self.claim()
        with nogil:
            status = covey_window_get(handle, chosen, start, call.target, size, &call.options)
        self.finish(status)
        return out

    def signal(self, peer, index=0, value=1, op="add", *, stream=None, timeout=None):
        """Adds to or sets the peer's signal, after all that this rank has put into that peer's part."""
        cdef Call call = self.begin(stream, timeout)
        cdef int chosen = self.comm.rank_of(peer, "peer")
        cdef int which = signal_index_of(index, "index")
        cdef uint64_t amount = signal_value_of(value)
        cdef covey_signal_op change = signal_op_of(op)
        self.settle_stream(call)
        cdef covey_window *handle = self.claim()
        with nogil:
            status = covey_window_signal(handle, chosen, which, amount, change, &call.options)
        self.finish(status)

    def wait(self, index=0, value=1, *, stream=None, timeout=None):
        """Waits until this rank's signal is at least `value`, and resets nothing. On a GPU the stream waits."""
        cdef Call call = self.begin(stream, timeout)
        cdef int which = signal_index_of(index, "index")
        cdef uint64_t amount = signal_value_of(value)
        self.settle_stream(call)
        cdef covey_window *handle = self.claim()
        with nogil:
            status = covey_window_wait(handle, which, amount, &call.options)
        self.finish(status)

    def read_signal(self, index=0):
        """This rank's signal as it is now. It waits for no stream."""
        cdef int which = signal_index_of(index, "index")
        cdef uint64_t value = 0
        cdef covey_window *handle = self.claim()
        with nogil:
            status = covey_window_read_signal(handle, which, &value)
        self.finish(status)
        return value

    cdef int take_fetched(self, Call call, fetch, int peer, uint64_t count) except -1:
        cdef covey_type type = self.parts[peer].type
        if fetch is True and call.input is not None:
            fetch = call.new_like(call.input, call.input.shape(), type)
        elif fetch is True and self.framework is not None:
            fetch = call.new_like(self.framework, (1,), type)
        elif fetch is True:
            fetch, call.unwrap = _frameworks.wrap_scalar(_types.to_numpy(type).type(), None)[0], ITEM
        call.write(fetch, "fetch")
        self.require_like(call.output, peer, "fetch")
        if call.output.count != count:
            raise ValueError(f"fetch has {call.output.count} elements, but x has {count}")
        return 0

    def atomic_add(self, x, peer, offset=0, *, fetch=None, stream=None, timeout=None):
        """Adds x, an array or a number, to the peer's elements, each atomically.

        With `fetch` it returns what they held: in that array, or if it is True in a new one.
        """
        cdef Call call = self.begin(stream, timeout)
        cdef int chosen = self.comm.rank_of(peer, "peer")
        cdef covey_type type = self.parts[chosen].type
        cdef uint64_t count = 1
        if not ATOMIC_TYPES >> type & 1:
            raise TypeError(f"atomic_add takes integers and floats of 32 or 64 bits, but rank {chosen}'s part of the "
                            f"window is {_types.TYPES[type].name}")
        if producer_of(x).kind == SCALAR:
            call.source = call.hold_number(x, type, "x")
        else:
            call.read(x)
            self.require_like(call.input, chosen, "x")
            count = call.input.count
        cdef size_t start = self.byte_offset(chosen, offset, count)
        if fetch is not None and fetch is not False:
            self.settle_stream(call)
            self.take_fetched(call, fetch, chosen, count)
        if call.input is None:
            call.options.memory = COVEY_MEMORY_AUTO
        self.settle_stream(call)
        cdef covey_window *handle = self.claim()
        with nogil:
            status = covey_window_atomic_add(handle, chosen, start, call.source, call.target, count, type,
                                             &call.options)
        self.finish(status)
        return call.result()

    def flush(self, *, stream=None, timeout=None):
        """Waits until this rank's puts, additions and signals have arrived. On a GPU it is the stream that waits."""
        cdef Call call = self.begin(stream, timeout)
        self.settle_stream(call)
        cdef covey_window *handle = self.claim()
        with nogil:
            status = covey_window_flush(handle, &call.options)
        self.finish(status)

    def free(self):
        """Collective. Ends it. Arrays that were taken from it stay valid."""
        if self.region is not None:
            self.region.free(self.comm, list(self.streams))

    def reaches(self, peer):
        """Whether loads and stores reach the peer's part, so that peer() gives an array of it."""
        self.open_handle()
        cdef int chosen = self.comm.rank_of(peer, "peer")
        return bool(covey_window_reaches(self.open_handle(), chosen))

    @property
    def handle_address(self):
        """The covey_window pointer as an integer, for covey.ffi and C code. The handle stays this object's."""
        return <uintptr_t>self.open_handle()

    @property
    def device_handle(self):
        """The covey_device_window pointer as an integer, for kernels that are launched by other means."""
        cdef void *address = NULL
        cdef covey_window *handle = self.claim()
        with nogil:
            status = covey_window_device_handle(handle, &address)
        self.finish(status)
        return <uintptr_t>address

    def _device_table(self, bint of_signals):
        cdef const void *table = NULL
        cdef covey_window *handle = self.claim()
        with nogil:
            status = covey_window_device_tables(handle, NULL if of_signals else &table, &table if of_signals else NULL)
        self.finish(status)
        return <uintptr_t>table


cdef object ITEM = operator.methodcaller("item")
cdef unsigned ATOMIC_TYPES = sum([1 << index for index, entry in enumerate(_types.TYPES)
                                  if entry.kind in "iuf" and entry.bytes >= 4])
