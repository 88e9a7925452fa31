"""The custom ops of narrow transport, against the communicator's own calls."""

import pytest
from torch_ranks import Lazy, torch

shared = Lazy("covey.torch")


def drawn(me, seed, rows=6):
    generator = torch.Generator().manual_seed(10 * seed + me.rank)
    return torch.randn(rows, 300, generator=generator).to(me.device, torch.bfloat16)


def expected_of(me, x):
    comm = shared.communicator(device=me.device)
    total, piece = comm.all_reduce(x * 2, wire="float8"), comm.reduce_scatter(x, "avg", wire="float8")
    assert not torch.equal(total, comm.all_reduce(x * 2)), "nothing was narrowed"
    return total, piece


@pytest.mark.parametrize(
    ("kind", "compiler"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "aot_eager", marks=pytest.mark.gpu),
    ],
)
def test_the_ops_compile_into_one_graph_with_their_gradients(ranks, kind, compiler):
    def work(me):
        import covey.torch  # the compiler's guards need the module itself

        @torch.compile(backend=compiler, fullgraph=True)
        def exchange(x, y):
            return covey.torch.all_reduce(x * 2, "float8"), covey.torch.reduce_scatter(y, "float8", "avg")

        comm = shared.communicator(device=me.device)
        for seed in range(2):
            x, y = drawn(me, seed).requires_grad_(), drawn(me, seed).requires_grad_()
            results = exchange(x, y)
            torch.testing.assert_close(results, expected_of(me, x.detach()), rtol=0, atol=0)
            whole, piece = drawn(me, seed + 2), drawn(me, seed + 4, rows=3)
            torch.autograd.backward(results, [whole, piece])
            assert torch.equal(x.grad, comm.all_reduce(whole, wire="float8") * 2)
            assert torch.equal(y.grad, comm.all_gather(piece) / 2)

    ranks.run(work, 2, kind)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_compiled_rank_takes_part_though_it_ignores_the_result(ranks, compiler, trains):
    def work(me):
        import covey.torch  # the compiler's guards need the module itself

        @torch.compile(backend=compiler, fullgraph=True)
        def exchange(x, is_curious):
            results = covey.torch.all_reduce(x * 2, "float8"), covey.torch.reduce_scatter(x, "float8", "avg")
            return x + 1, results if is_curious else None

        x = drawn(me, 0)
        _, results = exchange(x.clone().requires_grad_(trains), me.rank == 0)
        shared.communicator(device=me.device).barrier()
        expected = expected_of(me, x)
        torch.testing.assert_close(results, expected if me.rank == 0 else None, rtol=0, atol=0)

    ranks.run(work, 2, "cpu")


def test_strided_tensors_work_and_bad_arguments_cost_nothing(ranks):
    def work(me):
        x = drawn(me, 0)
        with pytest.raises(ValueError, match="divide among 2 ranks"):
            shared.reduce_scatter(x[:5], "int8")
        with pytest.raises(ValueError, match="is no wire"):
            shared.all_reduce(x, "int4")
        with pytest.raises(ValueError, match="not float16"):
            shared.all_reduce(x.half(), "int8")
        assert torch.equal(shared.all_reduce(x.T, "int8"), shared.all_reduce(x.T.contiguous(), "int8"))

    ranks.run(work, 2, "cpu")


@pytest.mark.gpu
def test_the_ops_replay_in_a_cuda_graph(ranks):
    def work(me):
        x, graph = drawn(me, 0), torch.cuda.CUDAGraph()
        expected_of(me, x)
        with torch.cuda.graph(graph):
            results = shared.all_reduce(x * 2, "float8"), shared.reduce_scatter(x, "float8", "avg")
        for seed in range(1, 4):
            x.copy_(drawn(me, seed))
            graph.replay()
            torch.testing.assert_close(results, expected_of(me, x), rtol=0, atol=0)

    ranks.run(work, 2, "cuda")
