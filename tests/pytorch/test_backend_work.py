"""Work objects, futures and threads, and the calls that come through PyTorch's dispatcher."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch_ranks import dist, torch


def ramp(me, rank, count=6, step=0):
    return torch.arange(count, device=me.device, dtype=torch.float32) * (rank + 1) + step


def total(me, count=6, step=0):
    return sum(ramp(me, rank, count, step) for rank in range(me.size))


def test_work_is_pending_until_all_have_called(ranks, device):
    def work(me):
        x = ramp(me, me.rank)
        dist.all_reduce(x.clone())  # a GPU's first call waits on the host
        dist.barrier()
        if me.rank == 1:
            dist.recv(torch.empty(1), 0)
        pending = dist.all_reduce(x, async_op=True)
        if me.rank == 0:
            assert not pending.is_completed()
            with pytest.raises(dist.DistBackendError, match="timed out"):
                pending.wait(0.02)
            dist.send(torch.empty(1), 1)
        assert pending.wait(timedelta(seconds=30))
        assert pending.is_completed() and pending.is_success() and pending.exception() is None
        assert pending.get_future_result().wait().name == "SUCCESS"
        assert pending.result()[0] is x and x.equal(total(me))

    ranks.run(work, 2, device)


def test_callbacks_may_wait_for_more_work(ranks, device):
    def work(me):
        def again(done):
            return dist.all_reduce(done.value()[0] + 1, async_op=True).get_future().wait()

        future = dist.all_reduce(ramp(me, me.rank), async_op=True).get_future().then(again).then(again)
        assert future.wait()[0].equal(((total(me) + 1) * 2 + 1) * 2)

    ranks.run(work, 2, device)


def test_dropped_work_ends_by_the_next_barrier_and_keeps_nothing(ranks, device):
    def work(me):
        outputs, x = [ramp(me, 9, 100_000) for _ in range(2)], ramp(me, me.rank, 100_000)
        dist.all_gather(outputs, x, async_op=True)
        alive = weakref.ref(x)
        del x
        scribble = [ramp(me, 7, 100_000) for _ in range(4)]
        dist.barrier()
        assert all(output.equal(ramp(me, rank, 100_000)) for rank, output in enumerate(outputs))
        dist.all_reduce(scribble[0])
        gc.collect()
        assert alive() is None

    ranks.run(work, 2, device)


def test_groups_may_be_called_in_opposite_orders(ranks):
    def work(me):
        groups, tensors = [None, dist.new_group()], [ramp(me, me.rank, 100_000, step) for step in (0, 1)]
        works = [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in (me.rank, 1 - me.rank)]
        assert all(each.wait() for each in works)
        assert all(x.equal(total(me, 100_000, step)) for step, x in enumerate(tensors))
        dist.destroy_process_group(groups[1])

    ranks.run(work)


def test_threads_share_a_group(ranks, device):
    """Each rank's threads start in another order, and each kind of call waits for the peer's."""

    def work(me):
        def collectives(device):
            for step in range(30):
                x = ramp(me, me.rank, step=step).to(device)
                dist.all_reduce(x)
                assert x.equal(total(me, step=step).to(device))

        def messages(tag):
            for step in range(30):
                x = torch.empty(50_000)
                sent = dist.isend(torch.full_like(x, 100 * me.rank + step), 1 - me.rank, tag=tag)
                dist.recv(x, 1 - me.rank, tag=tag)
                assert sent.wait() and x.eq(100 * (1 - me.rank) + step).all()

        tasks = [(collectives, each) for each in sorted({"cpu", str(me.device)})] + [(messages, 1), (messages, 2)]
        with ThreadPoolExecutor(4) as pool:
            for running in [pool.submit(*task) for task in (tasks[::-1] if me.rank else tasks)]:
                running.result()

    ranks.run(work, 2, device)


def test_the_short_forms_of_a_groups_methods(ranks, device):
    def work(me):
        group, x = dist.group.WORLD, ramp(me, me.rank)
        outputs = [torch.empty_like(x) for _ in range(2)]
        assert group.allgather(outputs, x).wait() and outputs[1].equal(ramp(me, 1))
        assert group.allreduce(x, op=dist.ReduceOp.MAX).wait() and x.equal(ramp(me, 1))
        assert group.allreduce([x]).get_future().wait()[0].equal(2 * ramp(me, 1))
        assert group.reduce(x, 1).wait() and x.equal((2, 4)[me.rank] * ramp(me, 1))
        assert group.broadcast(x, 1, timeout=timedelta(seconds=30)).wait() and x.equal(4 * ramp(me, 1))
        assert group.scatter(x, outputs if me.rank == 0 else [], 0).wait() and x.equal(ramp(me, me.rank))
        assert group.alltoall_base(outputs[0], x, [], []).wait()
        assert outputs[0].equal(torch.cat([ramp(me, rank).chunk(2)[me.rank] for rank in range(2)]))
        assert group.barrier().wait() and group.barrier(timedelta(seconds=30)).get_future().wait() == []

    ranks.run(work, 2, device)


def test_callers_in_cpp(ranks, device):
    def work(me):
        ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
        x, out = ramp(me, me.rank), torch.empty(12, device=me.device)
        ops.all_gather_into_tensor_out(x, 2, name, out=out)
        gc.collect()  # only C++ holds the work
        assert ops.wait_tensor(out).equal(torch.cat([ramp(me, 0), ramp(me, 1)]))
        assert ops.wait_tensor(ops.all_gather_into_tensor(x, 2, name)).equal(out)
        assert ops.wait_tensor(ops.reduce_scatter_tensor(x, "sum", 2, name)).equal(total(me).chunk(2)[me.rank])
        assert ops.wait_tensor(ops.all_to_all_single(x, [3, 3], [3, 3], name)).equal(
            out.view(2, 2, 3)[:, me.rank].ravel()
        )
        assert ops.wait_tensor(ops.all_reduce(x, "avg", name)).equal(total(me) / 2)
        _, boxed = torch.ops.c10d.broadcast_([x], dist.group.WORLD.boxed(), 1, 0)
        assert dist.Work.unbox(boxed).wait() and x.equal(ramp(me, 1))

    ranks.run(work, 2, device)


def test_dispatch_modes_subclasses_and_the_profiler_see_the_calls(ranks, device):
    def work(me):
        from torch.distributed._functional_collectives import AsyncCollectiveTensor
        from torch.utils._python_dispatch import TorchDispatchMode

        seen = []

        class Watch(TorchDispatchMode):
            @classmethod
            def _should_skip_dynamo(cls):  # which takes seconds to import
                return False

            def __torch_dispatch__(self, function, types, arguments=(), named=None):
                seen.append(str(function))
                return function(*arguments, **named or {})

        x, out = ramp(me, me.rank), torch.empty(12, device=me.device)
        with Watch():
            dist.all_gather_into_tensor(out, x)
            dist.all_reduce(x, async_op=True).wait()
        assert [name for name in seen if "c10d" in name] == ["c10d._allgather_base_.default", "c10d.allreduce_.default"]
        assert x.equal(total(me)) and out[6:].equal(ramp(me, 1))
        dist.all_reduce(AsyncCollectiveTensor(x))
        assert x.equal(2 * total(me))
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            dist.all_gather_into_tensor(out, x)
        assert [event.input_shapes for event in profile.function_events if event.name == "covey:all_gather"] == [[[6]]]

    ranks.run(work, 2, device)


def test_a_call_may_be_made_under_torch_func(ranks):
    def work(me):
        def loss(x):
            weights = x.detach().clone()
            dist.all_reduce(weights)
            return x @ weights

        assert torch.func.grad(loss)(ramp(me, me.rank)).equal(total(me))

    ranks.preload("torch._dynamo")
    ranks.fresh(work)


def test_compiled_code_takes_a_group_and_leaves_its_calls_alone(ranks):
    def work(me):
        group = dist.group.WORLD

        def whole(x):
            x = x + 0
            dist.all_reduce(x, group=group)
            return x / group.size()

        def broken(x):
            x = x + 0
            dist.broadcast(x, 1)
            dist.all_reduce(x, async_op=True).wait()
            return x / 2

        assert torch.compile(whole, fullgraph=True, backend="eager")(ramp(me, me.rank)).equal(total(me) / 2)
        assert torch.compile(broken, backend="eager")(ramp(me, me.rank)).equal(ramp(me, 1))

    ranks.preload("torch._dynamo")
    ranks.fresh(work)


def test_ddp_may_divide_by_the_ranks_that_still_have_data(ranks, device):
    """DDP counts them with a call whose work only its C++ side keeps."""

    def work(me):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False, device=me.device))
        columns = torch.arange(3.0, device=me.device)
        with model.join(divide_by_initial_world_size=False):
            for step in range(2 + 2 * me.rank):
                model.zero_grad()
                model(columns + 10 * step + 2 * me.rank).sum().backward()
                mean_offset = 1 if step < 2 else 2
                assert torch.equal(model.module.weight.grad[0], columns + 10 * step + mean_offset)

    ranks.run(work, 2, device)


def test_ddp_may_compress_with_its_built_in_hook(ranks, device):
    def work(me):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1, bias=False, device=me.device))
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        for step in range(2):
            model.zero_grad()
            model(ramp(me, me.rank, step=step + 1.0001)).sum().backward()  # the fraction does not fit float16
            assert torch.equal(model.module.weight.grad[0], ramp(me, 0.5, step=step + 1))

    ranks.run(work, 2, device)


def test_a_graph_may_wait_for_a_call_that_was_made_outside_it(ranks, device):
    def work(me):
        from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx

        registered = torch._C._distributed_c10d._get_work_registry_size
        before = registered()
        with allow_inflight_collective_as_graph_input_ctx():
            x, y, z = (ramp(me, me.rank, step=step) for step in range(3))
            dist.all_reduce(x, async_op=True)
            assert registered() == before + 1
            torch.ops._c10d_functional.wait_tensor(x)
            assert torch.equal(x, ramp(me, 2))
            dist.all_reduce(y, async_op=True).wait()
            dist.broadcast(z, 1)
            assert torch.equal(y, ramp(me, 2, step=2)) and torch.equal(z, ramp(me, 1, step=2))
            if me.device.type == "cpu":
                assert (dist.recv(z) if me.rank else dist.send(y, 1)) == (0 if me.rank else None)
            assert registered() == before

    ranks.run(work, 2, device)


def test_the_future_of_work_that_has_ended_has_its_value(ranks, device):
    def work(me):
        for step in range(20):
            pending = dist.all_reduce(ramp(me, me.rank, step=step), async_op=True)
            if step % 2:
                pending.get_future()
            if step % 3:
                pending.wait()
            while not pending.is_completed():
                os.sched_yield()
            assert torch.equal(pending.get_future().value()[0], ramp(me, 0, step=step) + ramp(me, 1, step=step))

    ranks.run(work, 2, device)
