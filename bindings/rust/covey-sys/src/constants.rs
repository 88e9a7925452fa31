//! The headers' macros and enumerators.

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use crate::*;

constants! {
    const COVEY_VERSION_MAJOR: c_int = 0;
    const COVEY_VERSION_MINOR: c_int = 1;
    const COVEY_VERSION_PATCH: c_int = 0;
    const COVEY_DEVICE_AUTO: c_int = -1;
    const COVEY_DEVICE_HOST: c_int = -2;
    const COVEY_UNIQUE_ID_BYTES: usize = 128;
    const COVEY_COLOR_NONE: c_int = -1;
    const COVEY_TYPE_NONE: c_int = -1;
    const COVEY_WINDOW_SIGNALS: usize = 1024;
    const COVEY_WINDOW_LABEL_BYTES: usize = 256;
    const COVEY_OP_MAX_PARAMETERS: usize = 16;
    const COVEY_RANK_ANY: c_int = -1;
    const COVEY_TAG_BYTES: usize = 64;
    const COVEY_PLUGIN_ABI: i32 = 1;
    const COVEY_PLUGIN_ADDRESS_BYTES: usize = 128;

    const COVEY_OK: covey_status = 0;
    const COVEY_IN_PROGRESS: covey_status = 1;
    const COVEY_ERROR_ARGUMENT: covey_status = 2;
    const COVEY_ERROR_STATE: covey_status = 3;
    const COVEY_ERROR_MISMATCH: covey_status = 4;
    const COVEY_ERROR_TIMEOUT: covey_status = 5;
    const COVEY_ERROR_PEER_LOST: covey_status = 6;
    const COVEY_ERROR_ABORTED: covey_status = 7;
    const COVEY_ERROR_DEADLOCK: covey_status = 8;
    const COVEY_ERROR_INTERRUPTED: covey_status = 9;
    const COVEY_ERROR_UNAVAILABLE: covey_status = 10;
    const COVEY_ERROR_MEMORY: covey_status = 11;
    const COVEY_ERROR_SYSTEM: covey_status = 12;
    const COVEY_ERROR_CUDA: covey_status = 13;
    const COVEY_ERROR_COMPILE: covey_status = 14;
    const COVEY_ERROR_REVOKED: covey_status = 15;

    const COVEY_CAUSE_NONE: covey_cause = 0;
    const COVEY_CAUSE_DIED: covey_cause = 1;
    const COVEY_CAUSE_SILENT: covey_cause = 2;
    const COVEY_CAUSE_LEFT: covey_cause = 3;
    const COVEY_CAUSE_ABSENT: covey_cause = 4;
    const COVEY_CAUSE_GPU_BEFORE: covey_cause = 5;
    const COVEY_CAUSE_GPU_INSIDE: covey_cause = 6;
    const COVEY_CAUSE_STALLED: covey_cause = 7;

    const COVEY_LOG_OFF: covey_log_level = 0;
    const COVEY_LOG_ERROR: covey_log_level = 1;
    const COVEY_LOG_WARN: covey_log_level = 2;
    const COVEY_LOG_INFO: covey_log_level = 3;
    const COVEY_LOG_DEBUG: covey_log_level = 4;
    const COVEY_LOG_SLOW: covey_log_level = 5;

    const COVEY_SETTING_DEFAULT: covey_setting_source = 0;
    const COVEY_SETTING_FILE: covey_setting_source = 1;
    const COVEY_SETTING_PLUGIN: covey_setting_source = 2;
    const COVEY_SETTING_ENVIRONMENT: covey_setting_source = 3;
    const COVEY_SETTING_PROGRAM: covey_setting_source = 4;

    const COVEY_BOOL: covey_type = 0;
    const COVEY_INT8: covey_type = 1;
    const COVEY_UINT8: covey_type = 2;
    const COVEY_INT16: covey_type = 3;
    const COVEY_UINT16: covey_type = 4;
    const COVEY_INT32: covey_type = 5;
    const COVEY_UINT32: covey_type = 6;
    const COVEY_INT64: covey_type = 7;
    const COVEY_UINT64: covey_type = 8;
    const COVEY_FLOAT8_E4M3: covey_type = 9;
    const COVEY_FLOAT8_E5M2: covey_type = 10;
    const COVEY_FLOAT16: covey_type = 11;
    const COVEY_BFLOAT16: covey_type = 12;
    const COVEY_FLOAT32: covey_type = 13;
    const COVEY_FLOAT64: covey_type = 14;
    const COVEY_COMPLEX64: covey_type = 15;
    const COVEY_COMPLEX128: covey_type = 16;

    const COVEY_SUM: covey_op = 0;
    const COVEY_PRODUCT: covey_op = 1;
    const COVEY_MIN: covey_op = 2;
    const COVEY_MAX: covey_op = 3;
    const COVEY_AVG: covey_op = 4;
    const COVEY_PREMUL_SUM: covey_op = 5;
    const COVEY_AND: covey_op = 6;
    const COVEY_OR: covey_op = 7;
    const COVEY_XOR: covey_op = 8;
    const COVEY_OP_FIRST_CUSTOM: covey_op = 256;
    const COVEY_OP_LAST_CUSTOM: covey_op = 0x7fff_ffff;

    const COVEY_CONFIG_NONBLOCKING: u64 = 1;
    const COVEY_CONFIG_SHARE: u64 = 2;
    const COVEY_CONFIG_COPY_ENGINE: u64 = 4;
    const COVEY_CONFIG_LENIENT: u64 = 8;
    const COVEY_CONFIG_ORDER_REPLAYS: u64 = 16;

    const COVEY_SHRINK_AGREE: u64 = 1;
    const COVEY_SHRINK_MINORITY: u64 = 2;
    const COVEY_SHRINK_KEEP: u64 = 4;

    const COVEY_MEMORY_AUTO: covey_memory = 0;
    const COVEY_MEMORY_HOST: covey_memory = 1;
    const COVEY_MEMORY_GPU: covey_memory = 2;

    const COVEY_WIRE_NONE: covey_wire = 0;
    const COVEY_WIRE_BFLOAT16: covey_wire = 1;
    const COVEY_WIRE_FLOAT8: covey_wire = 2;
    const COVEY_WIRE_INT8: covey_wire = 3;

    const COVEY_CALL_COPY_ENGINE: u64 = 1;
    const COVEY_CALL_NO_CAPTURE: u64 = 2;
    const COVEY_CALL_IN_ORDER: u64 = 4;
    const COVEY_CALL_LATE_SCALAR: u64 = 8;

    const COVEY_ARGUMENT_SCALAR: covey_argument_kind = 0;
    const COVEY_ARGUMENT_ARRAY: covey_argument_kind = 1;
    const COVEY_ARGUMENT_BYTES: covey_argument_kind = 2;
    const COVEY_ARGUMENT_COMM: covey_argument_kind = 3;
    const COVEY_ARGUMENT_WINDOW: covey_argument_kind = 4;
    const COVEY_ARGUMENT_FLOW: covey_argument_kind = 5;

    const COVEY_WINDOW_REGISTER: u64 = 1;
    const COVEY_WINDOW_ONE_TYPE: u64 = 2;

    const COVEY_SIGNAL_ADD: covey_signal_op = 0;
    const COVEY_SIGNAL_SET: covey_signal_op = 1;

    const COVEY_FLOW_BULK: covey_flow_protocol = 0;
    const COVEY_FLOW_LINE16: covey_flow_protocol = 1;
    const COVEY_FLOW_LINE128: covey_flow_protocol = 2;

    const COVEY_CODE_SOURCE: covey_code_kind = 0;
    const COVEY_CODE_LTO_IR: covey_code_kind = 1;
    const COVEY_CODE_PTX: covey_code_kind = 2;
    const COVEY_CODE_CUBIN: covey_code_kind = 3;
    const COVEY_CODE_BITCODE: covey_code_kind = 4;

    const COVEY_BUILD_CHECKED: u64 = 1;
    const COVEY_BUILD_INLINE: u64 = 2;

    const COVEY_LAUNCH_OVERSUBSCRIBE: u64 = 1;
    const COVEY_LAUNCH_EARLY: u64 = 2;
    const COVEY_LAUNCH_NO_CAPTURE: u64 = 4;

    const COVEY_PROFILER_GPU: u32 = 1;
    const COVEY_PROFILER_REQUEST: u32 = 2;
    const COVEY_PROFILER_CAPTURED: u32 = 4;
    const COVEY_PROFILER_TIMED: u32 = 8;
    const COVEY_PROFILER_REPLAY: u32 = 16;

    const COVEY_EVENT_COMM_CREATED: u32 = 1;
    const COVEY_EVENT_COMM_FAILED: u32 = 2;
    const COVEY_EVENT_COMM_CLOSED: u32 = 4;
    const COVEY_EVENT_CALL_BEGIN: u32 = 8;
    const COVEY_EVENT_CALL_RETURN: u32 = 16;
    const COVEY_EVENT_CALL_END: u32 = 32;
    const COVEY_EVENT_GPU_TIMES: u32 = 64;
    const COVEY_EVENT_GROUP_BEGIN: u32 = 128;
    const COVEY_EVENT_GROUP_END: u32 = 256;
    const COVEY_EVENT_ALL: u32 = 511;

    const COVEY_MAX_HIDDEN: usize = 32768;
    const COVEY_MAX_TOP_K: usize = 32;
    const COVEY_MAX_EXPERTS: usize = 2048;
    const COVEY_MAX_DIMENSIONS: usize = 8;
    const COVEY_REPLICATE: c_int = -1;
}

