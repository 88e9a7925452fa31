# The all-to-all whose counts lie with its data.

cdef extern from "covey_models.h" nogil:
    covey_status covey_all_to_all_dynamic(covey_comm *, const void *, uint64_t, const int64_t *, void *, uint64_t,
                                          int64_t *, uint64_t, covey_type, const covey_options *)


cdef View add_rows_like(Call call, View like, out, capacity):
    """Takes `out`, or makes an array, with `capacity` rows like those of `like`."""
    cdef View view
    if capacity is not None:
        rows = integer(capacity, "capacity", 0, 2**31 - 1)
        view = call.add_result(out, "out", (rows,) + like.shape()[1:], like.type)
    elif out is None:
        raise TypeError("pass capacity=, the most rows that any rank may receive, or an out= with that many")
    else:
        view = call.add(out, "out", True)
    if view.type != like.type:
        raise TypeError(f"out is {_types.TYPES[view.type].name}, but x is {_types.TYPES[like.type].name}")
    if view.shape()[1:] != like.shape()[1:]:
        raise ValueError(f"out has the shape {view.shape()}, but the rows of x have the shape {like.shape()[1:]}")
    return view


@cython.binding(True)
def all_to_all_dynamic(Communicator self, x, send_counts, *, capacity=None, out=None, recv_counts=None, **options):
    """Sends each rank `send_counts[rank]` rows of x, and returns the rows that arrive and how many came from each.

    The counts are int64 arrays in the same memory as x, so on a GPU the host never sees them. The result has `capacity`
    rows, of which those past the last received are left alone. More than that fail the communicator.
    """
    cdef Call call = new_call(self, options)
    cdef View source = call.add(x, "x", False)
    cdef View sent = call.add_exactly(send_counts, "send_counts", False, COVEY_INT64, self.size)
    cdef View target = add_rows_like(call, source, out, capacity)
    cdef View received = call.add_result(recv_counts, "recv_counts", (self.size,), COVEY_INT64)
    cdef uint64_t width = row_size(source)
    call.outcome = (target.array, received.array)
    cdef covey_comm *handle = call.enter()
    with nogil:
        status = covey_all_to_all_dynamic(handle, source.data, source.rows, <const int64_t *>sent.data, target.data,
                                          target.rows, <int64_t *>received.data, width, source.type, &call.options)
    return call.finish(status)
