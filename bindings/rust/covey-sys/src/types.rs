//! The headers' enums, callbacks, handles and structs.

use std::ffi::{c_char, c_int, c_void};

use crate::*;

aliases! {
    type covey_status = c_int;
    type covey_cause = c_int;
    type covey_log_level = c_int;
    type covey_log_callback =
        Option<unsafe extern "C" fn(level: covey_log_level, line: *const c_char, context: *mut c_void) -> c_int>;
    type covey_log_record_callback =
        Option<unsafe extern "C" fn(record: *const covey_log_record, context: *mut c_void) -> c_int>;
    type covey_setting_source = c_int;
    type covey_type = c_int;
    type covey_op = c_int;
    type covey_config_flag = c_int;
    type covey_all_gather_callback = Option<unsafe extern "C" fn(
        context: *mut c_void, mine: *const c_void, all: *mut c_void, bytes: usize,
    ) -> c_int>;
    type covey_shrink_flag = c_int;
    type covey_memory = c_int;
    type covey_wire = c_int;
    type covey_call_flag = c_int;
    type covey_argument_kind = c_int;
    type covey_window_flag = c_int;
    type covey_signal_op = c_int;
    type covey_flow_protocol = c_int;
    type covey_code_kind = c_int;
    type covey_build_flag = c_int;
    type covey_launch_option = c_int;
    type covey_host_combine = Option<unsafe extern "C" fn(
        accumulated: *mut c_void, next: *const c_void, count: u64, type_: covey_type, context: *mut c_void,
    )>;
    type covey_host_map = Option<unsafe extern "C" fn(
        output: *mut c_void, input: *const c_void, first: u64, count: u64, arguments: *const *const c_void,
        context: *mut c_void,
    )>;
    type covey_host_scalar = Option<unsafe extern "C" fn()>;
    type covey_text_callback = Option<unsafe extern "C" fn(text: *const c_char, context: *mut c_void)>;
    type covey_profiler_flag = c_int;
    type covey_profiler_event_kind = c_int;
    type covey_setting_callback =
        Option<unsafe extern "C" fn(settings: *mut c_void, name: *const c_char, value: *const c_char)>;
    type covey_plugin_entry_function = Option<unsafe extern "C" fn(abi: i32) -> *const covey_plugin>;
}

handles! {
    struct covey_comm;
    struct covey_request;
    struct covey_window;
    struct covey_buffer;
    struct covey_flow;
    struct covey_kernel;
    struct covey_graph;
}

