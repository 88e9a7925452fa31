"""A sharded Adam step inside a reduce-scatter.  python fused_optimizer.py [--gpu] [--ranks 2 4]

The prologue scales each rank's gradients. The epilogue takes their sum straight to this rank's shard of the weights, so
the summed gradients are never stored. One C source serves both kinds of memory; for the host it needs a C compiler.
"""

import argparse
import ctypes
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import covey

SHARD, STEPS, RATE = 5000, 3, 0.01

PARAMETERS = "float scale, float rate, const float *weights, float *mean, float *square"
PROLOGUE = f"float prologue(float x, uint64_t i, {PARAMETERS}) {{ return x * scale; }}"
EPILOGUE = f"""
float epilogue(float x, uint64_t i, {PARAMETERS})
{{
    mean[i] = 0.9f * mean[i] + 0.1f * x;
    square[i] = 0.99f * square[i] + 0.01f * (x * x);
    return weights[i] - rate * mean[i] / (sqrtf(square[i]) + 1e-8f);
}}
"""


def make_op(on_gpu: bool) -> covey.Op:
    if on_gpu:
        return covey.Op(prologue=PROLOGUE, epilogue=EPILOGUE, parameters=PARAMETERS, name="adam")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "adam.so"))
        command = ["cc", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "-o", path, "-x", "c", "-", "-lm"]
        subprocess.run(
            command, input=f"#include <math.h>\n#include <stdint.h>\n{PROLOGUE}{EPILOGUE}".encode(), check=True
        )
        library = ctypes.CDLL(path)
    number, array = ctypes.c_float, ctypes.POINTER(ctypes.c_float)
    for function in library.prologue, library.epilogue:
        function.restype, function.argtypes = number, (number, ctypes.c_uint64, number, number, array, array, array)
    return covey.Op(host_prologue=library.prologue, host_epilogue=library.epilogue, parameters=PARAMETERS, name="adam")


def gradients(rank: int, size: int, step: int) -> NDArray[np.float32]:
    return np.random.default_rng([rank, step]).standard_normal(size * SHARD, np.float32)


def rate_at(step: int) -> float:
    return float(RATE * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step))


def train_unfused(size: int) -> NDArray[np.float32]:
    weights, mean, square = np.zeros((3, size * SHARD), np.float32)
    for step in range(1, STEPS + 1):
        x = sum(gradients(rank, size, step) * (1 / size) for rank in range(size))
        mean, square = 0.9 * mean + 0.1 * x, 0.99 * square + 0.01 * (x * x)
        weights = weights - rate_at(step) * mean / (np.sqrt(square) + 1e-8)
    return np.asarray(weights)


def work(comm: covey.Communicator, adam: covey.Op, on_gpu: bool) -> Any:
    device, stream = (comm.device, covey.Stream(comm.device)) if on_gpu else (None, None)
    weights, x = (covey.zeros(comm.size * SHARD, np.float32, device) for _ in range(2))
    mean, square, updated = (covey.zeros(SHARD, np.float32, device) for _ in range(3))
    shard = weights[comm.rank * SHARD : (comm.rank + 1) * SHARD]

    for step in range(1, STEPS + 1):
        if on_gpu:
            x.copy_from(gradients(comm.rank, comm.size, step), stream)
        else:
            x[:] = gradients(comm.rank, comm.size, step)
        arguments = (1 / comm.size, rate_at(step), shard, mean, square)
        comm.reduce_scatter(x, op=adam, args=arguments, out=updated, stream=stream)
        comm.all_gather(updated, out=weights, stream=stream)
        comm.synchronize()
    return weights.to_numpy(stream) if on_gpu else weights


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--ranks", type=int, nargs="+", default=[4])
    options = parser.parse_args()
    arguments = (make_op(options.gpu), options.gpu)
    for ranks in options.ranks:
        results = covey.spawn(work, ranks, args=arguments, threads=True, device="cuda" if options.gpu else None)
        assert all(np.array_equal(result, train_unfused(ranks)) for result in results)
        print(f"{ranks} ranks took {STEPS} steps, to the same bits as the unfused optimizer")
