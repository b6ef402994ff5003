"""The guard's record. A job that only reuses one does without torch."""

from typing import NamedTuple


class Verdict(NamedTuple):
    """What the guard found."""

    judge: str
    largest_error: float  # of any result, as a share of its norm
    difference: str | None = None  # what differs, if anything does by more than rounding
    cause: str | None = None  # the likely one, and the way out
    unchecked: str | None = None  # why the gradients could not be judged
    ignores_padding: bool = False  # so that texts may be cut short of their padding
    runs_unpadded: bool = False  # even as one row of tokens
    mixes_samples: bool = False  # so that the size of a micro-batch changes what is learnt
    held_out_batch_size: int | None = None  # for all trials, if the size would change the held-out figures
    is_of_this_data: bool = False  # other samples might give another verdict
