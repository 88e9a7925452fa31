/* Functions that the core may not have yet. */
#include "covey.h"
#pragma weak covey_window_put
#pragma weak covey_window_get
#pragma weak covey_window_signal
#pragma weak covey_window_put_signal
#pragma weak covey_window_wait
#pragma weak covey_window_read_signal
#pragma weak covey_window_atomic_add
#pragma weak covey_window_flush
#pragma weak covey_comm_device_handle
#pragma weak covey_window_device_handle
#pragma weak covey_window_device_tables
#pragma weak covey_flow_create
#pragma weak covey_flow_protocol_in_use
#pragma weak covey_flow_device_handle
#pragma weak covey_flow_free
#pragma weak covey_kernel_create
#pragma weak covey_kernel_compile
#pragma weak covey_kernel_code
#pragma weak covey_kernel_load
#pragma weak covey_kernel_launch
#pragma weak covey_kernel_free
#pragma weak covey_device_library_write
#pragma weak covey_op_create
#pragma weak covey_op_compile
#pragma weak covey_op_free
#pragma weak covey_window_reaches
