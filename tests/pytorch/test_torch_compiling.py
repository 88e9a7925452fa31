"""torch.compile and CUDA graphs, against what one process computes."""

import pytest
from torch_ranks import Lazy, dist, torch

shared, toy = Lazy("covey.torch"), Lazy("toy_training")

COMPILERS = [
    ("cpu", "aot_eager"),
    pytest.param("cpu", "inductor", marks=pytest.mark.slow),
    pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
]


@pytest.fixture(autouse=True)
def preloaded(ranks):
    ranks.preload("toy_training")


@pytest.mark.parametrize(("kind", "compiler"), COMPILERS)
def test_functional_collectives_compile_into_one_graph(ranks, kind, compiler):
    def work(me):
        from torch import distributed as dist  # the compiler's guards need the modules themselves
        from torch.distributed import _functional_collectives as collectives

        group = dist.group.WORLD

        @torch.compile(backend=compiler, fullgraph=True)
        def exchange(x):
            total = collectives.all_reduce(x * 2, "sum", group)
            every = collectives.all_gather_tensor(x + 1, 0, group)
            piece = collectives.reduce_scatter_tensor(x, "sum", 0, group)
            swapped = collectives.all_to_all_single(x, None, None, group)
            in_place = x * 3
            dist.all_reduce(in_place)
            return total + 1, every - 1, piece * 1, swapped * 1, in_place

        for step in range(3):
            inputs, total = [toy.numbered(me, rank, step, 64) for rank in range(2)], toy.summed(me, step, 64)
            swapped = torch.cat([each.chunk(2)[me.rank] for each in inputs])
            expected = 2 * total + 1, torch.cat(inputs), total.chunk(2)[me.rank], swapped, 3 * total
            torch.testing.assert_close(exchange(inputs[me.rank]), expected, rtol=0, atol=0)

    ranks.run(work, 2, kind)


@pytest.mark.parametrize(("kind", "compiler"), COMPILERS)
def test_a_compiled_ddp_model_follows_one_process(ranks, kind, compiler):
    def work(me):
        model = shared.zero_copy(torch.compile(toy.spread(me, "ddp"), backend=compiler))
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        optimizer = toy.train(me, model, range(2))
        with toy.large_calls(me) as calls:
            toy.train(me, model, [2], optimizer=optimizer)
        toy.assert_trained(me, model, 3)
        return calls, torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs

    assert ranks.run(work, 2, kind) == [({("all_reduce", True)}, True)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("count", [64, None], ids=["small", "large"])
def test_captured_collectives_replay_among_eager_ones(ranks, count):
    def work(me):
        x = toy.numbered(me, me.rank, count=count)
        every, graph = x.repeat(2), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = x * 2
            reducing = dist.all_reduce(doubled, async_op=True)
            dist.all_gather_into_tensor(every, x)
            reducing.wait()
            result = doubled + 1
        for step in range(3):
            x.copy_(toy.numbered(me, me.rank, step, count))
            graph.replay()
            dist.all_reduce(x)
            assert torch.equal(x, toy.summed(me, step, count))
            assert torch.equal(result, 2 * x + 1)
            assert torch.equal(every, torch.cat([toy.numbered(me, rank, step, count) for rank in range(2)]))

    ranks.run(work, 2, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("is_pooled", [False, True], ids=["plain", "pooled"])
def test_a_captured_ddp_step_follows_one_process(ranks, is_pooled):
    def work(me):
        warm_up, stream, graph = 11, torch.cuda.Stream(), torch.cuda.CUDAGraph()  # DDP times its first ten steps
        model = toy.make_model(me)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            model = shared.zero_copy(toy.replicate(model)) if is_pooled else toy.replicate(model)
            optimizer = toy.train(me, model, range(warm_up))
        torch.cuda.current_stream().wait_stream(stream)
        x, y = (each.chunk(2)[me.rank].clone() for each in toy.make_batch(me, 0))
        optimizer.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        for step in range(warm_up, warm_up + 3):
            for static, fresh in zip((x, y), toy.make_batch(me, step), strict=True):
                static.copy_(fresh.chunk(2)[me.rank])
            graph.replay()
        toy.assert_trained(me, model, warm_up + 3)

    ranks.run(work, 2, "cuda")
