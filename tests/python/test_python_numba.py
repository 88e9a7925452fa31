"""Numba's kernels compile and link with no GPU, and run on one."""

import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import covey

pytest.importorskip("numba_cuda", minversion="0.30")
from numba import cuda
from numba.cuda import types

from covey import numba as cv

EXAMPLE = Path(__file__).parents[2] / "examples/python/one_shot_numba.py"
THREADS = 64

# Calls need a covey_device_launch, and lines go by value.
NOT_IN_NUMBA = {
    *("call_begin", "call_leave", "call_end", "call_rank", "call_size", "call_comm", "call_keep_waiting"),
    *("first_stage", "last_stage", "report_size", "greet", "await_greetings", "greeting", "packet_send", "packet_poll"),
    *("packet_echo", "arrive", "await", "has_large_staging", "shares_large_staging", "staging"),
    *("line_send", "line_poll", "line_has_flag", "line_value"),
}


def exchange(comm, window, flow, values, results, step, scale):
    """Uses each kind of argument, and each way to reach the next rank."""
    rank, size, thread = cv.rank(comm), cv.size(comm), cuda.threadIdx.x
    after, before = (rank + 1) % size, (rank + size - 1) % size
    cv.put(window, after, 0, values[1], 4 * THREADS, cv.BLOCK)
    cv.signal(window, after, 3, 1, cv.SIGNAL_ADD, cv.BLOCK)
    patience = cv.patience()
    while cv.signal_read(window, 3) < step:
        if cv.keep_waiting(comm, patience, before) != cv.OK:
            break
    cv.signal_wait(window, 3, step, cv.BLOCK)
    results[0, thread] = cv.local(window)[thread] * scale
    results[1, thread] = len(cv.peer(window, after)) + values.shape[0]

    channel = cv.channel()
    cv.channel_open(channel, flow, index=0)
    cv.channel_send(channel, after, values[0], 4 * THREADS)
    cv.channel_receive(channel, before, results[2], 4 * THREADS)
    own, packets = cuda.local.array(4, np.float32), cuda.local.array((2, 4), np.float32)
    for word in range(4):
        own[word] = values[0, thread] + word
    cv.channel_broadcast_packet(channel, own)
    cv.channel_gather_packets(channel, 0, 2, packets)
    results[4, thread] = packets[before, 3]
    cv.channel_close(channel)

    pointers = cuda.local.array(3, np.uint64)
    pointers[0], pointers[1], pointers[2] = cv.address(results[3]), cv.address(values[0]), cv.address(values[1])
    cv.reduce_copy(pointers, 1, pointers[1:], 2, THREADS, cv.FLOAT32, cv.SUM, cv.BLOCK, None, 0)
    cv.flush(window, cv.BLOCK)
    cv.barrier(comm, cv.WORLD, 0, cv.ACQUIRE_RELEASE, cv.BLOCK)


def compiled(kernel, *signature):
    try:
        return kernel.compile(signature, 90)
    except covey.UnavailableError as error:
        pytest.skip(str(error))


def test_the_example_compiles_and_links():
    kernel = pickle.loads(cloudpickle.dumps(runpy.run_path(EXAMPLE)["one_shot"]))
    linked = compiled(kernel, cv.comm_type, cv.window_type("float32"), types.float32[::1])
    assert linked.cubin(90).startswith(b"\x7fELF")
    ptx = linked.ptx(90)
    assert "numba_one_shot" in ptx and "add.f32" in ptx and re.search(r"\bbar(rier)?\.", ptx)
    assert ".extern .func" not in ptx and "covey_numba_body" not in ptx


def test_each_kind_of_argument_compiles_and_links():
    matrix = types.float32[:, ::1]
    signature = (cv.comm_type, cv.window_type("float32"), cv.flow_type, matrix, matrix, types.int64, types.float32)
    ptx = compiled(cv.jit(checked=True, max_threads=THREADS)(exchange), *signature).ptx(90)
    assert f".maxntid {THREADS}" in ptx and ".shared" in ptx


