"""The C ABI, through covey.ffi. Each exercise stands alone, and together they must call every function."""

import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import covey
from covey.ffi import FUNCTIONS, check, ffi, handle, lib, new_config, new_options

INT32, SUM, NULL = lib.COVEY_INT32, lib.COVEY_SUM, ffi.NULL
REFUSED = lib.COVEY_ERROR_ARGUMENT


class Recorder:
    """lib without its prefix, noting what is called."""

    def __init__(self):
        self.called = set()

    def __getattr__(self, name):
        def call(*arguments):
            self.called.add(f"covey_{name}")
            return getattr(lib, f"covey_{name}")(*arguments)

        return call


def text(pointer):
    return ffi.string(pointer).decode()


def made(function, kind, *arguments):
    result = ffi.new(f"{kind} **")
    check(function(*arguments, result))
    return result[0]


def on_two_ranks(c, work):
    comms = ffi.new("covey_comm *[2]")
    check(c.comm_create_all(2, NULL, new_config(timeout=20), comms))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, comms, range(2)))
    for comm in comms:
        check(c.comm_close(comm))


def queries(c, _):
    assert c.version() == lib.COVEY_VERSION_MAJOR * 10000 + lib.COVEY_VERSION_MINOR * 100 + lib.COVEY_VERSION_PATCH
    assert "timeout" in text(c.status_name(lib.COVEY_ERROR_TIMEOUT)).lower()
    assert (c.type_size(INT32), text(c.type_name(INT32)), text(c.op_name(SUM))) == (4, "int32", "sum")
    assert c.op_supports(lib.COVEY_XOR, INT32) and not c.op_supports(lib.COVEY_XOR, lib.COVEY_FLOAT32)
    name = ffi.new("const char **")
    assert c.setting_describe(0, name, NULL, NULL) and text(name[0]).startswith("COVEY_")
    assert not c.setting_describe(10_000, NULL, NULL, NULL)
    assert c.gpu_current(ffi.new("int *")) in (lib.COVEY_OK, lib.COVEY_ERROR_UNAVAILABLE)
    assert c.gpu_nvml_index(0, NULL) == lib.COVEY_ERROR_ARGUMENT
    assert c.gpu_count(ffi.new("int *")) in (lib.COVEY_OK, lib.COVEY_ERROR_UNAVAILABLE)


def creation(c, _):
    @ffi.callback("covey_all_gather_callback")
    def alone(_, mine, everyone, size):
        ffi.memmove(everyone, mine, size)
        return 0

    unique = ffi.new("covey_unique_id *")
    check(c.unique_id_create(unique))
    local = ffi.new("covey_unique_id *")
    check(c.unique_id_create_local(local))
    brokered = ffi.new("covey_unique_id *")
    check(c.unique_id_create_brokered(brokered))
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}".encode()
    name = ffi.new("char[]", b"named")
    config = new_config(name=name)
    comms = [
        made(c.comm_create, "covey_comm", unique, 0, 1, config),
        made(c.comm_create, "covey_comm", local, 0, 1, config),
        made(c.comm_create, "covey_comm", brokered, 0, 1, config),
        made(c.comm_connect, "covey_comm", address, 0, 1, config),
        made(c.comm_create_from_environment, "covey_comm", config),
        made(c.comm_create_from_callback, "covey_comm", alone, NULL, 0, 1, config),
    ]
    for comm in [*comms, made(c.comm_split, "covey_comm", comms[0], 0, 0, config)]:
        assert (c.comm_rank(comm), c.comm_size(comm), c.comm_local_rank(comm), c.comm_local_size(comm)) == (0, 1, 0, 1)
        assert (c.comm_device(comm), text(c.comm_name(comm))) == (lib.COVEY_DEVICE_AUTO, "named")
        check(c.comm_synchronize(comm))
        assert not c.comm_is_busy(comm)
        check(c.comm_abort(comm))
        assert c.comm_check(comm) == lib.COVEY_ERROR_ABORTED
        assert "abort" in text(c.error_message())
        blamed = ffi.new("int[]", [-1])
        assert (c.error_ranks(blamed, 1), blamed[0]) == (1, 0)
        check(c.comm_close(comm))


