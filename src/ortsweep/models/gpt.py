"""A GPT-2 style language model whose output layer is its token embedding."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ortsweep.models.transformer import Layer


class GPT(nn.Module):
    """Maps token ids [batch, length] to the logits of each next token, [batch, length, vocabulary]."""

    causal_mask: Tensor

    def __init__(self, tokens: nn.Embedding, context: int, blocks: list[Layer], dropout: float, bias: bool) -> None:
        super().__init__()
        self.tokens = tokens
        self.positions = nn.Parameter(torch.empty(context, tokens.embedding_dim))
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(tokens.embedding_dim, bias=bias)
        self.register_buffer("causal_mask", torch.full((context, context), -torch.inf).triu(1))

    def forward(self, input_ids: Tensor) -> Tensor:
        length = input_ids.shape[1]
        x = self.dropout(self.tokens(input_ids) + self.positions[:length])
        mask = self.causal_mask[:length, :length]
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x) @ self.tokens.weight.T


def gpt(
    input_shape: Sequence[int],
    num_outputs: int,
    width: int = 128,
    layers: int = 4,
    heads: int = 4,
    dropout: float = 0.0,
    bias: bool = False,
) -> nn.Module:
    """Returns a GPT. `input_shape` is [context], and `num_outputs` the size of the vocabulary."""
    (context,) = input_shape
    blocks = [Layer(width, heads, dropout, bias) for _ in range(layers)]
    model = GPT(nn.Embedding(num_outputs, width), context, blocks, dropout, bias)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            # The layers that write to the residual stream start smaller, so that its variance is the same at any depth.
            adds_to_residual = name.endswith(("output.weight", "contract.weight"))
            nn.init.normal_(weight, std=0.02 * (2 * layers) ** -0.5 if adds_to_residual else 0.02)
        elif name.endswith("bias"):
            nn.init.zeros_(weight)
    return model