structs! {
    struct covey_log_record {
        size: usize,
        level: i32,
        rank: i32,
        subsystem: *const c_char,
        line: *const c_char,
    }

    struct covey_config {
        size: usize,
        timeout: f64,
        connect_timeout: f64,
        name: *const c_char,
        interrupt: Option<unsafe extern "C" fn(context: *mut c_void) -> c_int>,
        interrupt_context: *mut c_void,
        device: i32,
        max_blocks: i32,
        flags: u64,
    }

    struct covey_unique_id {
        bytes: [u8; COVEY_UNIQUE_ID_BYTES],
    }

    struct covey_memory_stats {
        size: usize,
        gpu: u64,
        gpu_suspendable: u64,
        gpu_suspended: u64,
        gpu_windows: u64,
        host: u64,
        host_pinned: u64,
        host_windows: u64,
        is_suspended: i32,
        reserved: i32,
    }

    struct covey_argument {
        kind: i32,
        type_: i32,
        value: *const c_void,
        bytes: usize,
    }

    struct covey_options {
        size: usize,
        stream: *mut c_void,
        request: *mut *mut covey_request,
        scalar: *const c_void,
        launch_event: *mut c_void,
        timeout: f64,
        memory: i32,
        max_blocks: i32,
        flags: u64,
        arguments: *const covey_argument,
        argument_count: usize,
        wire: i32,
        reserved: i32,
    }

    struct covey_window_config {
        size: usize,
        memory: *mut c_void,
        bytes: usize,
        device: i32,
        type_: i32,
        label: *const c_char,
        release: Option<unsafe extern "C" fn(context: *mut c_void)>,
        context: *mut c_void,
        flags: u64,
    }

    struct covey_flow_config {
        size: usize,
        protocol: i32,
        channels: i32,
        slots: i32,
        slot_bytes: i32,
    }

    struct covey_code {
        kind: i32,
        name: *const c_char,
        bytes: *const c_void,
        size: usize,
    }

    struct covey_kernel_config {
        size: usize,
        name: *const c_char,
        code: *const covey_code,
        code_count: usize,
        options: *const *const c_char,
        flags: u64,
    }

    struct covey_launch_config {
        size: usize,
        grid: [u32; 3],
        block: [u32; 3],
        shared_bytes: usize,
        stream: *mut c_void,
        device: i32,
        flags: u64,
    }

    struct covey_op_config {
        size: usize,
        name: *const c_char,
        base: i32,
        input_type: i32,
        output_type: i32,
        combine: *const c_char,
        prologue: *const c_char,
        epilogue: *const c_char,
        parameters: *const c_char,
        host_combine: covey_host_combine,
        host_prologue: covey_host_map,
        host_epilogue: covey_host_map,
        context: *mut c_void,
        release: Option<unsafe extern "C" fn(context: *mut c_void)>,
        scalar_combine: covey_host_scalar,
        scalar_prologue: covey_host_scalar,
        scalar_epilogue: covey_host_scalar,
        element_type: i32,
        reserved: i32,
    }

    struct covey_profiler_comm {
        size: usize,
        handle: u64,
        id: u64,
        job_id: u64,
        old_id: u64,
        name: *const c_char,
        transport: *const c_char,
        rank: i32,
        rank_count: i32,
        job_ranks: *const i32,
        hosts: *const i32,
    }

    struct covey_profiler_call {
        size: usize,
        id: u64,
        sequence: u64,
        group: u64,
        name: *const c_char,
        tag: *const c_char,
        op: *const c_char,
        count: u64,
        bytes: u64,
        counts: *const u64,
        recv_counts: *const u64,
        message_tag: i64,
        stream: *mut c_void,
        type_: i32,
        peer: i32,
        thread: i32,
        flags: u32,
        begin: u64,
        algorithm: *const c_char,
        protocol: *const c_char,
        launch: u64,
        device: i32,
        reserved: i32,
    }

    struct covey_profiler_event {
        size: usize,
        kind: u32,
        status: i32,
        time: u64,
        id: u64,
        comm: *const covey_profiler_comm,
        call: *const covey_profiler_call,
        gpu_begin: u64,
        gpu_error: u64,
        gpu_sequence: u64,
        gpu_lost: u64,
        flags: u32,
        blamed_count: i32,
        blamed: *const i32,
        message: *const c_char,
        scratch: *mut u64,
    }

    struct covey_profiler {
        size: usize,
        mask: u64,
        on_event: Option<unsafe extern "C" fn(event: *const covey_profiler_event, context: *mut c_void)>,
        context: *mut c_void,
    }

    struct covey_candidate {
        size: usize,
        algorithm: *const c_char,
        seconds: f64,
        chunk_bytes: u64,
    }

    struct covey_tuner_question {
        size: usize,
        collective: *const c_char,
        bytes: u64,
        type_: i32,
        memory: i32,
        ranks: i32,
        hosts: i32,
        candidates: *const *const covey_candidate,
        candidate_count: i32,
        usual: i32,
        most_lanes: i32,
        reserved: i32,
    }

    struct covey_tuner_answer {
        size: usize,
        candidate: i32,
        blocks: i32,
        lanes: i32,
        chunk_bytes: u32,
    }

    struct covey_tuner {
        size: usize,
        choose: Option<unsafe extern "C" fn(
            context: *mut c_void, question: *const covey_tuner_question, answer: *mut covey_tuner_answer,
        ) -> *const c_char>,
        open: Option<unsafe extern "C" fn(
            context: *mut *mut c_void, comm: *const covey_profiler_comm,
        ) -> *const c_char>,
        close: Option<unsafe extern "C" fn(context: *mut c_void)>,
        config_flags: u64,
    }

    struct covey_settings_provider {
        size: usize,
        provide: Option<unsafe extern "C" fn(
            context: *mut c_void, set: covey_setting_callback, settings: *mut c_void,
        ) -> *const c_char>,
    }

    struct covey_transport_provider {
        size: usize,
        listen: Option<unsafe extern "C" fn(
            context: *mut c_void, address: *mut c_void, listener: *mut *mut c_void,
        ) -> *const c_char>,
        connect: Option<unsafe extern "C" fn(
            context: *mut c_void, address: *const c_void, sender: *mut *mut c_void,
        ) -> *const c_char>,
        accept: Option<unsafe extern "C" fn(
            context: *mut c_void, listener: *mut c_void, receiver: *mut *mut c_void,
        ) -> *const c_char>,
        send: Option<unsafe extern "C" fn(
            context: *mut c_void, sender: *mut c_void, data: *const c_void, bytes: usize, moved: *mut usize,
        ) -> *const c_char>,
        receive: Option<unsafe extern "C" fn(
            context: *mut c_void, receiver: *mut c_void, data: *mut c_void, bytes: usize, moved: *mut usize,
        ) -> *const c_char>,
        close: Option<unsafe extern "C" fn(context: *mut c_void, handle: *mut c_void)>,
    }

    struct covey_plugin_host {
        size: usize,
        abi: i32,
        version: i32,
        log: Option<unsafe extern "C" fn(level: covey_log_level, plugin: *const c_char, text: *const c_char)>,
        type_name: Option<unsafe extern "C" fn(type_: covey_type) -> *const c_char>,
    }

    struct covey_plugin {
        size: usize,
        abi: i32,
        version: i32,
        name: *const c_char,
        context: *mut c_void,
        start: Option<unsafe extern "C" fn(
            host: *const covey_plugin_host, context: *mut *mut c_void,
        ) -> *const c_char>,
        stop: Option<unsafe extern "C" fn(context: *mut c_void)>,
        profiler: *const covey_profiler,
        tuner: *const covey_tuner,
        settings: *const covey_settings_provider,
        transport: *const covey_transport_provider,
    }

    struct covey_quantization {
        size: usize,
        scale: *const f32,
        token_scales: *mut f32,
        type_: i32,
        reserved: i32,
    }

    struct covey_routing {
        size: usize,
        experts: *const c_void,
        rows: *mut i32,
        tokens: u64,
        max_tokens: u64,
        capacity: u64,
        top_k: i32,
        expert_count: i32,
        index_type: i32,
        reserved: i32,
    }

    struct covey_scales {
        size: usize,
        input: *const f32,
        output: *mut f32,
        count: u64,
    }

    struct covey_list_entry {
        size: usize,
        input: *const c_void,
        output: *mut c_void,
        count: u64,
        input_count: u64,
        output_count: u64,
        input_type: i32,
        output_type: i32,
    }

    struct covey_mesh_axis {
        length: i32,
        dimension: i32,
        counts: *const u64,
    }

    struct covey_sharding {
        size: usize,
        ranks: *const i32,
        axes: *const covey_mesh_axis,
        axis_count: usize,
    }
}
