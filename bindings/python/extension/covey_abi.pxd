# The part of covey.h that the extension uses. The C compiler checks it against the header.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

cdef extern from "covey.h" nogil:
    ctypedef int covey_status
    ctypedef int covey_type
    ctypedef int covey_op
    ctypedef struct covey_comm
    ctypedef struct covey_request
    ctypedef struct covey_window
    ctypedef struct covey_buffer

    enum:
        COVEY_OK, COVEY_IN_PROGRESS
        COVEY_PREMUL_SUM
        COVEY_DEVICE_AUTO, COVEY_DEVICE_HOST, COVEY_COLOR_NONE, COVEY_UNIQUE_ID_BYTES
        COVEY_CONFIG_NONBLOCKING, COVEY_CONFIG_SHARE, COVEY_CONFIG_COPY_ENGINE
        COVEY_MEMORY_HOST, COVEY_MEMORY_GPU, COVEY_CALL_COPY_ENGINE

    ctypedef struct covey_config:
        size_t size
        double timeout
        double connect_timeout
        const char *name
        int (*interrupt)(void *) noexcept nogil
        int32_t device
        int32_t max_blocks
        uint64_t flags

    ctypedef struct covey_options:
        size_t size
        void *stream
        covey_request **request
        const void *scalar
        void *launch_event
        double timeout
        int32_t memory
        int32_t max_blocks
        uint64_t flags

    ctypedef struct covey_unique_id:
        uint8_t bytes[128]

    ctypedef int (*covey_all_gather_callback)(void *, const void *, void *, size_t) noexcept nogil

    int covey_version()
    const char *covey_error_message()
    int covey_error_ranks(int *, int)
    size_t covey_type_size(covey_type)
    const char *covey_op_name(covey_op)

    covey_status covey_unique_id_create(covey_unique_id *)
    covey_status covey_comm_create(const covey_unique_id *, int, int, const covey_config *, covey_comm **)
    covey_status covey_comm_connect(const char *, int, int, const covey_config *, covey_comm **)
    covey_status covey_comm_create_from_environment(const covey_config *, covey_comm **)
    covey_status covey_comm_create_from_callback(covey_all_gather_callback, void *, int, int, const covey_config *,
                                                 covey_comm **)
    covey_status covey_comm_create_all(int, const int *, const covey_config *, covey_comm **)
    covey_status covey_comm_split(covey_comm *, int, int, const covey_config *, covey_comm **)
    int covey_comm_rank(const covey_comm *)
    int covey_comm_size(const covey_comm *)
    int covey_comm_local_rank(const covey_comm *)
    int covey_comm_local_size(const covey_comm *)
    int covey_comm_device(const covey_comm *)
    const char *covey_comm_name(const covey_comm *)
    const char *covey_comm_last_algorithm(const covey_comm *)
    covey_status covey_comm_check(covey_comm *)
    covey_status covey_comm_synchronize(covey_comm *)
    covey_status covey_comm_abort(covey_comm *)
    covey_status covey_comm_close(covey_comm *)

    covey_status covey_all_reduce(covey_comm *, void *, void *, uint64_t, covey_type, covey_op, covey_options *)
    covey_status covey_reduce(covey_comm *, void *, void *, uint64_t, covey_type, covey_op, int, covey_options *)
    covey_status covey_broadcast(covey_comm *, void *, void *, uint64_t, covey_type, int, covey_options *)
    covey_status covey_all_gather(covey_comm *, void *, void *, uint64_t, covey_type, covey_options *)
    covey_status covey_all_gather_uneven(covey_comm *, void *, void *, uint64_t *, covey_type, covey_options *)
    covey_status covey_reduce_scatter(covey_comm *, void *, void *, uint64_t, covey_type, covey_op, covey_options *)
    covey_status covey_reduce_scatter_uneven(covey_comm *, void *, void *, uint64_t *, covey_type, covey_op,
                                             covey_options *)
    covey_status covey_all_to_all(covey_comm *, void *, void *, uint64_t, covey_type, covey_options *)
    covey_status covey_all_to_all_uneven(covey_comm *, void *, uint64_t *, void *, uint64_t *, covey_type,
                                         covey_options *)
    covey_status covey_gather(covey_comm *, void *, void *, uint64_t, covey_type, int, covey_options *)
    covey_status covey_gather_uneven(covey_comm *, void *, void *, uint64_t *, covey_type, int, covey_options *)
    covey_status covey_scatter(covey_comm *, void *, void *, uint64_t, covey_type, int, covey_options *)
    covey_status covey_scatter_uneven(covey_comm *, void *, void *, uint64_t *, covey_type, int, covey_options *)
    covey_status covey_barrier(covey_comm *, covey_options *)
    covey_status covey_send(covey_comm *, void *, uint64_t, covey_type, int, int64_t, covey_options *)
    covey_status covey_recv(covey_comm *, void *, uint64_t, covey_type, int, int64_t, covey_options *)

    covey_status covey_group_begin()
    covey_status covey_group_end(covey_request **)
    covey_status covey_group_cancel()

    covey_status covey_request_test(covey_request *)
    covey_status covey_request_wait(covey_request *)
    covey_status covey_request_order(covey_request *, void *)
    covey_status covey_request_notify(covey_request *, void (*)(void *) noexcept nogil, void *)
    void covey_request_free(covey_request *)

    covey_status covey_memory_allocate(int, size_t, void **)
    covey_status covey_memory_free(void *)
    covey_status covey_window_allocate(covey_comm *, size_t, int, covey_window **)
    covey_status covey_window_register(covey_comm *, void *, size_t, covey_window **)
    void *covey_window_peer(const covey_window *, int)
    void *covey_window_local(const covey_window *)
    int covey_window_device(const covey_window *)
    int covey_window_is_shared(const covey_window *)
    covey_status covey_window_free(covey_window *)
    void covey_window_retain(covey_window *)
    void covey_window_release(covey_window *)
    covey_status covey_buffer_register(covey_comm *, void *, size_t, covey_buffer **)
    int covey_buffer_is_shared(const covey_buffer *)
    covey_status covey_buffer_deregister(covey_buffer *)

    covey_status covey_gpu_count(int *)
    const char *covey_kernel_name(int)
    covey_status covey_kernel_precompile(const char *, int, const char *)
    covey_status covey_library_path_add(const char *)
