"""Streams, lifetimes and graphs, which only a GPU shows."""

import gc

import pytest
from torch_ranks import dist, torch

pytestmark = pytest.mark.gpu

COUNT = 1 << 20
CYCLES = 100_000_000  # of a kernel that keeps its stream busy, so that work in the wrong order gives wrong values


def ramp(me, rank, step=0, count=COUNT):
    return (torch.arange(count, device=me.device) % 100 * (rank + 1) + step).float()


def total(me, step=0, count=COUNT):
    return sum(ramp(me, rank, step, count) for rank in range(me.size))


@pytest.mark.parametrize("way", ["sync", "wait", "future", "late future"])
def test_calls_follow_one_stream_and_lead_another(ranks, way):
    def work(me):
        producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
        for step in range(3):
            x, value, expected = torch.zeros(COUNT, device=me.device), ramp(me, me.rank, step), total(me, step)
            torch.cuda.synchronize()
            with torch.cuda.stream(producer):
                torch.cuda._sleep(CYCLES)
                pending = dist.all_reduce(x.copy_(value), async_op=way != "sync")
                if way == "late future":
                    dist.all_reduce(torch.ones(4, device=me.device), async_op=True)
            with torch.cuda.stream(producer if way == "sync" else consumer):
                if way != "sync":
                    (pending if way == "wait" else pending.get_future()).wait()
                assert x.equal(expected)

    ranks.run(work, 2, "cuda")


def test_the_current_stream_goes_on_beside_asynchronous_work(ranks):
    def work(me):
        x, other = ramp(me, me.rank), ramp(me, 0)
        dist.all_reduce(x.clone())
        before = (other + 1).sum().item()  # loads its kernels, which would wait for the all-reduce
        if me.rank == 1:
            dist.recv(torch.empty(1), 0)
        pending = dist.all_reduce(x, async_op=True)
        if me.rank == 0:
            assert (other + 1).sum().item() == before and not pending.is_completed()
            dist.send(torch.empty(1), 1)
        assert pending.wait() and x.equal(total(me))

    ranks.run(work, 2, "cuda")


@pytest.mark.parametrize("is_kept", [True, False])
def test_an_input_is_not_reused_before_it_is_read(ranks, is_kept):
    def work(me):
        out, slow = torch.empty(2 * COUNT, device=me.device), torch.ones(4, device=me.device)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(CYCLES)
            dist.all_reduce(slow, async_op=True)  # holds up the side stream
        pending = dist.all_gather_into_tensor(out, ramp(me, me.rank), async_op=True)
        if not is_kept:
            del pending
        scribbles = [torch.full((COUNT,), -1.0, device=me.device) for _ in range(8)]
        torch.cuda.synchronize()
        assert out.equal(torch.cat([ramp(me, 0), ramp(me, 1)])) and len(scribbles) == 8

    ranks.run(work, 2, "cuda")


def test_memory_is_reused_as_soon_as_the_stream_has_waited(ranks):
    def work(me):
        gc.collect()  # what earlier tests left must not come free in between
        torch.cuda.synchronize()
        out, addresses = torch.empty(2 * COUNT, device=me.device), set()
        torch.cuda._sleep(CYCLES)
        for _ in range(20):
            x = torch.empty(COUNT, device=me.device)
            addresses.add(x.data_ptr())
            dist.all_gather_into_tensor(out, x, async_op=True).wait()
            del x
        assert len(addresses) == 1

    ranks.run(work, 2, "cuda")


def test_a_graph_replays_every_kind_of_call(ranks):
    def work(me):
        group, peer = dist.new_group(), 1 - me.rank  # whose first call is captured
        x, theirs = torch.zeros(1000, device=me.device), torch.zeros(1000, device=me.device)
        listed, graph = [torch.zeros_like(x) for _ in range(2)], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            summed, again = x.clone(), x.clone()
            dist.all_reduce(summed, group=group)
            dist.all_gather(listed, x + 0, group, async_op=True).wait()
            dist.all_reduce(again, group=group, async_op=True).get_future().wait()
            ops = [dist.P2POp(dist.isend, x, peer, group), dist.P2POp(dist.irecv, theirs, peer, group)]
            for each in dist.batch_isend_irecv(ops):
                each.wait()
        for step in range(3):
            x.copy_(ramp(me, me.rank, step, 1000))
            graph.replay()
            assert summed.equal(total(me, step, 1000)) and again.equal(summed)
            assert theirs.equal(ramp(me, peer, step, 1000)) and listed[peer].equal(theirs)
            dist.all_reduce(x, group=group, async_op=True).wait()
            assert x.equal(summed)
        del graph
        dist.destroy_process_group(group)

    ranks.run(work, 2, "cuda")


def test_many_works_may_come_and_go(ranks):
    """Their events are reused, and the group ends before some of them."""

    def work(me):
        group, x, kept = dist.new_group(), torch.zeros(1000, device=me.device), []
        for step in range(200):
            pending = dist.all_reduce(x.copy_(ramp(me, me.rank, step, 1000)), group=group, async_op=True)
            (pending.get_future() if step % 3 else pending).wait()
            kept = [*kept[-step % 5 :], (pending, step, x.clone())]
        assert all(result.equal(total(me, step, 1000)) for _, step, result in kept)
        dist.destroy_process_group(group)
        assert all(each.wait() and each.is_completed() for each, _, _ in kept)

    ranks.run(work, 2, "cuda")


def test_what_a_gpu_cannot_do_is_refused(ranks):
    def work(me):
        x = torch.ones(4, device=me.device)
        with pytest.raises(ValueError, match="pass src="):
            dist.irecv(x)
        with pytest.raises(ValueError, match="one device"):
            dist.all_gather_into_tensor(torch.ones(8), x)

    ranks.run(work, 2, "cuda")
