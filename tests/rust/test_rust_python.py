"""The feature pyo3, through the extension in probe/."""

import contextlib
import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from crates import BUILD_SECONDS
from extensions import PROBE, Extension, build
from harness.interrupt import ctrl_c_in_a_call_on
from harness.ordering import wait_until

import covey

pytestmark = pytest.mark.timeout(BUILD_SECONDS)


@pytest.fixture(scope="module")
def built(request, tmp_path_factory):
    if folder := os.environ.get("RUST_PROGRAMS"):
        library = Path(folder, "covey_probe.abi3.so").resolve()
        assert library.exists(), f"{library} is missing: make rust-gpu-programs builds it"
        return Extension(library)
    return build(request.getfixturevalue("cargo"), PROBE, tmp_path_factory.mktemp("probe"))


@pytest.fixture(scope="module")
def probe(built):
    return built.load()


@pytest.fixture
def alone():
    with covey.create_all(1, timeout=30)[0] as comm:
        yield comm


@pytest.fixture
def pair():
    comms = covey.create_all(2, timeout=30)
    yield comms
    for comm in comms:
        with contextlib.suppress(covey.Error):
            comm.close()


def on_ranks(size, work):
    return covey.spawn(work, size, threads=True, timeout=30)


# Communicators


def test_a_communicator_comes_back_as_the_same_object(probe, alone):
    held = probe.HeldCommunicator(alone)
    assert held.object() is alone
    alone.close()
    assert held.object() is alone


def test_what_is_no_open_communicator_or_window_is_refused(probe, alone):
    window = alone.window(1, "int64")
    with pytest.raises(TypeError, match=r"expected a covey\.Communicator, not Window"):
        probe.sum(window, [1])
    with pytest.raises(TypeError, match=r"expected a covey\.Window, not Communicator"):
        probe.HeldWindow(alone)
    with pytest.raises(TypeError, match="expected a window of int64, but rank 0's part is uint64"):
        probe.HeldWindow(alone.window(1, "uint64"))
    window.free()
    with pytest.raises(covey.StateError, match="freed"):
        probe.HeldWindow(window)
    alone.close()
    with pytest.raises(covey.StateError, match="closed"):
        probe.sum(alone, [1])


def test_communicators_made_in_rust_are_full_python_objects(probe):
    def work(comm):
        with comm, comm.split(0, -comm.rank) as child, comm.window(2) as window:
            assert (type(comm), comm.name, window.local.tolist()) == (covey.Communicator, "from rust", [0, 0])
            return comm.all_gather_object(child.rank), probe.sum(child, [comm.rank, 1])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, probe.create_all(3))) == [([2, 1, 0], [3, 3])] * 3


def test_both_sides_hold_one_communicator_and_take_turns_from_any_thread(probe):
    def work(comm):
        held = probe.HeldCommunicator(comm)
        with ThreadPoolExecutor(1) as pool:
            for turn in range(10):
                mine = [comm.rank + turn, 10 * comm.rank]
                assert held.sum(mine) == pool.submit(held.sum, mine).result() == [3 + 3 * turn, 30]
                assert pool.submit(comm.all_reduce, mine[0]).result() == comm.all_reduce(mine[0]) == 3 + 3 * turn

    on_ranks(3, work)


@pytest.mark.parametrize("inside", ["python", "rust"])
def test_a_collision_is_refused_on_either_side_and_the_call_goes_on(probe, pair, inside):
    window = probe.HeldWindow(on_both(pair, lambda comm: comm.window(1, "int64"))[0])
    calls = {"python": lambda: pair[0].all_reduce(np.int64([1])).tolist(), "rust": lambda: probe.sum(pair[0], [1])}

    def enter():
        while True:  # looking at a claim takes it for a moment
            with contextlib.suppress(covey.StateError):
                return calls[inside]()

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(enter)
        wait_until(lambda: pair[0]._in_use)
        for call in (*calls.values(), pair[0].close, lambda: probe.close(pair[0]), lambda: window.put([1], 1)):
            with pytest.raises(covey.StateError, match="in use by another call"):
                call()
        assert probe.sum(pair[1], [2]) == result.result() == [3]


