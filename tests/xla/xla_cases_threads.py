"""Communicators that pass from one thread to another, on the CPU, in two processes.

Rank 0 changes threads while a program is held up, and rank 1 makes the same calls from one thread.
"""

import concurrent.futures
import contextlib
import functools
import pickle
import sys
import threading

import jax
import numpy as np
import pytest
from harness.ordering import PATIENCE, state_of, wait_until
from jax.experimental import serialize_executable
from xla_reference import data, keep_gloo_on_loopback

import covey
import covey.jax as cj
from covey.jax import _starts, _turns

COUNT = 4096  # too many for XLA to run a program on the thread that starts it


@functools.cache
def private_channel():
    sender, receiver = covey.create_all(2)
    program = jax.jit(lambda x: jax.numpy.where(x == x, cj.recv(x, receiver, 0), 0))
    return sender, functools.partial(concurrent.futures.ThreadPoolExecutor(1).submit, program)


class Gate:
    """An array that is ready only once the gate is open. Programs that take it wait in XLA's queue."""

    def __init__(self, x):
        self.x = np.array(x)
        self.array = private_channel()[1](self.x).result(PATIENCE)

    def open(self):
        private_channel()[0].send(self.x, 1)

    def open_behind(self, call):
        """Opens once a call on another thread has ended, which is wrong, or has begun to wait."""
        try:
            wait_until(lambda: call.done() or waits(call.thread))
        finally:
            self.open()
        return call.result(PATIENCE)


def waits(thread):
    frame = sys._current_frames().get(thread.ident)
    return frame is not None and frame.f_code.co_name == "wait" and frame.f_code.co_filename.endswith("_turns.py")


def on_a_thread(function, *arguments):
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    future.thread = threading.Thread(target=run, daemon=True)
    future.thread.start()
    return future


def summing(comm):
    return jax.jit(lambda x: cj.all_reduce(x, comm))


def hand_over(comm, first, second, place=jax.device_put, seed=0):
    """This thread starts the first, and another makes the second."""
    xs = data(comm.size, 2, COUNT, seed=seed)
    x, y = xs[comm.rank]
    if comm.rank == 0:
        gate = Gate(x)
        results = first(place(gate.array)), gate.open_behind(on_a_thread(lambda: local(second(place(y)))))
    else:
        results = first(place(x)), second(place(y))
    np.testing.assert_array_equal([local(each) for each in results], xs.sum(0))


def local(x):
    return np.asarray(x.addressable_data(0) if isinstance(x, jax.Array) else x)


def check_a_program_follows_another_threads(comm):
    program = summing(comm)
    hand_over(comm, program, program)  # the first of them is dispatched in Python
    with jax.no_tracing(True):
        hand_over(comm, program, jax.no_tracing(True)(program), seed=1)
    hand_over(comm, program, summing(comm), seed=2)
    compiled = program.lower(np.zeros(COUNT, np.float32)).compile()
    for seed in (3, 4):
        hand_over(comm, compiled, compiled, seed=seed)


def check_a_program_with_no_array_of_jax(comm):
    program = summing(comm)
    for seed in (0, 1):
        hand_over(comm, program, lambda y: program(np.array(y)), seed=seed)


def check_eager_and_direct_calls_follow_another_threads_program(comm):
    program = summing(comm)
    hand_over(comm, program, lambda y: cj.all_reduce(y, comm))
    hand_over(comm, program, comm.all_reduce, place=lambda x: x if isinstance(x, jax.Array) else x.copy(), seed=1)


def check_a_program_that_was_loaded(comm):
    compiled = summing(comm).lower(np.zeros(COUNT, np.float32)).compile()
    saved = pickle.loads(pickle.dumps(serialize_executable.serialize(compiled)))
    loaded = serialize_executable.deserialize_and_load(*saved)
    hand_over(comm, loaded, loaded)


def check_a_jax_whose_fast_dispatch_asks_less(comm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_starts, "_working_bell", _starts._working_bell.__wrapped__)
        for deaf in (_starts._Constant, _starts._Layout):
            patch.setattr(deaf, "add", lambda fast, _: fast)
            program = summing(comm)
            for seed in (0, 1):
                hand_over(comm, program, program, seed=seed)


