# A Call gathers the options and arrays of one collective or message, and keeps them alive while the core needs them.

cdef dict OPS = {"prod": 1}
cdef str SUM = "sum"  # interned, as the callers' literals are
cdef int op_index = 0
while covey_op_name(op_index) != NULL:
    OPS[text(covey_op_name(op_index))] = op_index
    op_index += 1


cdef covey_op built_in_op(op) except -1:
    if not isinstance(op, str):
        raise TypeError(f"op must be a name such as 'sum', or a covey.Op, not {type(op).__name__}")
    known = OPS.get(op)
    if known is None:
        raise ValueError(f"{op!r} is no op; the ops are {', '.join(list(OPS)[1:])}")
    return known


cdef dict WIRES = {"bfloat16": COVEY_WIRE_BFLOAT16, "float8": COVEY_WIRE_FLOAT8, "int8": COVEY_WIRE_INT8,
                   "float8_e4m3": COVEY_WIRE_FLOAT8, "float8_e4m3fn": COVEY_WIRE_FLOAT8}


cdef int wire_of(wire) except -1:
    if not isinstance(wire, str):
        raise TypeError(f"wire must be 'bfloat16', 'float8', 'int8' or None, not {type(wire).__name__}")
    known = WIRES.get(wire)
    if known is None:
        raise ValueError(f"{wire!r} is no wire; pass 'bfloat16', 'float8' or 'int8'")
    return known