initializers! {
    const COVEY_CONFIG_INIT: covey_config = covey_config {
        size: size_of::<covey_config>(),
        timeout: 0.0,
        connect_timeout: 0.0,
        name: null(),
        interrupt: None,
        interrupt_context: null_mut(),
        device: COVEY_DEVICE_AUTO,
        max_blocks: 0,
        flags: 0,
    };

    const COVEY_MEMORY_STATS_INIT: covey_memory_stats = covey_memory_stats {
        size: size_of::<covey_memory_stats>(),
        gpu: 0,
        gpu_suspendable: 0,
        gpu_suspended: 0,
        gpu_windows: 0,
        host: 0,
        host_pinned: 0,
        host_windows: 0,
        is_suspended: 0,
        reserved: 0,
    };

    const COVEY_OPTIONS_INIT: covey_options = covey_options {
        size: size_of::<covey_options>(),
        stream: null_mut(),
        request: null_mut(),
        scalar: null(),
        launch_event: null_mut(),
        timeout: 0.0,
        memory: COVEY_MEMORY_AUTO,
        max_blocks: 0,
        flags: 0,
        arguments: null(),
        argument_count: 0,
        wire: COVEY_WIRE_NONE,
        reserved: 0,
    };

    const COVEY_WINDOW_CONFIG_INIT: covey_window_config = covey_window_config {
        size: size_of::<covey_window_config>(),
        memory: null_mut(),
        bytes: 0,
        device: COVEY_DEVICE_AUTO,
        type_: COVEY_TYPE_NONE,
        label: null(),
        release: None,
        context: null_mut(),
        flags: 0,
    };

    const COVEY_FLOW_CONFIG_INIT: covey_flow_config = covey_flow_config {
        size: size_of::<covey_flow_config>(),
        protocol: COVEY_FLOW_BULK,
        channels: 1,
        slots: 4,
        slot_bytes: 32768,
    };

    const COVEY_KERNEL_CONFIG_INIT: covey_kernel_config = covey_kernel_config {
        size: size_of::<covey_kernel_config>(),
        name: null(),
        code: null(),
        code_count: 0,
        options: null(),
        flags: 0,
    };

    const COVEY_LAUNCH_CONFIG_INIT: covey_launch_config = covey_launch_config {
        size: size_of::<covey_launch_config>(),
        grid: [1, 1, 1],
        block: [1, 1, 1],
        shared_bytes: 0,
        stream: null_mut(),
        device: COVEY_DEVICE_AUTO,
        flags: 0,
    };

    const COVEY_OP_CONFIG_INIT: covey_op_config = covey_op_config {
        size: size_of::<covey_op_config>(),
        name: null(),
        base: COVEY_SUM,
        input_type: COVEY_TYPE_NONE,
        output_type: COVEY_TYPE_NONE,
        combine: null(),
        prologue: null(),
        epilogue: null(),
        parameters: null(),
        host_combine: None,
        host_prologue: None,
        host_epilogue: None,
        context: null_mut(),
        release: None,
        scalar_combine: None,
        scalar_prologue: None,
        scalar_epilogue: None,
        element_type: COVEY_TYPE_NONE,
        reserved: 0,
    };

    const COVEY_QUANTIZATION_INIT: covey_quantization = covey_quantization {
        size: size_of::<covey_quantization>(),
        scale: null(),
        token_scales: null_mut(),
        type_: COVEY_FLOAT8_E4M3,
        reserved: 0,
    };

    const COVEY_ROUTING_INIT: covey_routing = covey_routing {
        size: size_of::<covey_routing>(),
        experts: null(),
        rows: null_mut(),
        tokens: 0,
        max_tokens: 0,
        capacity: 0,
        top_k: 0,
        expert_count: 0,
        index_type: COVEY_INT32,
        reserved: 0,
    };

    const COVEY_SCALES_INIT: covey_scales = covey_scales {
        size: size_of::<covey_scales>(),
        input: null(),
        output: null_mut(),
        count: 0,
    };

    const COVEY_LIST_ENTRY_INIT: covey_list_entry = covey_list_entry {
        size: size_of::<covey_list_entry>(),
        input: null(),
        output: null_mut(),
        count: 0,
        input_count: 0,
        output_count: 0,
        input_type: COVEY_FLOAT32,
        output_type: COVEY_FLOAT32,
    };

    const COVEY_SHARDING_INIT: covey_sharding = covey_sharding {
        size: size_of::<covey_sharding>(),
        ranks: null(),
        axes: null(),
        axis_count: 0,
    };
}
