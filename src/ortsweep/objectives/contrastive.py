"""Each anchor is to pick its positive among all positives and negatives of the global batch, by their cosines."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ortsweep.config.losses import LossRules
from ortsweep.data.loader.feed import Feed
from ortsweep.data.readers.pairs import IS_TEXT
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.inputs import Input
from ortsweep.ir.program import LOSS_SUM
from ortsweep.objectives.objective import Predicted
from ortsweep.objectives.retrieval import SCORES_AT_ONCE, identities_in, retrieve
from ortsweep.objectives.two_passes import TwoPasses
from ortsweep.tasks.embedding import columns_of_vectors

if TYPE_CHECKING:
    from torch import Tensor

    from ortsweep.tasks.task import Columns


class Contrastive(TwoPasses):
    """A group is an anchor, its positive and any negatives. Its term counts once for each of its samples."""

    optional_flags: ClassVar = (IS_TEXT,)

    def of_all(self, outputs: "Tensor", batch: Mapping[str, "Tensor"]) -> "Tensor":
        import torch
        from torch.nn import functional
        from torch.utils.checkpoint import checkpoint

        groups = functional.normalize(outputs.flatten(1)).unflatten(0, (-1, self.together))
        anchors, documents = self.args["scale"] * groups[:, 0], groups[:, 1:].flatten(0, 1)
        own = torch.arange(len(groups), device=outputs.device) * (self.together - 1)

        def loss_of(rows: slice) -> "Tensor":
            scores = anchors[rows] @ documents.T
            if IS_TEXT in batch:
                scores = scores.where(batch[IS_TEXT].view(len(groups), -1)[:, 1:].flatten(), -torch.inf)
            return self.together * functional.cross_entropy(scores, own[rows], reduction="sum")

        if (step := max(SCORES_AT_ONCE // len(documents), 1)) >= len(groups):
            return loss_of(slice(None))
        # The scores of a large batch would take more memory than the model's activations.
        blocks = (slice(first, first + step) for first in range(0, len(groups), step))
        return torch.stack([checkpoint(loss_of, rows, use_reentrant=False) for rows in blocks]).sum()

    def of_held_out(self, outputs: np.ndarray, shards: Shards, inputs: Sequence[Input]) -> dict[str, float]:
        """Each anchor meets all held-out documents, and not those of one batch."""
        identities = identities_in(Feed(shards, [each for each in inputs if each.feature]))
        flags = self.feed_of_all(shards, inputs).batch(np.arange(len(outputs)))
        is_text = flags.get(IS_TEXT, np.ones(len(outputs), bool)).reshape(-1, self.together)
        vectors = outputs.reshape(len(outputs), -1)
        losses, ranks = retrieve(vectors, identities.reshape(is_text.shape), is_text, self.args["scale"])
        figures = {"recall_at_1": ranks <= 1, "recall_at_10": ranks <= 10, "mrr": 1 / ranks}
        means = {name: float(np.where(np.isnan(losses), np.nan, each).mean()) for name, each in figures.items()}
        return {LOSS_SUM: self.together * float(losses.sum()), **means}

    def columns(self, predicted: Predicted) -> "Columns":
        return columns_of_vectors(predicted.outputs)


RULES = LossRules(
    figures={"recall_at_1": "max", "recall_at_10": "max", "mrr": "max"},
    tasks=("embedding",),
    has_labels=False,
    together=2,
    args={"scale": 20.0},
    scaling_args=("scale",),
    grows_with_batch=True,
)
OBJECTIVE = Contrastive
