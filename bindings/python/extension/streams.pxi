# What GpuArray and Stream need, so that they work with no framework installed. Streams are CUstreams as integers.

def create_stream(int device):
    cdef void *stream = NULL
    with nogil:
        status = covey_stream_create(device, &stream)
    check(status)
    return <uintptr_t>stream


def free_stream(int device, uintptr_t stream):
    with nogil:
        covey_stream_free(device, <void *>stream)


def synchronize_stream(int device, uintptr_t stream):
    with nogil:
        status = covey_stream_synchronize(device, <void *>stream)
    check(status)


def copy_and_wait(int device, uintptr_t target, uintptr_t source, size_t size, uintptr_t stream):
    """Copies after the stream's work."""
    cdef covey_options options
    memset(&options, 0, sizeof(options))
    options.size = sizeof(options)
    options.stream = <void *>stream
    with nogil:
        status = covey_memory_copy(device, <void *>target, <const void *>source, size, &options)
    check(status)
    synchronize_stream(device, stream)
