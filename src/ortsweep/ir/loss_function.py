"""What is known of a loss that the user wrote as a function, and the names in its graph."""

from collections.abc import Sequence
from dataclasses import dataclass

FUNCTION_SCOPE = "ortsweep/function"  # of the names of its nodes
OUTPUTS = f"{FUNCTION_SCOPE}/outputs"
TARGETS = f"{FUNCTION_SCOPE}/labels"
LOSSES = f"{FUNCTION_SCOPE}/losses"

# The built-in losses that stand for the kinds of labels.
CLASSES, FLAGS, NUMBERS = "cross_entropy", "bce_with_logits", "mse"


@dataclass(frozen=True)
class LossForm:
    """How the function is called, and what it returns."""

    like: str = NUMBERS  # the loss whose labels, metrics and predictions it has
    # For a sample, if the model has not one output for each number. Then no metric or unit is known.
    own_labels: Sequence[int] | None = None
    class_axis: int = -1  # of the outputs
    label_shape: Sequence[int] | None = None  # in which it takes a sample's labels, if they are reshaped
    is_per_sample: bool = False  # and not for each label
    sees_ignored: bool = False  # otherwise such a label is 0 to it
    allows_ignored: bool = True  # what stands at such a label never counts
