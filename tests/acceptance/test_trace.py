"""What a trace holds of each kind of call."""

import contextlib
import itertools
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from harness.cases import LARGE, SMALL, TIGHT, VERBS, WHOLE, Case, Trial, trial
from harness.placements import placed
from harness.traces import traces_in
from test_kernel_launch import CALL

import covey
from covey import plugins

by_every_route = placed(host="processes threads tcp-even", simulator="own", gpu="mps turns threads tcp-even")
by_slow_routes = placed(host="tcp-shuffled", simulator="turns threads tcp-even tcp-threads")
on_gpus = placed(simulator="own", gpu="mps turns threads")
SLACK = 200_000  # nanoseconds by which a GPU's time may be off, beyond what its line admits


@contextlib.contextmanager
def recording(me, folder):
    """One rank of each process starts and stops its trace."""
    owner = me.shared.setdefault(f"tracer of {folder}", me.rank) == me.rank
    me.finish()
    me.meet()
    if owner:
        covey.trace_start(folder)
    me.meet()
    try:
        yield
        me.finish()
        me.meet()
    finally:
        dropped = covey.trace_stop() if owner else 0
    assert dropped == 0
    me.meet()


def calls_by_rank(folder, size):
    traces = traces_in(folder)
    for trace in traces:
        assert trace.open == []
        assert (trace.lines[-1]["kind"], trace.lines[-1]["dropped_gpu"]) == ("end", 0)
    return [[call for trace in traces for call in trace.calls_of(rank)] for rank in range(size)]


def assert_ran_between(run, earliest, latest):
    slack = SLACK + run.get("error", 0)
    assert earliest - slack <= run["begin"] <= run["end"] <= latest + slack
    assert "failed" not in run


def assert_ended_after_start(call, awaited):
    (run,), (other,) = call["runs"], awaited["runs"]
    assert run["end"] >= other["begin"] - SLACK - run.get("error", 0) - other.get("error", 0)


def check_collectives(run, placement, folder):
    size = 4 if placement.hosts else 3
    counts = tuple(tuple(5 * sender + receiver for receiver in range(size)) for sender in range(size))
    cases = [Case(verb, size, (SMALL, LARGE)[seed % 2], root=1, seed=seed) for seed, verb in enumerate(VERBS)]
    cases += [Case("all_gather", size, counts=counts[1], type="int16"), Case("all_to_all", size, counts=counts)]

    def work(me):
        trial(me).run()  # it is not traced, but it has a number
        trials = [Trial(me, case) for case in cases]
        said = []
        with recording(me, folder):
            for index, each in enumerate(trials):
                with covey.tag(f"step {index} of {me.rank}"):
                    request = each.call(**({"wait": False} if index % 3 == 2 else {}))
                if index % 3 == 2:
                    request.wait()
                each.check()
                said.append((me.comm.last_algorithm, time.monotonic_ns()))
        return said

    said = run(size, work, TIGHT)
    comms = [comm for trace in traces_in(folder) for comm in trace.comms.values()]
    assert sorted(comm["rank"] for comm in comms) == list(range(size))
    assert len({(comm["id"], comm["job"], tuple(comm["hosts"])) for comm in comms}) == 1
    assert (comms[0]["job_ranks"], comms[0]["transport"]) == (list(range(size)), "tcp" if placement.hosts else "")
    for rank, calls in enumerate(calls_by_rank(folder, size)):
        assert [(call["name"], call["sequence"]) for call in calls] == [(c.verb, n) for n, c in enumerate(cases, 2)]
        for index, (call, case, (algorithm, checked_at)) in enumerate(zip(calls, cases, said[rank], strict=True)):
            assert (call["tag"], call["type"], call["algorithm"]) == (f"step {index} of {rank}", case.type, algorithm)
            assert call.get("op") == ("sum" if "reduce" in case.verb else None)
            assert call.get("peer") == (1 if case.verb in ("reduce", "broadcast", "gather", "scatter") else None)
            assert call.get("request", False) == ("return" in call) == (index % 3 == 2)
            if case.counts is None:
                assert call["bytes"] == 4 * case.count * (1 if case.verb in WHOLE else size)
            if placement.hosts or not placement.is_gpu:
                assert call["protocol"] == ("tcp" if placement.hosts else "shared_memory")
            else:
                assert call["protocol"] == ("line16" if algorithm == "one-hop" else "bulk")
            assert len(call["runs"]) == ("device" in call) == ("timed" in call) == placement.is_gpu
            for each in call["runs"]:
                assert_ran_between(each, call["begin"], checked_at)
        assert calls[-2]["send_bytes"] == [2 * count for count in counts[1]]
        assert calls[-1]["send_bytes"] == [4 * count for count in counts[rank]]
        assert calls[-1]["recv_bytes"] == [4 * row[rank] for row in counts]