def collectives(c, _):
    def work(comm, rank):
        x = ffi.new("int32_t[]", [10 * rank + 1, 10 * rank + 2, 10 * rank + 3])

        def result(function, *arguments):
            out = ffi.new("int32_t[4]")
            check(function(comm, x, out, *arguments, NULL))
            return [value for value in out if value]

        def all_to_all_uneven(comm, x, out, *rest):
            return c.all_to_all_uneven(comm, x, [[1, 2], [0, 1]][rank], out, [[1, 0], [2, 1]][rank], *rest)

        assert result(c.all_reduce, 2, INT32, SUM) == [12, 14]
        assert text(c.comm_last_algorithm(comm))
        assert result(c.reduce, 2, INT32, SUM, 1) == [[], [12, 14]][rank]
        assert result(c.broadcast, 2, INT32, 1) == [11, 12]
        assert result(c.all_gather, 2, INT32) == [1, 2, 11, 12]
        assert result(c.all_gather_uneven, [1, 2], INT32) == [1, 11, 12]
        assert result(c.reduce_scatter, 1, INT32, SUM) == [[12], [14]][rank]
        assert result(c.reduce_scatter_uneven, [1, 2], INT32, SUM) == [[12], [14, 16]][rank]
        assert result(c.all_to_all, 1, INT32) == [[1, 11], [2, 12]][rank]
        assert result(all_to_all_uneven, INT32) == [[1], [2, 3, 11]][rank]
        assert result(c.gather, 1, INT32, 0) == [[1, 11], []][rank]
        assert result(c.gather_uneven, [2, 1], INT32, 0) == [[1, 2, 11], []][rank]
        assert result(c.scatter, 1, INT32, 1) == [[11], [12]][rank]
        assert result(c.scatter_uneven, [2, 1], INT32, 1) == [[11, 12], [13]][rank]
        check(c.barrier(comm, new_options(timeout=10)))

    on_two_ranks(c, work)


def messages_and_requests(c, _):
    def work(comm, rank):
        mine, theirs = ffi.new("int32_t *", rank + 5), ffi.new("int32_t *")
        check(c.group_begin())
        check(c.send(comm, theirs, 1, INT32, 1 - rank, 7, NULL))
        check(c.group_cancel())
        assert c.message_probe(comm, 1 - rank, 8) == lib.COVEY_IN_PROGRESS
        check(c.group_begin())
        check(c.recv(comm, theirs, 1, INT32, 1 - rank, 7, NULL))
        check(c.send(comm, mine, 1, INT32, 1 - rank, 7, NULL))
        request = made(c.group_end, "covey_request")
        notified = threading.Event()
        callback = ffi.callback("void(void *)", lambda _: notified.set())
        callbacks.append(callback)
        check(c.request_notify(request, callback, NULL))
        assert notified.wait(20)
        assert c.request_test(request) == c.request_wait(request) == c.request_order(request, NULL) == lib.COVEY_OK
        c.request_free(request)
        assert theirs[0] == 6 - rank

    callbacks = []  # until the threads that call them have ended
    on_two_ranks(c, work)


def windows(c, _):
    def work(comm, rank):
        memory = made(c.memory_allocate, "void", lib.COVEY_DEVICE_HOST, 64)
        for window in (
            made(c.window_allocate, "covey_window", comm, 64, lib.COVEY_DEVICE_HOST),
            made(c.window_register, "covey_window", comm, memory, 64),
        ):
            assert c.window_is_shared(window) and c.window_bytes(window, 1 - rank) == 64
            assert c.window_device(window) == lib.COVEY_DEVICE_HOST
            ffi.cast("int *", c.window_peer(window, 1 - rank))[3] = rank + 5
            local = ffi.cast("int *", c.window_local(window))
            check(c.barrier(comm, NULL))
            c.window_retain(window)
            check(c.window_free(window))
            assert local[3] == 6 - rank
            c.window_release(window)
        label, ends = ffi.new("char[]", b"rank %d" % rank), []
        stated = {"device": lib.COVEY_DEVICE_HOST, "bytes": 64, "type": INT32, "label": label}
        config = ffi.new("covey_window_config *", {"size": ffi.sizeof("covey_window_config"), **stated})
        window = made(c.window_create, "covey_window", comm, config)
        assert (c.window_type(window, 1), text(c.window_label(window, 1))) == (INT32, "rank 1")
        assert c.window_keeps(window, 1) and c.window_check(window) == lib.COVEY_OK
        buffer = made(c.buffer_register, "covey_buffer", comm, memory, 64)
        assert c.buffer_is_shared(buffer)
        note_end = ffi.callback("void(void *)", ends.append)
        c.buffer_notify(buffer, note_end, NULL)
        check(c.buffer_deregister(buffer))
        assert ends == [NULL]
        buffer = made(c.buffer_offer, "covey_buffer", comm, memory, 32)
        assert c.buffer_settle(buffer, 60) == lib.COVEY_OK and c.buffer_is_shared(buffer)
        check(c.buffer_withdraw(buffer, 0))
        assert c.window_leave(window, 0) == lib.COVEY_ERROR_ARGUMENT, "it is in host memory"
        check(c.memory_free(memory))

    on_two_ranks(c, work)


