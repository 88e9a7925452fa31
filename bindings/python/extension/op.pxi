# Custom ops. An Op stands for one op of the core for each set of types that it is used with.

cdef extern from *:
    """
    #define COMBINE_EACH(name, T)                                                  \
        case name:                                                                 \
            for (uint64_t i = 0; i < count; i++) {                                 \
                T *element = (T *)accumulated + i;                                 \
                *element = ((T(*)(T, T))function)(*element, ((const T *)next)[i]); \
            }                                                                      \
            break;

    /* A covey_host_combine whose context is a `T f(T, T)`. */
    static void combine_each(void *accumulated, const void *next, uint64_t count, covey_type type, void *function) {
        switch (type) {
            COMBINE_EACH(COVEY_BOOL, _Bool)
            COMBINE_EACH(COVEY_INT8, int8_t)
            COMBINE_EACH(COVEY_UINT8, uint8_t)
            COMBINE_EACH(COVEY_INT16, int16_t)
            COMBINE_EACH(COVEY_UINT16, uint16_t)
            COMBINE_EACH(COVEY_INT32, int32_t)
            COMBINE_EACH(COVEY_UINT32, uint32_t)
            COMBINE_EACH(COVEY_INT64, int64_t)
            COMBINE_EACH(COVEY_UINT64, uint64_t)
            COMBINE_EACH(COVEY_FLOAT32, float)
            COMBINE_EACH(COVEY_FLOAT64, double)
        default: /* covey.Op lets no other type through */
            break;
        }
    }
    """
    void combine_each(void *, const void *, uint64_t, covey_type, void *) noexcept nogil


@cython.final
cdef class OpVariant:
    """Host functions come as addresses. Their Op keeps them alive, and each call keeps its Op."""

    cdef covey_op code
    cdef readonly covey_type type  # of the call
    cdef int process

    def __cinit__(self, name, base, tuple texts, tuple types, tuple functions, bint combines_each):
        cdef covey_op_config config
        cdef uintptr_t combine, prologue, epilogue
        cdef list encoded = [optional_string(each, "an op's source") for each in texts]
        cdef bytes label = optional_string(name, "name")
        memset(&config, 0, sizeof(config))
        config.size = sizeof(config)
        config.name = characters(label)
        config.base = built_in_op(base)
        config.combine = characters(encoded[0])
        config.prologue = characters(encoded[1])
        config.epilogue = characters(encoded[2])
        config.parameters = characters(encoded[3])
        config.input_type, self.type, config.output_type = types
        combine, prologue, epilogue = functions
        config.host_combine = <covey_host_combine>combine_each if combines_each else <covey_host_combine>combine
        config.context = <void *>combine if combines_each else NULL
        config.host_prologue = <covey_host_map>prologue
        config.host_epilogue = <covey_host_map>epilogue
        check(covey_op_create(&config, &self.code))
        self.process = getpid()

    def __dealloc__(self):
        if self.process == getpid():
            with nogil:
                covey_op_free(self.code)

    def compile(self, int arch):
        with nogil:
            status = covey_op_compile(self.code, self.type, arch)
        check(status)


cdef class Op:
    cdef dict variants
    cdef public frozenset _written  # the indices of the parameters that point to something that is not const

    def __cinit__(self):
        self.variants = {}
        self._written = frozenset()

    cdef OpVariant variant_for(self, View input, View output):
        cdef bint on_host = input.device == COVEY_DEVICE_HOST
        cdef bint records = input.record is not None
        if (records or output.record is not None) and not (records and input.record == output.record):
            raise TypeError(f"x and out must have the same structured dtype, not {input.array.dtype} and "
                            f"{output.array.dtype}")
        if records and <size_t>input.record.itemsize != covey_type_size(input.type):
            raise TypeError(f"an element must have 1, 2, 4, 8 or 16 bytes, but {input.record} has "
                            f"{input.record.itemsize}; pad it, as align=True does")
        key = input.type << 8 | output.type << 2 | on_host << 1 | records
        variant = self.variants.get(key)
        if variant is None:
            variant = self.variants.setdefault(key, self._variant(input.type, output.type, on_host, records))
        return <OpVariant?>variant

    cdef int check_arguments(self, Arguments arguments, bint on_host) except -1:
        """Checks what only Python knows of them."""
        cdef View view
        for index, view in arguments.arrays:
            if view.read_only and index in self._written:
                raise ValueError(f"argument {index + 1} is read-only, but its parameter does not point to const")
            if on_host and view.device != COVEY_DEVICE_HOST:
                raise ValueError(f"argument {index + 1} is in GPU memory, but x is in host memory")
        arguments.find_handles()
        return 0