def on_both(pair, work):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, pair))


def test_after_pythons_close_rust_gets_errors_and_still_knows_its_rank(probe, pair):
    held = probe.HeldCommunicator(pair[1])
    pair[1].close()
    with pytest.raises(covey.StateError, match="closed"):
        held.sum([1])
    assert held.describe() == (1, 2, "")


def test_rust_neither_closes_nor_fails_a_communicator_of_pythons(probe, alone):
    probe.close(alone)
    with pytest.raises(BaseException, match="on purpose"):
        probe.panic_with(alone)
    assert alone.all_reduce(5) == 5


@pytest.mark.parametrize("maker", ["python", "rust"])
def test_a_communicator_closes_once_both_sides_have_let_go(probe, maker):
    first, second = covey.create_all(2, timeout=30) if maker == "python" else probe.create_all(2)
    held, watched = probe.HeldCommunicator(second), weakref.ref(second)
    del second
    gc.collect()
    request = first.all_reduce(np.int64([1]), wait=False)
    assert held.sum([2]) == request.wait().tolist() == [3]
    del held
    assert watched() is None
    with first, pytest.raises(covey.PeerLostError):
        first.barrier()


def test_rust_goes_on_using_what_it_has_handed_over(probe):
    held = probe.HeldCommunicator.alone()
    window = held.window(2)
    comm = held.object()
    assert comm is held.object() and held.sum([4]) == [4]
    del held
    window.put(np.int64([7]), 0, 1)
    assert comm.all_reduce(window.local).tolist() == [0, 7]
    comm.close()


def test_calls_inside_the_other_sides_group_are_refused(probe, pair, alone):
    x, y = np.int64([1]), np.int64([2])
    with covey.group():
        pair[0].all_reduce(x)
        for comm in (pair[0], alone):
            with pytest.raises(covey.StateError, match="group"):
                probe.sum(comm, [1])
        with ThreadPoolExecutor(1) as pool, pytest.raises(covey.StateError, match="in use"):
            pool.submit(probe.sum, pair[0], [1]).result()
        with pytest.raises(covey.StateError, match="group"):
            probe.call_in_a_group(list)
        pair[1].all_reduce(y)
    assert x == y == 3
    with pytest.raises(covey.StateError, match="outside Python has a group open"):
        probe.call_in_a_group(alone.barrier)
    assert probe.sum(alone, [alone.all_reduce(6)]) == [6]


# Errors


def test_failures_are_the_packages_exceptions_with_their_ranks(probe, pair):
    with pytest.raises(ValueError, match="the root is 2"):
        probe.broadcast_from(pair[0], 2)
    with pytest.raises(covey.TimeoutError) as caught:
        probe.barrier(pair[0], 0.05)
    assert isinstance(caught.value, TimeoutError) and pickle.loads(pickle.dumps(caught.value)).ranks == [1]

    def disagree(comm):
        with pytest.raises(covey.MismatchError, match="int64") as caught:
            probe.sum(comm, [1] * (1 + (comm.rank == 2)))
        return caught.value.ranks

    assert on_ranks(3, disagree) == [[2]] * 3


def test_an_error_is_converted_on_a_thread_that_cannot_get_the_gil(probe, pair):
    pair[1].abort()
    with pytest.raises(covey.AbortedError) as caught:
        probe.barrier_on_a_rust_thread(pair[0])
    assert caught.value.ranks == caught.value.job_ranks == [1]


def test_an_exception_has_the_job_ranks_and_the_cause(probe):
    def work(comm):
        turned = comm.split(0, -comm.rank)
        comm.barrier()
        with contextlib.closing(turned):
            if comm.rank == 0:
                return None
            with pytest.raises(covey.PeerLostError) as caught:
                probe.barrier(turned, 30)
        error = pickle.loads(pickle.dumps(caught.value))
        return error.ranks, error.job_ranks, error.cause

    assert on_ranks(2, work) == [None, ([1], [0], "left")]