def kernels(c, folder):
    check(c.library_path_add(bytes(folder)))
    name = c.kernel_name(0)
    assert text(name)
    assert c.kernel_precompile(b"no such kernel", 90, bytes(folder)) == lib.COVEY_ERROR_ARGUMENT
    status = c.kernel_write_ptx(name, 90, bytes(folder / "kernel.ptx"))
    assert status == lib.COVEY_ERROR_UNAVAILABLE or ".entry" in (folder / "kernel.ptx").read_text()


def one_sided(c, _):
    def work(comm, rank):
        window, other = made(c.window_allocate, "covey_window", comm, 12, lib.COVEY_DEVICE_HOST), 1 - rank
        x, seen, value = ffi.new("int32_t *", rank + 5), ffi.new("int32_t[3]"), ffi.new("uint64_t *")
        assert c.window_reaches(window, other)
        check(c.window_put(window, other, 0, x, 4, NULL))
        check(c.window_atomic_add(window, other, 4, x, NULL, 1, INT32, NULL))
        check(c.window_put_signal(window, other, 8, x, 4, 1, 10, lib.COVEY_SIGNAL_SET, NULL))
        check(c.window_signal(window, other, 1, 1, lib.COVEY_SIGNAL_ADD, NULL))
        check(c.window_flush(window, NULL))
        check(c.window_wait(window, 1, 11, NULL))
        check(c.window_read_signal(window, 1, value))
        check(c.window_get(window, rank, 0, seen, 12, NULL))
        assert (value[0], list(seen)) == (11, [other + 5] * 3)
        assert c.window_device_handle(window, ffi.new("void **")) == REFUSED
        assert c.window_device_tables(window, NULL, NULL) == REFUSED
        check(c.window_free(window))

    on_two_ranks(c, work)


def handles_for_gpu_code(c, _):
    assert c.comm_device_handle(NULL, ffi.new("void **")) == REFUSED
    assert c.flow_create(NULL, NULL, ffi.new("covey_flow **")) == REFUSED
    assert c.flow_device_handle(NULL, ffi.new("void **")) == REFUSED
    assert c.flow_protocol_in_use(NULL) == lib.COVEY_FLOW_BULK
    assert c.flow_free(NULL) in (lib.COVEY_OK, REFUSED)


def own_kernels(c, folder):
    name, source = ffi.new("char[]", b"empty"), ffi.new("char[]", b'extern "C" __global__ void empty() {}')
    code, size = ffi.new("covey_code *", {"bytes": source}), ffi.new("size_t *")
    config = ffi.new("covey_kernel_config *", [ffi.sizeof("covey_kernel_config"), name, code, 1])
    kernel = made(c.kernel_create, "covey_kernel", config)
    status = c.kernel_compile(kernel, 90)
    assert status in (lib.COVEY_OK, lib.COVEY_ERROR_UNAVAILABLE)
    assert c.kernel_code(kernel, 90, lib.COVEY_CODE_CUBIN, ffi.new("const void **"), size) == status
    assert bool(size[0]) == (status == lib.COVEY_OK)
    assert c.kernel_load(NULL, 0) == c.kernel_launch(NULL, NULL, NULL, 0) == REFUSED
    c.kernel_free(kernel)
    check(c.device_library_write(90, lib.COVEY_CODE_SOURCE, 0, bytes(folder / "library.cu")))
    assert "covey_device_barrier" in (folder / "library.cu").read_text()


