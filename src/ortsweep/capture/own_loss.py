"""What a model of transformers adds to the cross-entropy when it is given labels, such as a router's balancing loss."""

from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def logits_and_own_loss(model: Any, arguments: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
    """Runs a language model with its cross-entropy set to zero, so that its own code leaves the other terms.

    There are none if its loss is not built on one cross-entropy.
    """
    labels = arguments.get("decoder_input_ids", arguments["input_ids"])  # only their shape counts
    with mock.patch("torch.nn.functional.cross_entropy", side_effect=lambda *_, **__: torch.zeros(())) as left_out:
        result = model(**arguments, labels=labels)
    return result.logits, result.loss if left_out.call_count == 1 else None
