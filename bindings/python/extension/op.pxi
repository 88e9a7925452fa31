# Custom ops. An Op stands for one op of the core for each set of types that it is used with.
# A call holds its Op until it is done, so nothing that the core calls back is freed early.

cdef void combine_in_python(void *accumulated, const void *next, uint64_t count, covey_type type,
                            void *context) noexcept with gil:
    global interruption
    try:
        (<object>context)(<uintptr_t>accumulated, <uintptr_t>next, count)
    except BaseException as error:
        if not isinstance(error, Exception) and PyThread_get_thread_ident() == main_thread:
            interruption = error
        reason = f"its function raised {error!r}".encode(errors="replace")
        covey_op_fail(reason)


@cython.final
cdef class OpVariant:
    """Native functions come as an address and whether it takes one element. Their Op keeps them alive."""

    cdef covey_op code
    cdef covey_type type  # of the call
    cdef object combine  # takes two addresses and a count
    cdef int process

    def __cinit__(self, name, base, tuple texts, tuple types, functions, combine):
        cdef covey_op_config config
        cdef uintptr_t blocks[3]
        cdef uintptr_t scalars[3]
        cdef list encoded = [optional_string(each, "an op's source") for each in texts]
        cdef bytes label = optional_string(name, "name")
        for stage in range(3):
            address, is_scalar = functions[stage]
            blocks[stage], scalars[stage] = (0, address) if is_scalar else (address, 0)
        memset(&config, 0, sizeof(config))
        config.size = sizeof(config)
        config.name = characters(label)
        config.base = built_in_op(base)
        config.combine = characters(encoded[0])
        config.prologue = characters(encoded[1])
        config.epilogue = characters(encoded[2])
        config.parameters = characters(encoded[3])
        config.input_type, self.type, config.output_type = types
        config.element_type = self.type
        config.host_combine = <covey_host_combine>blocks[0]
        config.host_prologue = <covey_host_map>blocks[1]
        config.host_epilogue = <covey_host_map>blocks[2]
        config.scalar_combine = <covey_host_scalar>scalars[0]
        config.scalar_prologue = <covey_host_scalar>scalars[1]
        config.scalar_epilogue = <covey_host_scalar>scalars[2]
        if combine is not None:
            self.combine = combine
            config.host_combine = <covey_host_combine>combine_in_python
            config.context = <void *>combine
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
        key = (input.type, output.type, on_host, input.record)
        variant = self.variants.get(key)
        if variant is None:
            variant = self.variants.setdefault(key, self._variant(*key))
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