@placed(host="processes tcp-even", simulator="own", gpu="mps")
def test_a_call_for_a_model_is_one_call_whatever_its_steps(run, placement, tmp_path):
    size = 4 if placement.hosts else 2
    folder = tmp_path / "traces"

    def work(me):
        x = me.put(np.arange(4096, dtype=np.float32) * (me.rank + 1))
        me.comm.all_reduce(x, wire="int8", **me.on)  # it loads the kernel
        with recording(me, folder):
            me.comm.all_reduce(x, wire="int8", wait=False, **me.on).wait()
            me.comm.all_reduce(x, wire="int8", **me.on)
            algorithm = me.comm.last_algorithm
            me.comm.all_reduce(x, **me.on)
        return algorithm

    algorithms = run(size, work)
    for calls, algorithm in zip(calls_by_rank(folder, size), algorithms, strict=True):
        names = ["all_reduce_narrow", "all_reduce_narrow", "all_reduce"]
        assert [(call["name"], call["sequence"]) for call in calls] == list(zip(names, (2, 3, 4), strict=True))
        for call in calls[:2]:
            assert (call["count"], call["type"], call["algorithm"]) == (4096, "float32", algorithm)
            assert len(call["runs"]) == ("timed" in call) == placement.is_gpu
    command = [sys.executable, "-m", "covey", "trace", "-o", str(tmp_path / "report"), "--from", str(folder)]
    subprocess.run(command, check=True, timeout=60)
    (page,) = (tmp_path / "report").glob("*.html")
    assert "all_reduce_narrow" in page.read_text()


@by_every_route
def test_every_collective_is_recorded_once_with_its_facts(run, placement, tmp_path):
    check_collectives(run, placement, tmp_path)


def check_messages(run, placement, folder):
    def work(me):
        following, previous = (me.rank + 1) % me.size, (me.rank - 1) % me.size
        sums = [trial(me, seed=seed).run() for seed in range(2)]
        sent, received = me.put(np.full(LARGE, me.rank, np.int32)), me.empty(LARGE, np.int32)
        with recording(me, folder):
            for count in (3, LARGE):
                with me.comm.group():
                    with covey.tag("out"):
                        me.comm.send(sent[:count], following, -7, **me.on)
                    me.comm.recv(received[:count], previous, -7, **me.on)
                assert (me.get(received)[:count] == previous).all()
            with me.comm.group():
                for each in sums:
                    each.call()
        return time.monotonic_ns()

    ends = run(3, work)
    groups = {(trace.header["pid"], line["id"]): line for trace in traces_in(folder) for line in trace.of("group")}
    assert len(groups) == 9
    for rank, calls in enumerate(calls_by_rank(folder, 3)):
        facts = [(c["name"], c.get("peer"), c["bytes"], c.get("tag"), c.get("message_tag")) for c in calls]
        pairs = [(("send", (rank + 1) % 3, n, "out", -7), ("recv", (rank - 1) % 3, n, None, -7)) for n in (12, 36004)]
        assert facts == [*pairs[0], *pairs[1], *[("all_reduce", None, 4 * SMALL, None, None)] * 2]
        assert [call.get("sequence") for call in calls] == [None] * 4 + [3, 4]
        assert [a["group"] == b["group"] for a, b in itertools.pairwise(calls)] == [True, False] * 2 + [True]
        for call in calls:
            (group,) = [
                line for line in groups.values() if (line["thread"], line["id"]) == (call["thread"], call["group"])
            ]
            assert group["begin"] <= call["begin"] <= group["end"]
            assert call["algorithm"] and call["protocol"]
            assert len(call["runs"]) == ("timed" in call) == placement.is_gpu
            for each in call["runs"]:
                assert_ran_between(each, call["begin"], ends[rank])


