"""An array is read as it is meant, or refused."""

import array
import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import covey
from covey import _types
from covey.ffi import ffi, lib


class OnlyDLPack:
    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


class OnlyInterface:
    def __init__(self, **fields):
        self.__cuda_array_interface__ = {"version": 3, "shape": (2, 3), "typestr": "<f4", "data": (256, False)} | fields


def summed(pair, inputs):
    with covey.group():
        for comm, x in zip(pair, inputs, strict=True):
            comm.all_reduce(x)


def test_the_type_table_is_the_cores():
    assert lib.covey_type_name(len(_types.TYPES)) == ffi.NULL
    for index, entry in enumerate(_types.TYPES):
        assert _types.parse(ffi.string(lib.covey_type_name(index)).decode()) == index
        assert lib.covey_type_size(index) == entry.bytes == _types.to_numpy(index).itemsize


@pytest.mark.parametrize("name", [entry.name for entry in _types.TYPES])
def test_every_numpy_type_is_known(pair, name):
    dtype = getattr(ml_dtypes, name, name)
    inputs = [np.array([0, 1, 2, rank]).astype(dtype) for rank in range(2)]
    expected = inputs[0] + inputs[1]
    summed(pair, inputs)
    assert inputs[1].tobytes() == expected.tobytes()


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack, memoryview, np.ctypeslib.as_ctypes])
@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "f4", "f8"])
def test_other_producers_are_used_where_they_lie(pair, wrap, dtype):
    inputs = [np.arange(6, dtype=dtype).reshape(3, 2) * (rank + 1) for rank in range(2)]
    summed(pair, map(wrap, inputs))
    assert_array_equal(inputs[0], np.arange(6).reshape(3, 2) * 3)
    with covey.group():
        results = [comm.all_gather(wrap(inputs[0])) for comm in pair]
    assert_array_equal(results[1], np.concatenate(inputs), strict=True)


def test_the_standard_librarys_arrays_work(alone):
    assert alone.all_gather(b"abc").tolist() == [97, 98, 99]
    assert alone.all_reduce(array.array("d", [1, 2]), "premul_sum", scalar=2).tolist() == [2, 4]
    assert alone.all_reduce(ctypes.c_int(4), "premul_sum", scalar=2).value == 8


def test_a_buffer_cannot_be_resized_under_a_request(pair):
    data = bytearray(3)
    request = pair[0].recv(data, 1, wait=False)
    with pytest.raises(BufferError):
        data.clear()
    pair[1].send(b"abc", 0)
    assert request.wait() == b"abc"


def misaligned():
    x = np.zeros(49, np.uint8)[1:].view(np.float64)
    x[:] = np.arange(6)
    return x


