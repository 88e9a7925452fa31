//! The header's enums, callbacks, handles and structs.

use std::ffi::{c_char, c_int, c_void};

use crate::*;

aliases! {
    type covey_status = c_int;
    type covey_log_level = c_int;
    type covey_log_callback =
        Option<unsafe extern "C" fn(level: covey_log_level, line: *const c_char, context: *mut c_void) -> c_int>;
    type covey_type = c_int;
    type covey_op = c_int;
    type covey_config_flag = c_int;
    type covey_all_gather_callback = Option<unsafe extern "C" fn(
        context: *mut c_void, mine: *const c_void, all: *mut c_void, bytes: usize,
    ) -> c_int>;
    type covey_memory = c_int;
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
}
