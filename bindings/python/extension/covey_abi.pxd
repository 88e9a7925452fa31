# The part of covey.h that the extension uses. The C compiler checks it against the header.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

cdef extern from "covey.h" nogil:
    ctypedef int covey_status
    ctypedef int covey_type
    ctypedef int covey_op
    ctypedef struct covey_comm
    ctypedef struct covey_request
    ctypedef struct covey_window
    ctypedef struct covey_buffer
    ctypedef struct covey_flow
    ctypedef struct covey_kernel
    ctypedef int covey_signal_op

    enum:
        COVEY_OK, COVEY_IN_PROGRESS, COVEY_ERROR_STATE
        COVEY_SUM, COVEY_PREMUL_SUM
        COVEY_DEVICE_AUTO, COVEY_DEVICE_HOST, COVEY_COLOR_NONE, COVEY_UNIQUE_ID_BYTES
        COVEY_CONFIG_NONBLOCKING, COVEY_CONFIG_SHARE, COVEY_CONFIG_COPY_ENGINE
        COVEY_MEMORY_AUTO, COVEY_MEMORY_HOST, COVEY_MEMORY_GPU, COVEY_CALL_COPY_ENGINE
        COVEY_WIRE_BFLOAT16, COVEY_WIRE_FLOAT8, COVEY_WIRE_INT8
        COVEY_TYPE_NONE, COVEY_BOOL, COVEY_INT64, COVEY_UINT64, COVEY_FLOAT64, COVEY_COMPLEX64, COVEY_COMPLEX128
        COVEY_FLOAT8_E4M3, COVEY_FLOAT8_E5M2, COVEY_FLOAT32
        COVEY_INT32
        COVEY_ARGUMENT_SCALAR, COVEY_ARGUMENT_ARRAY, COVEY_ARGUMENT_BYTES
        COVEY_ARGUMENT_COMM, COVEY_ARGUMENT_WINDOW, COVEY_ARGUMENT_FLOW
        COVEY_WINDOW_REGISTER, COVEY_WINDOW_LABEL_BYTES, COVEY_WINDOW_SIGNALS, COVEY_SIGNAL_ADD, COVEY_SIGNAL_SET
        COVEY_LAUNCH_OVERSUBSCRIBE, COVEY_LAUNCH_EARLY
        COVEY_SHRINK_AGREE, COVEY_SHRINK_MINORITY, COVEY_RANK_ANY, COVEY_CAUSE_NONE

    ctypedef enum covey_setting_source:
        COVEY_SETTING_DEFAULT

    ctypedef struct covey_log_record:
        int32_t level
        int32_t rank
        const char *subsystem
        const char *line

    ctypedef struct covey_memory_stats:
        size_t size
        uint64_t gpu
        uint64_t gpu_suspendable
        uint64_t gpu_suspended
        uint64_t gpu_windows
        uint64_t host
        uint64_t host_pinned
        uint64_t host_windows
        bint is_suspended

    ctypedef struct covey_argument:
        int32_t kind
        int32_t type
        const void *value
        size_t bytes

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
        const covey_argument *arguments
        size_t argument_count
        int32_t wire

    ctypedef struct covey_window_config:
        size_t size
        void *memory
        size_t bytes
        int32_t device
        int32_t type
        const char *label
        void (*release)(void *) noexcept nogil
        void *context
        uint64_t flags

    ctypedef struct covey_flow_config:
        size_t size
        int32_t protocol
        int32_t channels
        int32_t slots
        int32_t slot_bytes

    ctypedef struct covey_code:
        int32_t kind
        const char *name
        const void *bytes
        size_t size

    ctypedef struct covey_kernel_config:
        size_t size
        const char *name
        const covey_code *code
        size_t code_count
        const char **options
        uint64_t flags

    ctypedef struct covey_launch_config:
        size_t size
        uint32_t grid[3]
        uint32_t block[3]
        size_t shared_bytes
        void *stream
        int32_t device
        uint64_t flags

    ctypedef void *covey_host_combine
    ctypedef void *covey_host_map
    ctypedef void *covey_host_scalar

    ctypedef struct covey_op_config:
        size_t size
        const char *name
        int32_t base
        int32_t input_type
        int32_t output_type
        const char *combine
        const char *prologue
        const char *epilogue
        const char *parameters
        covey_host_combine host_combine
        covey_host_map host_prologue
        covey_host_map host_epilogue
        void *context
        covey_host_scalar scalar_combine
        covey_host_scalar scalar_prologue
        covey_host_scalar scalar_epilogue
        int32_t element_type

    ctypedef struct covey_unique_id:
        uint8_t bytes[128]

    ctypedef int (*covey_all_gather_callback)(void *, const void *, void *, size_t) noexcept nogil

    int covey_version()
    const char *covey_error_message()
    int covey_error_ranks(int *, int)
    int covey_error_job_ranks(int *, int)
    int covey_error_cause()
    const char *covey_cause_name(int)
    void covey_log_redirect(void *, void *)
    void covey_log_redirect_records(int (*)(const covey_log_record *, void *) noexcept nogil, void *)
    covey_status covey_setting_set(const char *, const char *)
    covey_status covey_setting_get(const char *, char *, size_t, covey_setting_source *)
    covey_status covey_trace_start(const char *)
    covey_status covey_trace_stop(uint64_t *)
    covey_status covey_trace_set_tag(const char *)
    const char *covey_trace_tag()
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
    int covey_comm_host_count(const covey_comm *)
    int covey_comm_host_of(const covey_comm *, int)
    const char *covey_comm_transport(const covey_comm *)
    const char *covey_comm_name(const covey_comm *)
    const char *covey_comm_last_algorithm(const covey_comm *)
    covey_status covey_comm_check(covey_comm *)
    covey_status covey_comm_synchronize(covey_comm *)
    covey_status covey_comm_abort(covey_comm *)
    covey_status covey_comm_abandon(covey_comm *, const char *)
    covey_status covey_comm_close(covey_comm *)
    void covey_comm_retain(covey_comm *)
    void covey_comm_release(covey_comm *)
    covey_status covey_comm_claim(covey_comm *)
    void covey_comm_unclaim(covey_comm *)
    int covey_comm_job_rank(const covey_comm *, int)
    covey_status covey_comm_revoke(covey_comm *)
    covey_status covey_comm_shrink(covey_comm *, const int *, int, uint64_t, const covey_config *, covey_comm **)
    covey_status covey_comm_grow(covey_comm *, const char *, int, const covey_config *, covey_comm **)
    covey_status covey_comm_join(const char *, int, const covey_config *, covey_comm **)
    int covey_comm_old_size(const covey_comm *)
    int covey_comm_old_rank(const covey_comm *, int)
    int covey_comm_new_rank(const covey_comm *, int)
    covey_status covey_comm_suspend(covey_comm *)
    covey_status covey_comm_resume(covey_comm *)
    covey_status covey_comm_memory_stats(covey_comm *, covey_memory_stats *)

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
    covey_status covey_message_probe(covey_comm *, int, int64_t)

    covey_status covey_group_begin()
    covey_status covey_group_end(covey_request **)
    covey_status covey_group_cancel()
    int covey_group_depth()

    covey_status covey_request_test(covey_request *)
    covey_status covey_request_wait(covey_request *)
    covey_status covey_request_order(covey_request *, void *)
    covey_status covey_request_notify(covey_request *, void (*)(void *) noexcept nogil, void *)
    void covey_request_free(covey_request *)

    covey_status covey_memory_allocate(int, size_t, void **)
    covey_status covey_memory_free(void *)
    covey_status covey_window_create(covey_comm *, const covey_window_config *, covey_window **)
    int covey_window_type(const covey_window *, int)
    const char *covey_window_label(const covey_window *, int)
    void *covey_window_peer(const covey_window *, int)
    size_t covey_window_bytes(const covey_window *, int)
    int covey_window_keeps(const covey_window *, int)
    void *covey_window_local(const covey_window *)
    int covey_window_device(const covey_window *)
    int covey_window_is_shared(const covey_window *)
    covey_status covey_window_free(covey_window *)
    void covey_window_retain(covey_window *)
    void covey_window_release(covey_window *)
    covey_status covey_buffer_register(covey_comm *, void *, size_t, covey_buffer **)
    covey_status covey_buffer_offer(covey_comm *, void *, size_t, covey_buffer **)
    covey_status covey_buffer_settle(covey_buffer *, double)
    int covey_buffer_is_shared(const covey_buffer *)
    covey_status covey_buffer_deregister(covey_buffer *)

    int covey_window_reaches(const covey_window *, int)
    covey_status covey_window_put(covey_window *, int, size_t, const void *, size_t, covey_options *)
    covey_status covey_window_get(covey_window *, int, size_t, void *, size_t, covey_options *)
    covey_status covey_window_signal(covey_window *, int, int, uint64_t, covey_signal_op, covey_options *)
    covey_status covey_window_put_signal(covey_window *, int, size_t, const void *, size_t, int, uint64_t,
                                         covey_signal_op, covey_options *)
    covey_status covey_window_wait(covey_window *, int, uint64_t, covey_options *)
    covey_status covey_window_read_signal(covey_window *, int, uint64_t *)
    covey_status covey_window_atomic_add(covey_window *, int, size_t, const void *, void *, uint64_t, covey_type,
                                         covey_options *)
    covey_status covey_window_flush(covey_window *, covey_options *)

    covey_status covey_comm_device_handle(covey_comm *, void **)
    covey_status covey_window_device_handle(covey_window *, void **)
    covey_status covey_window_device_tables(covey_window *, const void **, const void **)
    covey_status covey_flow_create(covey_comm *, const covey_flow_config *, covey_flow **)
    int covey_flow_protocol_in_use(const covey_flow *)
    covey_status covey_flow_device_handle(covey_flow *, void **)
    covey_status covey_flow_free(covey_flow *)

    covey_status covey_kernel_create(const covey_kernel_config *, covey_kernel **)
    covey_status covey_kernel_compile(covey_kernel *, int)
    covey_status covey_kernel_code(covey_kernel *, int, int, const void **, size_t *)
    covey_status covey_kernel_load(covey_kernel *, int)
    covey_status covey_kernel_launch(covey_kernel *, const covey_launch_config *, const covey_argument *, size_t)
    void covey_kernel_free(covey_kernel *)
    covey_status covey_device_library_write(int, int, uint64_t, const char *)

    covey_status covey_op_create(const covey_op_config *, covey_op *)
    covey_status covey_op_compile(covey_op, covey_type, int)
    covey_status covey_op_free(covey_op)
    void covey_op_fail(const char *)

    covey_status covey_stream_create(int, void **)
    void covey_stream_free(int, void *)
    covey_status covey_stream_synchronize(int, void *)
    covey_status covey_memory_copy(int, void *, const void *, size_t, const covey_options *)

    covey_status covey_gpu_count(int *)
    const char *covey_kernel_name(int)
    covey_status covey_topology_describe(char *, size_t)
    covey_status covey_plan_describe(const char *, uint64_t, int, int, const char *, char *, size_t)
    covey_status covey_kernel_precompile(const char *, int, const char *)
    covey_status covey_library_path_add(const char *)
