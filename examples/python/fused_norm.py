"""Two ranks decode with tensor-parallel feed-forward layers, and match one that has it all.  python fused_norm.py"""

import numpy as np

import covey

TOKENS, HIDDEN, INNER, LAYERS = 4, 256, 1024, 3


def decode(comm: covey.Communicator) -> np.ndarray:
    random = np.random.default_rng(0)
    residual = random.standard_normal((TOKENS, HIDDEN), np.float32)
    x = residual.copy()
    own = slice(comm.rank * INNER // comm.size, (comm.rank + 1) * INNER // comm.size)
    for _ in range(LAYERS):
        up, down = random.standard_normal((2, INNER, HIDDEN), np.float32) / 32
        weight = 1 + random.random(HIDDEN, np.float32)
        x = np.maximum(x @ up[own].T, 0) @ down[own]  # this rank's part of the layer's output
        comm.all_reduce_rms_norm(x, residual, weight, eps=1e-5)  # x is now the next layer's input
    return x


(alone,) = covey.spawn(decode, 1)
first, second = covey.spawn(decode, 2)
assert np.array_equal(first, second) and np.allclose(first, alone, atol=1e-4)
print(f"two ranks agree in every bit, and differ from one by at most {np.abs(first - alone).max():.1e}")
