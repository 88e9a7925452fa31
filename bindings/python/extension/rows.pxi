# Python counts rows along axis 0, and the core counts elements.

cdef uint64_t MOST_ELEMENTS = 1ULL << 58
cdef tuple UNORDERED = (collections.abc.Set, collections.abc.Mapping)


cdef uint64_t row_size(View view) except? 0:
    if view.rows:
        return view.count // view.rows
    cdef uint64_t size = 1
    for extent in view.shape()[1:]:
        size *= <uint64_t>extent
    return size


cdef int require_same_rows(View x, View out) except -1:
    """Catches an `out` that was shaped for another axis. Its leading axes are free, so it may stack the ranks."""
    if x.axes == 2 and out.axes == 2 and row_size(x) == row_size(out):
        return 0
    if x.producer.kind == NUMPY and out.producer.kind == NUMPY and out.axes >= x.axes - 1:  # without making tuples
        if memcmp((<numpy_array *><PyObject *>x.array).shape + 1,
                  (<numpy_array *><PyObject *>out.array).shape + out.axes - (x.axes - 1),
                  (x.axes - 1) * sizeof(Py_ssize_t)) == 0:
            return 0
    cdef tuple row = x.shape()[1:]
    if out.shape()[-len(row):] != row:
        raise ValueError(f"out has the shape {out.shape()}, but calls work along axis 0, and the rows of x have the "
                         f"shape {row}; pass an out that ends in that shape, or a flat one")
    return 0


cdef uint64_t elements(uint64_t rows, uint64_t size) except? 0:
    if size and rows > MOST_ELEMENTS // size:
        raise ValueError(f"{rows} rows of {size} elements are more than any memory holds")
    return rows * size


cdef uint64_t rows_each(View view, int size) except? 0:
    if view.rows % size:
        raise ValueError(f"x has {view.rows} rows, which {size} ranks cannot share evenly; pass each rank's count")
    return view.rows // size


@cython.final
@cython.internal
cdef class Counts:
    """One number of rows for each rank."""

    cdef object rows  # an array.array
    cdef uint64_t *scaled
    cdef uint64_t total
    cdef str what

    def __cinit__(self, counts, str what, int size):
        self.what = what
        if hasattr(counts, "tolist"):
            counts = counts.tolist()
        if not hasattr(counts, "__iter__") or (type(counts) is not list and isinstance(counts, UNORDERED)):
            raise TypeError(f"{what} must be a sequence with a number of rows for each rank")
        entries = list(itertools.islice(counts, size + 1))  # it may have no end
        if len(entries) != size:
            found = len(entries) if len(entries) < size else f"more than {size}"
            raise ValueError(f"{what} has {found} entries, but there are {size} ranks")
        self.rows = array.array("Q", [integer(count, f"each of {what}", 0, MOST_ELEMENTS) for count in entries])
        self.total = integer(sum(self.rows), f"the sum of {what}", 0, MOST_ELEMENTS)
        self.scaled = <uint64_t *>calloc(size, sizeof(uint64_t))
        if self.scaled == NULL:
            raise MemoryError()

    def __dealloc__(self):
        free(self.scaled)

    cdef uint64_t *in_elements(self, uint64_t size) except NULL:
        cdef Py_ssize_t rank
        for rank in range(len(self.rows)):
            self.scaled[rank] = elements(self.rows[rank], size)
        return self.scaled

    cdef int require_whole(self, View view, str name) except -1:
        if self.total != view.rows:
            raise ValueError(f"{self.what} add up to {self.total} rows, but {name} has {view.rows}")
        return 0

    cdef int require_piece(self, View view, str name, int rank) except -1:
        if self.rows[rank] != view.rows:
            raise ValueError(f"{self.what} gives rank {rank} {self.rows[rank]} rows, but its {name} has {view.rows}")
        return 0

    cdef Counts exchange(self, Call call, str what):
        """What each other rank's counts say of this rank. It blocks, on the host."""
        if current_group() is not None:
            raise ValueError(f"counts cannot be exchanged in a group; pass {what} too")
        received = array.array("Q", self.rows)
        call.comm.all_to_all(self.rows, out=received, timeout=call.options.timeout or None)
        return Counts(received, what, len(received))
