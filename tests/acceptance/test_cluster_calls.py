"""Messages, disagreement and waiting, on host memory across pretend hosts."""

import os
import signal
import time

import numpy as np
import pytest
from harness import reference
from harness.cases import trial
from harness.ordering import wait_for_ranks, wait_until_stopped
from harness.placements import placed
from harness.reference import assert_same_bits

import covey

pytestmark = pytest.mark.timeout(200)

SMALL_SEND = 64 << 10
apart = placed(host="tcp-apart")


def payload(seed, rank, count):
    return reference.data("uint8", seed, rank, count)


@placed(host="tcp-even")
def test_messages_are_received_in_any_order_of_tags_from_any_host(run):
    counts = [0, 1, SMALL_SEND, SMALL_SEND + 1, 700_001, 5]
    tags = [-1, 0, 1 << 62, 7, 8, 7]  # the two with one tag keep their order

    def work(me):
        for step in range(me.size):
            target, source = (me.rank + step) % me.size, (me.rank - step) % me.size
            sent = [payload(seed, me.rank, count) for seed, count in enumerate(counts)]
            requests = [me.comm.send(x, target, tag, wait=False) for x, tag in zip(sent, tags, strict=True)]
            for seed in (4, 3, 5, 2, 1, 0):
                found = np.empty(counts[seed], np.uint8)
                me.comm.recv(found, source, tags[seed])
                assert_same_bits(found, payload(seed, source, counts[seed]), f"message {seed} from {source}")
            for request in requests:
                request.wait()

    run(4, work)


@apart
def test_small_sends_finish_without_their_receives_and_outlive_close(run):
    def work(me):
        if me.rank == 0:
            for seed in range(200):
                me.comm.send(payload(seed, 0, SMALL_SEND), 1, seed)
            me.comm.close()
        me.meet()
        for seed in reversed(range(200 * me.rank)):
            found = np.empty(SMALL_SEND, np.uint8)
            me.comm.recv(found, 0, seed)
            assert_same_bits(found, payload(seed, 0, SMALL_SEND))
        if me.rank == 1:
            with pytest.raises(covey.PeerLostError) as caught:
                me.comm.recv(found, 0, 200)
            assert list(caught.value.ranks) == [0]

    run(2, work)


@pytest.mark.parametrize("count", [1 << 20, pytest.param(64 << 20, marks=pytest.mark.slow)])
@apart
def test_many_large_requests_each_way_all_arrive(run, count):
    def work(me):
        peer = 1 - me.rank
        sent, found = payload(0, me.rank, count + 32), np.empty((32, count), np.uint8)
        requests = [me.comm.send(sent[at : at + count], peer, wait=False) for at in range(32)]
        requests += [me.comm.recv(row, peer, wait=False) for row in found]
        theirs = payload(0, peer, count + 32)
        for request in requests:
            request.wait()
        assert all(np.array_equal(row, theirs[at : at + count]) for at, row in enumerate(found))

    run(2, work)


@pytest.mark.parametrize(("sent", "wanted"), [(32, 16), (1 << 20, 16), (32, 1 << 20)])
@apart
def test_a_receive_of_another_size_gives_both_sizes_and_keeps_its_buffer(run, sent, wanted):
    def work(me):
        x = np.full(wanted if me.rank else sent, me.rank, np.uint8)
        with pytest.raises(covey.MismatchError, match=f"sends {sent} bytes, and rank 1 receives {wanted} bytes"):
            (me.comm.recv if me.rank else me.comm.send)(x, 1 - me.rank)
            me.comm.barrier()
        assert (x == me.rank).all()

    run(2, work)


@pytest.mark.parametrize("odd_one", [1, 2])
@pytest.mark.parametrize("difference", [{"op": "avg"}, {"count": 200_000}])
@placed(host="tcp-uneven")
def test_no_rank_gets_a_sum_on_which_one_disagrees(run, difference, odd_one):
    def work(me):
        asked = {"op": "sum", "count": 100} | (difference if me.rank == odd_one else {})
        with pytest.raises(covey.MismatchError) as caught:
            me.comm.all_reduce(np.ones(asked["count"], np.float32), op=asked["op"])
        return list(caught.value.ranks)

    assert run(4, work) == [[odd_one]] * 4


@pytest.mark.parametrize("sent, wanted", [(200_000, 300_000), (200_000, 77), (77, 200_000)])
@apart
def test_large_pieces_that_do_not_pair_give_both_sizes_and_move_nothing(run, sent, wanted):
    def work(me):
        counts = {"send_counts": [0, 0], "recv_counts": [0, 0]}
        counts["recv_counts" if me.rank else "send_counts"][1 - me.rank] = wanted if me.rank else sent
        x, out = np.ones(sum(counts["send_counts"]), np.uint8), np.zeros(sum(counts["recv_counts"]), np.uint8)
        with pytest.raises(covey.MismatchError, match=f"rank 0 sends {sent} bytes, and rank 1 expects {wanted}"):
            me.comm.all_to_all(x, out=out, **counts)
            me.comm.barrier()
        assert not out.any()

    run(2, work)


@apart
def test_both_sizes_are_given_also_if_the_sender_has_gone_on_before_the_receiver_looks(run):
    def work(me):
        processes = me.exchange(os.getpid())
        x, out = np.ones(0 if me.rank else 77, np.uint8), np.zeros(200_000 * me.rank, np.uint8)
        counts = {"send_counts": [0, x.size], "recv_counts": [out.size, 0]}
        me.comm.all_to_all(np.ones(2))  # connects them
        me.meet()
        if me.rank == 1:
            request = me.comm.all_to_all(x, out=out, **counts, wait=False)
        else:
            wait_for_ranks(1)
            os.kill(processes[1], signal.SIGSTOP)
            try:
                wait_until_stopped(processes[1])
                me.comm.all_to_all(x, out=out, **counts)
                request = me.comm.barrier(wait=False)
                time.sleep(0.3)  # in which to draw a vaguer conclusion
            finally:
                os.kill(processes[1], signal.SIGCONT)
        with pytest.raises(covey.MismatchError, match="rank 0 sends 77 bytes, and rank 1 expects 200000"):
            request.wait()

    run(2, work)


@apart
def test_large_calls_agree_whichever_rank_comes_late(run):
    def work(me):
        for turn in range(40):  # about as long as a sender waits before it makes its offer
            if turn % 2 == me.rank:
                time.sleep(turn * 40e-6)
            x = np.arange(100_000, dtype=np.int32) + turn
            assert_same_bits(me.comm.all_reduce(x * (me.rank + 1)), x * 3)

    run(2, work)


@placed(host="tcp-shuffled")
def test_a_request_goes_on_by_itself_and_idle_ranks_sleep(run):
    def work(me):
        x = np.full(300_000, me.rank + 1, np.int64)
        request = me.comm.all_reduce(x, wait=False)
        while not request.done():
            time.sleep(0.01)
        assert (x == 6).all()
        time.sleep(0.05)
        before = time.process_time()
        time.sleep(0.5 * (me.rank == 0))
        me.comm.barrier()
        return time.process_time() - before

    assert max(run(3, work)) < 0.1


@placed(host="tcp-uneven")
def test_averages_and_scaled_sums_longer_than_their_buffers(run):
    def work(me):
        trial(me, "all_reduce", 1_100_003, type="int8", op="avg").run()
        trial(me, "reduce_scatter", type="int16", op="avg", counts=(400_001, 0, 700_003)).run()
        trial(me, "reduce", 1_100_003, type="float64", op="premul_sum", root=2).run()
        trial(me, "all_reduce", 700_001, type="bfloat16", op="avg").run()

    run(3, work)
