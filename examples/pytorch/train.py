"""Trains distilgpt2 in each of the given forms, which all print the same losses. It needs torch and transformers.

    torchrun --standalone --nproc-per-node 2 train.py single ddp fsdp tp
    torchrun --standalone --nproc-per-node 4 train.py fsdp+tp --device cuda

Ranks take the GPUs in turn, so several may share one.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import gpt2
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

# A form returns the model to train, which part of each batch this rank takes, and how many parts there are.
Share = tuple[nn.Module, int, int]


def shard_parameters(model: nn.Module, mesh: DeviceMesh) -> None:
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def split_layers(model: nn.Module, mesh: DeviceMesh) -> None:
    plan = {
        "attn.c_attn": ColwiseParallel(),
        "attn.c_proj": RowwiseParallel(),
        "mlp.c_fc": ColwiseParallel(),
        "mlp.c_proj": RowwiseParallel(),
    }
    for block in model.transformer.h:
        gpt2.prepare_for_splitting(block, mesh.size())
        parallelize_module(block, mesh, plan)


def single(model: nn.Module, device: str) -> Share:
    return model, 0, 1


def ddp(model: nn.Module, device: str) -> Share:
    return DistributedDataParallel(model, gradient_as_bucket_view=True), dist.get_rank(), dist.get_world_size()


def fsdp(model: nn.Module, device: str) -> Share:
    shard_parameters(model, init_device_mesh(device, (dist.get_world_size(),)))
    return model, dist.get_rank(), dist.get_world_size()


def tp(model: nn.Module, device: str) -> Share:
    split_layers(model, init_device_mesh(device, (dist.get_world_size(),)))
    return model, 0, 1


def fsdp_and_tp(model: nn.Module, device: str) -> Share:
    mesh = init_device_mesh(device, (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
    split_layers(model, mesh["tensor"])
    shard_parameters(model, mesh["data"])
    return model, mesh["data"].get_local_rank(), mesh["data"].size()


FORMS = {"single": single, "ddp": ddp, "fsdp": fsdp, "tp": tp, "fsdp+tp": fsdp_and_tp}


def train(form: Callable[[nn.Module, str], Share], options: argparse.Namespace) -> Iterator[float]:
    """Yields the loss of each step's whole batch."""
    model, part, parts = form(gpt2.load_model(options.seeded).to(options.device), options.device)
    if options.zero_copy and form not in (single, tp):
        import covey.torch

        covey.torch.zero_copy(model)
    # One foreach call cannot take both the parameters that are split and those that are not.
    optimizer = torch.optim.SGD(model.parameters(), lr=options.learning_rate, foreach=False)
    tokens = gpt2.load_tokens(options.text, options.seeded)
    for batch in gpt2.batches(tokens, options.steps, options.batch, options.length):
        loss = gpt2.loss_of(model, batch.chunk(parts)[part].to(options.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        if form is not single:
            dist.all_reduce(loss)
            loss /= dist.get_world_size()
        yield loss.item()


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("forms", nargs="+", choices=FORMS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="covey")
    parser.add_argument("--zero-copy", action="store_true", help="keep the buffers of DDP and FSDP in Covey's pool")
    parser.add_argument("--seeded", action="store_true", help="start from seeded weights, and download nothing")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("text.txt"))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=8, help="passages a step, over all ranks")
    parser.add_argument("--length", type=int, default=64, help="tokens a passage")
    parser.add_argument("--learning-rate", type=float, default=0.003)
    options = parser.parse_args(arguments)
    ranks = int(os.environ.get("WORLD_SIZE", 0))
    if not ranks:
        parser.error("start it with torchrun")
    if options.batch % ranks:
        parser.error(f"--batch must be a multiple of the number of ranks, {ranks}")
    if "fsdp+tp" in options.forms and ranks % 2:
        parser.error("fsdp+tp splits layers between pairs of ranks, so it needs an even number")
    return options


def main() -> None:
    options = parse_options()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(options.backend)
    is_first = dist.get_rank() == 0
    if is_first:
        print(f"{'seeded' if options.seeded else 'pretrained'} weights, {options.device}, {dist.get_backend()}")
    for name in options.forms:
        if name == "single" and not is_first:
            continue
        for step, loss in enumerate(train(FORMS[name], options)):
            if is_first:
                print(f"{name} step {step} loss {loss:.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
