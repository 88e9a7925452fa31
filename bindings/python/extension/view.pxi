# A View is what a call needs to know of one array. It exists only for memory that can be used as it lies.

cdef enum Kind:  # as _frameworks.Kind
    NUMPY, TORCH, CUPY, OTHER, SCALAR

cdef tuple DLPACK_TYPES = tuple([(entry.dlpack_code, entry.bytes * 8) for entry in _types.TYPES])
cdef dict TYPE_OF_DLPACK = {code << 8 | bits: index for index, (code, bits) in enumerate(DLPACK_TYPES)}
cdef dict type_of_dtype = {}
cdef dict producers = {}


@cython.final
@cython.internal
cdef class Producer:
    """How to read the instances of one class."""
    cdef Kind kind
    cdef dlpack_exchange *exchange
    cdef bint by_value  # as an argument of a kernel or an op


# Calls mostly repeat the last one's class and type, and comparing addresses is quicker than hashing.
cdef object last_class = None
cdef Producer last_producer = None
cdef object last_dtype = None
cdef covey_type last_type


cdef inline Producer producer_of(x):
    global last_class, last_producer
    if type(x) is last_class:
        return last_producer
    cdef Producer producer = find_producer(x)
    forgotten = last_class  # freeing it may run code, so it lives until the pair is whole
    last_class, last_producer = type(x), producer
    return producer


cdef Producer find_producer(x):
    known = producers.get(type(x))
    if known is not None:
        return <Producer>known
    cdef Producer producer = Producer.__new__(Producer)
    cdef dlpack_exchange *exchange = NULL
    producer.kind = <Kind><int>_frameworks.classify(type(x))
    producer.by_value = _frameworks.is_passed_by_value(type(x))
    # The exchange API cannot say that an array is read-only, so it is used only where none is.
    capsule = getattr(type(x), "__dlpack_c_exchange_api__", None) if producer.kind == TORCH else None
    if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        exchange = <dlpack_exchange *>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    while exchange != NULL and exchange.major != 1:
        exchange = exchange.older
    if exchange != NULL and exchange.describe != NULL:
        producer.exchange = exchange
    if len(producers) >= 256:  # a program may make classes without end
        producers.clear()
    producers[type(x)] = producer
    return producer


cdef inline covey_type type_of(dtype) except -1:
    global last_dtype, last_type
    if dtype is last_dtype and dtype is not None:
        return last_type
    known = type_of_dtype.get(dtype)
    if known is None:
        known = type_of_dtype[dtype] = _types.from_dtype(dtype)
    cdef covey_type found = known
    forgotten = last_dtype  # as above
    last_dtype, last_type = dtype, found
    return found


@cython.final
@cython.no_gc
@cython.freelist(8)
@cython.internal
cdef class View:
    cdef object array
    cdef object lease  # what else keeps the memory valid: a memoryview or a DLPack capsule
    cdef tuple known_shape  # None if it is the array's own attribute
    cdef object stream  # the one that the array itself names, if any
    cdef object record  # its structured dtype, if `type` only carries the bytes
    cdef Producer producer
    cdef char *data
    cdef uint64_t count
    cdef uint64_t rows  # 1 if there is no axis
    cdef int axes
    cdef covey_type type
    cdef int device  # COVEY_DEVICE_HOST, an ordinal, or COVEY_DEVICE_AUTO for a GPU that the array does not name
    cdef bint read_only

    cdef tuple shape(self):
        return tuple(self.array.shape) if self.known_shape is None else self.known_shape

    cdef int current_stream(self, void **stream) except -1:
        """Whether the array or its framework names a stream."""
        if self.producer.exchange != NULL:
            self.producer.exchange.current_stream(DLPACK_CUDA, self.device, stream)
            return True
        if self.producer.kind == CUPY:
            handle = _streams.cupy_current(self.device)
        elif self.producer.kind == TORCH:
            handle = _streams.torch_current(self.device)
        elif self.stream is not None:
            handle = self.stream
        else:
            return False
        stream[0] = <void *><uintptr_t>handle
        return True


cdef int refuse_layout(str what) except -1:
    raise ValueError(f"{what} is not contiguous in row-major order; pass a contiguous copy")


cdef int read_numpy(View view, str what, bint written) except -1:
    cdef numpy_array *fields = <numpy_array *><PyObject *>view.array
    cdef int usable = NUMPY_C_CONTIGUOUS | NUMPY_ALIGNED
    cdef int axis
    view.type = type_of(<object>fields.dtype)
    if not written and (fields.flags & usable) != usable:
        view.array = view.array.copy("C")
        fields = <numpy_array *><PyObject *>view.array
    if not fields.flags & NUMPY_C_CONTIGUOUS:
        refuse_layout(what)
    view.data = fields.data
    view.device = COVEY_DEVICE_HOST
    view.read_only = not fields.flags & NUMPY_WRITEABLE
    view.axes = fields.ndim
    view.rows = fields.shape[0] if fields.ndim else 1
    view.count = 1
    for axis in range(fields.ndim):
        view.count *= fields.shape[axis]
    return 0