def check_after_a_thread_that_has_ended(comm):
    program = summing(comm)
    for seed, then in enumerate((program, lambda y: (cj.synchronize(), y)[1])):
        xs = data(comm.size, 2, COUNT, seed=seed)
        x, y = xs[comm.rank]
        if comm.rank == 0:
            gate = Gate(x)
            start = on_a_thread(program, gate.array)
            start.thread.join()
            first = start.result()
            assert gate.open_behind(on_a_thread(lambda: (local(then(y)), first.is_ready())))[1]  # noqa: B023
        else:
            first, _ = program(x), then(y)
        np.testing.assert_array_equal(first, xs.sum(0)[0])


def check_a_rank_whose_thread_has_ended_is_not_waited_for(comm):
    """It has run ahead, so its programs wait for calls that the other rank makes only after its own wait."""
    xs = data(2, 2, COUNT, seed=comm.rank)
    slow, fast = covey.create_all(2, timeout=PATIENCE)
    with slow, fast:
        program, ahead, gate = summing(slow), summing(fast), Gate(xs[1, 0])
        start = on_a_thread(lambda: [ahead(gate.array), ahead(xs[1, 1])])
        start.thread.join()
        gate.open()
        first = program(xs[0, 0])
        cj.synchronize()
        np.testing.assert_array_equal([[first, program(xs[0, 1])], start.result()], [xs.sum(0)] * 2)


def check_the_first_threads_other_communicator_is_not_waited_for(comm):
    """Rank 1 makes the call on the other communicator only after the one that follows the change of threads."""
    xs = data(comm.size, 3, COUNT)
    x, y, z = xs[comm.rank]
    with comm.split(0) as other:
        program, elsewhere, go = summing(comm), summing(other), threading.Event()
        program(x), elsewhere(x)
        if comm.rank == 0:
            call = on_a_thread(lambda: go.wait(PATIENCE) and local(program(y)))
            first, gate = program(x), Gate(z)
            third = elsewhere(gate.array)
            go.set()
            try:
                second = call.result(PATIENCE)
            finally:
                gate.open()
        else:
            first, second, third = program(x), program(y), elsewhere(z)
        np.testing.assert_array_equal([first, second, third], xs.sum(0))


def check_two_communicators_of_a_lone_thread(comm):
    with comm.split(0) as other, pytest.MonkeyPatch.context() as patch:
        patch.setattr(_turns, "_other_threads", lambda: 0)  # the harness has a thread of its own
        program, elsewhere, x = summing(comm), summing(other), np.zeros(COUNT, np.float32)
        elsewhere(x)
        hand_over(comm, lambda y: (program(y), elsewhere(x))[0], program)


def check_a_threads_first_call_keeps_its_other_programs_in_order(comm):
    negate, one = jax.jit(jax.lax.neg), np.float32(1)

    def start(alone, gate):
        early, total, late = negate(gate.array), summing(alone)(one), negate(one)
        return late.is_ready(), early, total

    with comm.split(comm.rank) as alone:
        gate = Gate(data(1, COUNT)[0])
        try:
            overtook, early, total = on_a_thread(start, alone, gate).result(PATIENCE)
        finally:
            gate.open()
        assert not overtook and total == 1
        np.testing.assert_array_equal(early, -gate.x)


def check_a_host_callback_makes_a_direct_call(comm):
    """It runs on a thread of XLA's, since its program has to wait for its argument."""

    def program(x):
        return jax.pure_callback(lambda y: comm.all_reduce(np.array(y)), x, cj.all_reduce(x, comm))

    xs = data(comm.size, COUNT)
    gate = Gate(xs[comm.rank])
    call = on_a_thread(jax.jit(program).lower(xs[0]).compile(), gate.array)
    with contextlib.suppress(OSError):  # the thread has just ended
        wait_until(lambda: call.done() or state_of(call.thread.native_id) == "S")  # from 0.12 it waits for the program
    gate.open()
    np.testing.assert_array_equal(call.result(PATIENCE), comm.size * xs.sum(0))


def hand_over_a_mesh(comm):
    """It has one device of each process."""
    if not jax.distributed.is_initialized():
        keep_gloo_on_loopback()
        cj.init_distributed(comm, shutdown_timeout_seconds=20)
    mesh = jax.sharding.Mesh(jax.devices()[::2], "a")
    body = jax.shard_map(lambda x: cj.all_reduce(x, axis_name="a"), mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P())
    program, sharding = jax.jit(body), jax.NamedSharding(mesh, jax.P("a"))

    def place(x):
        return jax.make_array_from_single_device_arrays((2 * COUNT,), sharding, [jax.device_put(x)])

    for seed in (0, 1):
        hand_over(comm, program, program, place, seed)
