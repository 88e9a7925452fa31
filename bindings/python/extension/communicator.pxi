# The communicator's handle, and the calls that move data. covey.Communicator adds what is not speed-critical.

cdef dict owners = {}  # by each open handle's address, a weak reference to its communicator


cdef class Communicator:
    cdef covey_comm *handle  # NULL once closing has begun
    cdef Group group  # the open group that holds calls on it, and so holds its claim
    cdef bint claimed  # by a call or a group of Python's
    cdef bint shared  # other code has had the handle, so Python's claims are the core's too
    cdef bint lent  # another extension has had the handle, and may have requests that Python cannot see
    cdef int process
    cdef readonly int rank
    cdef readonly int size
    cdef list regions
    cdef dict gpu_ops  # by id; across hosts their host functions run after a GPU call has returned, and in replays
    cdef public object _before_use  # waits for the calls that a framework has queued, and Covey has not seen yet
    cdef object __weakref__

    def __cinit__(self):
        self.regions = []
        self.gpu_ops = {}

    def __init__(self):
        raise TypeError("communicators come from covey.init, covey.connect, covey.spawn or split")

    def __del__(self):
        if covey_plugin_is_calling():
            postpone(self._drop)
        else:
            self._drop()

    def _drop(self):
        if self.handle == NULL or self.process != getpid():
            return
        earlier = interruption
        self.end(True)
        if interruption is not earlier:
            take_interruption()  # a destructor cannot raise it, and it is not the next call's

    cdef int take_over(self, covey_comm *handle, reference) except -1:
        owners[<uintptr_t>handle] = reference
        self.handle = handle
        self.process = getpid()
        self.rank = covey_comm_rank(handle)
        self.size = covey_comm_size(handle)
        return 0

    cdef covey_status end(self, bint unasked) except? -1:
        """Closes the handle, and ends any claim. Unasked, it does not wait long for another extension's requests."""
        cdef covey_comm *handle = self.handle
        owners.pop(<uintptr_t>handle, None)
        self.handle = NULL
        hurry(handle if unasked and self.lent else NULL)
        with nogil:
            covey_comm_retain(handle)
            status = covey_comm_close(handle)
            covey_comm_unclaim(handle)
            covey_comm_release(handle)
        hurry(NULL)
        return status

    cdef covey_comm *open_handle(self) except NULL:
        if self.handle == NULL:
            raise _errors.StateError("the communicator is closed")
        return self.handle

    cdef covey_comm *claim(self, Group group) except NULL:
        """The caller unclaims when it leaves the core. `group` is the one that collects its call."""
        if self._before_use is not None and self.group is None:
            self._before_use()
        cdef covey_comm *handle = self.open_handle()
        if self.group is not None:
            if self.group.in_core or self.group is not current_group():
                self.refuse_second_user()
            if group is None:
                raise _errors.StateError("only collectives and messages can be in a group")
        else:
            if self.claimed or self.shared and covey_comm_claim(handle) != COVEY_OK:
                self.refuse_second_user()
            self.claimed = True
            if group is None:
                return handle
            self.group = group
            group.communicators.append(self)
        group.in_core = True
        return handle

    cdef inline void unclaim(self) noexcept:
        if self.group is not None:
            self.group.in_core = False
            return
        self.claimed = False
        if self.shared:
            covey_comm_unclaim(self.handle)

    cdef covey_comm *share(self) except NULL:
        """The handle, for other code. Until now the GIL guarded the claims, which is cheaper."""
        cdef covey_comm *handle = self.open_handle()
        if self.claimed and not self.shared:
            covey_comm_claim(handle)
        self.shared = True
        return handle

    cdef int refuse_second_user(self) except -1:
        raise _errors.StateError(f"rank {self.rank}'s communicator is in use by another call; one thread at a time "
                                 "may use it, so split one off for each thread, or abort() it first")

    cdef int rank_of(self, value, str what) except -1:
        return <int>integer(value, what, 0, self.size - 1)

    @property
    def local_rank(self):
        """This rank's index among those on its host."""
        return covey_comm_local_rank(self.open_handle())

    @property
    def local_size(self):
        """How many ranks are on this host."""
        return covey_comm_local_size(self.open_handle())

    @property
    def job_rank(self):
        """This rank's number in the job, which splitting, shrinking and growing keep."""
        return covey_comm_job_rank(self.open_handle(), self.rank)

    @property
    def job_ranks(self):
        """Each rank's number in the job."""
        cdef covey_comm *handle = self.open_handle()
        return [covey_comm_job_rank(handle, rank) for rank in range(self.size)]

    @property
    def hosts(self):
        """Each rank's host. Hosts are numbered from 0, in the order of their lowest ranks."""
        cdef covey_comm *handle = self.open_handle()
        return [covey_comm_host_of(handle, rank) for rank in range(self.size)]

    @property
    def host_count(self):
        """How many hosts the ranks are on."""
        return covey_comm_host_count(self.open_handle())

    @property
    def transport(self):
        """What carries data between hosts, such as "tcp" or "verbs", or "" on one host."""
        return text(covey_comm_transport(self.open_handle()))

    @property
    def device(self):
        """This rank's CUDA ordinal, or None until it has one."""
        cdef int device = covey_comm_device(self.open_handle())
        return device if device >= 0 else None

    @property
    def name(self):
        """The name that errors and logs give it."""
        return text(covey_comm_name(self.open_handle()))

    @property
    def last_algorithm(self):
        """The algorithm that this rank chose for its latest call."""
        return text(covey_comm_last_algorithm(self.open_handle()))

    @property
    def closed(self):
        return self.handle == NULL

    @property
    def ready(self):
        """False while a creation with blocking=False goes on. It raises as check() does."""
        cdef covey_status status = covey_comm_check(self.open_handle())
        check(status)
        return status == COVEY_OK

    @property
    def handle_address(self):
        """The covey_comm pointer as an integer, for covey.ffi and C code. The handle stays this object's."""
        return <uintptr_t>self.share()

    @property
    def device_handle(self):
        """The covey_device_comm pointer as an integer, for kernels that are launched by other means.

        The first time, it waits until every rank has a GPU.
        """
        cdef void *address = NULL
        cdef covey_comm *handle = self.claim(None)
        with nogil:
            status = covey_comm_device_handle(handle, &address)
        self.unclaim()
        check(status)
        return <uintptr_t>address

    @property
    def _in_use(self):
        if self.handle == NULL:
            return False
        if self.claimed or covey_comm_claim(self.handle) != COVEY_OK:
            return True
        covey_comm_unclaim(self.handle)
        return False

    @property
    def _inherited(self):
        return self.process != getpid()

    def check(self):
        """Raises the communicator's failure, if it has one. Never waits; any thread may call it."""
        check(covey_comm_check(self.open_handle()))

    def abort(self):
        """Fails the communicator on all ranks, and ends every wait on it. Any thread may call it."""
        if self.handle != NULL:
            check(covey_comm_abort(self.handle))  # with the GIL, so that no thread can close it meanwhile

    def synchronize(self):
        """Waits for all calls made so far, on host and GPU, and then checks."""
        cdef covey_comm *handle = self.claim(None)
        cdef covey_status status
        with nogil:
            status = covey_comm_synchronize(handle)
        self.unclaim()
        check(status)
        forget_finished(True)

    def close(self):
        """Waits for this rank's calls, and frees the communicator. Closing twice does nothing."""
        self._close(False)

    def _close(self, bint unasked):
        if self.handle == NULL:
            return
        self.claim(None)
        cdef covey_status status = self.end(unasked)
        try:
            check(status)
        finally:
            self.regions.clear()
            self.gpu_ops.clear()
            forget_finished(True)

    def all_reduce(self, x, op="sum", *, out=None, scalar=None, args=None, wire=None, **options):
        """Gives every rank the reduction of all ranks' x, in place unless `out` is given, and returns it.

        With `wire`, float32 or bfloat16 data travels as "bfloat16", "float8" or "int8", and is summed in float32.
        """
        cdef Call call = new_reduction(self, options, op)
        if wire is not None:
            call.options.wire = wire_of(wire)
        call.update(x, out, op)
        cdef covey_op code = call.reduction(op, scalar, args)
        cdef covey_comm *handle = call.enter()
        with nogil:
            status = covey_all_reduce(handle, call.source, call.target, call.first.count, call.type, code,
                                      &call.options)
        return call.finish(status)

    def reduce(self, x, op="sum", *, root=0, out=None, scalar=None, args=None, **options):
        """Gives the root the reduction, in place unless `out` is given. It returns None on the other ranks."""
        cdef Call call = new_reduction(self, options, op)
        cdef int chosen = self.rank_of(root, "root")
        if chosen == self.rank or producer_of(x).kind == SCALAR:
            call.update(x, out, op)
        else:
            call.read(x)
        if chosen != self.rank:
            call.output = None
            call.target = NULL
        cdef covey_op code = call.reduction(op, scalar, args)
        cdef covey_comm *handle = call.enter()
        with nogil:
            status = covey_reduce(handle, call.source, call.target, call.first.count, call.type, code, chosen,
                                  &call.options)
        return call.finish(status)

    def broadcast(self, x, root=0, *, out=None, **options):
        """Gives every rank the root's x, in place unless `out` is given. With `out`, other ranks may pass None as x."""
        cdef Call call = new_call(self, options)
        cdef int chosen = self.rank_of(root, "root")
        if x is None and out is not None and chosen != self.rank:
            call.write(out, "out")
        else:
            call.update(x, out, None)
        cdef void *source = call.source if chosen == self.rank else NULL
        cdef covey_comm *handle = call.enter()
        with nogil:
            status = covey_broadcast(handle, source, call.target, call.first.count, call.first.type, chosen,
                                     &call.options)
        return call.finish(status)

    cdef object join(self, Call call, x, out, counts, int root):
        """gather, or with no root all_gather."""
        cdef Counts uneven = None
        cdef uint64_t *pieces = NULL
        call.read_value(x)
        if counts is not None:
            uneven = Counts(counts, "counts", self.size)
            uneven.require_piece(call.input, "x", self.rank)
            pieces = uneven.in_elements(row_size(call.input))
        if root < 0 or root == self.rank:
            call.write_rows(out, call.input.rows * self.size if uneven is None else uneven.total)
        cdef uint64_t count = call.input.count
        cdef covey_type type = call.input.type
        cdef covey_comm *handle = call.enter()
        with nogil:
            if root < 0 and pieces == NULL:
                status = covey_all_gather(handle, call.source, call.target, count, type, &call.options)
            elif root < 0:
                status = covey_all_gather_uneven(handle, call.source, call.target, pieces, type, &call.options)
            elif pieces == NULL:
                status = covey_gather(handle, call.source, call.target, count, type, root, &call.options)
            else:
                status = covey_gather_uneven(handle, call.source, call.target, pieces, type, root, &call.options)
        return call.finish(status)

    def all_gather(self, x, *, out=None, counts=None, **options):
        """Joins all ranks' x along axis 0, into `out` or a new array. `counts` gives each rank's rows."""
        return self.join(new_call(self, options), x, out, counts, -1)

    def gather(self, x, root=0, *, out=None, counts=None, **options):
        """As all_gather, but for the root alone. It returns None on the other ranks."""
        return self.join(new_call(self, options), x, out, counts, self.rank_of(root, "root"))

    cdef Counts cut(self, Call call, x, out, counts):
        """Takes a whole array and this rank's piece of it."""
        call.read(x)
        if counts is None:
            call.write_rows(out, rows_each(call.input, self.size))
            return None
        cdef Counts uneven = Counts(counts, "counts", self.size)
        uneven.require_whole(call.input, "x")
        call.write_rows(out, uneven.rows[self.rank])
        return uneven

    def reduce_scatter(self, x, op="sum", *, out=None, counts=None, scalar=None, args=None, wire=None, **options):
        """Reduces x, and gives each rank its share of the rows, or `counts[rank]` of them, in `out` or a new array.

        With `wire`, float32 or bfloat16 data travels as "bfloat16", "float8" or "int8", and is summed in float32.
        """
        cdef Call call = new_reduction(self, options, op)
        if wire is not None:
            call.options.wire = wire_of(wire)
        cdef Counts uneven = self.cut(call, x, out, counts)
        cdef uint64_t *pieces = NULL if uneven is None else uneven.in_elements(row_size(call.input))
        cdef covey_op code = call.reduction(op, scalar, args)
        cdef covey_comm *handle = call.enter()
        with nogil:
            if pieces == NULL:
                status = covey_reduce_scatter(handle, call.source, call.target, call.output.count, call.type,
                                              code, &call.options)
            else:
                status = covey_reduce_scatter_uneven(handle, call.source, call.target, pieces, call.type, code,
                                                     &call.options)
        return call.finish(status)

    def scatter(self, x, root=0, *, out=None, counts=None, **options):
        """Gives each rank its share of the rows of the root's x, or `counts[rank]` of them, in `out` or a new array.

        The other ranks pass `out`, or an x like the root's, whose values are not read.
        """
        cdef Call call = new_call(self, options)
        cdef int chosen = self.rank_of(root, "root")
        cdef Counts uneven = None
        cdef uint64_t *pieces = NULL
        if chosen == self.rank or (x is not None and (out is None or counts is not None)):
            uneven = self.cut(call, x, out, counts)
        elif out is None:
            raise TypeError("scatter needs a shape and type on every rank: pass out=, or an x like the root's")
        else:
            call.write(out, "out")
            if counts is not None:
                uneven = Counts(counts, "counts", self.size)
                uneven.require_piece(call.output, "out", self.rank)
        if uneven is not None:
            pieces = uneven.in_elements(row_size(call.first))
        cdef void *source = call.source if chosen == self.rank else NULL
        cdef covey_comm *handle = call.enter()
        with nogil:
            if pieces == NULL:
                status = covey_scatter(handle, source, call.target, call.output.count, call.first.type, chosen,
                                       &call.options)
            else:
                status = covey_scatter_uneven(handle, source, call.target, pieces, call.first.type, chosen,
                                              &call.options)
        return call.finish(status)

    def all_to_all(self, x, *, out=None, send_counts=None, recv_counts=None, **options):
        """Sends each rank its share of the rows of x, and joins what arrives, into `out` or a new array.

        Uneven shares take `send_counts` and `recv_counts`. If all ranks omit one, they first exchange it on the host.
        """
        cdef Call call = new_call(self, options)
        cdef Counts sent = None if send_counts is None else Counts(send_counts, "send_counts", self.size)
        cdef Counts received = None if recv_counts is None else Counts(recv_counts, "recv_counts", self.size)
        cdef uint64_t *sent_pieces = NULL
        cdef uint64_t *received_pieces = NULL
        call.read(x)
        if sent is None and received is None:
            call.write_rows(out, rows_each(call.input, self.size) * self.size)
        else:
            if out is not None:
                call.write(out, "out")  # so that a bad one is refused before counts are exchanged
            if sent is None:
                sent = received.exchange(call, "send_counts")
            sent.require_whole(call.input, "x")
            if received is None:
                received = sent.exchange(call, "recv_counts")
            call.write_rows(out, received.total)
            sent_pieces = sent.in_elements(row_size(call.input))
            received_pieces = received.in_elements(row_size(call.input))
        cdef covey_comm *handle = call.enter()
        with nogil:
            if sent_pieces == NULL:
                status = covey_all_to_all(handle, call.source, call.target, call.first.count // self.size,
                                          call.first.type, &call.options)
            else:
                status = covey_all_to_all_uneven(handle, call.source, sent_pieces, call.target, received_pieces,
                                                 call.first.type, &call.options)
        return call.finish(status)

    def barrier(self, **options):
        """Returns once all ranks have called it. With `stream`, it is those streams that wait for each other."""
        cdef Call call = new_call(self, options)
        call.options.memory = COVEY_MEMORY_HOST if call.stream is None else COVEY_MEMORY_GPU
        cdef covey_comm *handle = call.enter()
        with nogil:
            status = covey_barrier(handle, &call.options)
        return call.finish(status)

    def send(self, x, peer, tag=0, **options):
        """Sends x to the oldest receive on `peer` that names this rank and the tag."""
        cdef Call call = new_call(self, options)
        cdef int chosen = self.rank_of(peer, "peer")
        cdef int64_t label = tag_of(tag)
        call.read(x)
        cdef covey_comm *handle = call.enter()
        with nogil:
            status = covey_send(handle, call.source, call.first.count, call.first.type, chosen, label, &call.options)
        return call.finish(status)

    def recv(self, x, peer, tag=0, **options):
        """Fills x with the oldest message from `peer` that has the tag, and returns it. Their sizes must be equal."""
        cdef Call call = new_call(self, options)
        cdef int chosen = self.rank_of(peer, "peer")
        cdef int64_t label = tag_of(tag)
        call.write(x, "x")
        cdef covey_comm *handle = call.enter()
        with nogil:
            status = covey_recv(handle, call.target, call.first.count, call.first.type, chosen, label, &call.options)
        return call.finish(status)

    def probe(self, peer, tag=0):
        """Whether a message on host memory has come from `peer`, and is still to be received. It never waits."""
        cdef int chosen = self.rank_of(peer, "peer")
        cdef int64_t label = tag_of(tag)
        cdef covey_comm *handle = self.claim(None)
        with nogil:
            status = covey_message_probe(handle, chosen, label)
        self.unclaim()
        check(status)
        return status == COVEY_OK


cdef inline int64_t tag_of(tag) except? -1:
    return integer(tag, "tag", INT64_MIN, INT64_MAX)
