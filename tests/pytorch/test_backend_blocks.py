"""The thread blocks that a group's calls take under MPS."""

import itertools
import types
from unittest import mock

import pytest
from torch_ranks import Lazy, dist, torch

blocks = Lazy("covey.torch._blocks")


def test_ranks_that_wait_leave_multiprocessors_to_one_that_computes(ranks):
    def work(me):
        for multiprocessors, gpus, sharers in itertools.product([40, 58, 108, 132], [1, 8], range(2, 17)):
            whole = blocks.divide(multiprocessors, gpus, gpus * sharers, gpus * sharers)
            part = blocks.divide(multiprocessors, gpus, gpus * sharers, gpus * sharers - 1)
            assert 0 < (sharers - 1) * whole.overlapping["max_blocks"] < multiprocessors / 2 and not whole.alone
            for each in (options["max_blocks"] for options in part):
                assert each == 1 or 0 < (sharers - 1) * 2 * each < multiprocessors / 2

    ranks.run(work)


def test_a_subgroup_counts_the_ranks_of_the_whole_job(ranks):
    def work(me):
        with (
            mock.patch.object(blocks._driver, "is_under_mps", side_effect=[True, True, True, False]),
            mock.patch.object(torch.cuda, "device_count", side_effect=[1, 1, 2]),
            mock.patch.object(torch.cuda, "get_device_properties") as properties,
        ):
            properties.return_value = types.SimpleNamespace(multi_processor_count=132)
            budgets = [blocks.budget_for(0, size) for size in (2, 1, 1, 1)]
        return [budget and [options.get("max_blocks") for options in budget] for budget in budgets]

    assert ranks.run(work) == [[[None, 16], [32, 16], [None, 16], None]] * 2


@pytest.mark.gpu
def test_every_way_of_calling_takes_a_budget(ranks):
    def work(me):
        pattern, budget = torch.arange(1 << 18, device=me.device), blocks.Budget({"max_blocks": 3}, {"max_blocks": 2})
        with mock.patch.object(blocks, "budget_for", return_value=budget) as budget_for:
            group = dist.new_group([0, 1])
            for turn, (priority, is_async) in enumerate(itertools.product([0, -1], [False, True])):
                torch.cuda.synchronize()
                with torch.cuda.stream(torch.cuda.Stream(priority=priority)):
                    x = pattern + turn * me.rank
                    pending = dist.all_reduce(x, group=group, async_op=is_async)
                    result = pending.get_future().wait()[0] if is_async else x
                    assert torch.equal(result, 2 * pattern + turn)
            x = pattern + me.rank
            dist.recv(x, 0, group) if me.rank else dist.send(x, 1, group)
            assert torch.equal(x, pattern)
        budget_for.assert_called_once_with(me.device.index, 2)
        dist.destroy_process_group(group)

    ranks.run(work, 2, "cuda")
