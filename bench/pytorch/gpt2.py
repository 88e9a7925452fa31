"""A decoder of GPT-2's shape."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    vocabulary: int
    context: int


# GPT-2's 124 million parameters, with its vocabulary padded to a multiple of 64, as is usual for speed.
SHAPES = {"gpt2": Shape(12, 768, 12, 50304, 1024), "tiny": Shape(2, 64, 2, 256, 16)}


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.before_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after_attention = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.before_attention(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        attended = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts), is_causal=True)
        x = x + self.after_attention(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Decoder(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(shape.vocabulary, shape.width))
        self.positions = nn.Parameter(0.02 * torch.randn(shape.context, shape.width))
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each token from those before it. The output layer shares the words' weights."""
        x = self.blocks(functional.embedding(tokens[:, :-1], self.words) + self.positions)
        logits = functional.linear(self.norm(x), self.words)
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