cdef int read_tensor(View view, const dlpack_tensor *tensor, str what) except -1:
    cdef bint contiguous = True
    cdef int axis
    if tensor.device_type == DLPACK_CPU or tensor.device_type == DLPACK_CUDA_HOST:
        view.device = COVEY_DEVICE_HOST
    elif tensor.device_type == DLPACK_CUDA or tensor.device_type == DLPACK_CUDA_MANAGED:
        view.device = tensor.device_id
    else:
        raise ValueError(f"{what} is in neither host nor CUDA memory (DLPack device type {tensor.device_type})")
    known = TYPE_OF_DLPACK.get(tensor.code << 8 | tensor.bits)
    if known is None or tensor.lanes != 1:
        raise _types.unsupported(getattr(view.array, "dtype", f"DLPack type {tensor.code} of {tensor.bits} bits"))
    view.type = known
    view.data = <char *>tensor.data + tensor.byte_offset
    view.axes = tensor.ndim
    view.rows = tensor.shape[0] if tensor.ndim else 1
    view.count = 1
    for axis in reversed(range(tensor.ndim)):
        if tensor.strides != NULL and tensor.shape[axis] != 1 and tensor.strides[axis] != <int64_t>view.count:
            contiguous = False
        view.count *= tensor.shape[axis]
    if view.count and not contiguous:
        refuse_layout(what)
    return 0


cdef int read_description(View view, tuple description, str what) except -1:
    cdef uintptr_t address
    address, view.type, view.known_shape, contiguous, view.device, view.read_only, view.stream = description
    if not contiguous:
        refuse_layout(what)
    view.data = <char *>address
    view.axes = len(view.known_shape)
    view.rows = view.known_shape[0] if view.known_shape else 1
    view.count = 1
    for extent in view.known_shape:
        view.count *= <uint64_t>extent
    return 0


cdef int describe_torch(View view, str what) except -1:
    cdef dlpack_tensor tensor
    x = view.array
    if view.producer.exchange == NULL:
        return read_description(view, _frameworks.describe_torch(x, what), what)
    try:
        view.producer.exchange.describe(<PyObject *>x, &tensor)
    except (RuntimeError, BufferError):
        # The slow route says what is wrong in the user's terms.
        return read_description(view, _frameworks.describe_torch(x, what), what)
    return read_tensor(view, &tensor, what)


cdef int read_torch(View view, str what) except -1:
    x = view.array
    if x.requires_grad or x.is_neg():
        _frameworks.check_torch(x, what)
    describe_torch(view, what)
    if (view.type == COVEY_COMPLEX64 or view.type == COVEY_COMPLEX128) and x.is_conj():
        _frameworks.check_torch(x, what)
    return 0


cdef int read_cupy(View view, str what) except -1:
    x = view.array
    memory = x.data
    description = (memory.ptr, type_of(x.dtype), x.shape, x.flags.c_contiguous, memory.device_id, False, None)
    return read_description(view, description, what)


cdef int read_dlpack(View view, str what, uintptr_t stream) except -1:
    cdef dlpack_versioned *versioned
    cdef dlpack_tensor *tensor
    # The capsule is kept and never consumed, so its own destructor gives the tensor back.
    view.lease, view.read_only = _frameworks.export_dlpack(view.array, stream)
    if PyCapsule_IsValid(view.lease, "dltensor_versioned"):
        versioned = <dlpack_versioned *>PyCapsule_GetPointer(view.lease, "dltensor_versioned")
        if versioned.major != 1:
            raise TypeError(f"{what} uses DLPack {versioned.major}, and Covey reads DLPack 1")
        view.read_only = view.read_only or versioned.flags & (DLPACK_READ_ONLY | DLPACK_IS_COPIED) != 0
        tensor = &versioned.tensor
    else:
        tensor = &(<dlpack_legacy *>PyCapsule_GetPointer(view.lease, "dltensor")).tensor
    view.known_shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
    return read_tensor(view, tensor, what)


cdef int read_other(View view, str what, uintptr_t stream) except -1:
    x = view.array
    if PyObject_CheckBuffer(x):
        try:
            view.lease = memoryview(x)
        except (BufferError, TypeError, ValueError):  # a class may offer buffers for only some of its instances
            pass
        else:
            address = <uintptr_t>PyMemoryView_GET_BUFFER(view.lease).buf
            return read_description(view, _frameworks.describe_buffer(view.lease, address), what)
    description = _frameworks.describe_cuda(x, what)
    if description is not None:
        return read_description(view, description, what)
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"{what} must be an array that offers the buffer protocol, DLPack or __cuda_array_interface__, "
                        f"not {type(x).__name__}; use numpy.asarray, or for any Python value broadcast_object or "
                        "all_gather_object")
    return read_dlpack(view, what, stream)


cdef View view_of(x, Producer producer, str what, bint written, uintptr_t stream):
    cdef View view = View.__new__(View)
    view.array = x
    view.producer = producer
    if producer.kind == NUMPY:
        read_numpy(view, what, written)
    elif producer.kind == TORCH:
        read_torch(view, what)
    elif producer.kind == CUPY:
        read_cupy(view, what)
    elif producer.kind == OTHER:
        read_other(view, what, stream)
    else:
        raise TypeError(f"{what} must be an array here, not {type(x).__name__}; put the number in one")
    if written and view.read_only:
        raise ValueError(f"{what} is read-only; pass a writable array, as out= where the call has one")
    return view


cdef View view_of_any(x, Producer producer, str what, bint written, uintptr_t stream):
    """As view_of, but for the caller's own code, which can give a meaning to a structured dtype."""
    try:
        return view_of(x, producer, what, written, stream)
    except TypeError:
        if producer.kind == SCALAR or not getattr(getattr(x, "dtype", None), "names", None):
            raise
    plain = x.view(_types.carrier(x.dtype.itemsize))
    cdef View view = view_of(plain, producer_of(plain), what, written, stream)
    view.lease = (view.lease, view.array)
    view.array = x
    view.record = x.dtype
    return view
