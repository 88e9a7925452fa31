from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "array_abi.h":
    enum:
        NUMPY_C_CONTIGUOUS, NUMPY_ALIGNED, NUMPY_WRITEABLE
        DLPACK_CPU, DLPACK_CUDA, DLPACK_CUDA_HOST, DLPACK_CUDA_MANAGED, DLPACK_READ_ONLY, DLPACK_IS_COPIED

    ctypedef struct numpy_array:
        char *data
        int ndim
        Py_ssize_t *shape
        PyObject *dtype
        int flags

    ctypedef struct dlpack_tensor:
        void *data
        int32_t device_type
        int32_t device_id
        int32_t ndim
        uint8_t code
        uint8_t bits
        uint16_t lanes
        int64_t *shape
        int64_t *strides
        uint64_t byte_offset

    ctypedef struct dlpack_legacy:
        dlpack_tensor tensor
        void *context
        void (*deleter)(dlpack_legacy *) noexcept nogil

    ctypedef struct dlpack_versioned:
        uint32_t major
        uint32_t minor
        void *context
        void (*deleter)(dlpack_versioned *) noexcept nogil
        uint64_t flags
        dlpack_tensor tensor

    ctypedef struct dlpack_exchange:
        uint32_t major
        dlpack_exchange *older
        int (*describe)(void *, dlpack_tensor *) except -1
        int (*current_stream)(int32_t, int32_t, void **) except -1
