# Flows. The core frees those that are left when their communicator closes.

cdef tuple PROTOCOLS = ("bulk", "line16", "line128")  # in the order of covey_flow_protocol


@cython.final
cdef class Flow:
    """Flow-controlled channels between all ranks' kernels. It lasts until free() or close()."""

    cdef Communicator comm
    cdef covey_flow *handle
    cdef readonly str protocol  # the one in use
    cdef readonly int channels
    cdef readonly int slots
    cdef readonly int slot_bytes

    def __init__(self):
        raise TypeError("flows come from Communicator.flow")

    cdef covey_flow *open_handle(self) except NULL:
        if self.handle == NULL or self.comm.handle == NULL:
            raise _errors.StateError("the flow has been freed")
        return self.handle

    @property
    def device_handle(self):
        """The covey_device_flow pointer as an integer, for kernels that are launched by other means."""
        cdef void *address = NULL
        check(covey_flow_device_handle(self.open_handle(), &address))
        return <uintptr_t>address

    def free(self):
        """Collective. Freeing twice does nothing."""
        cdef covey_flow *handle = self.handle
        if handle == NULL or self.comm.handle == NULL:
            return
        refuse_in_group("free")
        self.comm.claim(None)
        self.handle = NULL
        with nogil:
            status = covey_flow_free(handle)
        self.comm.unclaim()
        check(status)

    def __repr__(self):
        return f"<covey.Flow {self.protocol} channels={self.channels} slots={self.slots} slot_bytes={self.slot_bytes}>"

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback, /):
        # After an exception the other ranks may never come, so the flow is left to close().
        if kind is None:
            self.free()

    def __reduce__(self):
        raise TypeError("a flow belongs to its rank, and cannot be pickled or copied")


def create_flow(Communicator comm not None, protocol, channels, slots, slot_bytes):
    cdef Flow flow = Flow.__new__(Flow)
    cdef covey_flow_config config
    if protocol not in PROTOCOLS:
        raise ValueError(f"{protocol!r} is no protocol; the protocols are {', '.join(PROTOCOLS)}")
    memset(&config, 0, sizeof(config))
    config.size = sizeof(config)
    config.protocol = PROTOCOLS.index(protocol)
    config.channels = flow.channels = small_integer(channels, "channels", 1)
    config.slots = flow.slots = small_integer(slots, "slots", 1)
    config.slot_bytes = flow.slot_bytes = small_integer(slot_bytes, "slot_bytes", 1)
    flow.comm = comm
    cdef covey_comm *handle = comm.claim(None)
    with nogil:
        status = covey_flow_create(handle, &config, &flow.handle)
    comm.unclaim()
    check(status)
    flow.protocol = PROTOCOLS[covey_flow_protocol_in_use(flow.handle)]
    return flow