@cython.final
@cython.no_gc
@cython.freelist(4)
@cython.internal
cdef class Call:
    cdef covey_options options
    cdef covey_request *request
    cdef Communicator comm
    cdef View input
    cdef View output
    cdef View first  # settles the type, the memory and the kind of a new output
    cdef View stream_source  # whose framework gave the stream, if the caller did not
    cdef View scalar
    cdef Op custom
    cdef Arguments arguments  # the custom op's
    cdef covey_type type  # that a reduction works in
    cdef uint64_t number  # the scalar, if it was given as one
    cdef object stream  # as the caller gave it
    cdef object event
    cdef object unwrap  # turns the result back into the kind of scalar that was passed
    cdef list views  # of a call for a model, whose arrays come in any number
    cdef object outcome  # what such a call returns
    cdef void *source
    cdef void *target
    cdef bint detached  # wait=False

    cdef int read_options(self, dict options) except -1:
        for name, value in options.items():
            if name == "wait":
                self.detached = value is not None and not value
            elif name == "stream":
                self.stream = value
            elif name == "timeout":
                self.options.timeout = seconds(value, "timeout")
            elif name == "max_blocks":
                self.options.max_blocks = 0 if value is None else small_integer(value, "max_blocks", 1)
            elif name == "copy_engine":
                self.options.flags = COVEY_CALL_COPY_ENGINE if value else 0
            elif name == "launch_event":
                self.event = value
            else:
                raise TypeError(f"unexpected keyword argument {name!r}; besides its own, a call takes wait, stream, "
                                "timeout, max_blocks, copy_engine and launch_event")
        if self.stream is not None:
            self.options.stream = <void *><uintptr_t>_streams.stream_handle(self.stream)
        if self.event is not None:
            self.options.launch_event = <void *><uintptr_t>_streams.event_handle(self.event)
        return 0

    cdef View take(self, x, Producer producer, str what, bint written):
        cdef View view
        if self.custom is None:
            view = view_of(x, producer, what, written, <uintptr_t>self.options.stream)
        else:
            view = view_of_any(x, producer, what, written, <uintptr_t>self.options.stream)
        cdef View first = self.first
        if first is None:
            self.first = view
            self.options.memory = COVEY_MEMORY_HOST if view.device == COVEY_DEVICE_HOST else COVEY_MEMORY_GPU
        elif view.type != first.type and self.custom is None:
            raise TypeError(f"{what} is {_types.TYPES[view.type].name}, but x is {_types.TYPES[first.type].name}")
        elif (view.device == COVEY_DEVICE_HOST) != (first.device == COVEY_DEVICE_HOST):
            raise ValueError(f"x and {what} must both be in host memory, or both in GPU memory")
        if view.device != COVEY_DEVICE_HOST and self.stream is None and self.stream_source is None:
            if view.current_stream(&self.options.stream):
                self.stream_source = view
        return view

    cdef View add(self, x, str what, bint written):
        """Takes one more array, of any type, for a call that sets `outcome`. All must be in one kind of memory."""
        cdef View view = view_of(x, producer_of(x), what, written, <uintptr_t>self.options.stream)
        if self.first is None:
            self.first = view
            self.views = []
            self.options.memory = COVEY_MEMORY_HOST if view.device == COVEY_DEVICE_HOST else COVEY_MEMORY_GPU
        elif (view.device == COVEY_DEVICE_HOST) != (self.first.device == COVEY_DEVICE_HOST):
            raise ValueError(f"{what} is in {'host' if view.device == COVEY_DEVICE_HOST else 'GPU'} memory, and the "
                             "arrays before it are not; all must be in host memory, or all in GPU memory")
        if view.device != COVEY_DEVICE_HOST and self.stream is None and self.stream_source is None:
            if view.current_stream(&self.options.stream):
                self.stream_source = view
        self.views.append(view)
        return view

    cdef View add_exactly(self, x, str what, bint written, covey_type type, uint64_t count):
        cdef View view = self.add(x, what, written)
        if view.type != type:
            raise TypeError(f"{what} is {_types.TYPES[view.type].name}, but must be {_types.TYPES[type].name}")
        if view.count != count:
            raise ValueError(f"{what} has {view.count} elements, but must have {count}")
        return view

    cdef View add_result(self, out, str what, tuple shape, covey_type type):
        """Takes `out`, or with None makes an array like the first."""
        if out is None:
            out = self.new_like(self.first, shape, type)
        return self.add_exactly(out, what, True, type, math.prod(shape))

    cdef int read(self, x) except -1:
        self.input = self.take(x, producer_of(x), "x", False)
        self.source = self.input.data
        return 0

    cdef int read_value(self, x) except -1:
        """As read, but x may be a number. The result is then an array."""
        return self.read(_frameworks.wrap_scalar(x, None)[0] if producer_of(x).kind == SCALAR else x)

    cdef int write(self, out, str what) except -1:
        self.output = self.take(out, producer_of(out), what, True)
        self.target = self.output.data
        return 0

    cdef int write_exactly(self, out, uint64_t count) except -1:
        self.write(out, "out")
        if self.output.count != count:
            raise ValueError(f"out has {self.output.count} elements, but the result has {count}")
        if count and self.input.axes > 1 and self.output.axes > 1:
            require_same_rows(self.input, self.output)
        return 0

    cdef int update(self, x, out, op) except -1:
        """Takes the arrays of a call that is in place unless it has `out`."""
        cdef Producer producer = producer_of(x)
        if producer.kind == SCALAR:
            if out is not None or current_group() is not None:
                raise TypeError("a number is returned by value, so it takes no out= and cannot be in a group")
            x, self.unwrap = _frameworks.wrap_scalar(x, op, self.comm.rank, self.comm.size)
            producer = producer_of(x)
        if out is not None:
            self.read(x)
            return self.write_exactly(out, self.input.count)
        self.input = self.output = self.take(x, producer, "x", True)
        self.source = self.target = self.input.data
        return 0

    cdef int write_rows(self, out, uint64_t rows) except -1:
        """Takes `out`, or makes an array, for that many rows like the input's."""
        cdef View like = self.input
        if out is not None:
            return self.write_exactly(out, elements(rows, row_size(like)))
        elements(rows, row_size(like))  # refuses a size that would overflow
        return self.write(self.new_like(like, (rows,) + like.shape()[1:], like.type), "out")

    cdef object new_like(self, View like, tuple shape, covey_type type):
        """An array for a result, of the same framework and in the same memory."""
        stream = None if self.stream is None else <uintptr_t>self.options.stream
        cdef bint own = like.producer.kind == OTHER and like.device != COVEY_DEVICE_HOST  # the result is a GpuArray
        if own:
            stream = <uintptr_t>self.options.stream
        out = _frameworks.empty_like(like.array, like.producer.kind, shape, type, like.device, <uintptr_t>like.data,
                                     stream, type != like.type)
        if own and self.stream_source is None:
            out._stream_owner = self.stream
        elif own:
            out._stream_owner = getattr(like.array, "_stream_owner", like.array)
        return out

    cdef covey_op reduction(self, op, scalar, args) except -1:
        if self.custom is not None:
            return self.custom_reduction(scalar, args)
        cdef covey_op code = COVEY_SUM if op is SUM else built_in_op(op)
        self.type = self.first.type
        if args is not None:
            raise ValueError("only a covey.Op takes args=")
        if (code == COVEY_PREMUL_SUM) != (scalar is not None):
            raise ValueError("op='premul_sum' needs scalar=, and no other op takes it")
        if scalar is not None:
            self.read_scalar(scalar)
        return code

    cdef covey_op custom_reduction(self, scalar, args) except -1:
        cdef OpVariant variant = self.custom.variant_for(self.input, self.input if self.output is None else self.output)
        self.type = variant.type
        if self.input.device != COVEY_DEVICE_HOST and covey_comm_host_count(self.comm.open_handle()) > 1:
            self.comm.gpu_ops[id(self.custom)] = self.custom
        if scalar is not None:
            raise ValueError("a covey.Op takes no scalar=; give it parameters=, and pass args=")
        if args is None:
            return variant.code
        if not isinstance(args, (tuple, list)):
            raise TypeError(f"args must be a tuple, with a value for each parameter, not {type(args).__name__}")
        self.arguments = Arguments.__new__(Arguments)
        self.arguments.read(tuple(args), self.options.stream, False)
        self.custom.check_arguments(self.arguments, self.input.device == COVEY_DEVICE_HOST)
        self.options.arguments = self.arguments.entries
        self.options.argument_count = self.arguments.count
        return variant.code

    cdef void *hold_number(self, number, covey_type type, str what) except NULL:
        encoded = _types.encode(number, type, what)
        memcpy(&self.number, <char *>encoded, len(encoded))
        return &self.number

    cdef int read_scalar(self, scalar) except -1:
        cdef Producer producer = producer_of(scalar)
        cdef View view
        if producer.kind == SCALAR:
            self.options.scalar = self.hold_number(scalar, self.first.type, "scalar")
            return 0
        self.scalar = view = view_of(scalar, producer, "scalar", False, <uintptr_t>self.options.stream)
        if view.type != self.first.type:
            raise TypeError(f"scalar must be a number, or an array of {_types.TYPES[self.first.type].name} as x is")
        if view.count != 1:
            raise ValueError(f"scalar has {view.count} elements, but must have one")
        if view.device != COVEY_DEVICE_HOST and self.first.device == COVEY_DEVICE_HOST:
            raise ValueError("scalar is in GPU memory, but x is in host memory")
        self.options.scalar = view.data
        return 0

    cdef covey_comm *enter(self) except NULL:
        """Claims the communicator. Nothing may raise between this and finish."""
        cdef Group group = current_group()
        if group is not None:
            group.require_own_task()
        else:
            refuse_foreign_group()
        if group is not None and self.detached:
            raise ValueError("a call in a group takes no wait=False; pass it to group()")
        if unfinished:
            forget_finished(False)
        cdef covey_comm *handle = self.comm.claim(group)
        if self.detached:
            self.options.request = &self.request
        return handle

    cdef object result(self):
        if self.output is None:
            return self.outcome
        return self.output.array if self.unwrap is None else self.unwrap(self.output.array)

    cdef object finish(self, covey_status status):
        cdef Group group = current_group()
        cdef Request request = None
        self.comm.unclaim()
        if self.request != NULL:
            request = request_of(self.request, [self], self)
        elif group is not None and status == COVEY_OK:
            group.calls.append(self)
        if status != COVEY_OK or interruption is not None:  # a try block would slow every call
            self.raise_status(status)
        return request if self.detached else self.result()

    cdef int raise_status(self, covey_status status) except -1:
        try:
            check(status)
        except _errors.MismatchError as error:
            if self.unwrap is not None:
                error.args = (f"{error}. All ranks must pass the same kind of number: write 0.0 for a float",)
            raise
        return 0


cdef inline Call new_call(Communicator comm, dict options):
    cdef Call call = Call.__new__(Call)
    call.options.size = sizeof(covey_options)
    call.comm = comm
    if options:
        call.read_options(options)
    return call


cdef inline Call new_reduction(Communicator comm, dict options, op):
    cdef Call call = new_call(comm, options)
    if type(op) is not str and isinstance(op, Op):
        call.custom = <Op>op
    return call
