"""Triton's and CuPy's own kernels reach their peers through a window's pointer tables."""

import importlib.util
import subprocess

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

# Each rank sums the parts in rank order, between two barriers on its stream.
TRITON = """
import torch, triton, triton.language as tl
import covey

@triton.jit
def add_parts(pointers, out, count, RANKS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(RANKS):
        part = tl.load(pointers + rank).to(tl.pointer_type(tl.float32))
        total += tl.load(part + index, mask=index < count, other=0.0)
    tl.store(out + index, total, mask=index < count)

def work(comm):
    torch.cuda.set_device(comm.device)
    with torch.cuda.stream(torch.cuda.Stream()):
        window = comm.window(1000, torch.float32, comm.device)
        base = torch.arange(1000.0, device="cuda")
        inputs = [base * (comm.rank + 1) + turn for turn in range(2)]
        outputs = [torch.empty_like(base) for _ in range(2)]
        assert type(window.pointers) is torch.Tensor
        for rank in range(comm.size):  # loading waits for running kernels, so it comes first, a rank at a time
            if rank == comm.rank:
                add_parts[(4,)](window.pointers, outputs[0], 1000, comm.size, 256)
                torch.cuda.current_stream().synchronize()
            comm.barrier()
        for x, out in zip(inputs, outputs):
            window.put(x, comm.rank)
            comm.barrier(stream=torch.cuda.current_stream())
            add_parts[(4,)](window.pointers, out, 1000, comm.size, 256)
            comm.barrier(stream=torch.cuda.current_stream())
        comm.synchronize()
        comm.barrier()
        for turn, out in enumerate(outputs):
            assert out.tolist() == [i * sum(range(comm.size + 1)) + turn * comm.size for i in range(1000)]

for ranks in (2, 4, 8):
    covey.spawn(work, ranks, device="cuda", threads=True, timeout=60)
"""

# Each rank stores into its row of every part, and then adds to that rank's signal.
CUPY = """
import cupy, numpy as np
import covey

spread = cupy.RawKernel('''
extern "C" __global__ void spread(int **parts, unsigned long long **signals, int rank, int turn) {
    parts[blockIdx.x][(turn * gridDim.x + rank) * blockDim.x + threadIdx.x] = 1000 * rank + 100 * turn + threadIdx.x;
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd_system(signals[blockIdx.x] + turn, 1ull);
}''', "spread")

def work(comm):
    with cupy.cuda.Device(comm.device), cupy.cuda.Stream(non_blocking=True) as stream:
        window = comm.window((2, comm.size, 32), "int32", comm.device)
        tables = cupy.from_dlpack(window.pointers), cupy.from_dlpack(window.signal_pointers)
        for rank in range(comm.size):  # loading waits for running kernels, so it comes first, a rank at a time
            if rank == comm.rank:
                spread.compile()
            comm.barrier()
        for turn in range(2):
            spread((comm.size,), (32,), (*tables, np.int32(comm.rank), np.int32(turn)))
            comm.barrier()
            window.wait(turn, comm.size, stream=stream)
            found = window.local.to_numpy(stream)[turn]
            comm.check()
            assert np.array_equal(found, 1000 * np.arange(comm.size)[:, None] + 100 * turn + np.arange(32))
            assert window.read_signal(turn) == comm.size

for ranks in (2, 4, 8):
    covey.spawn(work, ranks, device="cuda", threads=True, timeout=60)
"""


@pytest.mark.parametrize(
    ("modules", "program"), [(("torch", "triton"), TRITON), (("cupy",), CUPY)], ids=["triton", "cupy"]
)
def test_a_framework_kernel_is_right_twice_in_a_row(modules, program, script):
    for module in modules:
        if not importlib.util.find_spec(module):
            pytest.skip(f"{module} is not installed")
    subprocess.run(script(program), check=True, timeout=250)
