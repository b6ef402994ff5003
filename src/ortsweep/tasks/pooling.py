"""Makes one vector of a text from those of its tokens. The padding comes last."""

from collections.abc import Callable

import torch
from torch import Tensor

from ortsweep.data.sentence_files import Pooling


def _weighed(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights.unsqueeze(2)).sum(1)


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return _weighed(tokens, weights) / weights.sum(1, keepdim=True)


def _highest(tokens: Tensor, mask: Tensor) -> Tensor:
    return tokens.masked_fill(mask.unsqueeze(2) == 0, -torch.inf).amax(1)


def _last(tokens: Tensor, mask: Tensor) -> Tensor:
    return _weighed(tokens, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True)).to(mask.dtype))


_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, _: tokens[:, 0],
    "max": _highest,
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: _weighed(tokens, mask) / mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda tokens, mask: _mean(tokens, mask * mask.cumsum(1)),
    "lasttoken": _last,
}


def pooled(tokens: Tensor, mask: Tensor, pooling: Pooling) -> Tensor:
    """Takes [texts, length, width] and the attention mask, and returns [texts, width] for each mode, side by side."""
    parts = [_MODES[mode](tokens, mask.to(tokens.dtype)) for mode in pooling.modes]
    vectors = torch.cat(parts, 1) if parts[1:] else parts[0]
    return torch.nn.functional.normalize(vectors) if pooling.normalizes else vectors
