"""Finds out on a miniature whether a text's results depend on its padding, or on the other texts of its batch."""

import torch
from torch import Tensor

from ortsweep.capture.draws import FixedDraws
from ortsweep.capture.lineage import left_unchanged
from ortsweep.capture.source import Source
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS, POSITION_IDS
from ortsweep.ir.exported import OF_OTHER_TEXTS, OF_PADDING

_SHORT = 12  # tokens


def independence_of(source: Source, vocabulary: int) -> list[str]:
    """Returns which of OF_OTHER_TEXTS and OF_PADDING holds, in training and in evaluation."""
    full = source.inputs[INPUT_IDS].shape[1]
    if any(x.shape[1:] != (full,) for x in source.inputs.values()) or full < 4:
        return []
    short = min(_SHORT, full - 1)

    def run(rows: list[int], texts: list[int], length: int) -> list[Tensor]:
        """The first text's results."""
        is_text = torch.arange(length) < torch.tensor(texts)[:, None]
        known = {ATTENTION_MASK: is_text.long(), POSITION_IDS: torch.arange(length) * is_text}
        ids = (7 * torch.arange(length) + 31 * torch.tensor(rows)[:, None] + 5) % vocabulary
        # Without a mask a text ends at its last label, and more of it may follow.
        tokens = {INPUT_IDS: ids * is_text if ATTENTION_MASK in source.inputs else ids}
        inputs = {name: (known | tokens).get(name, is_text * 0) for name in source.inputs}
        with torch.no_grad(), FixedDraws(), left_unchanged(source.module):
            outputs = [source.run(inputs, training)[0][0] for training in (False, True)]
        return [each[: texts[0]] if each.ndim > 1 else each for each in outputs]

    def agree(one: list[Tensor], other: list[Tensor]) -> bool:
        return all(x.shape == y.shape and (x - y).norm() <= 2e-5 * y.norm() for x, y in zip(one, other, strict=True))

    alone = run([0], [short], short)
    found = {OF_OTHER_TEXTS: run([0, 1], [short, short - 2], short), OF_PADDING: run([0], [short], full)}
    return [name for name, results in found.items() if agree(results, alone)]
