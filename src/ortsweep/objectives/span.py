"""The mean of two cross-entropies over a text's tokens: that of an answer's start, and that of its end."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto

from ortsweep.config.losses import LossRules
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.question_windows import END, START
from ortsweep.data.readers.text import ATTENTION_MASK
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor

_NEVER = np.float32(-1e30)  # the logit of padding


class Span(Objective):
    """The output is [samples, tokens, 2]. The labels mark tokens, so they hold however a text is cut or padded."""

    ignores_labels = skips_padding = True

    def labels(self, feature: str, shape: Sequence[int]) -> Input:
        if list(shape[1:]) != [2]:
            raise UserError("It needs two scores for each token: as the answer's start, and as its end.")
        return Input(LABELS, feature, "int64", list(shape[:1]), choices=START + END + 1)

    def further_inputs(self, shape: Sequence[int]) -> list[Input]:
        return [Input(ATTENTION_MASK, ATTENTION_MASK, "int64", list(shape[:1]))]

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        # Starts and ends get rows of their own. A mask that was applied token by token would be lost with the padding.
        shape = n.Concat([-1], n.Shape(LABELS, start=1), axis=0)

        def as_rows(starts: str, ends: str) -> str:
            return n.Reshape(n.Concat(n.Unsqueeze(starts, [1]), n.Unsqueeze(ends, [1]), axis=1), shape)

        is_padding = n.Equal(n.Cast(as_rows(ATTENTION_MASK, ATTENTION_MASK), to=TensorProto.INT64), 0)
        logits = n.Where(is_padding, _NEVER, n.Reshape(n.Transpose(output, perm=[0, 2, 1]), shape))
        is_label = as_rows(*(n.Or(n.Equal(LABELS, side), n.Equal(LABELS, START + END)) for side in (START, END)))
        return n.Where(is_label, n.Mul(n.LogSoftmax(logits, axis=-1), np.float32(-0.5)), np.float32(0))

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        logs = output.masked_fill(batch[ATTENTION_MASK][..., None] == 0, -np.inf).log_softmax(1)
        labels = batch[LABELS].clamp(min=0)
        return -(logs[..., 0][labels & START > 0].sum() + logs[..., 1][labels & END > 0].sum()) / 2

    def count(self, batch: Batch) -> int:
        return len(batch[LABELS])


RULES = LossRules(tasks=("question_answering",))
OBJECTIVE = Span