def test_what_rust_shrinks_from_pythons_communicator_outlives_that(probe):
    def work(comm):
        old = comm.split(0)
        held = probe.HeldCommunicator(old)
        comm.barrier()
        if comm.rank == 0:
            return old.close()
        with probe.shrink(old) as shrunk:
            with pytest.raises(covey.Error, match=r"revoked|rank 0"):
                held.sum([1])
            old.close()
            del old, held
            gc.collect()
            return shrunk.rank, shrunk.all_reduce(comm.rank), probe.sum(shrunk, [10 * comm.rank])

    assert on_ranks(3, work) == [None, (0, 3, [30]), (1, 3, [30])]


def test_a_revoked_communicator_raises_revoked_error(probe, pair):
    pair[1].revoke()
    with pytest.raises(covey.RevokedError) as caught:
        probe.barrier(pair[0], 30)
    assert caught.value.cause is None


def test_the_callers_own_errors_pass_through(probe):
    with pytest.raises(covey.Error, match=r"^100% \{\} é$"):
        probe.own_error("100% {} é")
    mine = KeyError("mine")

    def fail():
        raise mine

    with pytest.raises(KeyError) as caught:
        probe.call_in_a_group(fail)
    assert caught.value is mine


@pytest.mark.parametrize("maker", ["python", "rust"])
@pytest.mark.parametrize("how", ["with_the_gil", "as_a_request", "ignoring_errors"])
def test_ctrl_c_ends_a_wait_in_rust_and_leaves_nothing_for_the_next_call(built, maker, how):
    output, _ = built.run(f"""
        import covey, covey_probe as probe, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        comms, (other,) = {"covey" if maker == "python" else "probe"}.create_all(2), covey.create_all(1)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            probe.barrier_{how}(comms[0])
            for _ in range(2):
                pass
        except KeyboardInterrupt:
            print(other.all_reduce(1), probe.sum(other, [2]))
        try:
            comms[1].barrier()
        except covey.AbortedError as error:
            print(error.ranks)
        """)
    assert output == "1 [2]\n[0]\n"


def test_a_real_sigint_raises_keyboard_interrupt(probe):
    first, second = covey.create_all(2, name="waiting in rust")
    with first, ctrl_c_in_a_call_on(first), pytest.raises(KeyboardInterrupt):
        probe.barrier(first, 30)
    with pytest.raises(covey.AbortedError, match="rank 0 was interrupted"):
        second.close()


# Windows and registered memory


@pytest.mark.parametrize("maker", ["python", "registered", "rust"])
def test_one_rank_alone_hands_a_window_over(probe, maker):
    def work(comm):
        shape = (comm.rank + 1, 2)
        if maker == "rust":
            held = probe.window(comm, 2 * shape[0])
            if comm.rank == 0:
                held.put([5, 6, 7], 1)
                return held.free()
            window = held.object()
            assert window is held.object() and (window.shape_of(0), window.dtype) == ((2,), np.int64)
        else:
            window = comm.window(shape, "int64") if maker == "python" else comm.register_window(np.zeros(shape, int))
            if comm.rank == 0:
                held = probe.HeldWindow(window)
                assert held.object() is window
                held.put([5, 6, 7], 1)
                return window.free()
        with window:
            window.wait(0, 1)
        return window.local.ravel().tolist()

    assert on_ranks(2, work) == [None, [5, 6, 7, 0]]