def custom_ops(c, _):
    def work(comm, rank):
        x = ffi.new("int32_t *", rank)
        assert c.all_reduce(comm, x, x, 1, INT32, op[0], NULL) == lib.COVEY_ERROR_ABORTED
        messages.append(text(c.error_message()))

    combine = ffi.callback("covey_host_combine", lambda *_: c.op_fail(b"no answer"))
    types = dict.fromkeys(("input_type", "output_type", "element_type"), lib.COVEY_TYPE_NONE)
    config = ffi.new("covey_op_config *", {"size": ffi.sizeof("covey_op_config"), "host_combine": combine, **types})
    op, messages = ffi.new("covey_op *"), []
    check(c.op_create(config, op))
    on_two_ranks(c, work)
    assert any("no answer" in message for message in messages)
    check(c.op_free(op[0]))
    assert c.op_compile(op[0], INT32, 90) == REFUSED


def hosts(c, _):
    def work(comm, rank):
        assert (c.comm_host_count(comm), c.comm_host_of(comm, rank), c.comm_host_of(comm, 2)) == (2, rank, -1)
        assert text(c.comm_transport(comm)) == "tcp"

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COVEY_PRETEND_HOSTS", "2")
        on_two_ranks(c, work)
    written = ffi.new("char[]", 65536)
    check(c.topology_describe(written, len(written)))
    assert "topology" in text(written)
    check(c.plan_describe(b"all_reduce", 1024, 0, 4, b"2", written, len(written)))
    assert "all_reduce" in text(written)
    assert c.plan_describe(b"all_reduce", 1024, 0, 4, b"2", written, 8) == REFUSED


def shared_handles(c, _):
    lines = []

    @ffi.callback("covey_log_callback")
    def hear(level, line, _):
        lines.append((level, text(line)))
        return 1

    comm = made(c.comm_create_all, "covey_comm", 1, NULL, NULL)
    c.comm_retain(comm)
    check(c.comm_claim(comm))
    assert c.comm_claim(comm) == lib.COVEY_ERROR_STATE
    c.log_redirect(hear, NULL)
    try:
        check(c.comm_abandon(comm, b"it gave up"))
    finally:
        c.log_redirect(NULL, NULL)
    assert (lib.COVEY_LOG_ERROR, "rank 0: rank 0 abandoned the communicator: it gave up") in lines
    assert c.comm_check(comm) == lib.COVEY_ERROR_PEER_LOST
    check(c.comm_close(comm))
    c.comm_unclaim(comm)
    assert (c.comm_size(comm), c.comm_check(comm), c.group_depth()) == (1, lib.COVEY_ERROR_STATE, 0)
    c.comm_release(comm)


def membership(c, _):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}".encode()

    def work(comm, rank):
        check(c.comm_revoke(comm))
        assert c.comm_check(comm) == lib.COVEY_ERROR_REVOKED
        shrunk = made(c.comm_shrink, "covey_comm", comm, [0], 1, 0, NULL)
        if rank == 0:
            grown = made(c.comm_join, "covey_comm", address, 0, NULL)
        else:
            grown = made(c.comm_grow, "covey_comm", shrunk, address, 1, NULL)
        assert (c.comm_old_size(grown), c.comm_old_rank(grown, 0), c.comm_new_rank(grown, 0)) == (1, -1, 1)
        assert [c.comm_job_rank(grown, each) for each in range(3)] == [2, 1, -1]
        stats = ffi.new("covey_memory_stats *", {"size": ffi.sizeof("covey_memory_stats")})
        check(c.comm_suspend(grown))
        check(c.comm_memory_stats(grown, stats))
        assert stats.is_suspended and stats.host > 0
        check(c.comm_resume(grown))
        c.comm_close(shrunk)
        check(c.comm_close(grown))

    on_two_ranks(c, work)


def causes(c, _):
    def work(comm, rank):
        if rank == 0:
            blamed = ffi.new("int[]", [-1])
            assert c.barrier(comm, new_options(timeout=0.05)) == lib.COVEY_ERROR_TIMEOUT
            assert (c.error_job_ranks(blamed, 1), blamed[0], text(c.cause_name(c.error_cause()))) == (1, 1, "absent")
        failed.wait()
        c.comm_check(comm)

    failed = threading.Barrier(2, timeout=20)
    on_two_ranks(c, work)


