"""What a program takes for each sample."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Input:
    """One input of a graph, less its batch dimension."""

    name: str
    feature: str  # of the shards. Empty if training computes it, and a feed only has a stand-in
    dtype: str
    shape: Sequence[int | None]  # None where any size will do
    choices: int | None = None  # for classes and tokens: values lie in range(choices)
    is_probability: bool = False  # values lie from 0 to 1
    ignores_minus_one: bool = False  # such a label counts as IGNORED_LABEL
    continues: str | None = None  # for a causal language model's labels, the feature of its tokens
    stand_in: float | None = None  # for one without a feature. By default, values that differ from place to place
