# Statuses become exceptions, and Python's signal handlers run while a call waits.

cdef unsigned long main_thread = 0
cdef object interruption = None  # what a signal handler raised during the main thread's current call


def _find_main_thread():
    global main_thread
    main_thread = threading.main_thread().ident


_find_main_thread()
os.register_at_fork(after_in_child=_find_main_thread)


cdef int run_signal_handlers() noexcept with gil:
    global interruption
    try:
        PyErr_CheckSignals()
    except BaseException as error:
        interruption = error
    return interruption is not None


cdef int poll_interrupt(void *context) noexcept nogil:
    # Only the main thread has handlers to run, and a daemon thread that asked for the GIL at exit would be ended.
    return PyThread_get_thread_ident() == main_thread and Py_IsInitialized() and run_signal_handlers()


cdef str text(const char *string):
    return "" if string == NULL else string.decode("utf-8", "replace")


cdef bytes c_string(value, str what):
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise ValueError(f"{what} holds a NUL character")
    return os.fsencode(value)


cdef bytes optional_string(value, str what):
    return None if value is None else c_string(value, what)


cdef const char *characters(bytes value) except? NULL:
    if value is None:
        return NULL
    return value


cdef int raise_failure(covey_status status) except -1:
    global interruption
    cdef int ranks[4096]
    if interruption is not None and PyThread_get_thread_ident() == main_thread:
        error, interruption = interruption, None
        raise error
    if status == COVEY_OK or status == COVEY_IN_PROGRESS:
        return 0
    cdef int count = min(covey_error_ranks(ranks, 4096), 4096)
    message = text(covey_error_message())
    raise _errors.from_status(status, message, [ranks[index] for index in range(count)])


cdef inline int check(covey_status status) except -1:
    if status != COVEY_OK or interruption is not None:
        raise_failure(status)
    return 0


cdef int64_t integer(value, str what, int64_t low, int64_t high) except? -1:
    try:
        number = PyNumber_Index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}") from None
    if not low <= number <= high:
        raise ValueError(f"{what} is {number}, but must be from {low} to {high}")
    return number


cdef inline int small_integer(value, str what, int low) except? -1:
    return <int>integer(value, what, low, 0x7FFFFFFF)


cdef double seconds(value, str what) except -1:
    if value is None:
        return 0
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    if not hasattr(value, "__float__"):
        raise TypeError(f"{what} must be a number of seconds, not {type(value).__name__}")
    if not value > 0:
        raise ValueError(f"{what} is {value}, but must be positive; math.inf means never")
    return value
