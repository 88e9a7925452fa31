"""covey.Op on host arrays: each kind of function, the checks of their signatures, and lifetimes."""

import ctypes
import ctypes.util
import gc
import pickle
import weakref

import cffi
import cloudpickle
import ml_dtypes
import numpy as np
import pytest

import covey

ffi = cffi.FFI()
PAIR = np.dtype([("value", np.float32), ("index", np.int32)])
BLOCK = "void(float *, const float *, uint64_t, int, void *)"


def values_of(rank, count=100):
    return (np.arange(count, dtype=np.float32) + 1) * (rank + 1)


def subtract_blocks(accumulated, next, count, *_):
    for i in range(count):
        accumulated[i] -= next[i]


def combines():
    floats = ctypes.POINTER(ctypes.c_float)
    block = ctypes.CFUNCTYPE(None, floats, floats, ctypes.c_uint64, ctypes.c_int, ctypes.c_void_p)(subtract_blocks)
    yield "ctypes", ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float, ctypes.c_float)(lambda a, b: a - b)
    yield "ctypes-blocks", block
    yield "address", ctypes.cast(block, ctypes.c_void_p).value
    yield "cffi", ffi.callback("float(float, float)", lambda a, b: a - b)
    yield "cffi-blocks", ffi.callback(BLOCK, subtract_blocks)
    yield "python", np.subtract


COMBINES = dict(combines())


@pytest.mark.parametrize("kind", COMBINES)
def test_each_kind_of_function_combines_in_rank_order(kind, on_ranks):
    op = covey.Op(host=COMBINES[kind])
    expected = -4 * values_of(0, 99)

    def work(comm):
        x = values_of(comm.rank, 99)
        assert np.array_equal(comm.reduce_scatter(x, op), expected[33 * comm.rank :][:33])
        on_root = comm.reduce(x, op, root=1, out=np.empty_like(x))
        assert np.array_equal(on_root, expected) if comm.rank == 1 else on_root is None
        narrow = comm.all_reduce(x[:8].astype(ml_dtypes.bfloat16), op)
        assert np.array_equal(narrow.astype(np.float32), expected[:8])
        assert comm.all_reduce(x, op) is x and np.array_equal(x, expected)

    on_ranks(3, work)


def test_structured_elements_and_numbers_are_combined(on_ranks):
    best = covey.Op(host=lambda a, b: np.where(b["value"] > a["value"], b, a))

    def work(comm):
        x = np.empty(6, PAIR)
        x["value"], x["index"] = np.arange(6) % 3 == comm.rank, comm.rank
        piece = comm.reduce_scatter(x, best)
        assert piece.dtype == PAIR and piece["index"].tolist() == [2 * comm.rank % 3, (2 * comm.rank + 1) % 3]
        assert comm.all_reduce(x, best) is x and x["index"].tolist() == [0, 1, 2] * 2
        assert comm.all_reduce(12 + 6 * comm.rank, covey.Op(host=np.gcd)) == 6

    on_ranks(3, work)


def test_prologue_and_epilogue_get_their_arguments_and_convert(on_ranks):
    op = covey.Op(
        host_prologue=ffi.callback("float(int16_t, uint64_t, float)", lambda x, i, scale: x * scale),
        host_epilogue=ffi.callback("double(float, uint64_t, float, double *)", lambda x, i, _, bias: x + bias[i]),
        parameters="float scale, const double *bias",
        dtype="float32",
    )

    def work(comm):
        bias = np.arange(5.0) + comm.rank
        bias.flags.writeable = False
        out = comm.all_reduce(np.arange(5, dtype=np.int16), op, args=(comm.rank + 0.25, bias), out=np.empty(5))
        assert np.array_equal(out, 1.5 * np.arange(5) + bias)

    on_ranks(2, work)