def settings_and_plugins(c, folder):
    value, source, records = ffi.new("char[]", 1024), ffi.new("covey_setting_source *"), []
    check(c.setting_set(b"max_blocks", b"3"))
    check(c.setting_get(b"max_blocks", value, len(value), source))
    assert (text(value), source[0]) == ("3", lib.COVEY_SETTING_PROGRAM)
    check(c.setting_origin(b"max_blocks", value, len(value)))
    assert text(value) == "program"
    check(c.setting_set(b"max_blocks", NULL))
    pair = [ffi.new("char[]", word) for word in (b"max_blocks", b"5")]
    defaults = ffi.new("const char *[]", [*pair, NULL])
    c.setting_scope(defaults, NULL)
    status = c.setting_get(b"max_blocks", value, len(value), source)
    c.setting_scope(NULL, NULL)
    assert (status, text(value), source[0]) == (lib.COVEY_OK, "5", lib.COVEY_SETTING_DEFAULT)

    @ffi.callback("covey_log_record_callback")
    def hear(record, _):
        records.append((record.level, text(record.subsystem), text(record.line)))
        return 1

    c.log_redirect_records(hear, NULL)
    c.plugin_log(lib.COVEY_LOG_INFO, b"mine", b"a line")
    c.plugin_give_up(bytes(folder / "absent"), b"a line")
    c.log_redirect_records(NULL, NULL)
    heard = [(level, subsystem) for level, subsystem, line in records if "a line" in line]
    assert heard == [(lib.COVEY_LOG_INFO, "plugin"), (lib.COVEY_LOG_WARN, "plugin")]
    c.log_observe(hear, NULL)
    c.log_write(lib.COVEY_LOG_DEBUG, b"two\nlines")
    c.log_observe(NULL, NULL)
    assert (lib.COVEY_LOG_DEBUG, "settings", "two lines") in records
    assert not c.plugin_is_calling()
    assert c.plugin_register(NULL) == c.plugin_unregister(b"nobody") == REFUSED
    assert c.plugin_name(0) == NULL


def observation(c, folder):
    texts, dropped = [], ffi.new("uint64_t *", 9)
    keep = ffi.callback("covey_text_callback", lambda given, _: texts.append(json.loads(text(given))))
    check(c.trace_start(bytes(folder / "trace")))
    check(c.trace_set_tag(b"a tag"))
    with covey.create_all(1, name="watched")[0] as comm:
        comm.barrier()
        check(c.job_describe(os.getpid(), 5, keep, NULL))
        assert text(made(c.profiler_comm_of, "covey_profiler_comm", handle(comm)).name) == "watched"
    assert text(c.trace_tag()) == "a tag"
    check(c.trace_set_tag(NULL))
    check(c.trace_stop(dropped))
    assert dropped[0] == 0 and "a tag" in next((folder / "trace").iterdir()).read_text()
    check(c.machine_describe(b"network", NULL, keep, NULL))
    assert "watched" in str(texts[0]) and "'lo'" in str(texts[1])


def streams_and_graphs(c, _):
    target, host = ffi.new("int32_t *"), lib.COVEY_DEVICE_HOST
    check(c.memory_copy(host, target, ffi.new("int32_t *", 7), 4, NULL))
    assert target[0] == 7
    assert c.stream_create(host, ffi.new("void **")) == c.stream_synchronize(host, NULL) == REFUSED
    assert c.stream_order(host, NULL, NULL) == c.stream_notify(host, NULL, NULL, NULL) == REFUSED
    assert c.graph_begin(host, NULL) == c.graph_end(host, NULL, NULL) == c.graph_launch(NULL, NULL) == REFUSED
    c.graph_free(NULL)
    c.stream_free(0, NULL)


