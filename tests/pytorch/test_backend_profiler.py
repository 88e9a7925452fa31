"""The profiler's ranges for asynchronous work on the host. Ranks are fresh, since others may have started CUDA."""

import pytest
from torch_ranks import dist, torch


def events_of(profile, name):
    return [event for event in profile.function_events if event.name == name]


@pytest.mark.parametrize("call", ["all_reduce", "recv", "recvAnySource"])
def test_a_range_lasts_until_its_work_has_ended(ranks, call):
    def work(me):
        x = torch.full((2, 3), me.rank + 1.0)
        if me.rank == 1:
            dist.barrier(side := dist.new_group())
            dist.barrier(side)
            dist.all_reduce(x) if call == "all_reduce" else dist.send(x, 0)
            return dist.destroy_process_group(side)
        dist.barrier(side := dist.new_group())
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            if call == "all_reduce":
                pending = dist.all_reduce(x, async_op=True)
            else:
                pending = dist.irecv(x, 1 if call == "recv" else None)
            dist.barrier(side)
            pending.wait()
        dist.destroy_process_group(side)
        (event,), (barrier,) = events_of(profile, f"covey:{call}"), events_of(profile, "covey:barrier")
        assert event.is_async and not barrier.is_async and event.input_shapes == [[2, 3]]
        assert event.time_range.start <= barrier.time_range.start <= event.time_range.end
        assert x.eq(3 if call == "all_reduce" else 2).all()

    ranks.fresh(work)


def test_work_may_outlast_its_profiler(ranks):
    def work(me):
        x, peer = torch.zeros(5), 1 - me.rank
        with torch.autograd.profiler.profile() as first:
            pending = dist.irecv(x, peer)
            with pytest.raises(ValueError, match="one tensor"):
                dist.group.WORLD.send([x, x], peer, 0)
        dist.barrier()
        with torch.autograd.profiler.profile() as second:
            dist.send(torch.arange(5.0) + me.rank, peer)
            assert pending.wait() and x.equal(torch.arange(5.0) + peer)
        return [
            [(event.name, event.is_async) for event in profile.function_events if event.name.startswith("covey:")]
            for profile in (first, second)
        ]

    assert ranks.fresh(work) == [[[("covey:recv", True), ("covey:send", False)], [("covey:send", True)]]] * 2