@pytest.mark.parametrize("ending", ["free", "close"])
def test_rust_can_read_but_not_use_a_window_that_python_has_ended(probe, ending):
    def work(comm):
        window = comm.register_window(np.arange(100_000) + comm.rank)
        held = probe.HeldWindow(window)
        comm.barrier()
        window.free() if ending == "free" else comm.close()
        return held

    helds = on_ranks(2, work)
    del helds[1]
    gc.collect()
    with pytest.raises(covey.StateError):
        helds[0].put([1], 0)
    assert [helds[0].read(rank)[-1] for rank in range(2)] == [99_999, 100_000]


def test_only_python_frees_a_window_that_it_owns(probe, alone):
    with alone.window(2, "int64") as window:
        with pytest.raises(covey.StateError, match="this window is Python's"):
            probe.HeldWindow(window).free()
        window.flush()


def test_a_window_whose_communicator_rust_has_dropped_is_refused(probe):
    with pytest.raises(covey.StateError, match="has been dropped"):
        probe.window_of_a_dropped_communicator()


def test_memory_that_rust_registered_lasts_until_python_closes(probe, alone):
    probe.register(alone, [1] * 1000)
    gc.collect()
    assert probe.live_buffers() == 1
    alone.close()
    wait_until(lambda: probe.live_buffers() == 0)


def test_pythons_arrays_keep_the_memory_of_a_window_that_rust_registered(probe):
    def work(comm):
        with probe.register_window(comm, [comm.rank, 8]) as window:
            return window.peer(1 - comm.rank)

    arrays = on_ranks(2, work)
    del arrays[1]
    gc.collect()
    assert arrays[0].tolist() == [1, 8] and probe.live_buffers() > 0
    del arrays
    wait_until(lambda: gc.collect() >= 0 and probe.live_buffers() == 0)


def test_pythons_arrays_are_freed_however_many_a_rust_thread_drops_at_once(probe, alone):
    windows = [alone.register_window(np.int64([index])) for index in range(100)]
    arrays, parts = [weakref.ref(window.local) for window in windows], probe.HeldParts(windows)
    while windows:
        windows.pop().free()
    assert all(array() is not None for array in arrays)
    parts.drop_on_a_rust_thread()
    wait_until(lambda: all(array() is None for array in arrays))


def test_nothing_that_a_communicator_holds_keeps_it_open(probe):
    (comm,) = covey.create_all(1)
    probe.register_window(comm, [1])
    probe.HeldWindow(comm.window(1, "int64")).register_own_part(comm)
    watched = weakref.ref(comm)
    del comm
    wait_until(lambda: gc.collect() >= 0 and probe.live_buffers() == 0 and watched() is None)


GPU_PROGRAM = """
    import covey, covey_probe as probe, gc, numpy as np, time

    def refused(call, kind=covey.StateError):
        try:
            call()
        except kind:
            return True

    def work(comm):
        window, stream = probe.gpu_window(comm, 3)
        assert window.device == 0 and window.local.__cuda_array_interface__["stream"] == stream
        assert probe.stream_of(window) == stream
        with comm.window(3, device=0) as own:
            assert probe.stream_of(own) == 0
        with comm.window(3) as on_host:
            assert refused(lambda: probe.Replay(comm, on_host), ValueError)

        window.local.copy_from(np.float32([1, 2, comm.rank]))
        assert window.local.to_numpy()[2] == comm.rank  # which also waits, since the replays have another stream
        replay = probe.Replay(comm, window)
        for turn in (1, 2):
            replay.launch()
            assert replay.read() == [2**turn, 2 ** (turn + 1), turn] == window.local.to_numpy().tolist()
        time.sleep(0.2 * comm.rank)  # so that rank 0 ends it while its replay waits
        replay.launch()
        window.free() if ENDING == "free" else comm.close()
        assert refused(replay.launch)
        del window
        gc.collect()
        return replay.read()

    print(covey.spawn(work, 2, device=0, timeout=60))
"""


@pytest.mark.parametrize("ending", ["free", "close"])
def test_a_graph_of_rusts_stops_once_python_has_ended_what_it_uses(built, gpu_environment, ending):
    output, _ = built.run(GPU_PROGRAM.replace("ENDING", repr(ending)), gpu_environment)
    assert output == f"{[[8.0, 16.0, 4.0]] * 2}\n"