def models(c, _):
    def sized(kind, **fields):
        return ffi.new(f"{kind} *", {"size": ffi.sizeof(kind), **fields})

    def work(comm, rank):
        real = lib.COVEY_FLOAT32
        x, y = ffi.new("float[]", [rank + 1, 5]), ffi.new("float[2]")
        residual, weight = ffi.new("float[]", [1, -6]), ffi.new("float[]", [2, 3])
        check(c.all_reduce_rms_norm(comm, x, residual, weight, y, 1, 2, real, 0, NULL, NULL))
        assert (list(residual), list(y)) == ([4, 4], [2, 3])

        sent, received = ffi.new("int64_t[]", [1, 0]), ffi.new("int64_t[2]")
        check(c.all_to_all_dynamic(comm, x, 2, sent, y, 2, received, 1, real, NULL))
        assert (list(received), list(y)) == (([1, 1], [1, 2]), ([0, 0], [2, 3]))[rank]

        experts, rows, counts = ffi.new("int32_t *", 1 - rank), ffi.new("int32_t[2]"), ffi.new("int32_t *")
        numbers = {"tokens": 1, "max_tokens": 1, "capacity": 1, "top_k": 1, "expert_count": 2, "index_type": INT32}
        routing = sized("covey_routing", experts=experts, rows=rows, **numbers)
        check(c.dispatch(comm, x, y, counts, 2, real, routing, NULL, NULL))
        check(c.combine(comm, y, residual, weight, 2, real, real, routing, NULL, NULL))
        assert (counts[0], list(y), list(residual)) == (1, [2 - rank, 5], [2 * rank + 2, 10])

        entry = sized("covey_list_entry", input=x, output=y, count=1, input_count=1, output_count=2)
        entry.input_type = entry.output_type = real
        check(c.all_gather_list(comm, entry, 1, NULL))
        assert list(y) == [1, 2]
        entry.input_count, entry.output_count = 2, 1
        check(c.reduce_scatter_list(comm, entry, 1, SUM, NULL))
        assert y[0] == (3, 10)[rank]

        ranks, axes, shape = ffi.new("int32_t[]", [0, 1, 0]), ffi.new("covey_mesh_axis *", [2, 0]), [4]
        source, target = (sized("covey_sharding", ranks=ranks + first, axes=axes, axis_count=1) for first in (0, 1))
        start, extent = ffi.new("uint64_t *"), ffi.new("uint64_t *")
        check(c.sharding_locate(target, shape, 1, rank, start, extent))
        check(c.reshard(comm, x, y, shape, 1, real, source, target, NULL))
        assert (start[0], extent[0], list(y)) == (2 - 2 * rank, 2, [2 - rank, 5])

    on_two_ranks(c, work)


EXERCISES = [queries, creation, collectives, messages_and_requests, windows, kernels]
EXERCISES += [one_sided, handles_for_gpu_code, own_kernels, custom_ops, hosts, shared_handles, streams_and_graphs]
EXERCISES += [membership, causes, settings_and_plugins, observation, models]


@pytest.mark.parametrize("exercise", EXERCISES)
def test_the_abi_works(exercise, tmp_path):
    exercise(Recorder(), tmp_path)


def test_every_function_is_exercised(tmp_path):
    recorder = Recorder()
    for exercise in EXERCISES:
        exercise(recorder, tmp_path)
    assert recorder.called == set(FUNCTIONS) == {name for name in dir(lib) if name.startswith("covey_")}


def test_handles_are_shared_with_the_package(pair):
    x = np.array([1, 2], np.int32)
    request = pair[1].all_reduce(x * 10, wait=False)
    check(lib.covey_all_reduce(handle(pair[0]), ffi.from_buffer(x), ffi.from_buffer(x), 2, INT32, SUM, NULL))
    assert x.tolist() == request.wait().tolist() == [11, 22]
    with pytest.raises(ValueError, match="NULL"):
        check(lib.covey_all_reduce(handle(pair[0]), NULL, NULL, 2, INT32, SUM, NULL))
    with covey.create_all(1)[0] as comm:
        assert lib.covey_window_bytes(handle(comm.window(3, "int32")), 0) == 12
    with open("/proc/self/maps") as maps:
        assert len({line.split(maxsplit=5)[5] for line in maps if "libcovey" in line}) == 1


def test_each_status_has_its_exception():
    for name, kind in {
        "ARGUMENT": ValueError,
        "STATE": covey.StateError,
        "MISMATCH": covey.MismatchError,
        "TIMEOUT": covey.TimeoutError,
        "PEER_LOST": covey.PeerLostError,
        "ABORTED": covey.AbortedError,
        "REVOKED": covey.RevokedError,
        "DEADLOCK": covey.DeadlockError,
        "UNAVAILABLE": covey.UnavailableError,
        "MEMORY": covey.OutOfMemoryError,
        "SYSTEM": covey.Error,
        "CUDA": covey.CudaError,
        "COMPILE": covey.CompileError,
    }.items():
        with pytest.raises(kind) as caught:
            check(getattr(lib, f"COVEY_ERROR_{name}"))
        assert type(caught.value) is kind
