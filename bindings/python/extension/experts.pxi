# Expert dispatch and combine.

cdef extern from "covey_models.h" nogil:
    ctypedef struct covey_routing:
        size_t size
        const void *experts
        int32_t *rows
        uint64_t tokens, max_tokens, capacity
        int32_t top_k, expert_count, index_type, reserved

    ctypedef struct covey_scales:
        size_t size
        const float *input
        float *output
        uint64_t count

    covey_status covey_dispatch(covey_comm *, const void *, void *, int32_t *, uint64_t, covey_type,
                                const covey_routing *, const covey_scales *, const covey_options *)
    covey_status covey_combine(covey_comm *, const void *, void *, const float *, uint64_t, covey_type, covey_type,
                               const covey_routing *, const covey_scales *, const covey_options *)


cdef View add_tokens(Call call, x):
    cdef View view = call.add(x, "x", False)
    if view.axes != 2:
        raise ValueError(f"x has the shape {view.shape()}, but must have two axes: [rows, hidden]")
    return view


cdef View add_experts(Call call, covey_routing *routing, experts, expert_count):
    """Fills in what they tell of the routing, and clears the rest."""
    cdef View view = call.add(experts, "experts", False)
    if view.type != COVEY_INT32 and view.type != COVEY_INT64:
        raise TypeError(f"experts is {_types.TYPES[view.type].name}, but must be int32 or int64")
    if view.axes != 2:
        raise ValueError(f"experts has the shape {view.shape()}, but must have two axes: [tokens, top_k]")
    memset(routing, 0, sizeof(covey_routing))
    routing.size = sizeof(covey_routing)
    routing.experts = view.data
    routing.tokens = view.rows
    routing.top_k = small_integer(row_size(view), "the length of the last axis of experts", 1)
    routing.expert_count = small_integer(expert_count, "expert_count", 1)
    routing.index_type = view.type
    return view


cdef View add_scales(Call call, covey_scales *scales, given, View tokens):
    memset(scales, 0, sizeof(covey_scales))
    scales.size = sizeof(covey_scales)
    if given is None:
        return None
    cdef View view = call.add(given, "scales", False)
    if view.type != COVEY_FLOAT32:
        raise TypeError(f"scales is {_types.TYPES[view.type].name}, but must be float32")
    if view.axes == 0 or view.rows != tokens.rows:
        raise ValueError(f"scales has the shape {view.shape()}, but must have a row for each of x's {tokens.rows}")
    scales.input = <const float *>view.data
    scales.count = row_size(view)
    return view


@cython.binding(True)
def dispatch(Communicator self, x, experts, expert_count, *, capacity=None, max_tokens=None, scales=None, out=None,
             counts=None, rows=None, out_scales=None, **options):
    """Sends each row of x to the ranks of its experts, and returns what this rank's experts get, as a Dispatched.

    `experts` is [tokens, top_k], and a negative number drops that choice. Each rank has an equal run of the
    `expert_count` experts, and room for `capacity` rows; more fail the communicator. If the ranks' numbers of tokens
    differ, all pass one `max_tokens`. Float32 `scales` travel with their rows. The other arrays take the results.
    """
    cdef covey_routing routing
    cdef covey_scales factors
    cdef Call call = new_call(self, options)
    cdef View source = add_tokens(call, x)
    cdef View chosen = add_experts(call, &routing, experts, expert_count)
    if chosen.rows != source.rows:
        raise ValueError(f"experts has {chosen.rows} rows, but x has {source.rows}")
    if routing.expert_count % self.size:
        raise ValueError(f"{self.size} ranks cannot share {routing.expert_count} experts evenly; add unused ones")
    routing.max_tokens = source.rows if max_tokens is None else small_integer(max_tokens, "max_tokens", 0)
    cdef View target = add_rows_like(call, source, out, capacity)
    cdef View tallies = call.add_result(counts, "counts", (routing.expert_count // self.size,), COVEY_INT32)
    cdef View places = call.add_result(rows, "rows", (self.size, routing.max_tokens, routing.top_k), COVEY_INT32)
    cdef View scaled = add_scales(call, &factors, scales, source)
    if scaled is not None:
        scaled = call.add_result(out_scales, "out_scales", (target.rows,) + scaled.shape()[1:], scaled.type)
        factors.output = <float *>scaled.data
    elif out_scales is not None:
        raise ValueError("out_scales takes the scales that arrive, so it needs scales=")
    routing.rows = <int32_t *>places.data
    routing.capacity = target.rows
    call.outcome = _experts.Dispatched(target.array, tallies.array,
                                       _experts.Routing(chosen.array, places.array, routing.expert_count),
                                       None if scaled is None else scaled.array)
    cdef uint64_t hidden = row_size(source)
    cdef covey_scales *passed = NULL if scaled is None else &factors
    cdef covey_comm *handle = call.enter()
    with nogil:
        status = covey_dispatch(handle, source.data, target.data, <int32_t *>tallies.data, hidden, source.type,
                                &routing, passed, &call.options)
    return call.finish(status)


cdef int add_rows(Call call, covey_routing *routing, rows) except -1:
    cdef View view = call.add(rows, "routing.rows", False)
    cdef uint64_t choices = <uint64_t>call.comm.size * <uint64_t>routing.top_k
    if view.type != COVEY_INT32 or view.count % choices:
        raise ValueError(f"routing.rows is {_types.TYPES[view.type].name} of the shape {view.shape()}; pass the "
                         "routing that this communicator's dispatch returned")
    routing.rows = <int32_t *>view.data
    routing.max_tokens = view.count // choices
    return 0


@cython.binding(True)
def combine(Communicator self, x, routing, weights=None, *, scales=None, out=None, dtype=None, **options):
    """Sends the experts' rows back, and returns for each of this rank's tokens the sum of its rows times `weights`.

    x has the rows of a dispatch, and `routing` is that one's. `weights` is float32, [tokens, top_k]. A float8 x may
    have float32 `scales`, each for an equal part of a row, and needs `dtype` or `out` for the result's type.
    """
    cdef covey_routing way
    cdef covey_scales factors
    cdef Call call = new_call(self, options)
    if not isinstance(routing, _experts.Routing):
        raise TypeError(f"routing must be the .routing of what dispatch returned, not {type(routing).__name__}")
    cdef View source = add_tokens(call, x)
    cdef View chosen = add_experts(call, &way, routing.experts, routing.expert_count)
    add_rows(call, &way, routing.rows)
    way.capacity = source.rows
    cdef const float *factor = NULL
    cdef View weighed
    if weights is not None:
        weighed = call.add_exactly(weights, "weights", False, COVEY_FLOAT32, chosen.count)
        require_shape(weighed, "weights", chosen.shape())
        factor = <const float *>weighed.data
    cdef covey_scales *passed = NULL if add_scales(call, &factors, scales, source) is None else &factors
    cdef uint64_t hidden = row_size(source)
    cdef View target
    if out is not None and dtype is None:
        target = call.add(out, "out", True)
    else:
        target = call.add_result(out, "out", (chosen.rows, hidden),
                                 source.type if dtype is None else <covey_type><int>_types.parse(dtype))
    require_shape(target, "out", (chosen.rows, hidden))
    call.outcome = target.array
    cdef covey_comm *handle = call.enter()
    with nogil:
        status = covey_combine(handle, source.data, target.data, factor, hidden, source.type, target.type, &way, passed,
                               &call.options)
    return call.finish(status)


cdef int require_shape(View view, str what, tuple shape) except -1:
    if view.shape() != shape:
        raise ValueError(f"{what} has the shape {view.shape()}, but must have {shape}")
    return 0
