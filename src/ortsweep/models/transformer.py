"""The pre-norm transformer block that the vision transformer and the GPT share."""

import torch
from torch import Tensor, nn


class Attention(nn.Module):
    """Multi-head self-attention over [batch, length, width]. A mask is added to the scores."""

    def __init__(self, width: int, heads: int, dropout: float, bias: bool) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width {width} must be a multiple of heads {heads}")
        self.heads, self.head_width = heads, width // heads
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(width, width, bias=bias)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        batch, length, _ = x.shape
        query, key, value = (
            part.reshape(batch, length, self.heads, self.head_width)
            for part in self.qkv(x).split(self.heads * self.head_width, dim=2)
        )
        scores = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) * self.head_width**-0.5
        weights = self.dropout(torch.softmax(scores if mask is None else scores + mask, dim=-1))
        return self.output((weights @ value.transpose(1, 2)).transpose(1, 2).reshape(batch, length, -1))


class Layer(nn.Module):
    """Attention and then an MLP, each with a LayerNorm before it and a residual connection around it."""

    def __init__(self, width: int, heads: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.attention = Attention(width, heads, dropout, bias)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.expand = nn.Linear(width, 4 * width, bias=bias)
        self.contract = nn.Linear(4 * width, width, bias=bias)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), mask))
        return x + self.dropout(self.contract(nn.functional.gelu(self.expand(self.mlp_norm(x)))))
