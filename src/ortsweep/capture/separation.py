"""Keeps the documents that are packed into one sample from attending to each other, in a Hugging Face model."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from unittest import mock

import torch
from torch import Tensor

from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS, POSITION_IDS


def attending_within_documents(position_ids: Tensor, attention_mask: Tensor) -> AbstractContextManager[object]:
    """Narrows transformers' causal mask, on which its sliding windows build too, to each token's own document.

    transformers can do this itself, but that cannot be exported, and it makes the whole mask depend on the data. Here
    the causal part stays constant, so the attention kernels still skip the keys that it hides.
    """
    places = torch.arange(position_ids.shape[1])
    # Padding sees the tokens before it, since it is hidden even from itself.
    first_keys = ((places - position_ids) * attention_mask)[:, None, :, None]

    def is_visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first_keys)

    return mock.patch("transformers.masking_utils.causal_mask_function", is_visible)


@torch.no_grad()
def keeps_documents_apart(module: Callable[..., Tensor], inputs: Mapping[str, Tensor]) -> bool:
    """Takes a sample's halves for two documents, and says whether the second gets the scores that it gets alone."""
    tokens = inputs[INPUT_IDS][:1]
    half, places = tokens.shape[1] // 2, torch.arange(tokens.shape[1])[None]
    together = {
        INPUT_IDS: tokens,
        POSITION_IDS: places - half * (places >= half),
        ATTENTION_MASK: torch.ones_like(tokens),
    }
    alone = module(**{name: x[:, half:] for name, x in together.items()})
    return bool((module(**together)[:, half:] - alone).norm() <= 1e-4 * alone.norm())