@by_every_route
def test_messages_and_groups_are_recorded(run, placement, tmp_path):
    check_messages(run, placement, tmp_path)


@pytest.mark.slow
@by_slow_routes
@pytest.mark.parametrize("check", [check_collectives, check_messages])
def test_calls_are_recorded_however_ranks_wait(run, placement, tmp_path, check):
    check(run, placement, tmp_path)


@placed(simulator="own tcp-apart", gpu="mps turns tcp-apart")
def test_messages_with_requests_have_the_times_at_which_the_gpu_reached_them(run, placement, tmp_path):
    def work(me):
        peer = 1 - me.rank
        sent, received = me.put(np.full(LARGE, me.rank, np.int32)), me.empty(LARGE, np.int32)
        with recording(me, tmp_path):
            held_at = time.monotonic_ns()
            me.delay(0.1)
            for count in (3, LARGE):
                requests = [me.comm.send(sent[:count], peer, wait=False, **me.on)]
                requests.append(me.comm.recv(received[:count], peer, wait=False, **me.on))
                for request in requests:
                    request.synchronize()
            with me.comm.group():
                me.comm.send(sent[:3], peer, **me.on), me.comm.recv(received[:3], peer, **me.on)
                me.comm.send(sent[3:], peer, **me.on), me.comm.recv(received[3:], peer, **me.on)
        assert (me.get(received) == peer).all()
        return held_at + 100_000_000, time.monotonic_ns()

    times = run(2, work)
    for rank, calls in enumerate(calls_by_rank(tmp_path, 2)):
        protocols = ["tcp"] * 4 if placement.hosts else ["line16", "line16", "bulk", "bulk"]
        assert [call["protocol"] for call in calls] == protocols * 2
        for call in calls:
            (each,) = call["runs"]
            assert_ran_between(each, *times[rank])
            assert each["begin"] < each["end"]


@pytest.mark.slow
@placed(simulator="own tcp-apart", gpu="turns")
def test_a_message_with_a_request_that_times_out_has_failed_on_the_gpu(run, tmp_path):
    def work(me):
        each = trial(me).run()
        me.meet()
        if me.rank == 0:
            with pytest.raises(covey.TimeoutError):
                me.comm.recv(me.empty(5, np.int32), 1, wait=False, timeout=0.2, **me.on).synchronize()
        me.meet()
        with pytest.raises(covey.Error):
            each.run()

    run(2, work, {"COVEY_TRACE": str(tmp_path)}, fresh=True)
    (call,) = [call for call in calls_by_rank(tmp_path, 2)[0] if call["name"] == "recv"]
    assert (call["status"], [each["failed"] for each in call["runs"]]) == ("COVEY_ERROR_TIMEOUT", [True])


@placed(host="processes")
def test_no_tag_outlasts_blocks_that_end_out_of_order(run, tmp_path):
    def work(me):
        def task(name):
            with covey.tag(name):
                yield

        tasks = [task(name) for name in "abc"]
        with recording(me, tmp_path), covey.tag("outer"):
            for each in tasks:
                next(each)
            for index in (0, 2, 1):
                tasks[index].close()
                me.comm.barrier()

    run(2, work)
    assert [[call["tag"] for call in calls] for calls in calls_by_rank(tmp_path, 2)] == [["c", "b", "outer"]] * 2


