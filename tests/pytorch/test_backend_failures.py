"""Every failure reaches the script, and names the rank."""

import os
import signal
import threading
from datetime import timedelta

import pytest
from torch_ranks import dist, torch

NO_TEARDOWN = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}


def failure_of(call):
    """A call on a GPU returns before it fails, and the barrier waits for it."""
    with pytest.raises(dist.DistBackendError) as caught:
        call()
        dist.barrier()
    return caught.value


def leave_earlier_calls(me):
    """Rank 0 goes on once the others have returned from theirs, so that its deadline finds them simply absent."""
    if me.rank:
        dist.send(torch.ones(1), 0)
    for peer in () if me.rank else range(1, me.size):
        dist.recv(torch.ones(1), peer)


def test_a_wrong_shape_names_the_global_rank(ranks, device):
    def work(me):
        group = dist.new_group([1, 2, 3])
        if me.rank:
            with pytest.raises(
                dist.DistBackendError, match=r"global rank 3 at fault.*ranks 1, 2, 3.*5 float32"
            ) as caught:
                dist.all_reduce(torch.ones(5 if me.rank == 3 else 4, device=me.device), group=group)
                dist.barrier(group)
            assert caught.value.ranks == [3]
        x = torch.ones(1, device=me.device)
        dist.all_reduce(x)  # other groups go on
        assert x.item() == 4

    ranks.fresh(work, 4, device, environment=NO_TEARDOWN)


def test_a_death_reaches_ddp(ranks, device):
    def work(me):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, device=me.device))
        with pytest.raises(dist.DistBackendError, match="global rank 1 at fault"):
            for step in range(10):
                loss = model(torch.ones(2, 4, device=me.device)).sum()
                if (me.rank, step) == (1, 3):
                    loss.item()
                    os.kill(os.getpid(), signal.SIGKILL)
                loss.backward()
                model.module.bias.grad.sum().item()
        dist.destroy_process_group()
        return step

    ranks.preload("torch._dynamo")
    steps = [each.value for each in ranks.launch(work, 2, device, environment=NO_TEARDOWN)]
    assert steps == [3, None] or (device == "cuda" and steps == [4, None])  # where work may fail after its call


def test_a_timeout_reaches_work_and_futures(ranks, device):
    def work(me):
        x = torch.ones(4, device=me.device)
        dist.all_reduce(x)
        dist.barrier()
        leave_earlier_calls(me)
        if me.rank == 0:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.1))
            pending = dist.all_reduce(x, async_op=True)
            assert pending.get_future_result().wait().name == "TIMEOUT"
            with pytest.raises(dist.DistBackendError, match=r"global rank 1 at fault.*timed out after 0.1 s"):
                pending.wait()
            assert pending.is_completed() and not pending.is_success()
            if device == "cpu":
                with pytest.raises(RuntimeError, match="global rank 1 at fault"):
                    pending.get_future().then(lambda done: done.value()).wait()
            assert dist.group.WORLD._get_backend(me.device).get_error().name == "TIMEOUT"
            dist.group.WORLD.set_timeout(timedelta(seconds=30))
            dist.send(torch.ones(1), 1)
        else:
            dist.recv(torch.ones(1), 0)
            assert failure_of(lambda: dist.all_reduce(x)).ranks == [1]

    ranks.fresh(work, 2, device, environment=NO_TEARDOWN)


def test_a_monitored_barrier_names_the_absent(ranks):
    def work(me):
        dist.monitored_barrier(timeout=timedelta(seconds=30))
        leave_earlier_calls(me)
        if me.rank:
            return dist.recv(torch.ones(1), 0)
        with pytest.raises(dist.DistBackendError, match="Rank 0 timed out"):
            dist.monitored_barrier(timeout=timedelta())
        with pytest.raises(dist.DistBackendError, match="Ranks 1, 2 failed to pass"):
            dist.monitored_barrier(timeout=timedelta(seconds=0.1), wait_all_ranks=True)
        for peer in 1, 2:
            dist.send(torch.ones(1), peer)

    ranks.fresh(work, 3)


def test_an_abort_ends_waits_and_the_ranks_can_start_again(ranks, device):
    def work(me):
        store = dist.FileStore(str(me.folder / "store"), -1)  # its last user would remove it as another opens it
        x = torch.ones(4, device=me.device)
        dist.all_reduce(x)
        dist.barrier()
        if me.rank == 0:
            pending = dist.all_reduce(x, async_op=True)
            aborter = threading.Thread(target=dist.distributed_c10d._abort_process_group)
            aborter.start()
            with pytest.raises(dist.DistBackendError, match="abort"):
                pending.wait(timedelta(seconds=30))
            aborter.join()
        else:
            assert failure_of(lambda: dist.recv(torch.ones(1), 0)).ranks == [0]
            dist.distributed_c10d._abort_process_group()
        me.init(store=store)
        x = torch.ones(4, device=me.device)
        dist.all_reduce(x)
        assert x.tolist() == [2] * 4

    ranks.fresh(work, 2, device, environment=NO_TEARDOWN)


def disagree(me):
    x = torch.ones(4 + me.rank, device=me.device)
    dist.all_reduce(x)
    return x


@pytest.mark.gpu
def test_a_script_that_makes_no_further_call_is_ended(ranks):
    def work(me):
        disagree(me).tolist()
        if me.rank == 0:
            signal.pause()

    for outcome in ranks.launch(work, 2, "cuda", exit_in_full=True):
        assert outcome.status == 1 and "DistBackendError" in outcome.output and "disagrees" in outcome.output


@pytest.mark.gpu
def test_destroying_raises_what_nothing_else_has(ranks):
    def work(me):
        disagree(me)
        with pytest.raises(dist.DistBackendError, match="disagrees"):
            dist.destroy_process_group()

    ranks.fresh(work, 2, "cuda", environment=NO_TEARDOWN)


@pytest.mark.gpu
def test_with_blocking_wait_the_call_itself_raises(ranks):
    def work(me):
        with pytest.raises(dist.DistBackendError, match="disagrees"):
            disagree(me)

    ranks.fresh(work, 2, "cuda", environment={"TORCH_NCCL_BLOCKING_WAIT": "1"})
