"""One layer of a mixture of experts, with two experts on each of four ranks.  python experts.py"""

import numpy as np

import covey

RANKS, EXPERTS, TOP_K, TOKENS, HIDDEN = 4, 8, 2, 64, 32
CAPACITY = 2 * TOKENS * TOP_K  # twice an even share


def work(comm: covey.Communicator) -> str:
    model = np.random.default_rng(0)
    gate, matrices = model.normal(size=(HIDDEN, EXPERTS)), model.normal(size=(EXPERTS, HIDDEN, HIDDEN))
    x = np.random.default_rng(1 + comm.rank).normal(size=(TOKENS, HIDDEN)).astype(np.float32)

    scores = np.exp(x @ gate / HIDDEN**0.5)
    experts = np.argsort(-scores, axis=1)[:, :TOP_K]
    weights = np.take_along_axis(scores / scores.sum(1, keepdims=True), experts, 1).astype(np.float32)

    sent = comm.dispatch(x, experts, EXPERTS, capacity=CAPACITY)
    ends = np.cumsum(sent.counts)
    for matrix, start, end in zip(np.split(matrices, comm.size)[comm.rank], ends - sent.counts, ends, strict=True):
        sent.tokens[start:end] = sent.tokens[start:end] @ matrix
    y = comm.combine(sent.tokens, sent.routing, weights)

    assert np.allclose(y, np.einsum("th,tkhg,tk->tg", x, matrices[experts], weights), atol=1e-4)
    return f"rank {comm.rank}'s experts served {sent.counts.tolist()} tokens"


print("\n".join(covey.spawn(work, RANKS)))
