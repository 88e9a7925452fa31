"""distilgpt2 and its data, for train.py."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

NAME = "distilbert/distilgpt2"
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # so that every form gives the same losses


def load_model(seeded: bool) -> nn.Module:
    if not seeded:
        return GPT2LMHeadModel.from_pretrained(NAME, use_cache=False, **NO_DROPOUT).train()
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False, **NO_DROPOUT))  # distilgpt2 is GPT-2 with 6 layers


def load_tokens(path: Path, seeded: bool) -> torch.Tensor:
    """The tokenizer comes from the hub too, so with seeded weights each byte is a token."""
    if seeded:
        return torch.tensor(list(path.read_bytes()))
    return torch.tensor(AutoTokenizer.from_pretrained(NAME)(path.read_text(encoding="utf-8"))["input_ids"])


def batches(tokens: torch.Tensor, steps: int, rows: int, length: int) -> Iterator[torch.Tensor]:
    """The same on every rank: passages of `length` tokens and the one that follows."""
    if len(tokens) <= length:
        raise ValueError(f"the text has {len(tokens)} tokens, too few for passages of {length}; lower --length")
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        starts = torch.randint(len(tokens) - length, (rows, 1), generator=generator)
        yield tokens[starts + torch.arange(length + 1)]


def loss_of(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    logits = model(batch[:, :-1]).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def as_linear(weight: torch.Tensor, bias: torch.Tensor) -> nn.Linear:
    """PyTorch's tensor parallelism splits nn.Linear, and GPT-2's own layers hold the transposed weight."""
    linear = nn.Linear(*weight.shape, device="meta")
    linear.weight = nn.Parameter(weight.detach().T.contiguous())
    linear.bias = nn.Parameter(bias.detach())
    return linear


def prepare_for_splitting(block: nn.Module, parts: int) -> None:
    """Lays a block out so that each of `parts` equal slices of its attention holds whole heads."""
    attention = block.attn
    if attention.num_heads % parts:
        raise ValueError(f"{attention.num_heads} heads cannot be split among {parts} ranks")
    # From all queries, all keys and all values to each part's queries, keys and values.
    order = torch.arange(3 * attention.embed_dim).view(3, parts, -1).transpose(0, 1).flatten()
    attention.c_attn = as_linear(attention.c_attn.weight[:, order], attention.c_attn.bias[order])
    attention.split_size //= parts
    attention.c_proj = as_linear(attention.c_proj.weight, attention.c_proj.bias)
    block.mlp.c_fc = as_linear(block.mlp.c_fc.weight, block.mlp.c_fc.bias)
    block.mlp.c_proj = as_linear(block.mlp.c_proj.weight, block.mlp.c_proj.bias)