def test_every_function_of_the_header_can_be_called_and_links():
    header = (Path(covey.include_dir()) / "covey_device.h").read_text()
    declared = dict(re.findall(r"^COVEY_DEVICE_API [^(]*?covey_device_(\w+)\(([^)]*)\);", header, re.MULTILINE))
    assert len(declared) == len(re.findall(r"^COVEY_DEVICE_API ", header, re.MULTILINE))
    assert declared.keys() - set(dir(cv)) == NOT_IN_NUMBA

    def argument(parameter):
        name = re.search(r"\w+$", parameter)[0]
        if name in ("comm", "window", "flow", "channel", "patience"):
            return name
        return "words" if "*" in parameter else {"type": "cv.FLOAT32", "op": "0", "scope": "cv.BLOCK"}.get(name, "1")

    lines = ["def everything(comm, window, flow, words):", "channel, patience = cv.channel(), cv.patience()"]
    for name in sorted(declared.keys() - NOT_IN_NUMBA):
        parameters = [] if declared[name] == "void" else declared[name].split(",")
        lines.append(f"cv.{name}({', '.join(map(argument, parameters))})")
    lines.append("words[0] = cv.address(cv.window_multicast(window, 0))")
    scope = {"cv": cv, "__name__": __name__}
    exec("\n    ".join(lines), scope)
    ptx = compiled(
        cv.jit(scope["everything"]), cv.comm_type, cv.window_type("int8"), cv.flow_type, types.int64[::1]
    ).ptx(90)
    assert "multimem.ld_reduce" in ptx and "multimem.st" in ptx and "fence.proxy.alias" in ptx
    assert ".extern .func" not in ptx and ".callprototype" not in ptx  # the second is a call of another signature
    words = int(re.search(r"opaque\[(\d+)\];\s*\} covey_device_channel;", header)[1])
    assert re.search(rf"\.shared \.align 16 \.b8 \S*covey_channel\S*\[{8 * words}\]", ptx)
    assert (cv.BLOCK, cv.FAILED, cv.FLOAT32, cv.XOR, cv.MAX_RANKS) == (2, 1, 13, 8, 64)


def test_wrong_arguments_are_refused():
    def swapped(comm, window):
        cv.flush(comm, cv.BLOCK)

    def raising(x):
        if x:
            raise ValueError

    with pytest.raises(covey.CompileError, match="raise or assert"):
        cv.jit(raising).compile((types.int32,), 90)
    with pytest.raises(Exception, match=r"flush takes covey_device_window \* as window, not covey_device_comm"):
        cv.jit(swapped).compile((cv.comm_type, cv.window_type("int32")), 90)
    with pytest.raises(TypeError, match="contiguous"):
        cv.jit(lambda x: None).compile((types.float32[:],), 90)
    with pytest.raises(TypeError, match="returns"):
        cv.jit(lambda x: x).compile((types.int32,), 90)
    with pytest.raises(ValueError, match="grid, block"):
        cv.jit(swapped)[1]


def test_a_cfunc_reduces_host_arrays_and_pickles(alone, on_ranks):
    import numba

    difference = numba.cfunc("float32(float32, float32)")(lambda a, b: a - b)
    op = pickle.loads(cloudpickle.dumps(covey.Op(host=difference)))
    results = on_ranks(3, lambda comm: comm.all_reduce(np.arange(3, dtype=np.float32) * 10**comm.rank, op).tolist())
    assert results == [[0, -109, -218]] * 3
    with pytest.raises(TypeError, match="gets float64"):
        alone.all_reduce(np.zeros(3), op)


@pytest.mark.gpu
def test_the_example_is_right_twice_in_a_row():
    program = f"""
import covey, runpy
example = runpy.run_path({str(EXAMPLE)!r})
for ranks in (2, 4, 8):
    covey.spawn(example["work"], ranks, device="cuda", threads=True, timeout=20)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


@pytest.mark.gpu
def test_each_kind_of_argument_arrives_with_either_launcher():
    def ranks(_):
        own = cv.jit(exchange)
        covey.spawn(work, 2, args=(own,), device="cuda", threads=True, timeout=20)
        with covey.create_all(1, device=0)[0] as comm:
            window = comm.window(THREADS, "int32", 0)
            cuda.jit(**cv.jit_options())(fill)[1, THREADS](comm, window)
            cuda.synchronize()
            assert window.local.to_numpy().tolist() == list(range(1, THREADS + 1))

    def fill(comm, window):
        cv.local(window)[cuda.threadIdx.x] = cuda.threadIdx.x + cv.size(comm)

    def values_of(rank, step):
        return np.arange(2 * THREADS, dtype=np.float32).reshape(2, THREADS) + 1000 * rank + step

    def work(comm, kernel):
        stream = covey.Stream(comm.device)
        window, flow = comm.window(THREADS + comm.rank, "float32", comm.device), comm.flow()
        values, results = (covey.zeros((rows, THREADS), "float32", comm.device) for rows in (2, 5))
        kernel.load(comm, window, flow, values, results, 0, np.float32(0))
        comm.barrier()
        for step in (1, 2):
            mine, theirs = values_of(comm.rank, step), values_of(1 - comm.rank, step)
            values.copy_from(mine, stream)
            kernel[1, THREADS, stream](comm, window, flow, values, results, step, np.float32(0.5))
            found = results.to_numpy(stream)
            comm.check()
            lengths = np.full(THREADS, THREADS + 1 - comm.rank + 2)
            assert np.array_equal(found, [theirs[1] / 2, lengths, theirs[0], mine.sum(0), theirs[0] + 3])

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    covey.spawn(ranks, 1)  # so that this process never starts CUDA
