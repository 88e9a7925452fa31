"""Pipelines, checkpoints and meshes, each against what one process computes."""

import pytest
from torch_ranks import Lazy, dist, torch

shared, toy = Lazy("covey.torch"), Lazy("toy_training")
checkpoint, states = Lazy("torch.distributed.checkpoint"), Lazy("torch.distributed.checkpoint.state_dict")
pipelining, tensors = Lazy("torch.distributed.pipelining"), Lazy("torch.distributed.tensor")


@pytest.fixture(autouse=True)
def preloaded(ranks):
    ranks.preload("toy_training")


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B"])
def test_a_pipeline_gives_the_gradients_of_one_process(ranks, device, schedule):
    def work(me):
        blocks, loss = 4 if "Interleaved" in schedule else 2, torch.nn.functional.mse_loss
        model, alone = toy.make_model(me, blocks), toy.make_model(me, blocks)
        mine = range(me.rank, blocks, me.size)
        stages = [pipelining.PipelineStage(model[index], index, blocks, me.device) for index in mine]
        pipeline = getattr(pipelining, schedule)(stages if len(stages) > 1 else stages[0], 4, loss_fn=loss)
        for step in range(2):
            x, y = toy.make_batch(me, step)
            model.zero_grad()
            alone.zero_grad()
            pipeline.step(x) if me.rank == 0 else pipeline.step(target=y)
            loss(alone(x), y).backward()
            for index in mine:
                for actual, expected in zip(model[index].parameters(), alone[index].parameters(), strict=True):
                    torch.testing.assert_close(actual.grad, expected.grad, rtol=0, atol=1e-6)

    ranks.run(work, 2, device)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))


def resume(me, model, folder, part=None):
    """Loads what two steps left, and makes two more."""
    optimizer = toy.make_optimizer(model)
    state = state_of(model, optimizer)
    checkpoint.load(state, checkpoint_id=folder)
    states.set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    toy.train(me, model, [2, 3], part, optimizer)
    toy.assert_trained(me, model, 4)


def test_a_checkpoint_loads_on_other_ranks_in_another_layout(ranks, device, tmp_path):
    def save(me):
        model = toy.spread(me, "fsdp")
        checkpoint.save(state_of(model, toy.train(me, model, range(2))), checkpoint_id=tmp_path)

    def load(me):
        resume(me, toy.spread(me, "fsdp", toy.make_model(me, seed=1)), tmp_path)
        resume(me, toy.split(toy.make_model(me, seed=1), toy.make_mesh(me)), tmp_path, (0, 1))

    ranks.run(save, 2, device)
    ranks.run(load, 4, device)


def test_training_goes_on_while_a_checkpoint_is_saved(ranks, device, tmp_path):
    def work(me):
        model = shared.zero_copy(toy.spread(me, "fsdp"))
        optimizer = toy.train(me, model, range(2))
        group = dist.new_group() if device == "cpu" else None  # the saving thread makes collectives on the host
        saving = checkpoint.async_save(state_of(model, optimizer), checkpoint_id=tmp_path, process_group=group)
        toy.train(me, model, range(2, 6), optimizer=optimizer)
        saving.result()
        toy.assert_trained(me, model, 6)
        resume(me, toy.spread(me, "ddp", toy.make_model(me, seed=1)), tmp_path)

    ranks.run(work, 2, device)


def test_fsdp_and_tensor_parallelism_share_a_mesh(ranks, device):
    def work(me):
        mesh = toy.make_mesh(me, 2, 2)
        model = shared.zero_copy(toy.shard(toy.split(toy.make_model(me), mesh["inner"]), mesh["outer"]))
        toy.train(me, model, range(3), (mesh["outer"].get_local_rank(), 2))
        toy.assert_trained(me, model, 3)

    ranks.run(work, 4, device)


def test_a_dtensor_moves_between_all_layouts_of_a_mesh(ranks, device):
    def work(me):
        mesh, whole = toy.make_mesh(me, 2, 2), toy.numbered(me, 0, count=77).view(7, 11)
        choices = [tensors.Replicate(), tensors.Shard(0), tensors.Shard(1)]
        layouts = [(outer, inner) for outer in choices for inner in choices]
        spread = tensors.distribute_tensor(whole * (me.rank == 0), mesh, layouts[-1])
        own = toy.numbered(me, me.rank, count=77).view(7, 11)
        partial = tensors.DTensor.from_local(own, mesh, [tensors.Partial()] * 2)
        for layout in layouts + layouts[::2]:
            spread = spread.redistribute(mesh, layout)
            assert torch.equal(spread.full_tensor(), whole)
            assert torch.equal(partial.redistribute(mesh, layout).full_tensor().flatten(), toy.summed(me, count=77))

    ranks.run(work, 4, device)
