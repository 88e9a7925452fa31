"""Four data-parallel ranks learn to read handwritten digits, and then a short benchmark runs.  make demo

The data is the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository), as scikit-learn bundles it. The model is plain NumPy. If there is a GPU, the gradients are
averaged in its memory.
"""

import hashlib
import subprocess
import sys
import time

import numpy as np
from numpy.typing import NDArray

import covey

RANKS, EPOCHS, BATCH, RATE = 4, 20, 32, 0.5
SHAPES = [(64, 64), (64,), (64, 10), (10,)]

Floats = NDArray[np.float32]
Labels = NDArray[np.int64]


def layers(flat: Floats) -> list[Floats]:
    """Views of one flat array, so that a step needs one all-reduce."""
    pieces = np.split(flat, np.cumsum([np.prod(shape) for shape in SHAPES])[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, SHAPES, strict=True)]


def forward(weights: Floats, images: Floats) -> tuple[Floats, Floats]:
    first, first_bias, second, second_bias = layers(weights)
    hidden = np.maximum(images @ first + first_bias, 0)
    scores = hidden @ second + second_bias
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def loss_and_gradient(weights: Floats, images: Floats, labels: Labels) -> tuple[float, Floats]:
    hidden, chances = forward(weights, images)
    loss = -np.log(chances[np.arange(len(labels)), labels]).mean()
    error = (chances - np.eye(10, dtype=np.float32)[labels]) / len(labels)
    back = error @ layers(weights)[2].T * (hidden > 0)
    parts = [images.T @ back, back.sum(axis=0), hidden.T @ error, error.sum(axis=0)]
    return float(loss), np.concatenate([part.ravel() for part in parts])


def train(comm: covey.Communicator, images: Floats, labels: Labels) -> tuple[float, str]:
    held_out = len(labels) // 5
    test = np.arange(held_out)[comm.rank :: comm.size]
    shard = np.arange(held_out, len(labels))[comm.rank :: comm.size]
    steps = comm.all_reduce(len(shard) // BATCH, "min")

    random = np.random.default_rng(comm.rank)
    weights = comm.broadcast(random.normal(0, 0.1, sum(np.prod(shape) for shape in SHAPES)).astype(np.float32))
    on_gpu = None if comm.device is None else comm.window(weights.shape, np.float32, device=comm.device).local

    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for batch in random.permutation(shard)[: steps * BATCH].reshape(steps, BATCH):
            loss, gradient = loss_and_gradient(weights, images[batch], labels[batch])
            if on_gpu is None:
                comm.all_reduce(gradient, "avg")
            else:
                on_gpu.copy_from(gradient)
                gradient = comm.all_reduce(on_gpu, "avg").to_numpy()
            weights -= RATE * gradient
            total += loss
        mean_loss = comm.all_reduce(total / steps, "avg")
        right = comm.all_reduce(int((forward(weights, images[test])[1].argmax(axis=1) == labels[test]).sum()))
        if comm.rank == 0 and (epoch == 1 or epoch % 4 == 0):
            print(f"  epoch {epoch:2}   loss {mean_loss:.3f}   accuracy {right / held_out:.1%} on {held_out} unseen")
    return right / held_out, hashlib.sha256(weights.tobytes()).hexdigest()


def main() -> int:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        sys.exit("The demo takes its data from scikit-learn: pip install scikit-learn")
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    data = (images[order] / 16).astype(np.float32), labels[order]

    gpu = covey.gpu_count() > 0
    print(f"Training on {len(labels)} handwritten digits (Alpaydin and Kaynak, UCI) with {RANKS} ranks.")
    print(f"Gradients are averaged in {'GPU' if gpu else 'host'} memory.", flush=True)
    start = time.monotonic()
    results = covey.spawn(train, RANKS, args=data, device="cuda" if gpu else None)
    if len(set(results)) != 1 or results[0][0] < 0.9:
        sys.exit(f"Training went wrong; each rank's accuracy and weights' hash: {results}")
    print(f"All ranks ended with the same weights, bit for bit, after {time.monotonic() - start:.1f} s.\n", flush=True)
    return subprocess.run([sys.executable, "-m", "covey", "bench", "--quick"]).returncode


if __name__ == "__main__":
    sys.exit(main())
