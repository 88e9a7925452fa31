# DLPack capsules for Covey's own GPU arrays. One allocation holds the managed tensor, its shape and its strides.

cdef void drop_owner(void *owner) noexcept with gil:
    Py_DECREF(<object>owner)


cdef void delete_legacy(dlpack_legacy *managed) noexcept nogil:
    if Py_IsInitialized():  # a consumer's static objects may outlive the interpreter
        drop_owner(managed.context)
    free(managed)


cdef void delete_versioned(dlpack_versioned *managed) noexcept nogil:
    if Py_IsInitialized():
        drop_owner(managed.context)
    free(managed)


cdef void destroy_capsule(object capsule) noexcept:
    # A consumer renames the capsule, and then calls the deleter itself.
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(<dlpack_versioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned"))
    elif PyCapsule_IsValid(capsule, "dltensor"):
        delete_legacy(<dlpack_legacy *>PyCapsule_GetPointer(capsule, "dltensor"))


def export_dlpack(owner, uintptr_t address, tuple shape, int type, int device, bint versioned):
    cdef dlpack_tensor tensor
    cdef int64_t stride = 1
    cdef int axis
    memset(&tensor, 0, sizeof(tensor))
    tensor.data = <void *>address
    tensor.device_type = DLPACK_CUDA
    tensor.device_id = device
    tensor.ndim = len(shape)
    tensor.code, tensor.bits = DLPACK_TYPES[type]
    tensor.lanes = 1
    cdef dlpack_versioned *modern = <dlpack_versioned *>calloc(1, sizeof(dlpack_versioned) + 16 * tensor.ndim)
    cdef dlpack_legacy *legacy = <dlpack_legacy *>modern
    if modern == NULL:
        raise MemoryError()
    tensor.shape = <int64_t *>(modern + 1)
    tensor.strides = tensor.shape + tensor.ndim
    for axis in reversed(range(tensor.ndim)):
        tensor.shape[axis] = shape[axis]
        tensor.strides[axis] = stride
        stride *= tensor.shape[axis]
    Py_INCREF(owner)
    if not versioned:
        legacy.tensor = tensor
        legacy.context = <void *>owner
        legacy.deleter = delete_legacy
        return PyCapsule_New(legacy, "dltensor", destroy_capsule)
    modern.major = modern.minor = 1
    modern.tensor = tensor
    modern.context = <void *>owner
    modern.deleter = delete_versioned
    return PyCapsule_New(modern, "dltensor_versioned", destroy_capsule)
