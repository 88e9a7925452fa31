# All-reduce, residual and RMSNorm.

cdef extern from "covey_models.h" nogil:
    ctypedef struct covey_quantization:
        size_t size
        const float *scale
        float *token_scales
        int type
        int reserved

    covey_status covey_all_reduce_rms_norm(covey_comm *comm, const void *input, void *residual, const void *weight,
                                           void *output, uint64_t tokens, uint64_t hidden, covey_type type, float eps,
                                           const covey_quantization *quantization, const covey_options *options)


cdef int require_shape_of(View x, View other, str what) except -1:
    if other.axes != x.axes or other.rows != x.rows or (x.axes > 2 and other.shape() != x.shape()):
        raise ValueError(f"{what} has the shape {other.shape()}, but x has {x.shape()}")
    return 0


@cython.binding(True)
def all_reduce_rms_norm(Communicator self, x, residual, weight, *, eps=1e-6, out=None, scale=None, token_scales=None,
                        **options):
    """Adds the sum of all ranks' x into `residual`, and returns the RMSNorm of that over the last axis.

    The norm goes into x, unless `out` is given. A float8 `out` saturates, and takes one of two float32 arrays: `scale`
    holds the one to divide by, and `token_scales` gets one for each token.
    """
    cdef Call call = new_call(self, options)
    cdef View input = call.add(x, "x", out is None)
    if input.axes == 0:
        raise ValueError("x has no axis, and the norm is taken over its last")
    cdef uint64_t hidden = input.count // input.rows if input.axes == 2 and input.rows else input.shape()[-1]
    cdef uint64_t tokens = input.count // hidden if hidden else 0
    cdef View sums = call.add_exactly(residual, "residual", True, input.type, input.count)
    require_shape_of(input, sums, "residual")
    cdef View weights = call.add_exactly(weight, "weight", False, input.type, hidden)
    cdef View output = input
    if out is not None:
        output = call.add(out, "out", True)
        if output.count != input.count:
            raise ValueError(f"out has {output.count} elements, but must have {input.count}")
        require_shape_of(input, output, "out")

    cdef covey_quantization quantization = covey_quantization(sizeof(covey_quantization), NULL, NULL, output.type, 0)
    cdef bint quantizes = output.type == COVEY_FLOAT8_E4M3 or output.type == COVEY_FLOAT8_E5M2
    if not quantizes and output.type != input.type:
        raise TypeError(f"out is {_types.TYPES[output.type].name}, but must be {_types.TYPES[input.type].name} as x "
                        "is, or a float8")
    if not quantizes and (scale is not None or token_scales is not None):
        raise ValueError("scale= and token_scales= need a float8 array as out=")
    cdef View scales
    if scale is not None:
        scales = call.add_exactly(scale, "scale", False, COVEY_FLOAT32, 1)
        quantization.scale = <float *>scales.data
    if token_scales is not None:
        scales = call.add_exactly(token_scales, "token_scales", True, COVEY_FLOAT32, tokens)
        quantization.token_scales = <float *>scales.data
    cdef float epsilon = eps
    cdef const covey_quantization *asked = &quantization if quantizes else NULL
    call.outcome = output.array
    cdef covey_comm *handle = call.enter()
    with nogil:
        status = covey_all_reduce_rms_norm(handle, input.data, sums.data, weights.data, output.data, tokens, hidden,
                                           input.type, epsilon, asked, &call.options)
    return call.finish(status)
