"""The ops of expert routing and their gradients, against what one process computes."""

import pytest
from torch_ranks import Lazy, torch

shared = Lazy("covey.torch")

SIZE, EXPERTS, TOP_K, HIDDEN, TOKENS, CAPACITY = 2, 6, 3, 16, (7, 5), 40


@pytest.fixture(autouse=True)
def preloaded(ranks):
    ranks.preload("torch._dynamo")  # which a custom op's first call imports


def drawn(me, seed, *shape):
    """Small integers, so that no order of summation shows."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).float().to(me.device)


def batch_of(me, rank, step):
    """Tokens, experts, weights and the output's gradient. Expert 4 gets nothing, and some choices are dropped."""
    seed, tokens = 100 * step + 10 * rank, TOKENS[rank]
    experts = drawn(me, seed, tokens, TOP_K).long() + 2
    x, weights, gradient = (drawn(me, seed + i, tokens, width) for i, width in enumerate((HIDDEN, TOP_K, HIDDEN), 1))
    return x.requires_grad_(), torch.where(experts == 4, -1, experts), weights.requires_grad_(), gradient


def expected_of(me, step):
    """The output, and the gradients of the tokens, the weights and this rank's experts."""
    table = drawn(me, 7, EXPERTS, HIDDEN).requires_grad_()
    for rank in range(SIZE):
        x, experts, weights, gradient = batch_of(me, rank, step)
        y = (x[:, None] * table[experts] * (weights * (experts >= 0))[:, :, None]).sum(1)
        y.backward(gradient)
        if rank == me.rank:
            own = y.detach(), x.grad, weights.grad
    return *own, table.grad.chunk(SIZE)[me.rank]


def make_layer():
    import torch  # the compiler's guards need the modules themselves

    from covey.torch import combine, dispatch

    def layer(x, experts, weights, table):
        sent = dispatch(x, experts, EXPERTS, capacity=CAPACITY, max_tokens=max(TOKENS))
        rows = torch.arange(CAPACITY, device=x.device)
        owners = (rows[:, None] >= sent.counts.cumsum(0)[:-1]).sum(1)
        is_owner = owners[:, None] == torch.arange(len(table), device=x.device)
        return combine(sent.tokens * (is_owner[:, :, None] * table).sum(1), sent.routing, weights)

    return layer


def step_of(me, layer, x, experts, weights, gradient, table):
    y = layer(x, experts, weights, table)
    return y.detach(), *torch.autograd.grad(y, (x, weights, table), gradient)


def own_table(me):
    return drawn(me, 7, EXPERTS, HIDDEN).chunk(SIZE)[me.rank].clone().requires_grad_()


@pytest.mark.parametrize(
    ("kind", "compiler"),
    [
        ("cpu", None),
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "aot_eager", marks=pytest.mark.gpu),
    ],
)
def test_a_layer_of_experts_and_its_gradients_follow_one_process(ranks, kind, compiler):
    def work(me):
        layer = torch.compile(make_layer(), backend=compiler, fullgraph=True) if compiler else make_layer()
        for step in range(3):
            found = step_of(me, layer, *batch_of(me, me.rank, step), own_table(me))
            torch.testing.assert_close(found, expected_of(me, step), rtol=0, atol=0)

    ranks.run(work, SIZE, kind)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_rank_with_no_tokens_still_serves_its_peers(ranks, compiler):
    """Only inductor would drop its calls. The checkpoint is what a plain effect on each op would break."""

    def work(me):
        import torch
        from torch.utils.checkpoint import checkpoint

        from covey.torch import combine, dispatch

        def layer(x, experts):
            sent = dispatch(x, experts, 2, capacity=6, max_tokens=3)
            return combine(sent.tokens * sent.tokens, sent.routing) * 2

        x, experts = drawn(me, 0, 3 * me.rank, 4).requires_grad_(), torch.tensor([[0, 1]]).repeat(3 * me.rank, 1)
        run = torch.compile(lambda *a: checkpoint(layer, *a, use_reentrant=False), backend=compiler, fullgraph=True)
        y = run(x, experts)
        torch.testing.assert_close((y, *torch.autograd.grad(y.sum(), x)), (4 * x * x, 8 * x), rtol=0, atol=0)

    ranks.run(work, SIZE, "cpu")


@pytest.mark.gpu
def test_a_captured_step_follows_the_routing_of_each_replay(ranks):
    def work(me):
        layer, stream, graph = make_layer(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        batch, table = batch_of(me, me.rank, 0), own_table(me)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step_of(me, layer, *batch, table)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            found = step_of(me, layer, *batch, table)
        for step in range(1, 4):
            for static, fresh in zip(batch, batch_of(me, me.rank, step), strict=True):
                static.detach().copy_(fresh.detach())
            graph.replay()
            torch.testing.assert_close(found, expected_of(me, step), rtol=0, atol=0)

    ranks.run(work, SIZE, "cuda")


def test_float8_tokens_and_their_scales_have_gradients(ranks, device):
    def work(me):
        x, experts, weights, gradient = batch_of(me, me.rank, 0)
        gradient, scales = gradient.sign(), drawn(me, me.rank, len(x), 2).sign().mul(2).requires_grad_()
        with torch.no_grad():
            weights.sign_()  # so that float8 holds every gradient
        sent = shared.dispatch(
            x.to(torch.float8_e4m3fn), experts, EXPERTS, capacity=CAPACITY, max_tokens=7, scales=scales
        )
        y = shared.combine(sent.tokens, sent.routing, weights, scales=sent.scales, dtype=torch.bfloat16)
        plain = x * scales.repeat_interleave(HIDDEN // 2, 1) * (weights * (experts >= 0)).sum(1, keepdim=True)
        found, expected = (
            (each.float(), *torch.autograd.grad(each, (x, scales, weights), gradient.to(each.dtype)))
            for each in (y, plain)
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)

    ranks.run(work, SIZE, device)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_an_all_to_all_with_counts_in_a_tensor_has_a_gradient(ranks, device, is_compiled):
    def work(me):
        from covey.torch import all_to_all_dynamic

        def exchange(x, counts):
            return all_to_all_dynamic(x * 2, counts, 9, max_rows=max(TOKENS))

        run = torch.compile(exchange, backend="aot_eager", fullgraph=True) if is_compiled else exchange
        for counts in [[1, 4], [0, 5]], [[7, 0], [2, 1]]:
            inputs = [drawn(me, rank, TOKENS[rank], 3).requires_grad_() for rank in range(SIZE)]
            pieces = [(x * 2)[: sum(sent)].split(sent) for x, sent in zip(inputs, counts, strict=True)]
            outputs = [torch.cat([*each, inputs[0].new_zeros(9, 3)])[:9] for each in zip(*pieces, strict=True)]
            gradients = [drawn(me, 5 + rank, 9, 3) for rank in range(SIZE)]
            out, received = run(inputs[me.rank], torch.tensor(counts[me.rank], device=me.device))
            assert received.tolist() == [sent[me.rank] for sent in counts]
            found = out, *torch.autograd.grad(out, inputs[me.rank], gradients[me.rank])
            expected = outputs[me.rank], *torch.autograd.grad(outputs, inputs[me.rank], gradients)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)

    ranks.run(work, SIZE, device)
