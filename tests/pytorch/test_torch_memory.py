"""The pool and windows of covey.torch."""

import ctypes
import os
import random
import threading
import types
from pathlib import Path
from unittest import mock

import numpy
import pytest
from torch_ranks import Lazy, dist, torch

import covey
from covey import _core

shared, toy = Lazy("covey.torch"), Lazy("toy_training")


@pytest.fixture(autouse=True)
def preloaded(ranks):
    ranks.preload("toy_training")


def assert_direct_from_now_on(me, x, total):
    """`x` holds `total`, from a call that has been handed it."""
    assert torch.equal(x, total)
    with toy.large_calls(me) as calls:
        dist.all_reduce(x)
    assert calls == {("all_reduce", True)}
    assert torch.equal(x, me.size * total)


@pytest.mark.parametrize("is_pooled", [True, False], ids=["pooled", "plain"])
def test_only_tensors_of_the_pool_are_used_where_they_lie(ranks, device, is_pooled):
    def work(me):
        place, mine = toy.pooled if is_pooled else torch.clone, toy.numbered(me, me.rank)
        x, every, piece = place(mine), place(mine.repeat(2)), place(mine.chunk(2)[0])
        subgroup = dist.new_group([0, 1])

        def exchange(steps):
            for step, group in zip(steps, [None, subgroup], strict=True):
                x.copy_(toy.numbered(me, me.rank, step))
                dist.all_gather_into_tensor(every, x, group=group)
                dist.reduce_scatter_tensor(piece, x, group=group)
                dist.all_reduce(x, group=group, async_op=True).wait()
                assert torch.equal(every, torch.cat([toy.numbered(me, rank, step) for rank in range(2)]))
                assert torch.equal(piece, toy.summed(me, step).chunk(2)[me.rank])
                assert torch.equal(x, toy.summed(me, step))

        exchange([0, 1])
        with toy.large_calls(me) as calls:
            exchange([2, 3])
        dist.destroy_process_group(subgroup)
        return calls

    expected = {(name, is_pooled) for name in ("all_gather", "reduce_scatter", "all_reduce")}
    assert ranks.run(work, 2, device) == [expected] * 2


def test_ranks_need_not_allocate_alike(ranks, device):
    def work(me):
        chance, held = random.Random(me.rank), []
        for step in range(30 if device == "cpu" else 10):
            held += [shared.zeros(chance.randrange(1, 3 << 20), dtype=torch.uint8, device=me.device)]
            held = chance.sample(held, chance.randrange(len(held) + 1))
            if chance.random() < 0.3:
                shared.empty_cache()
            x = chance.choice([toy.pooled, toy.pooled, toy.pooled, torch.clone])(toy.numbered(me, me.rank, step))
            dist.all_reduce(x)
            assert torch.equal(x, toy.summed(me, step))
            assert not any(each.any() for each in held)
            del x

    ranks.run(work, 2, device)


def test_a_rank_registers_while_its_peer_waits_in_the_call(ranks, device):
    def work(me):
        side = dist.new_group()
        dist.all_reduce(torch.ones(1, device=me.device))
        shared.empty_cache()
        if me.rank == 1:
            dist.broadcast_object_list([None], group=side, device="cpu", src=0)
        x = toy.pooled(toy.numbered(me, me.rank))
        call = dist.all_reduce(x, async_op=True)
        if me.rank == 0:
            dist.broadcast_object_list([None], group=side, device="cpu", src=0)
        call.wait()
        assert_direct_from_now_on(me, x, toy.summed(me))
        dist.destroy_process_group(side)

    ranks.run(work, 2, device)


def test_a_capture_waits_only_once_for_a_peer_that_maps_nothing(ranks):
    def work(me):
        segments, region = shared._segments, mock.Mock()
        sharing = segments.Sharing(None, threading.Lock())
        tensors = [shared.empty(64 << 20, dtype=torch.uint8) for _ in range(3)]  # each in a segment of its own

        def count_waits(is_mapped, *indices):
            region.settle = mock.Mock(return_value=is_mapped)
            for index in indices:
                sharing.cover(tensors[index])
            return sum(call.args[1] > 0 for call in region.settle.call_args_list)

        with mock.patch.object(_core, "register", return_value=region), mock.patch.object(segments, "_is_capturing"):
            return count_waits(False, 0, 0, 1, 0, 1), count_waits(True, 2, 2)

    assert ranks.fresh(work, 1) == [(1, 1)]


