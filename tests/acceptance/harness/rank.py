"""What a test body gets: a communicator, and memory that is handled alike on the host and on a GPU."""

import contextlib
import ctypes

import numpy as np

import covey
from harness import cuda

CONNECT_TIMEOUT = 30


class HostRank:
    """`on` holds the options that put a call on this rank's stream. What it makes lasts until the body has ended."""

    device = None
    stream = None

    def __init__(self, placement, rank, size, timeout, exchange, shared):
        self.placement, self.rank, self.size, self.timeout = placement, rank, size, timeout
        self.exchange = exchange  # an all-gather that does not use Covey; a rank that has ended gives None
        self.shared = shared  # a dictionary common to the ranks of this process
        self.hosts = placement.hosts_of(size)
        self.on = {}
        self.comm = None
        self.comms = []
        self.cleanup = contextlib.ExitStack()

    def meet(self):
        self.exchange(None)

    def connect(self, **options):
        options = {"timeout": self.timeout, "connect_timeout": CONNECT_TIMEOUT} | options
        self.comms.append(covey.connect(self.exchange, self.rank, self.size, **options))
        return self.comms[-1]

    def empty(self, count, dtype=np.uint8):
        return np.empty(count, dtype)

    def adopt(self, array):
        """Views an array that Covey made as one of this harness."""
        return array

    def write(self, array, values):
        array[:] = values

    def get(self, array):
        return array.copy()

    def drain(self):
        """Waits for this rank's stream."""

    def put(self, values, kind="plain", comm=None):
        array = self.allocate(values.nbytes, kind, comm).view(values.dtype)
        self.write(array, values)
        return array

    def allocate(self, size, kind="plain", comm=None):
        """Bytes that are "plain", "registered", or in a "window". A window is collective, and so is "mixed"."""
        comm = comm or self.comm
        if kind == "mixed":
            return [self.allocate(size, each, comm) for each in ("window", "plain", "registered")][comm.rank % 3]
        if kind == "window":
            window = comm.window(size, "uint8", self.device)
            self.cleanup.callback(lambda _: None, window)
            return self.adopt(window.local)
        array = self.empty(size) if kind == "plain" else self.shareable(size)
        if kind == "registered":
            comm.register(array)
        return array

    def shareable(self, size):
        array = covey.zeros(size, "uint8", self.device)
        self.cleanup.callback(lambda _: None, array)
        return self.adopt(array)

    def finish(self, comm=None):
        """Waits for this rank's calls and replays, and raises their failure."""
        self.drain()
        (comm or self.comm).synchronize()


class GpuRank(HostRank):
    def __init__(self, device, *arguments):
        super().__init__(*arguments)
        self.device = device
        cuda.call("cuCtxSetCurrent", cuda.primary_context(device))
        self.stream = 0 if self.placement.default_stream else self.new_stream()
        self.on = {"stream": self.stream}

    def new_stream(self):
        stream = cuda.make("cuStreamCreate", 1)
        self.cleanup.callback(cuda.call, "cuStreamDestroy_v2", stream)
        return stream

    def new_event(self):
        event = cuda.make("cuEventCreate", 2)
        self.cleanup.callback(cuda.call, "cuEventDestroy_v2", event)
        return event

    def delay(self, seconds, stream=None):
        """Holds a stream up, so that work which ignores it would overtake."""
        sleep = ctypes.CDLL(None).usleep
        cuda.call("cuLaunchHostFunc", self.stream if stream is None else stream, sleep, int(seconds * 1e6))

    def copy(self, target, source, stream=None):
        stream = self.stream if stream is None else stream
        cuda.call("cuMemcpyDtoDAsync_v2", target.address, source.address, source.nbytes, stream)

    def capture(self, stream=None):
        graph = cuda.Graph(stream or self.stream)
        self.cleanup.callback(graph.destroy)
        return graph

    def empty(self, count, dtype=np.uint8):
        address = cuda.make("cuMemAlloc_v2", max(1, count * np.dtype(dtype).itemsize))
        self.cleanup.callback(cuda.call, "cuMemFree_v2", address)
        return cuda.Array(address, count, dtype, self.device)

    def adopt(self, array):
        return cuda.Array(array.address, array.shape[0], array.dtype, self.device)

    def write(self, array, values):
        assert array.nbytes == values.nbytes and values.flags.c_contiguous
        if array.nbytes:
            cuda.call("cuMemcpyHtoDAsync_v2", array.address, values.ctypes.data, array.nbytes, self.stream)
        self.drain()

    def get(self, array):
        values = np.empty(array.size, array.dtype)
        self.drain()  # a copy to pageable memory would wait inside the driver, which can hold up other threads
        if array.nbytes:
            cuda.call("cuMemcpyDtoHAsync_v2", values.ctypes.data, array.address, array.nbytes, self.stream)
        self.drain()
        return values

    def drain(self, stream=None):
        cuda.call("cuStreamSynchronize", self.stream if stream is None else stream)
