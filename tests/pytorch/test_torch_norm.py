"""The custom ops of all-reduce, residual and RMSNorm, against PyTorch's own steps."""

import pytest
from torch_ranks import Lazy, dist, torch

shared = Lazy("covey.torch")

TOKENS, HIDDEN = 3, 1024


def drawn(me, step):
    """x, the residual and the weight."""
    generator = torch.Generator().manual_seed(10 * step + me.rank)
    shapes = (1, TOKENS, HIDDEN), (1, TOKENS, HIDDEN), (HIDDEN,)
    return [torch.randn(shape, generator=generator).to(me.device, torch.bfloat16) for shape in shapes]


def check_layer(me, step, residual, normed, codes, scales):
    """A layer norms 2 * x in place, and then that result into float8."""
    x, expected, weight = drawn(me, step)
    for term, result, tolerance in ((x * 2, normed, 2**-8), (normed.clone(), codes.float() * scales, 2**-4)):
        dist.all_reduce(term)
        expected = expected + term
        exact = torch.nn.functional.rms_norm(expected.float(), (HIDDEN,), weight.float(), 1e-5)
        torch.testing.assert_close(result.float(), exact, rtol=1.01 * tolerance, atol=1e-4)
    assert torch.equal(residual, expected)


def make_layer():
    import covey.torch  # the compiler's guards need the module itself

    def layer(x, residual, weight):
        import torch

        normed = covey.torch.all_reduce_rms_norm(x * 2, residual, weight, eps=1e-5)
        codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        scales = x.new_empty((1, TOKENS, 1), dtype=torch.float32)
        covey.torch.all_reduce_rms_norm(normed, residual, weight, eps=1e-5, out=codes, token_scales=scales)
        return normed, codes, scales

    return layer


@pytest.mark.parametrize(
    ("kind", "compiler"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "aot_eager", marks=pytest.mark.gpu),
    ],
)
def test_the_ops_compile_into_one_graph(ranks, kind, compiler):
    def work(me):
        layer = torch.compile(make_layer(), backend=compiler, fullgraph=True)
        for step in range(2):
            x, residual, weight = drawn(me, step)
            with torch.no_grad():
                results = layer(x, residual, torch.nn.Parameter(weight))
            check_layer(me, step, residual, *results)

    ranks.run(work, 2, kind)


@pytest.mark.gpu
def test_the_ops_replay_in_a_cuda_graph(ranks):
    def work(me):
        layer, arguments, graph = make_layer(), drawn(me, 0), torch.cuda.CUDAGraph()
        layer(*arguments)
        with torch.cuda.graph(graph):
            results = layer(*arguments)
        for step in range(1, 4):
            for static, fresh in zip(arguments, drawn(me, step), strict=True):
                static.copy_(fresh)
            graph.replay()
            check_layer(me, step, arguments[1], *results)

    ranks.run(work, 2, "cuda")


def test_a_given_scale_works_and_bad_arguments_cost_nothing(ranks):
    def work(me):
        x, residual, weight = drawn(me, 0)
        scale, codes = torch.tensor(0.5), torch.empty_like(x, dtype=torch.float8_e5m2)
        with pytest.raises(ValueError, match="no gradient"):
            shared.all_reduce_rms_norm(x, residual, torch.nn.Parameter(weight))
        with pytest.raises(ValueError, match="no gradient"):
            shared.all_reduce_rms_norm(x, residual, weight, out=torch.nn.Parameter(x) * 2)
        with pytest.raises(ValueError, match="float8"):
            shared.all_reduce_rms_norm(x, residual, weight, scale=scale)
        with pytest.raises(ValueError, match="contiguous"):
            shared.all_reduce_rms_norm(x[..., ::2], residual[..., ::2], weight[::2])
        with torch.inference_mode():
            assert shared.all_reduce_rms_norm(x, residual.clone(), weight, out=codes, scale=scale) is codes
            assert shared.all_reduce_rms_norm(x, residual, weight) is x
        torch.testing.assert_close(codes.float() * scale, x.float(), rtol=0.13, atol=1e-4)

    ranks.run(work, 2, "cpu")
