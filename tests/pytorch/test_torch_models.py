"""DDP and FSDP2 follow one process, and zero_copy takes the staging out of their calls."""

import copy
import gc

import pytest
from torch_ranks import Lazy, dist, torch

shared, toy = Lazy("covey.torch"), Lazy("toy_training")
CALLS = {"ddp": ("all_reduce",), "fsdp": ("all_gather", "reduce_scatter")}
WARM_UP = 4  # steps in which DDP makes its lasting buckets, and the pool stops growing


@pytest.fixture(autouse=True)
def preloaded(ranks):
    ranks.preload("toy_training")


def later_calls(me, model, part=None):
    optimizer = toy.train(me, model, range(WARM_UP), part)
    with toy.large_calls(me) as calls:
        toy.train(me, model, [WARM_UP], part, optimizer)
    toy.assert_trained(me, model, WARM_UP + 1)
    return calls


@pytest.mark.parametrize("form", CALLS)
def test_plain_buffers_stage(ranks, device, form):
    staged = {(name, False) for name in CALLS[form]}
    assert ranks.run(lambda me: later_calls(me, toy.spread(me, form)), 2, device) == [staged] * 2


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("ddp", {}),
        ("ddp", {"gradient_as_bucket_view": True}),
        ("ddp", {"find_unused_parameters": True}),
        ("ddp", {"find_unused_parameters": True, "static_graph": True}),
        ("fsdp", {}),
        ("fsdp", {"reshard_after_forward": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_zero_copy_makes_every_large_call_direct(ranks, device, form, options):
    def work(me):
        return later_calls(me, shared.zero_copy(toy.spread(me, form, **options)))

    assert ranks.run(work, 2, device) == [{(name, True) for name in CALLS[form]}] * 2


@pytest.mark.parametrize("form", CALLS)
def test_one_rank_alone_may_ask_for_zero_copy(ranks, device, form):
    def work(me):
        model = toy.spread(me, form)
        return later_calls(me, shared.zero_copy(model) if me.rank == 0 else model)

    assert ranks.run(work, 2, device)[1] == {(name, False) for name in CALLS[form]}


@pytest.mark.parametrize("form", CALLS)
def test_the_cache_may_be_emptied_between_steps(ranks, device, form):
    def work(me):
        model, optimizer = shared.zero_copy(toy.spread(me, form)), None
        for step in range(4):
            optimizer = toy.train(me, model, [step], optimizer=optimizer)
            if (step + me.rank) % 2:
                shared.empty_cache()
        toy.assert_trained(me, model, 4)

    ranks.run(work, 2, device)


def test_fsdp_does_not_grow_the_pool_from_step_to_step(ranks, device):
    def work(me):
        gc.collect()  # or an earlier test's model may leave a hole in the middle of this one
        model, optimizer, places = shared.zero_copy(toy.spread(me, "fsdp")), None, []
        for step in range(12):
            optimizer = toy.train(me, model, [step], optimizer=optimizer)
            places.append({each.grad.to_local().untyped_storage().data_ptr() for each in model.parameters()})
        return set().union(*places[8:]) <= set().union(*places[:8])

    assert ranks.run(work, 2, device) == [True] * 2


def test_mixed_precision_gives_the_same_bits_with_zero_copy(ranks, device):
    def work(me):
        policy = dist.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
        plain, pooled = (toy.spread(me, "fsdp", mp_policy=policy) for _ in range(2))
        for model in plain, shared.zero_copy(pooled):
            toy.train(me, model, range(2))
        pairs = zip(plain.parameters(), pooled.parameters(), strict=True)
        return all(torch.equal(one.to_local(), other.to_local()) for one, other in pairs)

    assert ranks.run(work, 2, device) == [True] * 2


def test_ddp_keeps_its_hook_and_its_copies_keep_zero_copy(ranks, device):
    def work(me):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        model = toy.spread(me, "ddp")
        twin = copy.deepcopy(shared.zero_copy(toy.spread(me, "ddp")))
        model.register_comm_hook(None, allreduce_hook)
        return later_calls(me, shared.zero_copy(model)), later_calls(me, twin)

    assert ranks.run(work, 2, device) == [({("all_reduce", True)},) * 2] * 2


def test_a_parameter_that_one_rank_leaves_out_gets_the_same_gradient_with_zero_copy(ranks, device):
    def work(me):
        plain, pooled = (toy.spread(me, "ddp", find_unused_parameters=True) for _ in range(2))
        for model in plain, shared.zero_copy(pooled):
            if me.rank == 1:
                model.module[1].forward = lambda x: x
            toy.train(me, model, range(2))
        toy.assert_same_parameters(pooled, plain)

    ranks.run(work, 2, device)


@pytest.mark.parametrize("early", [1, 2])
def test_a_rank_may_run_out_of_data_around_the_making_of_the_buckets(ranks, device, early):
    def work(me):
        plain, pooled = toy.spread(me, "ddp"), shared.zero_copy(toy.spread(me, "ddp"))
        for model in plain, pooled:
            with model.join():
                toy.train(me, model, range(3 if me.rank else early))
        toy.assert_same_parameters(pooled, plain)

    ranks.run(work, 2, device)


def test_zero_copy_refuses_what_it_cannot_do_and_leaves_the_model_usable(ranks):
    def work(me):
        with pytest.raises(TypeError, match="no DDP or FSDP2 module in the Sequential"):
            shared.zero_copy(toy.make_model(me))
        with pytest.raises(TypeError, match="in the int"):
            shared.zero_copy(3)
        hooked = toy.spread(me, "ddp", find_unused_parameters=True)
        hooked._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        with pytest.raises(ValueError, match="call zero_copy before registering"):
            shared.zero_copy(hooked)
        later_calls(me, hooked)
        trained = toy.spread(me, "ddp")
        later_calls(me, trained)
        with pytest.raises(ValueError, match="before the first training step"):
            shared.zero_copy(trained)

    ranks.run(work, 2)


def test_hybrid_sharding_is_direct_along_both_axes(ranks, device):
    def work(me):
        model = shared.zero_copy(toy.shard(toy.make_model(me, widening=8), toy.make_mesh(me, 2, 2)))
        alone = toy.make_model(me, widening=8)
        optimizer = toy.train(me, model, range(WARM_UP))
        with toy.large_calls(me) as calls:
            toy.train(me, model, [WARM_UP], optimizer=optimizer)
        toy.train(me, alone, range(WARM_UP + 1), (0, 1))
        toy.assert_same_parameters(model, alone)
        return calls

    assert ranks.run(work, 4, device) == [{(name, True) for names in CALLS.values() for name in names}] * 4
