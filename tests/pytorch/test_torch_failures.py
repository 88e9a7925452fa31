"""A rank that goes wrong is named by the error that the others' training scripts raise."""

import os
import signal

import pytest
from torch_ranks import Lazy, dist, torch

shared, toy = Lazy("covey.torch"), Lazy("toy_training")
CULPRIT = 2  # the last of three, since it is blamed in a tie too, as when another rank is late


@pytest.fixture(autouse=True)
def preloaded(ranks):
    ranks.preload("toy_training")


def train(me, model, before_step=lambda step: None):
    """As a script that logs each step: a GPU's failure is raised by a call that follows it."""
    optimizer = None
    for step in range(8):
        before_step(step)
        optimizer = toy.train(me, model, [step], optimizer=optimizer)
        torch.ones(1, device=me.device).item()


def assert_blamed(outcomes, culprit=CULPRIT, saying=""):
    for rank, outcome in enumerate(outcomes):
        if rank != culprit:
            raised = outcome.error.strip().rpartition("\n\n")[2]  # the last of a chain
            assert "DistBackendError: " in raised
            assert f"with global rank {culprit} at fault" in raised
            assert saying in raised


@pytest.mark.parametrize("form", ["ddp", "fsdp"])
def test_a_rank_with_a_model_of_another_shape(ranks, device, form):
    def work(me):
        options = {"init_sync": False} if form == "ddp" else {}
        train(me, toy.spread(me, form, toy.make_model(me, widening=5 if me.rank == CULPRIT else 4), **options))

    assert_blamed(ranks.launch(work, 3, device), saying="disagrees")


def test_a_rank_whose_model_ddp_itself_refuses(ranks):
    def work(me):
        train(me, toy.spread(me, "ddp", toy.make_model(me, widening=5 if me.rank == CULPRIT else 4)))

    assert_blamed(ranks.launch(work, 3))


@pytest.mark.parametrize("form", ["ddp", "fsdp"])
def test_a_rank_that_reduces_a_metric_of_another_shape(ranks, form):
    def work(me):
        def log(step):
            dist.all_reduce(torch.ones(3 if (me.rank, step) == (CULPRIT, 2) else 2, device=me.device))

        train(me, toy.spread(me, form), log)

    assert_blamed(ranks.launch(work, 3), saying="3 float32")


@pytest.mark.parametrize(("form", "is_pooled"), [("ddp", False), ("fsdp", True)], ids=["ddp", "fsdp-pooled"])
def test_a_rank_that_dies_in_the_backward_pass(ranks, device, form, is_pooled):
    def work(me):
        inner = toy.make_model(me)
        model = shared.zero_copy(toy.spread(me, form, inner)) if is_pooled else toy.spread(me, form, inner)

        def die_later(module, inputs, output):
            output.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))

        def arm(step):
            if (me.rank, step) == (CULPRIT, 2):
                inner[0].up.register_forward_hook(die_later)

        train(me, model, arm)

    outcomes = ranks.launch(work, 3, device)
    assert outcomes[CULPRIT].status == -signal.SIGKILL
    assert_blamed(outcomes)