def test_a_request_keeps_its_op_and_arguments_alive(pair):
    def start(comm):
        epilogue = ffi.callback("float(float, uint64_t, float *)", lambda x, i, bias: x + bias[i])
        op, bias = covey.Op(host_epilogue=epilogue, parameters="const float *bias"), values_of(9)
        return comm.all_reduce(values_of(comm.rank), op, args=[bias], wait=False), weakref.ref(op), weakref.ref(bias)

    first, *references = start(pair[0])
    gc.collect()
    assert all(reference() is not None for reference in references)
    second = start(pair[1])[0]
    assert np.array_equal(first.wait(), 13 * values_of(0)) and np.array_equal(second.wait(), 13 * values_of(0))
    del first
    pair[0].synchronize()
    assert [reference() for reference in references] == [None, None]


def test_an_exception_in_a_python_function_fails_every_rank(on_ranks):
    def work(comm):
        with pytest.raises(covey.AbortedError) as caught:
            comm.all_reduce(values_of(comm.rank), covey.Op(host=lambda a, b: 1 / 0))
        return str(caught.value)

    assert any("ZeroDivisionError" in message for message in on_ranks(2, work))


def test_an_op_pickles_if_its_functions_can(on_ranks):
    hypot = ctypes.CDLL(ctypes.util.find_library("m") or "libm.so.6").hypot
    hypot.argtypes, hypot.restype = [ctypes.c_double] * 2, ctypes.c_double
    for host in (hypot, lambda a, b: np.hypot(a, b)):
        op = pickle.loads(cloudpickle.dumps(covey.Op("hypot(a, b)", host=host, name="norm")))
        assert on_ranks(2, lambda comm, op=op: comm.all_reduce(3.0 + comm.rank, op)) == [5, 5]
    with pytest.raises(TypeError, match="inside each rank"):
        pickle.dumps(covey.Op(host=COMBINES["cffi"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": np.add}, "host="),
        ({"host": "a + b"}, "native function"),
        ({"host": ctypes.CDLL(None).labs}, "argtypes"),
        ({"host": 7}, "no function's address"),
        ({"host": ffi.callback("float(float, double)", max)}, r"float32 f\(float32, float64\)"),
        ({"host": ffi.callback("void(void *, void *, int, int, void *)", max)}, "uint64_t count"),
        ({"host_prologue": ffi.callback("float(float, float)", max)}, "uint64_t i"),
        ({"host_prologue": ffi.callback("float(float, uint64_t, double)", max), "parameters": "float a"}, "float32"),
        ({"host_prologue": ffi.callback("float(float, uint64_t, double)", max)}, "after x and i"),
        ({"source": "a + b", "base": "plus"}, "no op"),
        ({"epilogue": "x", "base": "premul_sum"}, "premul_sum"),
        ({"source": ""}, "blank"),
        ({"epilogue": " "}, "blank"),
    ],
)
def test_a_bad_op_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        covey.Op(**options)


def test_a_bad_call_is_refused_and_costs_nothing(alone):
    x, fixed = values_of(0), values_of(1)
    fixed.flags.writeable = False
    combine, python = covey.Op(host=COMBINES["cffi"]), covey.Op(host=np.maximum)
    store = covey.Op(host_epilogue=ffi.callback("float(float)", abs), parameters="float *state")
    for arguments, options, message in [
        ((x.astype(int), combine), {}, "gets int64"),
        ((x.astype(int), covey.Op(host=COMBINES["cffi-blocks"])), {}, "gets int64"),
        ((x, combine), {"out": x.astype(float)}, "out is float64"),
        ((x, combine), {"scalar": 2}, "scalar="),
        ((x, "sum"), {"args": (1,)}, "args="),
        ((x, covey.Op("a + b")), {}, "host"),
        ((np.zeros(4, PAIR), "sum"), {}, "no element type"),
        ((np.zeros(4, PAIR), combine), {}, "blocks"),
        ((np.zeros(4, PAIR), python), {"out": np.zeros(4, np.uint64)}, "same structured"),
        ((np.zeros(4, "f4, u1"), python), {}, "has 5"),
        ((x, store), {}, "argument"),
        ((x, store), {"args": x}, "tuple"),
        ((x, store), {"args": (fixed,)}, "read-only"),
        ((x, store), {"args": (values_of(0, 200)[::2],)}, "contiguous"),
        ((x, store), {"args": (2**64,)}, "64 bits"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            alone.all_reduce(*arguments, **options)
    assert np.array_equal(alone.all_reduce(-x, store, args=(x,)), x)
