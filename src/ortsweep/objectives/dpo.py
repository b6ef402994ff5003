"""Direct preference optimization: an answer's reward is `beta` times its gain in log-probability over the reference."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ortsweep.config.losses import LossRules
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.objectives.cross_entropy import CrossEntropy
from ortsweep.objectives.objective import INITIAL_OUTPUT, input_of
from ortsweep.objectives.pairs import Pairs
from ortsweep.objectives.two_passes import OUTPUT

if TYPE_CHECKING:
    from torch import Tensor

    from ortsweep.data.convert import Conversion
    from ortsweep.data.readers.source import Source


class DirectPreferences(Pairs, CrossEntropy):
    """Its OUTPUT is the log-probability of each answer. The reference's is that of the initial weights."""

    compares_with_initial = True
    # The guard pairs unrelated texts, whose margin would saturate the loss at the usual value.
    beta_of_the_guard: ClassVar[float] = 0.005

    def read(self, conversion: "Conversion") -> "Source":
        from ortsweep.data.readers.preferences import read_preferences

        return read_preferences(conversion, has_labels=True)

    def labels(self, feature: str, shape: Sequence[int]) -> Input:
        if len(shape) != 2:
            raise UserError("It needs a language model's scores for each token. For a reward model use `pairwise`.")
        return super().labels(feature, shape)

    def further_inputs(self, shape: Sequence[int]) -> list[Input]:
        (beta,) = super().further_inputs(shape)
        return [replace(beta, stand_in=self.beta_of_the_guard), Input(INITIAL_OUTPUT, "", "float32", [])]

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        of_tokens = n.Reshape(n.Neg(CrossEntropy.losses(self, n, output, labels)), n.Shape(LABELS))
        gains = n.Sub(n.ReduceSum(of_tokens, [1], keepdims=0, output=OUTPUT), INITIAL_OUTPUT)
        return self.of_gains(n, gains)

    def of_gains(self, n: Nodes, gains: str) -> str:
        return self.of_rewards(n, n.Mul(gains, input_of("beta")))

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        import torch

        labels = batch[LABELS]
        scores = output.clamp_min(torch.finfo(torch.float32).tiny).log() if is_activated else output
        of_tokens = torch.nn.functional.cross_entropy(
            scores.reshape(labels.numel(), -1), labels.ravel(), ignore_index=IGNORED_LABEL, reduction="none"
        )
        return self.reference_of_gains(-of_tokens.view(labels.shape).sum(1) - batch[INITIAL_OUTPUT], batch)

    def reference_of_gains(self, gains: "Tensor", batch: Mapping[str, "Tensor"]) -> "Tensor":
        return self.reference_of_rewards(gains * batch[input_of("beta")], batch)

    def rewards(self, outputs: np.ndarray, batch: Batch) -> np.ndarray:
        return np.asarray(self.args["beta"] * (outputs - batch[INITIAL_OUTPUT]))

    def figures_from_loss(self, loss: float) -> dict[str, float]:
        return {}


RULES = LossRules(
    figures={"ranked_right": "max", "reward_margin": "max"},
    tasks=("causal_lm",),
    together=2,
    reads_data=True,
    args={"beta": 0.1},
    has_dropout=False,
)
OBJECTIVE = DirectPreferences
