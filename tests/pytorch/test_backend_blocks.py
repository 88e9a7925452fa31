"""The thread blocks that a group's calls take under MPS."""

import itertools
import types
from unittest import mock

from torch_ranks import Lazy, torch

blocks = Lazy("covey.torch._blocks")


def test_ranks_that_wait_leave_multiprocessors_to_one_that_computes(ranks):
    def work(me):
        for multiprocessors, gpus, sharers in itertools.product([40, 58, 108, 132], [1, 8], range(2, 17)):
            whole = blocks.divide(multiprocessors, gpus, gpus * sharers, gpus * sharers)
            part = blocks.divide(multiprocessors, gpus, gpus * sharers, gpus * sharers - 1)
            assert (sharers - 1) * whole.overlapping["max_blocks"] < multiprocessors and not whole.alone
            assert all(0 < (sharers - 1) * 2 * options["max_blocks"] < multiprocessors for options in part)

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

    assert ranks.run(work) == [[[None, 16], [33, 16], [None, 16], None]] * 2