# Finding the core


@pytest.mark.parametrize("use", ["create_all", "unique_id", "buffer", "group", "thread"])
def test_a_first_use_imports_the_package(built, use):
    built.run(f"""
        import sys, covey_probe as probe
        assert "covey" not in sys.modules
        probe.first_use("{use}")
        assert probe.sum(sys.modules["covey"].create_all(1)[0], [3]) == [3]
        """)


def test_a_package_that_does_not_fit_is_an_import_error_until_one_does(built):
    built.run("""
        import ctypes, sys, covey, covey_probe as probe

        Lookup = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
        class Api(ctypes.Structure):
            _fields_ = [("size", ctypes.c_size_t), ("version", ctypes.c_uint32), ("core", ctypes.c_int32),
                        ("lookup", Lookup), ("rest", ctypes.c_void_p * 20)]

        NAME, kept = b"covey._C_API", []
        def package(size=ctypes.sizeof(Api), version=1, core=990000):
            kept.append(Api(size, version, core, Lookup(lambda name: None)))
            new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
            module = type(sys)("covey")
            module._C_API = new(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(kept[-1]), NAME, None)
            return module

        for sys.modules["covey"], reason in [
            (None, "cannot be imported"),
            (type(sys)("covey"), "is older"),
            (package(size=24), "is older"),
            (package(core=1), "is older"),
            (package(version=2), "version 2 of the capsule"),
            (package(), "its core has no covey_"),
        ]:
            uses = [lambda use=use: probe.first_use(use) for use in ("create_all", "buffer", "group", "thread")]
            for call in (probe.import_package, lambda: probe.sum(None, []), *uses):
                try:
                    call()
                except ImportError as error:
                    assert reason in str(error) and "install that release" in str(error), error
                else:
                    raise AssertionError(reason)
        sys.modules["covey"] = covey
        assert probe.create_all(1)[0].all_reduce(2) == 2
        """)


def test_a_linked_core_gives_way_to_pythons_unless_it_has_been_used(cargo, libraries, tmp_path):
    settings = {"LIBCOVEY_LINK": "static", "PKG_CONFIG_PATH": str(libraries / "pkgconfig")}
    linked = build(cargo, PROBE, tmp_path, "--features", "covey/link", **settings)
    linked.run("""
        import covey, covey_probe as probe
        assert probe.sum(covey.create_all(1)[0], [3]) == [3]
        assert probe.create_all(1)[0].all_reduce(4) == 4
        """)
    output, _ = linked.run("""
        import covey, covey_probe as probe
        probe.first_use("create_all")
        for call in (lambda: probe.sum(covey.create_all(1)[0], [3]), lambda: probe.create_all(1)):
            try:
                call()
            except ImportError as error:
                print(error)
        """)
    assert output.count("default-features = false") == 2


# Logs, exit and fork

TIME_OUT = """
        def time_out(name):
            comms = covey.create_all(2, name=name)
            try:
                probe.barrier(comms[0], 0.01)
            except covey.TimeoutError:
                return comms
"""


def test_logs_stay_on_stderr_until_there_is_a_subscriber_and_return_there_at_exit(built):
    output, log = built.run(f"""
        import atexit
        atexit.register(lambda: time_out("gamma"))  # it runs after the package's own
        import covey, covey_probe as probe
        {TIME_OUT}
        time_out("alpha")
        probe.subscribe(print)
        time_out("beta")
        """)
    assert [name for name in ("alpha", "beta", "gamma") if name in output] == ["beta"]
    assert [name for name in ("alpha", "beta", "gamma") if name in log] == ["alpha", "gamma"]


