# The caller's kernels. covey.Kernel says what their sources may be.

cdef int read_dimensions(uint32_t *extents, value, str what) except -1:
    extents[0] = extents[1] = extents[2] = 1
    if not isinstance(value, (tuple, list)):
        extents[0] = small_integer(value, what, 1)
        return 0
    if not 1 <= len(value) <= 3:
        raise ValueError(f"{what} has {len(value)} dimensions, but must have from 1 to 3")
    for axis, extent in enumerate(tuple(value)[:3]):
        extents[axis] = small_integer(extent, what, 1)
    return 0


cdef int claim_all(list comms) except -1:
    cdef Py_ssize_t index
    for index in range(len(comms)):
        try:
            (<Communicator>comms[index]).claim(None)
        except BaseException:
            release_all(comms[:index])
            raise
    return 0


cdef void release_all(list comms) noexcept:
    for comm in comms:
        (<Communicator>comm).unclaim()


cdef class Kernel:
    cdef covey_kernel *handle
    cdef int process

    def _create(self, name, codes, options, uint64_t flags):
        """Each of `codes` is a covey_code_kind, a name or None, and bytes."""
        cdef covey_kernel_config config
        cdef covey_code *code
        cdef const char **words
        cdef bytes function = c_string(name, "name")
        cdef list labels = [optional_string(label, "a file's name") for _, label, _ in codes]
        cdef list encoded = [c_string(option, "an option") for option in options]
        if self.handle != NULL:
            raise TypeError("a kernel cannot be changed")
        code = <covey_code *>calloc(1, len(labels) * sizeof(covey_code) + (len(encoded) + 1) * sizeof(char *))
        if code == NULL:
            raise MemoryError()
        try:
            words = <const char **>(code + len(labels))
            for index, label in enumerate(labels):
                code[index].kind = codes[index][0]
                code[index].name = characters(label)
                code[index].bytes = characters(codes[index][2])
                code[index].size = len(codes[index][2])
            for index, word in enumerate(encoded):
                words[index] = characters(word)
            memset(&config, 0, sizeof(config))
            config.size = sizeof(config)
            config.name = function
            config.code = code
            config.code_count = len(labels)
            config.options = words
            config.flags = flags
            self.process = getpid()
            check(covey_kernel_create(&config, &self.handle))
        finally:
            free(code)

    def __dealloc__(self):
        if self.handle != NULL and self.process == getpid():
            with nogil:
                covey_kernel_free(self.handle)

    def _compile(self, int arch):
        with nogil:
            status = covey_kernel_compile(self.handle, arch)
        check(status)

    def _load(self, int device):
        with nogil:
            status = covey_kernel_load(self.handle, device)
        check(status)

    def _code(self, int arch, int kind):
        cdef const void *data = NULL
        cdef size_t size = 0
        with nogil:
            status = covey_kernel_code(self.handle, arch, kind, &data, &size)
        check(status)
        return (<const char *>data)[:size]

    def launch(self, *args, grid=1, block=1, shared=0, stream=None, device=None, oversubscribe=False, early=False):
        """Checks the arguments against the kernel's parameters, and launches it. The first launch compiles it.

        The stream is by default the current one of the framework of the first GPU array or window.
        """
        cdef covey_launch_config config
        cdef Arguments arguments = Arguments.__new__(Arguments)
        memset(&config, 0, sizeof(config))
        config.size = sizeof(config)
        read_dimensions(config.grid, grid, "grid")
        read_dimensions(config.block, block, "block")
        config.shared_bytes = small_integer(shared, "shared", 0)
        config.device = COVEY_DEVICE_AUTO if device is None else gpu_of(device)
        config.flags = (COVEY_LAUNCH_OVERSUBSCRIBE if oversubscribe else 0) | (COVEY_LAUNCH_EARLY if early else 0)
        if stream is not None:
            config.stream = <void *><uintptr_t>_streams.stream_handle(stream)
        arguments.read(args, config.stream, stream is None)
        config.stream = arguments.stream
        cdef list comms = arguments.find_handles()
        claim_all(comms)
        with nogil:
            status = covey_kernel_launch(self.handle, &config, arguments.entries, arguments.count)
        release_all(comms)
        check(status)


cdef int gpu_of(device) except -2:
    from covey._devices import parse_gpu
    return parse_gpu(device)


def describe_array(x, str what):
    """Its covey_type, shape and device."""
    cdef View view = view_of(x, producer_of(x), what, False, 0)
    return view.type, view.shape(), view.device


def write_device_library(int arch, int kind, uint64_t flags, path):
    cdef bytes encoded = c_string(path, "the path")
    cdef const char *file = encoded
    with nogil:
        status = covey_device_library_write(arch, kind, flags, file)
    check(status)
