"""The order of a pipeline stage's work within one update."""

from typing import Literal, NamedTuple


class Pass(NamedTuple):
    """The forward or the backward pass of one micro-batch through one stage."""

    direction: Literal["forward", "backward"]
    micro_batch: int


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> list[Pass]:
    """Synchronous 1F1B. At most `stages - stage` micro-batches have had their forward pass and not their backward."""
    if not 0 <= stage < stages or micro_batches < 1:
        raise ValueError(f"There is no schedule for stage {stage} of {stages} with {micro_batches} micro-batches.")
    lead = stages - stage - 1
    passes = []
    for number in range(micro_batches + lead):
        if number < micro_batches:
            passes.append(Pass("forward", number))
        if number >= lead:
            passes.append(Pass("backward", number - lead))
    return passes