@placed(host="processes tcp-apart")
def test_a_request_ends_when_its_work_does_and_not_when_it_is_waited_for(run, tmp_path):
    class Listener(plugins.Profiler):
        events = plugins.Events.CALL_END

        def start(self):
            self.has_heard = threading.Event()

        def on_event(self, event):
            self.has_heard.set()

    def work(me):
        each, listener = trial(me), plugins.register(Listener())
        me.cleanup.callback(plugins.unregister, listener)
        with recording(me, tmp_path):
            if me.rank == 0:
                request = each.call(wait=False)
            me.meet()
            if me.rank == 1:
                each.call()
            assert listener.has_heard.wait(20)  # the request is done a moment before the clock is read
            waited_at = time.monotonic_ns()
            assert me.rank == 1 or request.done()
        return waited_at

    waited_at, _ = run(2, work)
    (early,), (late,) = calls_by_rank(tmp_path, 2)
    assert early["return"] < late["begin"] < early["end"] < waited_at


@placed(host="processes tcp-apart", simulator="own", gpu="mps threads")
def test_one_sided_calls_are_recorded(run, placement, tmp_path):
    def work(me):
        count = 100_000  # several blocks' worth
        window = me.comm.window(count, "int32", me.device)
        x, peer = me.put(np.full(count, me.rank + 1, np.int32)), 1 - me.rank
        with recording(me, tmp_path):
            window.put(x, peer, 0, signal=3, **me.on)
            window.wait(3, 1, **me.on)
            window.get(x[:5], peer, 0, **me.on)
            window.flush(**me.on)
        assert (me.get(me.adopt(window.local)) == peer + 1).all()
        return time.monotonic_ns()

    ends = run(2, work)
    for rank, calls in enumerate(calls_by_rank(tmp_path, 2)):
        assert [(call["name"], call.get("peer"), call["bytes"]) for call in calls] == [
            ("window_put_signal", 1 - rank, 400_000),
            ("window_wait", None, 0),
            ("window_get", 1 - rank, 20),
            ("window_flush", None, 0),
        ]
        assert calls[0]["algorithm"] == ("relayed" if placement.hosts else "direct")
        for call in calls:
            assert len(call["runs"]) == placement.is_gpu
            for each in call["runs"]:
                assert_ran_between(each, call["begin"], ends[rank])


@on_gpus
def test_gpu_times_are_those_of_the_gpu_and_not_of_the_launch(run, placement, tmp_path):
    def work(me):
        each = trial(me).run()
        with recording(me, tmp_path):
            held_at = time.monotonic_ns()
            me.delay(0.2 * me.rank)
            each.call()
        return held_at

    _, held_at = run(2, work)
    (early,), (late,) = calls_by_rank(tmp_path, 2)
    assert early["runs"][0]["sequence"] == late["runs"][0]["sequence"] == 2
    assert_ran_between(late["runs"][0], held_at + 200_000_000, time.monotonic_ns())
    assert_ended_after_start(early, late)


@placed(simulator="own", gpu="mps")
@pytest.mark.parametrize("kind", ["collective", "message"])
def test_no_call_ends_on_a_gpu_before_its_peer_has_begun(run, tmp_path, kind):
    def work(me):
        each, x = trial(me, count=1).run(), me.put(np.full(3, me.rank, np.int32))

        def message():
            if me.rank < 2:
                return me.comm.recv(x, 2, **me.on)
            with me.comm.group():  # the second is sent by a warp that reads no clock
                me.comm.send(x, 0, **me.on), me.comm.send(x, 1, **me.on)

        message()
        with recording(me, tmp_path):
            for _ in range(100):
                me.delay(0.003 * (me.rank == 2))
                each.call() if kind == "collective" else message()
                me.finish()

    run(3, work, {"SIMULATOR_FAULTS": "stall_us=2000"}, fresh=True)
    *early, late = calls_by_rank(tmp_path, 3)
    for rank, calls in enumerate(early):
        assert len(calls) == 100
        for pair in zip(calls, late if kind == "collective" else late[rank::2], strict=True):
            assert_ended_after_start(*pair)