AWKWARD = {
    "strided": lambda: np.arange(12.0)[::2],
    "reversed": lambda: np.arange(6.0)[::-1],
    "transposed": lambda: np.arange(6.0).reshape(2, 3).T,
    "broadcast": lambda: np.broadcast_to(np.arange(3.0), (2, 3)),
    "misaligned": misaligned,
    "read-only": lambda: np.frombuffer(np.arange(6.0).tobytes()),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_numpy_array_is_read_but_never_written(alone, name):
    x = AWKWARD[name]()
    assert_array_equal(alone.all_reduce(x, "premul_sum", scalar=2, out=np.empty(x.shape)), x * 2)
    for call in (lambda: alone.all_reduce(x), lambda: alone.all_gather(np.ones(6), out=x), lambda: alone.recv(x, 0)):
        with pytest.raises(ValueError, match=r"contiguous|aligned|read-only"):
            call()
    assert_array_equal(x, AWKWARD[name]())


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (np.arange(4, dtype=np.dtype("i4").newbyteorder()), "swapped"),
        (memoryview(np.arange(4, dtype=np.dtype("i4").newbyteorder())), "element type"),
        (np.array([1, None]), "element type"),
        (memoryview(np.array([1, None])), "element type"),
        (np.zeros(2, "i4,f4"), "element type"),
        (np.zeros(2, "M8[s]"), "element type"),
        (np.zeros(2, np.longdouble), "element type"),
        (np.zeros(2, ml_dtypes.float8_e4m3), "element type"),
        (np.zeros(2, ml_dtypes.float8_e4m3fnuz), "element type"),
        (np.ma.array([1, 2], mask=[0, 1]), "mask"),
        (OnlyDLPack(np.arange(4)[::2]), "contiguous"),
        (memoryview(np.arange(4)[::2]), "contiguous"),
        (b"abc", "read-only"),
        (OnlyInterface(strides=(4, 8)), "contiguous"),
        (OnlyInterface(typestr=">f4"), "element type"),
        (OnlyInterface(typestr="<V2"), "element type"),
        (OnlyInterface(mask=OnlyInterface()), "mask"),
        (OnlyInterface(data=(256, True)), "read-only"),
        ("text", "must be an array"),
        (None, "must be an array"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_what_cannot_be_used_is_refused(alone, x, words):
    with pytest.raises((TypeError, ValueError), match=words):
        alone.all_reduce(x)
    alone.check()


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy exports DLPack 1 from 2.1")
def test_dlpack_can_say_read_only(alone):
    with pytest.raises(ValueError, match="read-only"):
        alone.all_reduce(OnlyDLPack(np.frombuffer(bytes(8))))


def test_host_and_gpu_arrays_do_not_mix(alone):
    with pytest.raises(ValueError, match="both"):
        alone.all_reduce(OnlyInterface(), out=np.zeros(6, np.float32))


def test_an_unconsumed_capsule_lets_go_of_its_memory():
    for version in (None, (1, 0)):
        owner = np.zeros(1)
        alive = weakref.ref(owner)
        capsule = covey.GpuArray(owner, 256, (2, 3), _types.parse("bfloat16"), 0).__dlpack__(max_version=version)
        assert ("dltensor_versioned" in repr(capsule)) == bool(version)
        del owner
        assert alive() is not None
        del capsule
        assert alive() is None


def test_a_peers_registered_array_outlives_its_rank(on_ranks):
    def work(comm):
        x = np.full(1000, comm.rank + 1)
        return weakref.ref(x), comm.register_window(x).peer(1 - comm.rank)

    owners, peers = zip(*on_ranks(2, work), strict=True)
    gc.collect()
    assert all(owner() is not None for owner in owners)
    assert [set(peer) for peer in peers] == [{2}, {1}]
    del peers
    gc.collect()
    assert all(owner() is None for owner in owners)


def test_window_arrays_outlive_the_communicator():
    def work(comm):
        window = comm.window((comm.rank, 3), ml_dtypes.bfloat16)
        assert window.shared and window.device is None and not window.local.any()
        window.local[:] = comm.rank
        comm.barrier()
        arrays = [window.peer(rank) for rank in range(comm.size)]
        assert arrays[comm.rank].size == 0 or np.shares_memory(arrays[comm.rank], window.local)
        with pytest.raises(ValueError, match="rank is 3"):
            window.peer(3)
        comm.barrier()
        comm.close()
        with pytest.raises(covey.StateError):
            window.peer(0)
        del window
        gc.collect()
        return [each.tolist() for each in arrays]

    for threads in (False, True):
        assert covey.spawn(work, 3, threads=threads, timeout=30) == [[[[rank] * 3] * rank for rank in range(3)]] * 3


def test_registered_arrays_are_kept_until_they_are_freed(on_ranks):
    def work(comm):
        x = covey.zeros(5, "int64")
        with comm.register_window(x) as window:
            assert window.local is x and window.shared
            window.peer(1 - comm.rank)[:] = comm.rank + 1
            comm.barrier()
            assert x.tolist() == [2 - comm.rank] * 5
            assert comm.all_reduce(x).tolist() == [3] * 5
        plain = np.full(5, comm.rank + 1)
        alive = weakref.ref(plain)
        registration = comm.register(plain)
        del plain
        assert comm.all_reduce(alive()).tolist() == [3] * 5
        registration.free()
        registration.free()
        del registration
        assert alive() is None

    on_ranks(2, work)


def test_torch_tensors_on_the_host(pair, alone):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    for name in ("bool", "int32", "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "complex64"):
        dtype = getattr(torch, name)
        inputs = [torch.tensor([9, 0, rank, 1]).to(dtype)[1:] for rank in range(2)]
        summed(pair, inputs)
        assert inputs[0].tolist() == torch.tensor([0, 1, 2]).to(dtype).tolist()
    result = alone.all_gather(torch.arange(6).view(3, 2))
    assert type(result) is torch.Tensor and result.tolist() == [[0, 1], [2, 3], [4, 5]]
    window = alone.window((2, 2), torch.bfloat16)
    window.local.fill_(3)
    assert window.peer(0).dtype == torch.bfloat16 and window.peer(0).sum() == 12

    parameter = torch.nn.Parameter(torch.ones(2))
    with torch.no_grad():
        assert alone.all_reduce(parameter, "premul_sum", scalar=2).tolist() == [2, 2]
    for x, words in (
        (parameter, "requires grad"),
        (torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
        (torch.ones(1, dtype=torch.complex64).conj().imag, "negated"),
        (torch.ones(2, 3).T, "contiguous"),
        (torch.ones(1).expand(4), "contiguous"),
        (torch.ones(2).to_sparse(), "dense"),
        (torch.ones(2, device="meta"), "host"),
        (torch.empty(2, dtype=torch.float8_e4m3fnuz), "element type"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            alone.all_reduce(x)