def test_a_tensor_that_is_dropped_during_its_call_is_not_handed_out_again(ranks, device):
    def work(me):
        side = dist.new_group()
        dist.all_reduce(torch.ones(1, device=me.device))
        x = toy.pooled(toy.numbered(me, me.rank))
        if me.rank == 0:
            dist.all_reduce(x, async_op=True)
            x = shared.zeros(len(x), device=me.device)
            x = shared.zeros(len(x), device=me.device)
        dist.broadcast_object_list([None], group=side, device="cpu", src=0)
        if me.rank == 1:
            dist.all_reduce(x)
        dist.barrier()
        assert torch.equal(x, toy.summed(me) * me.rank)
        dist.destroy_process_group(side)

    ranks.run(work, 2, device)


def test_threads_share_the_pool_and_no_two_tensors_overlap(ranks, device):
    def work(me):
        def churn(number):
            chance, held = random.Random(number), {}
            for mark in range(number, 600, 3):
                held[mark] = shared.empty(chance.randrange(1, 9000), dtype=torch.int16, device=me.device).fill_(mark)
                if chance.random() < 0.8:
                    del held[chance.choice(list(held))]
            intact.append(all((tensor == mark).all() for mark, tensor in held.items()))

        intact, threads = [], [threading.Thread(target=churn, args=(number,)) for number in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return intact

    assert ranks.run(work, 2, device) == [[True] * 3] * 2


def test_freed_neighbours_on_the_host_make_room_for_a_larger_tensor(ranks):
    def work(me):
        pieces = [shared.empty(1 << 20, dtype=torch.uint8) for _ in range(5)]
        start, view = pieces[0].data_ptr(), pieces[4][7:9]
        for index in (1, 3, 2, 0, 4):
            pieces[index] = None
        return [shared.empty(mebibytes << 20, dtype=torch.uint8).data_ptr() - start for mebibytes in (4, 5)], len(view)

    assert ranks.fresh(work, 1) == [([0, 5 << 20], 2)]


def test_a_forked_child_has_a_pool_of_its_own(ranks):
    def work(me):
        x = toy.pooled(torch.arange(100.0))
        dist.all_reduce(x)
        if not (child := os.fork()):
            del x
            shared.empty_cache()
            os._exit(int(shared.empty(100).fill_(1).sum()))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), torch.equal(x, 2 * torch.arange(100.0))

    assert ranks.run(work, 2) == [(100, True)] * 2


def test_the_pool_takes_the_arguments_of_torch_empty(ranks, device):
    def work(me):
        for size, dtype in [((2, 3), None), (((),), torch.bool), (([4, 0],), torch.int64), ((5,), torch.complex64)]:
            made, expected = (module.zeros(*size, dtype=dtype, device=me.device) for module in (shared, torch))
            torch.testing.assert_close(made, expected, check_stride=True)
            assert made._base is None
        with torch.device(me.device):
            assert shared.empty(1).device == me.device
        with pytest.raises(RuntimeError, match="negative"):
            shared.empty(-1, device=me.device)
        with pytest.raises(ValueError, match="'meta', but must be"):
            shared.empty(1, device="meta")
        with pytest.raises((covey.OutOfMemoryError, torch.OutOfMemoryError)):
            shared.empty(1 << 45, device=me.device)
        assert shared.zeros(2, device=me.device).tolist() == [0, 0]

    ranks.run(work, 2, device)


