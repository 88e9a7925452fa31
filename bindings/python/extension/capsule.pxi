# The capsule through which other extensions share the core, communicators and windows. covey_python.h describes it.

cdef extern from "<dlfcn.h>" nogil:
    enum: RTLD_NOW, RTLD_NOLOAD
    void *dlopen(const char *, int)
    void *dlsym(void *, const char *)

cdef extern from "covey_python.h":
    const char *COVEY_PYTHON_CAPSULE
    enum: COVEY_PYTHON_VERSION

    ctypedef struct covey_python_api:
        size_t size
        uint32_t version
        int32_t core_version
        void *(*lookup)(const char *) noexcept nogil
        int (*interrupt)(void *) noexcept nogil
        object (*exception)(covey_status, const char *, const int *, int)
        covey_comm *(*comm_handle)(object) except NULL
        object (*comm_object)(covey_comm *)
        covey_window *(*window_handle)(object, int32_t, PyObject **) except NULL
        object (*window_stream)(object, void **)
        int (*window_watch)(object, void *, PyObject *) except -1
        object (*window_object)(object, covey_window *, covey_type, void *, PyObject *)

cdef void *core_library = NULL
cdef covey_python_api shared_api


cdef void *look_up(const char *name) noexcept nogil:
    global extensions_open_groups
    if name == NULL or strncmp(name, "covey_", 6) != 0:
        return NULL
    if strcmp(name, "covey_group_begin") == 0:
        extensions_open_groups = True
    return dlsym(core_library, name)


cdef Communicator as_communicator(value):
    if not isinstance(value, Communicator):
        raise TypeError(f"expected a covey.Communicator, not {type(value).__name__}")
    return <Communicator>value


cdef int require_type(int32_t type) except -1:
    return <int>integer(type, "the covey_type", 0, len(_types.TYPES) - 1)


cdef covey_comm *comm_handle(comm) except NULL:
    as_communicator(comm).lent = True
    return (<Communicator>comm).share()


cdef object comm_object(covey_comm *handle):
    from covey import _communicator, _lifetime
    if handle == NULL:
        raise ValueError("the covey_comm is NULL")
    # Tracking runs Python code, and so other threads. Nothing does between the search for an owner and becoming it.
    cdef Communicator made = _lifetime.track(Communicator.__new__(_communicator.Communicator))
    reference = weakref.ref(made)
    known = owners.get(<uintptr_t>handle)
    if known is not None and (owner := known()) is not None:
        return owner
    made.shared = made.lent = True
    made.take_over(handle, reference)
    return made


cdef Window as_window(value):
    if not isinstance(value, Window):
        raise TypeError(f"expected a covey.Window, not {type(value).__name__}")
    return <Window>value


cdef covey_window *window_handle(value, int32_t element, PyObject **comm) except NULL:
    cdef Window window = as_window(value)
    cdef covey_window *handle = window.open_handle()
    cdef int rank
    if element != COVEY_TYPE_NONE:
        require_type(element)
        for rank in range(window.comm.size):
            if <int32_t>window.parts[rank].type != element:
                raise TypeError(f"expected a window of {_types.TYPES[element].name}, but rank {rank}'s part is "
                                f"{_types.TYPES[window.parts[rank].type].name}")
    if comm != NULL:
        Py_INCREF(window.comm)
        comm[0] = <PyObject *>window.comm
    return handle


cdef object window_stream(value, void **stream):
    cdef View framework = as_window(value).framework
    stream[0] = NULL
    if framework is None or not framework.current_stream(stream):
        return None
    if framework.producer.kind == CUPY:
        return sys.modules["cupy"].cuda.get_current_stream(framework.device)
    if framework.producer.kind == TORCH:  # which never frees a stream
        return None
    return getattr(framework.array, "_stream_owner", framework.array)


cdef int window_watch(value, void *stream, PyObject *stream_owner) except -1:
    cdef Window window = as_window(value)
    if window.framework is not None:
        window.streams.setdefault(<uintptr_t>stream, None if stream_owner == NULL else <object>stream_owner)
    return 0


cdef object window_object(value, covey_window *handle, covey_type element, void *stream, PyObject *stream_owner):
    from covey import _array, _window
    cdef Communicator comm = as_communicator(value)
    cdef Region region = Region.__new__(Region)
    if handle == NULL:
        raise ValueError("the covey_window is NULL")
    require_type(element)
    comm.open_handle()
    if not covey_window_keeps(handle, comm.rank):
        raise ValueError("arrays could outlive this window's memory; register it with a covey_window_config.release")
    region.window = handle
    region.describe()
    region.open = True
    layouts = [((covey_window_bytes(handle, rank) // covey_type_size(element),), element) for rank in range(comm.size)]
    local = None
    if region.device != COVEY_DEVICE_HOST:
        local = _array.GpuArray(region, <uintptr_t>covey_window_local(handle), layouts[comm.rank][0], element,
                                region.device, <uintptr_t>stream or _streams.LEGACY)
        local._stream_owner = None if stream_owner == NULL else <object>stream_owner
    window = _window.Window(comm, region, layouts, _frameworks.Kind.OTHER, local)
    comm.regions.append(region)
    return window


def make_capsule():
    global core_library
    cdef Dl_info info
    if core_library == NULL and dladdr(<void *>covey_version, &info):
        core_library = dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD)
    if core_library == NULL:
        raise ImportError("the dynamic loader does not know where libcovey is")
    shared_api.size = sizeof(covey_python_api)
    shared_api.version = COVEY_PYTHON_VERSION
    shared_api.core_version = covey_version()
    shared_api.lookup = look_up
    shared_api.interrupt = poll_interrupt
    shared_api.exception = exception_of
    shared_api.comm_handle = comm_handle
    shared_api.comm_object = comm_object
    shared_api.window_handle = window_handle
    shared_api.window_stream = window_stream
    shared_api.window_watch = window_watch
    shared_api.window_object = window_object
    return PyCapsule_New(&shared_api, COVEY_PYTHON_CAPSULE, NULL)


def end_log_redirect():
    """An extension's callback may need the interpreter, and may be waiting for the GIL now."""
    with nogil:
        covey_log_redirect(NULL, NULL)
