"""A small vision transformer, for images of shape [channels, height, width]."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ortsweep.models.transformer import Layer


class VisionTransformer(nn.Module):
    """Maps images to `num_outputs` values each, from the mean over their patches."""

    def __init__(self, embed: nn.Conv2d, patches: int, blocks: list[Layer], num_outputs: int) -> None:
        super().__init__()
        self.embed = embed
        self.positions = nn.Parameter(0.2 * torch.randn(patches, embed.out_channels))
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(embed.out_channels)
        self.head = nn.Linear(embed.out_channels, num_outputs)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embed(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.norm(self.blocks(patches)).mean(dim=1))


def vit(
    input_shape: Sequence[int],
    num_outputs: int,
    patch: int = 4,
    width: int = 64,
    layers: int = 2,
    heads: int = 4,
    dropout: float = 0.0,
) -> nn.Module:
    """Returns a vision transformer. `patch` is the side of a patch in pixels, and must divide the image's size."""
    channels, rows, columns = input_shape
    if rows % patch or columns % patch:
        raise ValueError(f"patch {patch} must divide the image's size, {rows} x {columns}")
    embed = nn.Conv2d(channels, width, patch, stride=patch)
    blocks = [Layer(width, heads, dropout, bias=True) for _ in range(layers)]
    return VisionTransformer(embed, (rows // patch) * (columns // patch), blocks, num_outputs)
