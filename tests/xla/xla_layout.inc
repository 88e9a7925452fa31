/* Compiles only if Covey's declarations agree with jaxlib's header. */
#include <xla/ffi/api/c_api.h>

#include "xla_abi.h"

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours)
#define FIELD(ours, field, theirs, their_field)                 \
    SAME(offsetof(ours, field), offsetof(theirs, their_field)); \
    SAME(sizeof(((ours *)0)->field), sizeof(((theirs *)0)->their_field))
/* XLA refuses arguments whose stated size is less than it knows of. */
#define ARGUMENTS(ours, theirs)                       \
    FIELD(ours, size, theirs, struct_size);           \
    FIELD(ours, extensions, theirs, extension_start); \
    SAME(sizeof(ours), sizeof(theirs))

SAME(XLA_MAJOR, XLA_FFI_API_MAJOR);
SAME(XLA_MINOR <= XLA_FFI_API_MINOR, 1);
SAME(XLA_EXTENSION_METADATA, XLA_FFI_Extension_Metadata);
SAME(XLA_ATTRIBUTE_ARRAY, XLA_FFI_AttrType_ARRAY);
SAME(XLA_ATTRIBUTE_SCALAR, XLA_FFI_AttrType_SCALAR);
SAME(XLA_ATTRIBUTE_STRING, XLA_FFI_AttrType_STRING);
SAME(XLA_TYPE_INT64, XLA_FFI_DataType_S64);
SAME(XLA_TYPE_FLOAT64, XLA_FFI_DataType_F64);
SAME(XLA_CODE_INTERNAL, XLA_FFI_Error_Code_INTERNAL);
SAME(sizeof(int32_t), sizeof(XLA_FFI_AttrType));

FIELD(xla_metadata_query, base.type, XLA_FFI_Metadata_Extension, extension_base.type);
FIELD(xla_metadata_query, answer, XLA_FFI_Metadata_Extension, metadata);
FIELD(xla_metadata, version, XLA_FFI_Metadata, api_version);
FIELD(xla_metadata, traits, XLA_FFI_Metadata, traits);
FIELD(xla_metadata, state_type, XLA_FFI_Metadata, state_type_id);
ARGUMENTS(xla_version, XLA_FFI_Api_Version);
FIELD(xla_version, major, XLA_FFI_Api_Version, major_version);
FIELD(xla_version, minor, XLA_FFI_Api_Version, minor_version);

FIELD(xla_buffer, data, XLA_FFI_Buffer, data);
FIELD(xla_buffer, axes, XLA_FFI_Buffer, rank);
FIELD(xla_buffer, extents, XLA_FFI_Buffer, dims);
FIELD(xla_text, characters, XLA_FFI_ByteSpan, ptr);
FIELD(xla_text, length, XLA_FFI_ByteSpan, len);
FIELD(xla_scalar, type, XLA_FFI_Scalar, dtype);
FIELD(xla_scalar, value, XLA_FFI_Scalar, value);
FIELD(xla_array, type, XLA_FFI_Array, dtype);
FIELD(xla_array, count, XLA_FFI_Array, size);
FIELD(xla_array, values, XLA_FFI_Array, data);

FIELD(xla_frame, extensions, XLA_FFI_CallFrame, extension_start);
FIELD(xla_frame, api, XLA_FFI_CallFrame, api);
FIELD(xla_frame, context, XLA_FFI_CallFrame, ctx);
FIELD(xla_frame, operands.count, XLA_FFI_CallFrame, args.size);
FIELD(xla_frame, operands.items, XLA_FFI_CallFrame, args.args);
FIELD(xla_frame, results.count, XLA_FFI_CallFrame, rets.size);
FIELD(xla_frame, results.items, XLA_FFI_CallFrame, rets.rets);
FIELD(xla_frame, attributes.count, XLA_FFI_CallFrame, attrs.size);
FIELD(xla_frame, attributes.kinds, XLA_FFI_CallFrame, attrs.types);
FIELD(xla_frame, attributes.names, XLA_FFI_CallFrame, attrs.names);
FIELD(xla_frame, attributes.items, XLA_FFI_CallFrame, attrs.attrs);
FIELD(xla_frame, future, XLA_FFI_CallFrame, future);

FIELD(xla_api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
ARGUMENTS(xla_error_arguments, XLA_FFI_Error_Create_Args);
FIELD(xla_error_arguments, message, XLA_FFI_Error_Create_Args, message);
FIELD(xla_error_arguments, code, XLA_FFI_Error_Create_Args, errc);

FIELD(xla_api, get_stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
ARGUMENTS(xla_stream_arguments, XLA_FFI_Stream_Get_Args);
FIELD(xla_stream_arguments, context, XLA_FFI_Stream_Get_Args, ctx);
FIELD(xla_stream_arguments, stream, XLA_FFI_Stream_Get_Args, stream);

FIELD(xla_api, get_ordinal, XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get);
ARGUMENTS(xla_ordinal_arguments, XLA_FFI_DeviceOrdinal_Get_Args);
FIELD(xla_ordinal_arguments, context, XLA_FFI_DeviceOrdinal_Get_Args, ctx);
FIELD(xla_ordinal_arguments, ordinal, XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal);

FIELD(xla_api, create_future, XLA_FFI_Api, XLA_FFI_Future_Create);
ARGUMENTS(xla_future_arguments, XLA_FFI_Future_Create_Args);
FIELD(xla_future_arguments, future, XLA_FFI_Future_Create_Args, future);

FIELD(xla_api, complete_future, XLA_FFI_Api, XLA_FFI_Future_SetAvailable);
ARGUMENTS(xla_future_arguments, XLA_FFI_Future_SetAvailable_Args);
FIELD(xla_future_arguments, future, XLA_FFI_Future_SetAvailable_Args, future);

FIELD(xla_api, fail_future, XLA_FFI_Api, XLA_FFI_Future_SetError);
ARGUMENTS(xla_future_error_arguments, XLA_FFI_Future_SetError_Args);
FIELD(xla_future_error_arguments, future, XLA_FFI_Future_SetError_Args, future);
FIELD(xla_future_error_arguments, error, XLA_FFI_Future_SetError_Args, error);
