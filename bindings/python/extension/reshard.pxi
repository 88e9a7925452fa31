# Resharding. covey.Sharding is in _sharding.py.

cdef extern from "covey_models.h" nogil:
    enum: COVEY_MAX_DIMENSIONS
    enum: COVEY_REPLICATE

    ctypedef struct covey_mesh_axis:
        int32_t length
        int32_t dimension
        const uint64_t *counts

    ctypedef struct covey_sharding:
        size_t size
        const int32_t *ranks
        const covey_mesh_axis *axes
        size_t axis_count

    covey_status covey_sharding_locate(const covey_sharding *, const uint64_t *, size_t, int, uint64_t *, uint64_t *)
    covey_status covey_reshard(covey_comm *, const void *, void *, const uint64_t *, size_t, covey_type,
                               const covey_sharding *, const covey_sharding *, const covey_options *)


@cython.final
@cython.internal
cdef class ShardedTensor:
    """A sharding and a shape as the core takes them, and one rank's part."""

    cdef covey_sharding sharding
    cdef covey_mesh_axis axes[COVEY_MAX_DIMENSIONS]
    cdef uint64_t shape[COVEY_MAX_DIMENSIONS]
    cdef size_t dimension_count
    cdef uint64_t *numbers  # the axes' counts, and then the ranks
    cdef tuple starts, extents
    cdef bint is_member

    def __dealloc__(self):
        free(self.numbers)

    cdef int read_shape(self, shape) except -1:
        if not isinstance(shape, (tuple, list)):
            raise TypeError(f"shape must be a tuple of the whole tensor's extents, not {type(shape).__name__}")
        if len(shape) > COVEY_MAX_DIMENSIONS:
            raise ValueError(f"the tensor has {len(shape)} dimensions, and {COVEY_MAX_DIMENSIONS} is the most; merge "
                             "some that are not sharded")
        for extent in tuple(shape):
            self.shape[self.dimension_count] = integer(extent, "each extent of shape", 0, MOST_ELEMENTS)
            self.dimension_count += 1
        return 0

    cdef int read_dimension(self, dimension, str what) except -2:
        cdef int count = <int>self.dimension_count
        if dimension is None:
            return COVEY_REPLICATE
        if not -count <= dimension < count:
            raise ValueError(f"{what} shards dimension {dimension}, but the tensor has {count} dimensions")
        return dimension + count if dimension < 0 else dimension

    cdef int read_mesh(self, sharding, str what) except -1:
        if not isinstance(sharding, sys.modules["covey"].Sharding):
            raise TypeError(f"{what} must be a covey.Sharding, not {type(sharding).__name__}")
        cdef tuple lengths = sharding.lengths, ranks = sharding.ranks
        cdef size_t index, used = 0, room = sum(lengths)
        if len(lengths) > COVEY_MAX_DIMENSIONS:
            raise ValueError(f"the mesh of {what} has {len(lengths)} axes, and {COVEY_MAX_DIMENSIONS} is the most")
        self.numbers = <uint64_t *>calloc(room + len(ranks), sizeof(uint64_t))
        if self.numbers == NULL:
            raise MemoryError()
        for index in range(len(lengths)):
            self.axes[index].length = lengths[index]
            self.axes[index].dimension = self.read_dimension(sharding.dimensions[index], what)
            counts = sharding.counts[index]
            if counts is not None:
                self.axes[index].counts = self.numbers + used
                for count in counts:
                    self.numbers[used] = integer(count, "each of an axis's counts", 0, MOST_ELEMENTS)
                    used += 1
        cdef int32_t *members = <int32_t *>(self.numbers + room)
        for index in range(len(ranks)):
            members[index] = small_integer(ranks[index], "each rank of a mesh", 0)
        self.sharding = covey_sharding(sizeof(covey_sharding), members, &self.axes[0], len(lengths))
        return 0

    cdef int locate(self, int rank) except -1:
        cdef uint64_t starts[COVEY_MAX_DIMENSIONS]
        cdef uint64_t extents[COVEY_MAX_DIMENSIONS]
        cdef size_t index
        check(covey_sharding_locate(&self.sharding, self.shape, self.dimension_count, rank, starts, extents))
        self.starts = tuple([starts[index] for index in range(self.dimension_count)])
        self.extents = tuple([extents[index] for index in range(self.dimension_count)])
        return 0

    cdef int require_part(self, View view, str what, int rank) except -1:
        cdef tuple shape = view.shape()
        if shape != self.extents and shape != (math.prod(self.extents),):
            raise ValueError(f"{what} has the shape {shape}, but the part of rank {rank} has {self.extents}; pass that "
                             "shape, or a flat array of its size")
        return 0


cdef ShardedTensor sharded_tensor(sharding, str what, shape, int rank):
    cdef ShardedTensor tensor = ShardedTensor.__new__(ShardedTensor)
    tensor.read_shape(shape)
    tensor.read_mesh(sharding, what)
    tensor.locate(rank)
    tensor.is_member = rank in sharding.ranks
    return tensor


def locate_shard(sharding, shape, rank):
    cdef ShardedTensor tensor = sharded_tensor(sharding, "the sharding", shape, small_integer(rank, "rank", 0))
    return tensor.starts, tensor.extents


@cython.binding(True)
def reshard(Communicator self, x, source, target, *, shape, out=None, **options):
    """Moves a tensor of `shape` from one Sharding to another, and returns this rank's part, in `out` or a new array.

    Every rank calls it. Outside `target` it returns None. Outside `source`, x may be None if `out` is given, and is
    otherwise any array, such as an empty one, of the right dtype and on the right device.
    """
    cdef Call call = new_call(self, options)
    cdef ShardedTensor held = sharded_tensor(source, "source", shape, self.rank)
    cdef ShardedTensor wanted = sharded_tensor(target, "target", shape, self.rank)
    cdef View input = None, output = None
    if x is not None:
        input = call.add(x, "x", False)
        call.source = input.data
    elif held.is_member:
        raise TypeError(f"rank {self.rank} is in source, so x must be its part of the tensor")
    elif out is None:
        raise TypeError("reshard needs a dtype and a device on every rank: pass out=, or an empty array as x")
    if held.is_member:
        held.require_part(input, "x", self.rank)
    if out is None and wanted.is_member:
        out = call.new_like(input, wanted.extents, input.type)
    if out is not None:
        output = call.add(out, "out", True)
        call.target = output.data
        if output.type != call.first.type:
            raise TypeError(f"out is {_types.TYPES[output.type].name}, but x is {_types.TYPES[input.type].name}")
    if wanted.is_member:
        wanted.require_part(output, "out", self.rank)
        call.outcome = output.array
    cdef covey_type type = call.first.type
    cdef covey_comm *handle = call.enter()
    with nogil:
        status = covey_reshard(handle, call.source, call.target, held.shape, held.dimension_count, type,
                               &held.sharding, &wanted.sharding, &call.options)
    return call.finish(status)
