"""A reward model: its one output is the reward."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ortsweep.config.losses import LossRules
from ortsweep.data.readers.rows import files_to_predict_on, identifiers_in, in_groups
from ortsweep.errors import UserError
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.objectives.objective import Predicted
from ortsweep.objectives.pairs import Pairs

if TYPE_CHECKING:
    from torch import Tensor

    from ortsweep.data.convert import Conversion
    from ortsweep.data.readers.source import Source
    from ortsweep.tasks.task import Columns, Prediction, Predictions


class Pairwise(Pairs):
    """It reads the same files as DPO, and needs no labels."""

    def read(self, conversion: "Conversion") -> "Source":
        from ortsweep.data.readers.preferences import read_preferences

        return read_preferences(conversion, has_labels=False)

    def further_inputs(self, shape: Sequence[int]) -> list[Input]:
        if math.prod(shape) != 1:
            raise UserError(f"`loss: pairwise` needs one number for each sample, and the model gives {list(shape)}.")
        return []

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        return self.of_rewards(n, n.Reshape(output, [-1]))

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        return self.reference_of_rewards(output.ravel(), batch)

    def columns(self, predicted: Predicted) -> "Columns":
        return {"reward": predicted.outputs.ravel()}

    def predict(self, prediction: "Prediction") -> "Predictions":
        """Yields each row's reward, or those of its two answers."""
        from ortsweep.data.readers.preferences import NewAnswers
        from ortsweep.data.readers.unlabelled import NewSamples

        prediction.refuse_generating()
        new, passed_on = NewAnswers(prediction.folder, prediction.description), None
        records = new.records(files_to_predict_on(prediction.source), prediction.sheet)
        for group in in_groups(records, 32):
            columns: Columns = {
                name: prediction.scores(batch).ravel()
                for name, batch in new.batches(group, prediction.takes_any_length).items()
            }
            passed_on = list(cells := identifiers_in(group, passed_on))
            yield NewSamples({}, np.ones(len(group), bool), identifiers=cells), columns, passed_on
        new.warn_of_truncation(prediction.source)


RULES = LossRules(
    figures={"ranked_right": "max", "reward_margin": "max"},
    tasks=("sequence_classification",),
    has_labels=False,
    together=2,
    reads_data=True,
)
OBJECTIVE = Pairwise
