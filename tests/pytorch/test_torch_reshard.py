"""Resharding of tensors and DTensors, against PyTorch's own idea of each rank's part."""

import pytest
from torch_ranks import Lazy, torch

import covey

shared, tensors = Lazy("covey.torch"), Lazy("torch.distributed.tensor")


@pytest.fixture(autouse=True)
def preloaded(ranks):
    ranks.preload("toy_training", "torch.distributed.tensor")


def weight(me, step, shape=(10, 7)):
    return (torch.arange(shape[0] * shape[1], dtype=torch.float32).view(shape) + 1000 * step).to(me.device)


def spread(whole, mesh, placements):
    return tensors.distribute_tensor(whole, mesh, placements, src_data_rank=None)


def test_dtensors_go_between_meshes(ranks):
    def work(me):
        shard, replicate = tensors.Shard, tensors.Replicate()
        strided = tensors.placement_types._StridedShard(0, split_factor=2)  # FSDP2 over tensor parallelism
        grid, pair = tensors.DeviceMesh("cpu", [[0, 1], [2, 3]]), tensors.DeviceMesh("cpu", [1, 3])
        layouts = [
            (grid, [shard(0), shard(0)]),
            (pair, [shard(1)]),
            (grid, [strided, shard(0)]),
            (grid, [replicate, shard(1)]),
            (grid, [shard(1), shard(0)]),
            (pair, [replicate]),
        ]
        for step, (source, target) in enumerate(zip(layouts, layouts[1:] + layouts[:1], strict=True)):
            x, expected = spread(weight(me, step), *source), spread(weight(me, step), *target)
            out = torch.nn.Parameter(spread(weight(me, -1), *target))
            for got in shared.reshard(torch.nn.Parameter(x), target), shared.reshard(x, out=out):
                assert got.placements == expected.placements and got.shape == expected.shape
                assert torch.equal(got.to_local(), expected.to_local()), (source, target)
            part = covey.Sharding.of(x).locate(x.shape, me.rank)
            assert torch.equal(weight(me, step)[part], x.to_local()) if part else x.to_local().numel() == 0

        with pytest.raises(ValueError, match="neither shards nor replicates"):
            shared.reshard(x, (pair, [tensors.Partial()]))
        with pytest.raises(ValueError, match="not one block"):
            shared.reshard(x, (grid, [strided, replicate]))

    ranks.run(work, 4)


def test_an_out_with_gaps_is_checked_like_any_other(ranks):
    def work(me):
        rows, columns = covey.Sharding([0, 1], [0]), covey.Sharding([0, 1], [1])
        x, part = (weight(me, 0, (4, 6))[each.locate((4, 6), me.rank)] for each in (rows, columns))
        with pytest.raises(ValueError, match=r"out has the shape \(3, 4\)"):
            shared.reshard(x, columns, source=rows, shape=(4, 6), out=torch.empty(4, 3).T)
        with pytest.raises(TypeError, match="int8"):
            shared.reshard(x, columns, source=rows, shape=(4, 6), out=torch.empty(3, 4, dtype=torch.int8).T)
        assert torch.equal(shared.reshard(x, columns, source=rows, shape=(4, 6), out=torch.empty(3, 4).T), part)

    ranks.run(work, 2)


@pytest.mark.parametrize(
    ("kind", "compiler"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "aot_eager", marks=pytest.mark.gpu),
    ],
)
def test_it_compiles_into_one_graph_even_on_a_rank_that_only_sends(ranks, kind, compiler):
    def work(me):
        from covey.torch import reshard

        @torch.compile(backend=compiler, fullgraph=True)
        def send(x, source, target):
            got = reshard(x * 2, target, source=source, shape=(10, 7))
            return x + 1 if got is None else got + 1

        for step, (counts, receiver) in enumerate([([2, 5], 1), ([2, 5], 1), ([4, 3], 0)]):
            source, target = covey.Sharding([0, 1], [1], [counts]), covey.Sharding(receiver)
            part = weight(me, step)[source.locate((10, 7), me.rank)]
            assert torch.equal(send(part, source, target), (2 * weight(me, step) if me.rank == receiver else part) + 1)

    ranks.run(work, 2, kind)


@pytest.mark.slow
def test_dtensors_compile_too(ranks):
    def work(me):
        from covey.torch import reshard

        mesh = tensors.DeviceMesh("cpu", [0, 1])
        rows, columns = [tensors.Shard(0)], [tensors.Shard(1)]

        @torch.compile(backend="aot_eager", fullgraph=True)
        def turn(x, out):
            reshard(x, out=out)
            return reshard(x, (mesh, columns))

        out, expected = spread(weight(me, 0), mesh, columns), spread(weight(me, 1), mesh, columns)
        got = turn(spread(weight(me, 1), mesh, rows), out)
        assert torch.equal(got.to_local(), expected.to_local()) and torch.equal(out.to_local(), expected.to_local())

    ranks.run(work, 2)


@pytest.mark.gpu
def test_a_cuda_graph_replays_it(ranks):
    def work(me):
        rows, columns = covey.Sharding([0, 1], [0]), covey.Sharding([1, 0], [1])
        held, wanted = rows.locate((10, 7), me.rank), columns.locate((10, 7), me.rank)
        x, graph = weight(me, 0)[held].clone(), torch.cuda.CUDAGraph()
        shared.reshard(x, columns, source=rows, shape=(10, 7))
        with torch.cuda.graph(graph):
            out = shared.reshard(x, columns, source=rows, shape=(10, 7))
        for step in (1, 2):
            x.copy_(weight(me, step)[held])
            graph.replay()
            torch.testing.assert_close(out, weight(me, step)[wanted], rtol=0, atol=0)

    ranks.run(work, 2, "cuda")
