"""Tensors of the pool, its cache, groups and ranks may end in any order."""

import gc
import itertools
import os
import signal

import pytest
from torch_ranks import Lazy, dist, torch

shared, toy = Lazy("covey.torch"), Lazy("toy_training")


@pytest.fixture(autouse=True)
def preloaded(ranks):
    ranks.preload("toy_training")


def test_memory_is_given_back_whatever_ends_first(ranks, device):
    def work(me):
        orders = list(itertools.permutations(["tensor", "cache", "group"]))
        gc.collect()
        for step in range(len(orders)):
            group = dist.new_group()
            held = [toy.pooled(toy.numbered(me, me.rank, step))]
            address = held[0].data_ptr()
            dist.all_reduce(held[0], group=group)
            for ending in orders[(step + me.rank) % len(orders)]:
                if ending == "tensor":
                    held.clear()
                elif ending == "cache":
                    shared.empty_cache()
                else:
                    dist.destroy_process_group(group)
                assert not held or (toy.is_mapped(address, me.device) and torch.equal(held[0], toy.summed(me, step)))
            shared.empty_cache()
            assert not toy.is_mapped(address, me.device)

    ranks.fresh(work, 2, device)


def test_a_script_may_end_with_its_tensors_alive(ranks, device):
    def work(me):
        kept = toy.kept = toy.pooled(toy.numbered(me, me.rank)), shared.window(8, device=me.device).local
        dist.all_reduce(kept[0])
        if me.rank == 0:
            dist.destroy_process_group()
        return torch.equal(kept[0], toy.summed(me)) and not kept[1].any()

    assert ranks.fresh(work, 2, device, exit_in_full=True) == [True, True]


def test_the_pool_outlives_a_peer(ranks, device):
    def work(me):
        x = toy.pooled(toy.numbered(me, me.rank))
        address = x.data_ptr()
        dist.all_reduce(x)
        dist.barrier()
        if me.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            dist.all_reduce(x)
            dist.barrier()
        del x
        gc.collect()
        shared.empty_cache()
        return toy.is_mapped(address, me.device), shared.zeros(3, device=me.device).tolist()

    survivor, _ = ranks.launch(work, 2, device)
    assert survivor.value == (False, [0, 0, 0])
