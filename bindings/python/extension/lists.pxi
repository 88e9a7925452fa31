# All-gather and reduce-scatter over lists of arrays. A whole is cut along axis 0, as torch.chunk cuts it.

cdef extern from "covey_models.h" nogil:
    ctypedef struct covey_list_entry:
        size_t size
        const void *input
        void *output
        uint64_t count, input_count, output_count
        int32_t input_type, output_type

    covey_status covey_all_gather_list(covey_comm *, const covey_list_entry *, size_t, const covey_options *)
    covey_status covey_reduce_scatter_list(covey_comm *, const covey_list_entry *, size_t, covey_op,
                                           const covey_options *)

cdef tuple LISTED_INPUTS = tuple([f"xs[{number}]" for number in range(64)])
cdef tuple LISTED_OUTPUTS = tuple([f"out[{number}]" for number in range(64)])


cdef tuple listed(arrays, str what):
    if not isinstance(arrays, (list, tuple)):
        raise TypeError(f"{what} must be a list or a tuple of arrays, not {type(arrays).__name__}")
    return tuple(arrays)


cdef inline uint64_t rows_of_piece(View whole, Communicator comm) noexcept:
    return (whole.rows + comm.size - 1) // comm.size


cdef inline uint64_t own_rows(View whole, Communicator comm) noexcept:
    cdef uint64_t each = rows_of_piece(whole, comm)
    return min(each, whole.rows - min(whole.rows, each * comm.rank))


cdef uint64_t count_of_piece(View whole, View piece, str what, Communicator comm) except? 0:
    """With its padding, which the piece may have or lack."""
    cdef uint64_t row = row_size(whole)
    cdef uint64_t count = rows_of_piece(whole, comm) * row
    if piece.count != count and piece.count != own_rows(whole, comm) * row:
        raise ValueError(f"{what} has {piece.count} elements, but rank {comm.rank}'s piece of {whole.rows} rows has "
                         f"{own_rows(whole, comm) * row}, or {count} with its padding")
    if piece.count and piece.axes > 1 and whole.axes > 1:
        require_same_rows(piece, whole)
    return count


@cython.final
@cython.no_gc
@cython.internal
cdef class Entries:
    cdef covey_list_entry *entries
    cdef size_t count

    def __dealloc__(self):
        free(self.entries)

    cdef int read(self, Call call, xs, out, dtype, bint reduces) except -1:
        cdef tuple inputs = listed(xs, "xs")
        cdef tuple outputs = None if out is None else listed(out, "out")
        cdef int new_type = -1 if dtype is None else _types.parse(dtype)
        cdef Communicator comm = call.comm
        cdef View input, output
        cdef size_t index
        if outputs is not None and len(outputs) != len(inputs):
            raise ValueError(f"out has {len(outputs)} arrays, but xs has {len(inputs)}")
        if outputs is not None and dtype is not None:
            raise ValueError("dtype= is for new arrays; those of out= have their own")
        self.count = len(inputs)
        self.entries = <covey_list_entry *>calloc(self.count + 1, sizeof(covey_list_entry))
        if self.entries == NULL:
            raise MemoryError()
        if not inputs:
            call.options.memory = COVEY_MEMORY_HOST if call.stream is None else COVEY_MEMORY_GPU
        call.outcome = results = []
        for index in range(self.count):
            input_name = LISTED_INPUTS[index] if index < 64 else f"xs[{index}]"
            output_name = LISTED_OUTPUTS[index] if index < 64 else f"out[{index}]"
            input = call.add(inputs[index], input_name, False)
            if outputs is None:
                rows = own_rows(input, comm) if reduces else elements(input.rows, comm.size)
                target = call.new_like(input, (rows,) + input.shape()[1:], input.type if new_type < 0 else new_type)
            else:
                target = outputs[index]
            output = call.add(target, output_name, True)
            results.append(target)
            self.entries[index] = covey_list_entry(
                sizeof(covey_list_entry), input.data, output.data,
                count_of_piece(input, output, output_name, comm) if reduces
                else count_of_piece(output, input, input_name, comm),
                input.count, output.count, input.type, output.type)
        return 0


@cython.binding(True)
def all_gather_list(Communicator self, xs, *, out=None, dtype=None, **options):
    """Joins all ranks' pieces of each array along axis 0, into those of `out`, or new ones of `dtype`."""
    cdef Call call = new_call(self, options)
    cdef Entries given = Entries.__new__(Entries)
    given.read(call, xs, out, dtype, False)
    cdef covey_comm *handle = call.enter()
    with nogil:
        status = covey_all_gather_list(handle, given.entries, given.count, &call.options)
    return call.finish(status)


@cython.binding(True)
def reduce_scatter_list(Communicator self, xs, op="sum", *, out=None, dtype=None, scalar=None, **options):
    """Reduces each array, and gives this rank its piece of the rows, in those of `out`, or new ones of `dtype`."""
    cdef Call call = new_call(self, options)
    cdef Entries given = Entries.__new__(Entries)
    if isinstance(op, Op):
        raise TypeError("reduce_scatter_list takes only built-in ops; for a covey.Op, call reduce_scatter")
    cdef covey_op code = built_in_op(op)
    if (code == COVEY_PREMUL_SUM) != (scalar is not None):
        raise ValueError("op='premul_sum' needs scalar=, and no other op takes it")
    given.read(call, xs, out, dtype, True)
    if scalar is not None and given.count:
        if producer_of(scalar).kind != SCALAR:
            raise TypeError(f"scalar must be a number here, not {type(scalar).__name__}")
        call.options.scalar = call.hold_number(scalar, <covey_type>given.entries[0].output_type, "scalar")
    cdef covey_comm *handle = call.enter()
    with nogil:
        status = covey_reduce_scatter_list(handle, given.entries, given.count, code, &call.options)
    return call.finish(status)
