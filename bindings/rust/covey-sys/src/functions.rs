//! The headers' functions, in their order.

use std::ffi::{c_char, c_int, c_void};

use crate::*;

functions! {
    fn covey_version() -> c_int;
    fn covey_status_name(status: covey_status) -> *const c_char;
    fn covey_error_message() -> *const c_char;
    fn covey_error_ranks(ranks: *mut c_int, capacity: c_int) -> c_int;
    fn covey_error_job_ranks(ranks: *mut c_int, capacity: c_int) -> c_int;
    fn covey_error_cause() -> covey_cause;
    fn covey_cause_name(cause: covey_cause) -> *const c_char;
    fn covey_log_redirect(callback: covey_log_callback, context: *mut c_void);
    fn covey_log_redirect_records(callback: covey_log_record_callback, context: *mut c_void);
    fn covey_log_observe(callback: covey_log_record_callback, context: *mut c_void);
    fn covey_log_write(level: covey_log_level, text: *const c_char);
    fn covey_setting_set(name: *const c_char, value: *const c_char) -> covey_status;
    fn covey_setting_scope(defaults: *const *const c_char, overrides: *const *const c_char);
    fn covey_setting_get(
        name: *const c_char, value: *mut c_char, capacity: usize, source: *mut covey_setting_source,
    ) -> covey_status;
    fn covey_setting_origin(name: *const c_char, text: *mut c_char, capacity: usize) -> covey_status;
    fn covey_setting_describe(
        index: c_int, name: *mut *const c_char, default_value: *mut *const c_char, description: *mut *const c_char,
    ) -> c_int;
    fn covey_type_size(type_: covey_type) -> usize;
    fn covey_type_name(type_: covey_type) -> *const c_char;
    fn covey_op_name(op: covey_op) -> *const c_char;
    fn covey_op_supports(op: covey_op, type_: covey_type) -> c_int;
    fn covey_unique_id_create(id: *mut covey_unique_id) -> covey_status;
    fn covey_unique_id_create_local(id: *mut covey_unique_id) -> covey_status;
    fn covey_unique_id_create_brokered(id: *mut covey_unique_id) -> covey_status;
    fn covey_comm_create(
        id: *const covey_unique_id, rank: c_int, size: c_int, config: *const covey_config, comm: *mut *mut covey_comm,
    ) -> covey_status;
    fn covey_comm_connect(
        address: *const c_char, rank: c_int, size: c_int, config: *const covey_config, comm: *mut *mut covey_comm,
    ) -> covey_status;
    fn covey_comm_create_from_environment(config: *const covey_config, comm: *mut *mut covey_comm) -> covey_status;
    fn covey_comm_create_from_callback(
        all_gather: covey_all_gather_callback, context: *mut c_void, rank: c_int, size: c_int,
        config: *const covey_config, comm: *mut *mut covey_comm,
    ) -> covey_status;
    fn covey_comm_create_all(
        size: c_int, devices: *const c_int, config: *const covey_config, comms: *mut *mut covey_comm,
    ) -> covey_status;
    fn covey_comm_split(
        comm: *mut covey_comm, color: c_int, key: c_int, config: *const covey_config, child: *mut *mut covey_comm,
    ) -> covey_status;
    fn covey_comm_rank(comm: *const covey_comm) -> c_int;
    fn covey_comm_size(comm: *const covey_comm) -> c_int;
    fn covey_comm_local_rank(comm: *const covey_comm) -> c_int;
    fn covey_comm_local_size(comm: *const covey_comm) -> c_int;
    fn covey_comm_device(comm: *const covey_comm) -> c_int;
    fn covey_comm_name(comm: *const covey_comm) -> *const c_char;
    fn covey_comm_job_rank(comm: *const covey_comm, rank: c_int) -> c_int;
    fn covey_comm_host_count(comm: *const covey_comm) -> c_int;
    fn covey_comm_host_of(comm: *const covey_comm, rank: c_int) -> c_int;
    fn covey_comm_transport(comm: *const covey_comm) -> *const c_char;
    fn covey_comm_check(comm: *mut covey_comm) -> covey_status;
    fn covey_comm_is_busy(comm: *mut covey_comm) -> c_int;
    fn covey_comm_synchronize(comm: *mut covey_comm) -> covey_status;
    fn covey_comm_abort(comm: *mut covey_comm) -> covey_status;
    fn covey_comm_abandon(comm: *mut covey_comm, reason: *const c_char) -> covey_status;
    fn covey_comm_close(comm: *mut covey_comm) -> covey_status;
    fn covey_comm_retain(comm: *mut covey_comm);
    fn covey_comm_release(comm: *mut covey_comm);
    fn covey_comm_claim(comm: *mut covey_comm) -> covey_status;
    fn covey_comm_unclaim(comm: *mut covey_comm);
    fn covey_comm_revoke(comm: *mut covey_comm) -> covey_status;
    fn covey_comm_shrink(
        comm: *mut covey_comm, excluded: *const c_int, excluded_count: c_int, flags: u64, config: *const covey_config,
        shrunk: *mut *mut covey_comm,
    ) -> covey_status;
    fn covey_comm_grow(
        comm: *mut covey_comm, address: *const c_char, count: c_int, config: *const covey_config,
        grown: *mut *mut covey_comm,
    ) -> covey_status;
    fn covey_comm_join(
        address: *const c_char, rank: c_int, config: *const covey_config, comm: *mut *mut covey_comm,
    ) -> covey_status;
    fn covey_comm_old_size(comm: *const covey_comm) -> c_int;
    fn covey_comm_old_rank(comm: *const covey_comm, rank: c_int) -> c_int;
    fn covey_comm_new_rank(comm: *const covey_comm, old_rank: c_int) -> c_int;
    fn covey_comm_suspend(comm: *mut covey_comm) -> covey_status;
    fn covey_comm_resume(comm: *mut covey_comm) -> covey_status;
    fn covey_comm_memory_stats(comm: *mut covey_comm, stats: *mut covey_memory_stats) -> covey_status;
    fn covey_all_reduce(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, count: u64, type_: covey_type, op: covey_op,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_reduce(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, count: u64, type_: covey_type, op: covey_op,
        root: c_int, options: *const covey_options,
    ) -> covey_status;
    fn covey_broadcast(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, count: u64, type_: covey_type, root: c_int,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_all_gather(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, count: u64, type_: covey_type,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_all_gather_uneven(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, counts: *const u64, type_: covey_type,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_reduce_scatter(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, count: u64, type_: covey_type, op: covey_op,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_reduce_scatter_uneven(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, counts: *const u64, type_: covey_type,
        op: covey_op, options: *const covey_options,
    ) -> covey_status;
    fn covey_all_to_all(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, count: u64, type_: covey_type,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_all_to_all_uneven(
        comm: *mut covey_comm, input: *const c_void, send_counts: *const u64, output: *mut c_void,
        recv_counts: *const u64, type_: covey_type, options: *const covey_options,
    ) -> covey_status;
    fn covey_gather(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, count: u64, type_: covey_type, root: c_int,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_gather_uneven(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, counts: *const u64, type_: covey_type,
        root: c_int, options: *const covey_options,
    ) -> covey_status;
    fn covey_scatter(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, count: u64, type_: covey_type, root: c_int,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_scatter_uneven(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, counts: *const u64, type_: covey_type,
        root: c_int, options: *const covey_options,
    ) -> covey_status;
    fn covey_barrier(comm: *mut covey_comm, options: *const covey_options) -> covey_status;
    fn covey_send(
        comm: *mut covey_comm, input: *const c_void, count: u64, type_: covey_type, peer: c_int, tag: i64,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_recv(
        comm: *mut covey_comm, output: *mut c_void, count: u64, type_: covey_type, peer: c_int, tag: i64,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_message_probe(comm: *mut covey_comm, peer: c_int, tag: i64) -> covey_status;
    fn covey_group_begin() -> covey_status;
    fn covey_group_end(request: *mut *mut covey_request) -> covey_status;
    fn covey_group_cancel() -> covey_status;
    fn covey_group_depth() -> c_int;
    fn covey_request_test(request: *mut covey_request) -> covey_status;
    fn covey_request_wait(request: *mut covey_request) -> covey_status;
    fn covey_request_order(request: *mut covey_request, stream: *mut c_void) -> covey_status;
    fn covey_request_notify(
        request: *mut covey_request, callback: Option<unsafe extern "C" fn(context: *mut c_void)>, context: *mut c_void,
    ) -> covey_status;
    fn covey_request_free(request: *mut covey_request);
    fn covey_memory_allocate(device: c_int, bytes: usize, memory: *mut *mut c_void) -> covey_status;
    fn covey_memory_free(memory: *mut c_void) -> covey_status;
    fn covey_window_allocate(
        comm: *mut covey_comm, bytes: usize, device: c_int, window: *mut *mut covey_window,
    ) -> covey_status;
    fn covey_window_register(
        comm: *mut covey_comm, memory: *mut c_void, bytes: usize, window: *mut *mut covey_window,
    ) -> covey_status;
    fn covey_window_create(
        comm: *mut covey_comm, config: *const covey_window_config, window: *mut *mut covey_window,
    ) -> covey_status;
    fn covey_window_local(window: *const covey_window) -> *mut c_void;
    fn covey_window_bytes(window: *const covey_window, rank: c_int) -> usize;
    fn covey_window_peer(window: *const covey_window, rank: c_int) -> *mut c_void;
    fn covey_window_device(window: *const covey_window) -> c_int;
    fn covey_window_is_shared(window: *const covey_window) -> c_int;
    fn covey_window_reaches(window: *const covey_window, rank: c_int) -> c_int;
    fn covey_window_type(window: *const covey_window, rank: c_int) -> c_int;
    fn covey_window_label(window: *const covey_window, rank: c_int) -> *const c_char;
    fn covey_window_free(window: *mut covey_window) -> covey_status;
    fn covey_window_leave(window: *mut covey_window, timeout: f64) -> covey_status;
    fn covey_window_retain(window: *mut covey_window);
    fn covey_window_release(window: *mut covey_window);
    fn covey_window_keeps(window: *const covey_window, rank: c_int) -> c_int;
    fn covey_window_check(window: *const covey_window) -> covey_status;
    fn covey_buffer_register(
        comm: *mut covey_comm, memory: *mut c_void, bytes: usize, buffer: *mut *mut covey_buffer,
    ) -> covey_status;
    fn covey_buffer_is_shared(buffer: *const covey_buffer) -> c_int;
    fn covey_buffer_deregister(buffer: *mut covey_buffer) -> covey_status;
    fn covey_buffer_offer(
        comm: *mut covey_comm, memory: *mut c_void, bytes: usize, buffer: *mut *mut covey_buffer,
    ) -> covey_status;
    fn covey_buffer_settle(buffer: *mut covey_buffer, timeout: f64) -> covey_status;
    fn covey_buffer_withdraw(buffer: *mut covey_buffer, timeout: f64) -> covey_status;
    fn covey_buffer_notify(
        buffer: *mut covey_buffer, callback: Option<unsafe extern "C" fn(context: *mut c_void)>, context: *mut c_void,
    );
    fn covey_window_put(
        window: *mut covey_window, peer: c_int, offset: usize, input: *const c_void, bytes: usize,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_window_get(
        window: *mut covey_window, peer: c_int, offset: usize, output: *mut c_void, bytes: usize,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_window_signal(
        window: *mut covey_window, peer: c_int, index: c_int, value: u64, op: covey_signal_op,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_window_put_signal(
        window: *mut covey_window, peer: c_int, offset: usize, input: *const c_void, bytes: usize, index: c_int,
        value: u64, op: covey_signal_op, options: *const covey_options,
    ) -> covey_status;
    fn covey_window_wait(
        window: *mut covey_window, index: c_int, value: u64, options: *const covey_options,
    ) -> covey_status;
    fn covey_window_read_signal(window: *mut covey_window, index: c_int, value: *mut u64) -> covey_status;
    fn covey_window_atomic_add(
        window: *mut covey_window, peer: c_int, offset: usize, input: *const c_void, before: *mut c_void, count: u64,
        type_: covey_type, options: *const covey_options,
    ) -> covey_status;
    fn covey_window_flush(window: *mut covey_window, options: *const covey_options) -> covey_status;
    fn covey_comm_device_handle(comm: *mut covey_comm, handle: *mut *mut c_void) -> covey_status;
    fn covey_window_device_handle(window: *mut covey_window, handle: *mut *mut c_void) -> covey_status;
    fn covey_window_device_tables(
        window: *mut covey_window, parts: *mut *const c_void, signals: *mut *const c_void,
    ) -> covey_status;
    fn covey_flow_create(
        comm: *mut covey_comm, config: *const covey_flow_config, flow: *mut *mut covey_flow,
    ) -> covey_status;
    fn covey_flow_protocol_in_use(flow: *const covey_flow) -> covey_flow_protocol;
    fn covey_flow_device_handle(flow: *mut covey_flow, handle: *mut *mut c_void) -> covey_status;
    fn covey_flow_free(flow: *mut covey_flow) -> covey_status;
    fn covey_kernel_create(config: *const covey_kernel_config, kernel: *mut *mut covey_kernel) -> covey_status;
    fn covey_kernel_compile(kernel: *mut covey_kernel, arch: c_int) -> covey_status;
    fn covey_kernel_code(
        kernel: *mut covey_kernel, arch: c_int, kind: covey_code_kind, bytes: *mut *const c_void, size: *mut usize,
    ) -> covey_status;
    fn covey_kernel_load(kernel: *mut covey_kernel, device: c_int) -> covey_status;
    fn covey_kernel_launch(
        kernel: *mut covey_kernel, config: *const covey_launch_config, arguments: *const covey_argument,
        argument_count: usize,
    ) -> covey_status;
    fn covey_kernel_free(kernel: *mut covey_kernel);
    fn covey_device_library_write(arch: c_int, kind: covey_code_kind, flags: u64, path: *const c_char) -> covey_status;
    fn covey_op_create(config: *const covey_op_config, op: *mut covey_op) -> covey_status;
    fn covey_op_compile(op: covey_op, type_: covey_type, arch: c_int) -> covey_status;
    fn covey_op_free(op: covey_op) -> covey_status;
    fn covey_op_fail(reason: *const c_char);
    fn covey_stream_create(device: c_int, stream: *mut *mut c_void) -> covey_status;
    fn covey_stream_free(device: c_int, stream: *mut c_void);
    fn covey_stream_synchronize(device: c_int, stream: *mut c_void) -> covey_status;
    fn covey_stream_order(device: c_int, later: *mut c_void, earlier: *mut c_void) -> covey_status;
    fn covey_stream_notify(
        device: c_int, stream: *mut c_void, callback: Option<unsafe extern "C" fn(context: *mut c_void)>,
        context: *mut c_void,
    ) -> covey_status;
    fn covey_memory_copy(
        device: c_int, target: *mut c_void, source: *const c_void, bytes: usize, options: *const covey_options,
    ) -> covey_status;
    fn covey_graph_begin(device: c_int, stream: *mut c_void) -> covey_status;
    fn covey_graph_end(device: c_int, stream: *mut c_void, graph: *mut *mut covey_graph) -> covey_status;
    fn covey_graph_launch(graph: *mut covey_graph, stream: *mut c_void) -> covey_status;
    fn covey_graph_free(graph: *mut covey_graph);
    fn covey_comm_last_algorithm(comm: *const covey_comm) -> *const c_char;
    fn covey_gpu_count(count: *mut c_int) -> covey_status;
    fn covey_gpu_current(device: *mut c_int) -> covey_status;
    fn covey_gpu_nvml_index(device: c_int, index: *mut c_int) -> covey_status;
    fn covey_kernel_name(index: c_int) -> *const c_char;
    fn covey_kernel_precompile(name: *const c_char, arch: c_int, directory: *const c_char) -> covey_status;
    fn covey_kernel_write_ptx(name: *const c_char, arch: c_int, path: *const c_char) -> covey_status;
    fn covey_library_path_add(directory: *const c_char) -> covey_status;
    fn covey_topology_describe(text: *mut c_char, capacity: usize) -> covey_status;
    fn covey_plan_describe(
        collective: *const c_char, bytes: u64, on_gpu: c_int, size: c_int, hosts: *const c_char, text: *mut c_char,
        capacity: usize,
    ) -> covey_status;
    fn covey_job_describe(
        pid: c_int, timeout: f64, callback: covey_text_callback, context: *mut c_void,
    ) -> covey_status;
    fn covey_machine_describe(
        part: *const c_char, root: *const c_char, callback: covey_text_callback, context: *mut c_void,
    ) -> covey_status;
    fn covey_trace_start(directory: *const c_char) -> covey_status;
    fn covey_trace_stop(dropped: *mut u64) -> covey_status;
    fn covey_trace_set_tag(tag: *const c_char) -> covey_status;
    fn covey_trace_tag() -> *const c_char;
    fn covey_profiler_comm_of(comm: *const covey_comm, seen: *mut *const covey_profiler_comm) -> covey_status;
    fn covey_plugin_register(plugin: *const covey_plugin) -> covey_status;
    fn covey_plugin_unregister(name: *const c_char) -> covey_status;
    fn covey_plugin_name(index: c_int) -> *const c_char;
    fn covey_plugin_give_up(entry: *const c_char, reason: *const c_char);
    fn covey_plugin_is_calling() -> c_int;
    fn covey_plugin_log(level: covey_log_level, plugin: *const c_char, text: *const c_char);
    fn covey_all_reduce_rms_norm(
        comm: *mut covey_comm, input: *const c_void, residual: *mut c_void, weight: *const c_void, output: *mut c_void,
        tokens: u64, hidden: u64, type_: covey_type, eps: f32, quantization: *const covey_quantization,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_all_to_all_dynamic(
        comm: *mut covey_comm, input: *const c_void, input_rows: u64, send_counts: *const i64, output: *mut c_void,
        capacity: u64, recv_counts: *mut i64, row_count: u64, type_: covey_type, options: *const covey_options,
    ) -> covey_status;
    fn covey_dispatch(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, counts: *mut i32, hidden: u64,
        type_: covey_type, routing: *const covey_routing, scales: *const covey_scales, options: *const covey_options,
    ) -> covey_status;
    fn covey_combine(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, weights: *const f32, hidden: u64,
        input_type: covey_type, output_type: covey_type, routing: *const covey_routing, scales: *const covey_scales,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_all_gather_list(
        comm: *mut covey_comm, entries: *const covey_list_entry, entry_count: usize, options: *const covey_options,
    ) -> covey_status;
    fn covey_reduce_scatter_list(
        comm: *mut covey_comm, entries: *const covey_list_entry, entry_count: usize, op: covey_op,
        options: *const covey_options,
    ) -> covey_status;
    fn covey_sharding_locate(
        sharding: *const covey_sharding, shape: *const u64, dimension_count: usize, rank: c_int, starts: *mut u64,
        extents: *mut u64,
    ) -> covey_status;
    fn covey_reshard(
        comm: *mut covey_comm, input: *const c_void, output: *mut c_void, shape: *const u64, dimension_count: usize,
        type_: covey_type, source: *const covey_sharding, target: *const covey_sharding, options: *const covey_options,
    ) -> covey_status;
}
