# The library, its kernels, and the one system call that Python lacks.

cdef extern from "<dlfcn.h>":
    ctypedef struct Dl_info:
        const char *dli_fname
    int dladdr(const void *, Dl_info *)

cdef extern from "<sys/prctl.h>":
    enum: PR_SET_PDEATHSIG
    int prctl(int, ...)


def version():
    cdef int number = covey_version()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def library_path():
    """The file of the core that this process has loaded."""
    cdef Dl_info info
    if not dladdr(<void *>covey_version, &info):
        raise OSError("the dynamic loader does not know where libcovey is")
    return os.path.normpath(os.fsdecode(<bytes>info.dli_fname))


def add_library_path(directory):
    check(covey_library_path_add(c_string(directory, "the directory")))


def gpu_count():
    """Raises UnavailableError, which says what to install, if there is no usable driver."""
    cdef int count = 0
    with nogil:
        status = covey_gpu_count(&count)
    check(status)
    return count


def kernel_names():
    names = []
    while covey_kernel_name(len(names)) != NULL:
        names.append(text(covey_kernel_name(len(names))))
    return names


def describe_topology():
    cdef bytearray room = bytearray(65536)
    cdef char *written = room
    with nogil:
        status = covey_topology_describe(written, 65536)
    check(status)
    return text(written)


def describe_plan(collective, uint64_t size, bint on_gpu, int ranks, hosts):
    cdef char written[4096]
    encoded_collective = c_string(collective, "the collective")
    encoded_hosts = c_string(hosts, "the hosts")
    check(covey_plan_describe(encoded_collective, size, on_gpu, ranks, encoded_hosts, written, sizeof(written)))
    return text(written)


def precompile(name, int arch, directory):
    encoded_name = c_string(name, "the name")
    encoded_directory = None if directory is None else c_string(directory, "the directory")
    cdef const char *kernel = encoded_name
    cdef const char *folder = NULL
    if encoded_directory is not None:
        folder = encoded_directory
    with nogil:
        status = covey_kernel_precompile(kernel, arch, folder)
    check(status)


def set_parent_death_signal(unsigned long number):
    prctl(PR_SET_PDEATHSIG, number)