def test_an_extension_with_no_subscriber_leaves_the_log_to_one_that_has(built, tmp_path):
    (tmp_path / built.library.name).write_bytes(built.library.read_bytes())
    output, log = built.run(f"""
        import covey, covey_probe as probe, importlib.util as util
        {TIME_OUT}
        probe.subscribe(print)
        probe.import_package()
        probe = util.module_from_spec(util.spec_from_file_location("covey_probe", "{tmp_path / built.library.name}"))
        probe.__spec__.loader.exec_module(probe)
        time_out("shared")
        """)
    assert "shared" in output and log == ""


@pytest.mark.parametrize(
    ("in_subscriber", "meanwhile"), [("gc.collect()", "pass"), ("time.sleep(0.01)", "probe.HeldCommunicator.alone()")]
)
def test_python_in_a_subscriber_does_not_hold_up_the_cores_thread(built, in_subscriber, meanwhile):
    built.run(f"""
        import covey, covey_probe as probe, gc, threading, time
        gc.disable()
        garbage = covey.create_all(1)
        garbage.append(garbage)
        del garbage
        comms, entered, left = covey.create_all(2), threading.Event(), threading.Event()

        def hear(line):
            if line.startswith("rank 1"):  # which is idle, so a thread of the core's logs it
                entered.set()
                {in_subscriber}
                left.set()

        probe.subscribe(hear)
        probe.import_package()
        comms[0].abort()
        assert entered.wait(30)
        {meanwhile}
        assert left.wait(30)
        """)


def test_a_line_that_is_still_with_the_subscriber_at_exit_is_not_lost(built):
    output, log = built.run("""
        import covey, covey_probe as probe, threading, time
        comms, entered = covey.create_all(2), threading.Event()
        def hear(line):
            if line.startswith("rank 1"):  # which is idle, so a thread of the core's logs it
                entered.set()
                time.sleep(0.3)
                print("heard")
        probe.subscribe(hear)
        probe.import_package()
        comms[0].abort()
        assert entered.wait(30)
        """)
    assert output == "heard\n" and "panic" not in log


def test_a_script_ends_cleanly_while_rust_holds_and_uses_everything(built):
    output, log = built.run("""
        import covey, covey_probe as probe, numpy as np, time
        (comm,), waiting = covey.create_all(1), covey.create_all(2)
        held = [probe.HeldCommunicator(comm), probe.HeldCommunicator.alone(), probe.create_all(2)]
        held += [probe.window(comm, 4), probe.HeldWindow(comm.register_window(np.int64([1])))]
        held += [probe.register_window(comm, [1])]
        comm.cycle = held
        probe.subscribe(lambda line: None)
        probe.barriers_for_ever(waiting[0])
        time.sleep(0.1)
        print("ending")
        """)
    assert output == "ending\n" and "panic" not in log and "Traceback" not in log


@pytest.mark.parametrize("ending", ["pass", "del comms[1]", "with suppress(KeyError), comms[1]: {}[0]"])
def test_a_request_that_rust_dropped_holds_up_no_close_that_was_not_asked_for(built, ending):
    _, log = built.run(f"""
        from contextlib import suppress
        import covey, covey_probe as probe
        comms = covey.create_all(2)
        probe.drop_a_receive(comms[1], 0)
        {ending}
        """)
    assert "left with an extension's calls unfinished" in log


def test_a_forked_child_harms_nothing(built):
    output, _ = built.run("""
        import covey, covey_probe as probe, os, sys
        (comm,) = covey.create_all(1)
        helds = [probe.HeldCommunicator(comm), probe.HeldCommunicator.alone()]
        window = probe.register_window(comm, [1, 2])
        if os.fork() == 0:
            for held in helds:
                try:
                    held.sum([1])
                except covey.StateError as error:
                    print("fork" in str(error))
            del helds, held, window, comm
            print(probe.create_all(1)[0].all_reduce(3))
            sys.exit()
        assert os.wait()[1] == 0
        print([held.sum([4]) for held in helds], window.local.tolist())
        """)
    assert output == "True\nTrue\n3\n[[4], [4]] [1, 2]\n"
