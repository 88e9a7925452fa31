# Python values as arguments of the caller's own code: a kernel, or a custom op. The core checks and converts them.

cdef union Number:
    int64_t signed_value
    uint64_t unsigned_value
    double reals[2]
    unsigned char truth


@cython.final
@cython.no_gc
@cython.freelist(2)
@cython.internal
cdef class Arguments:
    cdef covey_argument *entries
    cdef Number *numbers  # one for each entry, in the same allocation
    cdef size_t count
    cdef tuple values
    cdef list arrays  # the index and the View of each
    cdef list copies  # of the bytes of scalars and structs
    cdef View stream_source  # the first GPU array or window that names a stream
    cdef void *stream

    def __dealloc__(self):
        free(self.entries)

    cdef int read(self, tuple values, void *stream, bint wants_stream) except -1:
        """Handles are left for `find_handles`."""
        cdef size_t index
        self.values = values
        self.count = len(values)
        self.stream = stream
        self.arrays = []
        self.copies = []
        self.entries = <covey_argument *>calloc(self.count + 1, sizeof(covey_argument) + sizeof(Number))
        if self.entries == NULL:
            raise MemoryError()
        self.numbers = <Number *>(self.entries + self.count)
        for index in range(self.count):
            view = self.read_one(index, values[index])
            if wants_stream and self.stream_source is None and view is not None and view.device != COVEY_DEVICE_HOST:
                if view.current_stream(&self.stream):
                    self.stream_source = view
        return 0

    cdef View read_one(self, size_t index, value):
        """Returns the array that stands for the value's framework, if there is one."""
        cdef covey_argument *entry = &self.entries[index]
        cdef Window window
        entry.type = COVEY_TYPE_NONE
        if type(value) is int or type(value) is float:
            self.read_number(index, value)
        elif isinstance(value, Window):
            window = <Window>value
            window.open_handle()
            entry.kind = COVEY_ARGUMENT_WINDOW
            entry.type = window.parts[window.comm.rank].type
            return window.framework
        elif isinstance(value, Communicator):
            entry.kind = COVEY_ARGUMENT_COMM
        elif isinstance(value, Flow):
            entry.kind = COVEY_ARGUMENT_FLOW
        elif value is None:
            entry.kind = COVEY_ARGUMENT_ARRAY
        else:
            return self.read_data(index, value)
        return None

    cdef View read_data(self, size_t index, value):
        cdef covey_argument *entry = &self.entries[index]
        cdef Producer producer = producer_of(value)
        cdef bytes data
        cdef View view
        if producer.kind == SCALAR and not hasattr(value, "dtype"):
            self.read_number(index, value)
            return None
        if producer.kind == SCALAR or (producer.kind == OTHER and producer.by_value):
            entry.type, data = _frameworks.describe_value(value)
            entry.kind = COVEY_ARGUMENT_BYTES if entry.type == COVEY_TYPE_NONE else COVEY_ARGUMENT_SCALAR
            entry.value = <const char *>data
            entry.bytes = len(data)
            self.copies.append(data)
            return None
        what = ARGUMENT_NAMES[index] if index < 32 else f"argument {index + 1}"
        if producer.kind == NUMPY and not (value.flags.c_contiguous and value.flags.aligned):
            refuse_layout(what)  # a copy would lose what the code writes
        view = view_of_any(value, producer, what, False, <uintptr_t>self.stream)
        entry.kind = COVEY_ARGUMENT_ARRAY
        entry.type = view.type if view.record is None else COVEY_TYPE_NONE
        entry.value = view.data
        entry.bytes = view.count * covey_type_size(view.type)
        self.arrays.append((index, view))
        return view

    cdef int read_number(self, size_t index, value) except -1:
        cdef covey_argument *entry = &self.entries[index]
        cdef Number *number = &self.numbers[index]
        if isinstance(value, float):
            entry.type, number.reals[0] = COVEY_FLOAT64, value
        elif isinstance(value, complex):
            entry.type, number.reals[0], number.reals[1] = COVEY_COMPLEX128, value.real, value.imag
        elif isinstance(value, bool):
            entry.type, number.truth = COVEY_BOOL, value
        else:
            self.read_integer(index, value)
        entry.kind = COVEY_ARGUMENT_SCALAR
        entry.value = number
        entry.bytes = covey_type_size(entry.type)
        return 0

    cdef int read_integer(self, size_t index, value) except -1:
        cdef int overflow = 0
        self.entries[index].type = COVEY_INT64
        self.numbers[index].signed_value = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow < 0 or (overflow > 0 and value.bit_length() > 64):
            raise ValueError(f"argument {index + 1} is an int that does not fit in 64 bits")
        if overflow:
            self.entries[index].type = COVEY_UINT64
            self.numbers[index].unsigned_value = value
        return 0

    cdef list find_handles(self):
        """Fills in the handles, and returns their communicators. No foreign code may run between this and the call."""
        cdef list owners = []
        cdef covey_argument *entry
        cdef Communicator comm
        cdef size_t index
        for index in range(self.count):
            entry = &self.entries[index]
            if entry.kind == COVEY_ARGUMENT_COMM:
                comm = <Communicator>self.values[index]
                entry.value = comm.open_handle()
            elif entry.kind == COVEY_ARGUMENT_WINDOW:
                comm = (<Window>self.values[index]).comm
                entry.value = (<Window>self.values[index]).open_handle()
            elif entry.kind == COVEY_ARGUMENT_FLOW:
                comm = (<Flow>self.values[index]).comm
                entry.value = (<Flow>self.values[index]).open_handle()
            else:
                continue
            if comm not in owners:
                owners.append(comm)
        return owners


cdef tuple ARGUMENT_NAMES = tuple([f"argument {number}" for number in range(1, 33)])
