/* The part of XLA's foreign function interface that Covey uses, so that building needs no JAX.
 *
 * Only the layouts matter, and a test compares them with the installed jaxlib's. XLA appends to its structs, and never
 * moves a field.
 */
#ifndef COVEY_XLA_ABI_H
#define COVEY_XLA_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { XLA_MAJOR = 0, XLA_MINOR = 3 }; /* the oldest version that has all of this */
enum { XLA_EXTENSION_METADATA = 1 };
enum { XLA_ATTRIBUTE_ARRAY = 1, XLA_ATTRIBUTE_SCALAR = 3, XLA_ATTRIBUTE_STRING = 4 };
enum { XLA_TYPE_INT64 = 5, XLA_TYPE_FLOAT64 = 12 };
enum { XLA_CODE_INTERNAL = 13 };

typedef struct xla_context xla_context;
typedef struct xla_error xla_error;
typedef struct xla_future xla_future;

typedef struct xla_extension {
    size_t size;
    int32_t type;
    struct xla_extension *next;
} xla_extension;

typedef struct xla_version {
    size_t size;
    xla_extension *extensions;
    int major;
    int minor;
} xla_version;

typedef struct xla_metadata {
    size_t size;
    xla_version version;
    uint32_t traits;
    int64_t state_type;
} xla_metadata;

typedef struct xla_metadata_query {
    xla_extension base;
    xla_metadata *answer;
} xla_metadata_query;

typedef struct xla_buffer {
    size_t size;
    xla_extension *extensions;
    int32_t type;
    void *data;
    int64_t axes;
    int64_t *extents;
} xla_buffer;

/* A call's operands, or its results. */
typedef struct xla_buffers {
    size_t size;
    xla_extension *extensions;
    int64_t count;
    int32_t *kinds;
    xla_buffer **items;
} xla_buffers;

typedef struct xla_text {
    const char *characters;
    size_t length;
} xla_text;

typedef struct xla_scalar {
    int32_t type;
    void *value;
} xla_scalar;

typedef struct xla_array {
    int32_t type;
    size_t count;
    void *values;
} xla_array;

typedef struct xla_attributes {
    size_t size;
    xla_extension *extensions;
    int64_t count;
    int32_t *kinds;
    xla_text **names;
    void **items;
} xla_attributes;

/* Each of XLA's functions takes one struct. */

typedef struct xla_error_arguments {
    size_t size;
    xla_extension *extensions;
    const char *message;
    int32_t code;
} xla_error_arguments;

typedef struct xla_stream_arguments {
    size_t size;
    xla_extension *extensions;
    xla_context *context;
    void *stream;
} xla_stream_arguments;

typedef struct xla_ordinal_arguments {
    size_t size;
    xla_extension *extensions;
    xla_context *context;
    int32_t ordinal;
} xla_ordinal_arguments;

typedef struct xla_future_arguments {
    size_t size;
    xla_extension *extensions;
    xla_future *future;
} xla_future_arguments;

typedef struct xla_future_error_arguments {
    size_t size;
    xla_extension *extensions;
    xla_future *future;
    xla_error *error;
} xla_future_error_arguments;

typedef struct xla_api {
    size_t size;
    xla_extension *extensions;
    xla_version version;
    const void *internal;
    xla_error *(*create_error)(xla_error_arguments *);
    void *unused_before_stream[3];
    xla_error *(*get_stream)(xla_stream_arguments *);
    void *unused_before_future[8];
    xla_error *(*create_future)(xla_future_arguments *);
    xla_error *(*complete_future)(xla_future_arguments *);
    xla_error *(*fail_future)(xla_future_error_arguments *);
    void *unused_before_ordinal;
    xla_error *(*get_ordinal)(xla_ordinal_arguments *);
} xla_api;

typedef struct xla_frame {
    size_t size;
    xla_extension *extensions;
    const xla_api *api;
    xla_context *context;
    int32_t stage;
    xla_buffers operands;
    xla_buffers results;
    xla_attributes attributes;
    xla_future *future; /* a handler that has not finished leaves one here */
} xla_frame;

#endif