def test_peers_reach_a_window_and_collectives_use_it_where_it_lies(ranks, device):
    def work(me):
        mine = toy.numbered(me, me.rank)
        with shared.window(2, len(mine) // 2, device=me.device) as window:
            window.peer(1 - me.rank).copy_(mine.view(2, -1))
            dist.barrier()
            assert torch.equal(window.local.flatten(), toy.numbered(me, 1 - me.rank))
            with toy.large_calls(me) as calls:
                dist.all_reduce(window.local)
        assert torch.equal(window.local.flatten(), toy.summed(me))
        return calls

    assert ranks.run(work, 2, device) == [{("all_reduce", True)}] * 2


def test_gpu_segments_are_registered_and_freed_on_the_simulator(ranks):
    """PyTorch cannot run on it, so this calls the allocator's two functions as PyTorch does."""
    from harness.pool import simulator_environment

    def work(me):
        if "libcuda.so" in Path("/proc/self/maps").read_text():
            return False
        library, size = ctypes.CDLL(_core.__file__), 4 << 20
        allocate, retire = library.covey_segment_allocate, library.covey_segment_retire
        allocate.restype, allocate.argtypes = ctypes.c_void_p, [ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
        retire.restype, retire.argtypes = None, [ctypes.c_void_p, *allocate.argtypes]
        comm, gpu = shared.communicator(device="cuda"), torch.device("cuda", me.rank)
        sharing = shared._segments.Sharing(comm, threading.Lock())
        assert allocate(1 << 60, me.rank, None) is None
        for step in range(2):
            address = allocate(size, me.rank, None)
            x = shared._segments.Segment(address, size, me.rank).as_array()[512:]
            x.copy_from((numpy.arange(len(x)) + step) % 50 * (me.rank + 1))
            sharing.cover(types.SimpleNamespace(data_ptr=lambda x=x: x.address))
            sharing.settle(30)
            dist.barrier()
            comm.all_reduce(x)
            assert comm.last_algorithm == "direct"
            assert (x.to_numpy() == (numpy.arange(len(x)) + step) % 50 * 3).all()
            shared.empty_cache()
            assert toy.is_mapped(address, gpu)
            retire(address, size, me.rank, None)
            shared.empty_cache()
            assert not toy.is_mapped(address, gpu)
            dist.barrier()  # the peer's next segment may be mapped at that address
        return True

    if not all(ranks.fresh(work, 2, environment=simulator_environment())):
        pytest.skip("PyTorch has loaded NVIDIA's driver, so the simulator cannot take its place")


@pytest.mark.gpu
def test_a_mem_pool_takes_whatever_is_allocated_in_its_block(ranks):
    def work(me):
        pool = shared.MemPool()
        mine = toy.numbered(me, me.rank)
        with torch.cuda.use_mem_pool(pool):
            x = mine * 2
            assert shared.zeros(1, device=me.device).item() == 0
        dist.all_reduce(x)
        assert_direct_from_now_on(me, x, 2 * toy.summed(me))
        address = x.data_ptr()
        del pool
        shared.empty_cache()
        assert torch.equal(x, 4 * toy.summed(me))
        del x
        shared.empty_cache()
        assert not toy.is_mapped(address, me.device)

    ranks.run(work, 2, "cuda")


@pytest.mark.gpu
def test_a_graph_captures_the_first_call_on_a_tensor_of_the_pool(ranks):
    def work(me):
        dist.all_reduce(toy.numbered(me, me.rank))
        shared.empty_cache()
        x, graph = toy.pooled(toy.numbered(me, me.rank)), torch.cuda.CUDAGraph()
        dist.barrier()
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
            algorithm = shared.communicator().last_algorithm
            copy = toy.pooled(x)
            with pytest.raises(covey.StateError, match="capture"):
                shared.empty_cache()
        dist.barrier()  # a rank whose replay waits maps nothing
        for step in range(3):
            x.copy_(toy.numbered(me, me.rank, step))
            graph.replay()
            assert torch.equal(copy, toy.summed(me, step))
        return algorithm

    assert ranks.run(work, 2, "cuda") == ["direct"] * 2


@pytest.mark.gpu
def test_the_pool_works_beside_expandable_segments(ranks):
    def work(me):
        x = toy.pooled(toy.numbered(me, me.rank))
        dist.all_reduce(x)
        assert_direct_from_now_on(me, x, toy.summed(me))

    ranks.fresh(work, 2, "cuda", environment={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
