/* The memory layouts through which arrays are read. Each is its project's stable ABI, so the build needs neither. */
#ifndef COVEY_PYTHON_ARRAY_ABI_H
#define COVEY_PYTHON_ARRAY_ABI_H

#include <Python.h>
#include <stdint.h>

/* The start of an ndarray, in NumPy 1 and 2. */
typedef struct numpy_array {
    PyObject head;
    char *data;
    int ndim;
    Py_ssize_t *shape;
    Py_ssize_t *strides;
    PyObject *base;
    PyObject *dtype;
    int flags;
} numpy_array;

enum { NUMPY_C_CONTIGUOUS = 0x1, NUMPY_ALIGNED = 0x100, NUMPY_WRITEABLE = 0x400 };

/* DLPack 1. */
enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, DLPACK_CUDA_HOST = 3, DLPACK_CUDA_MANAGED = 13 };
enum { DLPACK_READ_ONLY = 1, DLPACK_IS_COPIED = 2 };

typedef struct dlpack_tensor {
    void *data;
    int32_t device_type;
    int32_t device_id;
    int32_t ndim;
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides;
    uint64_t byte_offset;
} dlpack_tensor;

typedef struct dlpack_legacy {
    dlpack_tensor tensor;
    void *context;
    void (*deleter)(struct dlpack_legacy *);
} dlpack_legacy;

typedef struct dlpack_versioned {
    uint32_t major;
    uint32_t minor;
    void *context;
    void (*deleter)(struct dlpack_versioned *);
    uint64_t flags;
    dlpack_tensor tensor;
} dlpack_versioned;

typedef struct dlpack_exchange {
    uint32_t major;
    uint32_t minor;
    struct dlpack_exchange *older;
    void *allocate;
    void *export_managed;
    void *import_managed;
    int (*describe)(void *object, dlpack_tensor *tensor); /* may be NULL */
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} dlpack_exchange;

#endif