@placed(simulator="own tcp-apart", gpu="mps turns tcp-even")
def test_each_replay_of_a_graph_is_recorded_whenever_it_was_captured(run, placement, tmp_path):
    def work(me):
        early, late = trial(me, "all_gather").run(), trial(me, count=LARGE).run()
        sent, received = me.put(np.full(5, me.rank, np.int32)), me.empty(5, np.int32)

        def swap():
            with me.comm.group():
                me.comm.send(sent, 1 - me.rank, **me.on)
                me.comm.recv(received, 1 - me.rank, **me.on)

        swap()
        with me.capture() as before:
            early.call()
        before.replay()
        with recording(me, tmp_path):
            with me.capture() as during, covey.tag("captured"):
                late.call()
                swap()
            for _ in range(3):
                before.replay()
                during.replay()
        early.reseed(1)
        late.reseed(2)
        for graph, each in ((before, early), (during, late)):
            graph.replay()  # with no trace
            each.check()

    run(2, work, TIGHT)
    for calls in calls_by_rank(tmp_path, 2):
        assert [(call["name"], call["tag"], call["captured"]) for call in calls] == [
            (name, "captured", True) for name in ("all_reduce", "send", "recv")
        ]
        assert [[each["replay"] for each in call["runs"]] for call in calls] == [[True] * 3] * 3
        if not placement.hosts:
            assert [each["sequence"] for each in calls[0]["runs"]] == [5, 7, 9]
    for trace in traces_in(tmp_path):
        unseen = [(r["name"], r["bytes"], r["type"], r["sequence"]) for r in trace.of("gpu") if "id" not in r]
        assert unseen == ([] if placement.hosts else [("all_gather", 8 * SMALL, "float32", n) for n in (4, 6, 8)])


@on_gpus
def test_a_kernel_that_is_a_call_is_recorded_with_its_name(run, tmp_path):
    def work(me):
        kernel, total = covey.Kernel(CALL, "total"), me.put(np.zeros(1, np.int64))
        with recording(me, tmp_path):
            kernel.launch(me.comm, total, me.rank + 1, grid=2, block=64, **me.on)
        assert me.get(total)[0] == 3

    run(2, work)
    for (call,) in calls_by_rank(tmp_path, 2):
        assert (call["name"], call["op"], len(call["runs"])) == ("kernel", "total", 1)


@pytest.mark.slow
@placed(host="processes", simulator="own", gpu="turns")
def test_the_setting_records_a_failure_and_the_call_that_met_it(run, placement, tmp_path):
    def work(me):
        each = trial(me).run()
        me.meet()
        if me.rank == 0:
            with pytest.raises(covey.TimeoutError):
                each.run(timeout=0.2)
        me.meet()
        with pytest.raises(covey.TimeoutError):
            me.comm.check()

    run(2, work, {"COVEY_TRACE": str(tmp_path)}, fresh=True)
    traces = traces_in(tmp_path)
    for trace in traces:
        (failure,) = trace.of("failure")
        assert (failure["status"], failure["ranks"]) == ("COVEY_ERROR_TIMEOUT", [1])
        assert "all_reduce" in failure["message"]
        assert [line["kind"] for line in trace.lines if line["kind"] in ("closed", "end")] == ["closed", "end"]
    (good, bad), (_,) = calls_by_rank(tmp_path, 2)
    assert "status" not in good
    assert bad["runs"][0]["failed"] if placement.is_gpu else bad["status"] == "COVEY_ERROR_TIMEOUT"


@placed(host="processes")
def test_a_split_or_shrunk_communicator_is_recorded_with_its_ancestor(run, tmp_path):
    def work(me):
        covey.trace_start(tmp_path)
        with me.comm.split(0, key=-me.rank) as mirrored:
            mirrored.barrier()
            me.meet()
            if (shrunk := mirrored.shrink([0])) is not None:
                with shrunk:
                    shrunk.barrier()
        covey.trace_stop()

    run(3, work)
    for trace in traces_in(tmp_path):
        comms = list(trace.comms.values())
        expected = [[0, 1, 2], [2, 1, 0], [1, 0]][: 2 if comms[0]["rank"] == 2 else 3]
        assert [comm["job_ranks"] for comm in comms] == expected
        assert [comm["old"] for comm in comms] == [None, *(comm["id"] for comm in comms[:-1])]
        assert [(call["comm"], call["sequence"]) for call in trace.calls] == [(comm["comm"], 1) for comm in comms[1:]]
