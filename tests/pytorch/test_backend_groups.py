"""Subgroups, meshes, and groups that Covey shares with Gloo."""

import os
from datetime import timedelta

import pytest
from torch_ranks import dist, torch


def members(me, group, device=None):
    found = torch.empty(dist.get_world_size(group), device=device or me.device, dtype=torch.int64)
    dist.all_gather_into_tensor(found, torch.tensor([me.rank], device=found.device), group=group)
    return found.tolist()


def test_subgroups_come_and_go(ranks, device):
    def work(me):
        def cycle(local=False):
            for chosen in [[1, 2]] if local else [[0, 2], [1], [1, 2]]:
                group = dist.new_group(chosen, use_local_synchronization=local)
                if me.rank in chosen:
                    assert members(me, group) == chosen
                    x = torch.full((3,), me.rank, device=me.device)
                    dist.broadcast(x, chosen[-1], group)
                    assert x.tolist() == [chosen[-1]] * 3
                    dist.destroy_process_group(group)
            return len(os.listdir("/proc/self/fd"))

        assert cycle() == cycle() or device == "cuda"  # whose driver opens files when it likes
        cycle(local=True)

    ranks.fresh(work, 3, device)


def test_a_mesh_and_a_split(ranks, device):
    def work(me):
        from torch.distributed.device_mesh import init_device_mesh

        me.init(**{"device_id": me.device} if device == "cuda" else {})
        mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data", "model"))
        assert members(me, mesh.get_group("data")) == [me.rank % 2, me.rank % 2 + 2]
        assert members(me, mesh.get_group("model")) == [me.rank // 2 * 2, me.rank // 2 * 2 + 1]
        child = dist.group.WORLD.split_group([3, 0, 1], group_name="three")
        assert child is None if me.rank == 2 else members(me, child) == [3, 0, 1] and child.group_name == "three"
        if device == "cuda" or hasattr(dist, "set_timeout"):  # older releases split only what is bound to a GPU
            child = dist.split_group(split_ranks=[[0, 3], [1, 2]])
            assert members(me, child) == dist.get_process_group_ranks(child) == ([1, 2], [0, 3])[me.rank % 3 == 0]
        dist.barrier()
        dist.destroy_process_group()

    ranks.fresh(work, 4, device, init=False)


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:covey", "cuda:covey,cpu:gloo"])
def test_gloo_may_take_the_cpu_tensors(ranks, device, backend):
    def work(me):
        import covey.torch

        me.init(backend)
        for group in None, dist.new_group():
            x = torch.full((4,), me.rank + 1.0)
            with torch.autograd.profiler.profile() as profile:
                dist.all_reduce(x, group=group)
            assert x.tolist() == [3] * 4 and "gloo:all_reduce" in {event.name for event in profile.function_events}
            assert members(me, group) == [0, 1]
            assert bool(covey.torch.communicator(group).last_algorithm) == (device == "cuda")
            dist.barrier(group)
            dist.monitored_barrier(group, timedelta(seconds=30))
            objects = [me.rank]
            dist.broadcast_object_list(objects, 1, group)
            assert objects == [1]

    ranks.fresh(work, 2, device, init=False, environment={"GLOO_SOCKET_IFNAME": "lo"})


def test_other_backends_work_beside_it(ranks):
    def work(me):
        import covey.torch

        me.init("gloo")
        with pytest.raises(ValueError, match='backend is "gloo"'):
            covey.torch.communicator()
        ours = dist.new_group(backend="covey")
        for _ in range(2):
            x = torch.full((4,), me.rank + 1.0)
            assert dist.all_reduce(x, dist.ReduceOp.PRODUCT, async_op=True).get_future().wait()[0].tolist() == [2] * 4
            if ours is not None:
                assert members(me, ours) == [0, 1] and dist.get_backend(ours) == ours.name() == "covey"
                assert covey.torch.communicator(ours, "cpu").all_gather(me.rank).tolist() == [0, 1]
                ours = dist.destroy_process_group(ours)
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")

    ranks.fresh(work, init=False, environment={"GLOO_SOCKET_IFNAME": "lo"})


def test_across_hosts(ranks, device):
    def work(me):
        import covey.torch

        assert covey.torch.communicator().host_count == 2
        x = torch.arange(100_000, device=me.device) * (me.rank + 1)
        assert (
            dist.all_reduce(x, async_op=True).get_future().wait()[0].equal(torch.arange(100_000, device=me.device) * 6)
        )
        assert members(me, dist.new_group()) == [0, 1, 2]
        dist.destroy_process_group()

    ranks.fresh(work, 3, device, environment={"COVEY_PRETEND_HOSTS": "0,1,0"})
