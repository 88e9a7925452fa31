"""Sends and receives."""

import os
from datetime import timedelta

import pytest
from torch_ranks import dist, torch

SIZE = 3
LARGE = 300_000  # its send waits for its receive


def letter(me, sender, count, tag=0):
    return torch.arange(count, device=me.device, dtype=torch.float32) + 1000 * sender + tag


def test_a_chain_of_blocking_calls(ranks, device):
    def work(me):
        for count in 0, 6, LARGE:
            x = torch.empty(count // 2, 2, device=me.device).t()
            if me.rank:
                assert dist.recv(x, me.rank - 1) == me.rank - 1
                assert x.equal(letter(me, me.rank - 1, count).view(2, count // 2))
            if me.rank + 1 < SIZE:
                dist.send(letter(me, me.rank, count), me.rank + 1)
        objects = [{"from": me.rank}]
        if me.rank == 0:
            dist.send_object_list(objects, 2)
        if me.rank == 2:
            dist.recv_object_list(objects, 0)
            assert objects == [{"from": 0}]

    ranks.run(work, SIZE, device)


def test_tags_choose_among_messages(ranks, device):
    def work(me):
        after, before = (me.rank + 1) % SIZE, (me.rank - 1) % SIZE
        sends = [dist.isend(letter(me, me.rank, 100, tag), after, tag=tag) for tag in (1, 2, 3)]
        for tag in 3, 1, 2:
            x = torch.empty(100, device=me.device)
            dist.recv(x, before, tag=tag)
            assert x.equal(letter(me, before, 100, tag))
        assert all(send.wait() for send in sends)

    ranks.run(work, SIZE, device)


@pytest.mark.parametrize("way", ["separate", "batch", "coalesced"])
def test_all_send_first_and_none_blocks(ranks, device, way):
    def work(me):
        inbox = [torch.empty(LARGE, device=me.device) for _ in range(SIZE)]
        ops = [dist.P2POp(dist.isend, letter(me, me.rank, LARGE, to), to) for to in range(SIZE)]
        ops += [dist.P2POp(dist.irecv, inbox[sender], sender) for sender in range(SIZE)]
        if way == "coalesced":
            with dist._coalescing_manager(device=me.device, async_ops=True) as manager:
                for op in ops:
                    op.op(op.tensor, op.peer)
            works = manager.works
        else:
            works = dist.batch_isend_irecv(ops) if way == "batch" else [op.op(op.tensor, op.peer) for op in ops]
        del ops  # the work keeps what it sends
        between = torch.ones(4, device=me.device)
        dist.all_reduce(between)
        assert all(each.wait() for each in works)
        assert between.tolist() == [SIZE] * 4
        assert all(x.equal(letter(me, sender, LARGE, me.rank)) for sender, x in enumerate(inbox))

    ranks.run(work, SIZE, device)


def test_a_receive_has_a_future(ranks, device):
    def work(me):
        x = torch.empty(50, device=me.device)
        future = dist.irecv(x, (me.rank - 1) % SIZE).get_future().then(lambda done: done.value()[0] * 2)
        dist.send(letter(me, me.rank, 50), (me.rank + 1) % SIZE)
        assert future.wait().equal(2 * letter(me, (me.rank - 1) % SIZE, 50))

    ranks.run(work, SIZE, device)


@pytest.mark.parametrize("hosts", ["", "0,0,1"])
def test_receives_from_any_source(ranks, hosts):
    def work(me):
        for count in 5, LARGE:
            if me.rank:
                dist.barrier()
                for tag in 7, 8:
                    dist.send(letter(me, me.rank, count, tag), 0, tag=tag)
                continue
            inbox = [torch.empty(count) for _ in range(2)]
            works = [dist.irecv(x, tag=7) for x in inbox]
            assert not any(each.is_completed() for each in works)
            dist.barrier()
            for _ in range(2):  # the senders get this far only if the others are served with nobody waiting for them
                x = torch.empty(count)
                assert x.equal(letter(me, dist.recv(x, tag=8), count, 8))
            assert all(each.wait() for each in works)
            assert sorted(each._source_rank() for each in works) == [1, 2]
            assert all(x.equal(letter(me, each._source_rank(), count, 7)) for x, each in zip(inbox, works, strict=True))
        dist.barrier()
        if me.rank == 0:
            with pytest.raises(dist.DistBackendError, match=r"global ranks 1, 2 at fault.*have left"):
                dist.recv(torch.empty(1))

    ranks.fresh(work, SIZE, environment={"COVEY_PRETEND_HOSTS": hosts})


def test_a_receive_from_any_source_ends(ranks):
    def work(me):
        if me.rank == 0:
            dist.group.WORLD.set_timeout(timedelta(seconds=0.05))
            with pytest.raises(dist.DistBackendError, match="any source with tag 3 timed out"):
                dist.recv(torch.empty(1), tag=3)
            dist.group.WORLD.set_timeout(timedelta(seconds=40))
        dist.barrier()
        if me.rank == 2:
            os._exit(1)
        with pytest.raises(dist.DistBackendError, match="global rank 2 at fault"):
            dist.recv(torch.empty(1))
        return "told"

    assert [each.value for each in ranks.launch(work, SIZE)] == ["told", "told", None]
