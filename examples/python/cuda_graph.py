# needs a GPU
"""Captures an all-reduce of PyTorch tensors in a CUDA graph.  python cuda_graph.py"""

import torch

import covey


def work(comm: covey.Communicator) -> float:
    torch.cuda.set_device(comm.device)
    x = torch.full((1024,), comm.rank + 1.0, dtype=torch.bfloat16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        comm.all_reduce(x)
    for _ in range(3):
        graph.replay()
    return float(x[0])


print(covey.spawn(work, 2, device="cuda"))
