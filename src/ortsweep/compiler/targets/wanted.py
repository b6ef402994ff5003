"""Names the graphs that can be built from a program."""

from typing import NamedTuple

LACKING_KEY = "ortsweep.not_in_torch"  # metadata that lists the nodes which the torch executor cannot run


class Wanted(NamedTuple):
    """Names one graph that can be built."""

    # "train", "evaluate", "judge", "train_unpadded", or "train_masked": like that, but torch's attention gets rows
    purpose: str
    target: str  # "native", "cpu", "cuda" or "torch"
    stage: int | None = None  # of the pipeline. None stands for the whole model

    def __str__(self) -> str:
        return f"{self.purpose}_{self.target}" + f"_stage{self.stage}" * (self.stage is not None)
