"""Judges labels that are plain numbers, once the loss has said that they stand for classes.

The conversion cannot do this: its shards also serve a regression, for which 90210 and -1 are ordinary values.
"""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS, Feed, cut_micro_batches
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError, list_some
from ortsweep.ir.inputs import Input

logger = logging.getLogger(__name__)

_SAMPLES_AT_ONCE = 4096
_FEW_OUTPUTS, _MANY_OUTPUTS, _MOST_OUTPUTS = 20, 1000, 2**24
_SHARE_OF_A_CLASS = 0.1  # from which -1, beside 0 and 1, may well be the negative one of three


def values_of(shards: Shards, feature: str) -> Iterator[np.ndarray]:
    """Yields one tensor of all samples, a chunk at a time."""
    for indices in np.array_split(np.arange(len(shards)), len(shards) // _SAMPLES_AT_ONCE + 1):
        yield shards.read(indices, [feature])[feature]


def count_classes(shards: Shards, feature: str) -> int:
    """Returns how many outputs the labels need as class numbers. Raises UserError if they are codes instead."""
    found: set[int] = set()
    for chunk in values_of(shards, feature):
        found.update(map(int, np.unique(chunk).tolist()))
    used = sorted(found - {IGNORED_LABEL})
    outputs = max([0, *used]) + 1
    # A label at each position is a token or a pixel's class, of which a small dataset may well use few.
    is_sparse = np.prod(shards.features[feature].shape) == 1 and outputs > max(_FEW_OUTPUTS, 2 * len(used))
    if not is_sparse and outputs <= _MOST_OUTPUTS:
        return outputs
    message = (
        f"The labels have {len(used):,} different values ({list_some(map(str, used), 3)}), but as class numbers from "
        f"0 they need {outputs:,} outputs. If they are codes, name them in `data.categorical`. If they are amounts, "
        "set `loss: mse`. If they are meant so, give the factory `model.args.num_outputs`."
    )
    if outputs > min(max(_MANY_OUTPUTS, 100 * len(used)), _MOST_OUTPUTS):
        raise UserError(message)
    logger.warning("%s", message)
    return outputs


def check_minus_one(shards: Shards, feature: str, has_classes: bool) -> None:
    """Counts the labels of -1, which are to be left out. Raises UserError if -1 may be a class instead."""
    counts = np.zeros(4, np.int64)
    for chunk in values_of(shards, feature):
        counts += [each.sum() for each in (chunk == -1, chunk == 0, chunk > 1, chunk != IGNORED_LABEL)]
    missing, zeros, above_one, total = counts.tolist()
    if not missing:
        return
    may_be_third = has_classes and not above_one and missing >= _SHARE_OF_A_CLASS * total
    if may_be_third or not zeros:
        raise UserError(
            f"{shards.folder}: {missing:,} of {total:,} labels are -1, which may be a class or mean "
            '"no label". For a class, name the label in `data.categorical`. Otherwise, empty those cells.'
        )
    logger.warning(
        '%d of %d training labels are -1, which is taken for "no label". The loss and the metrics leave those out. '
        "If it is a class, name the label in `data.categorical`.",
        *(missing, total),
    )


def choose_class_weights(given: Sequence[float] | str, shards: Shards, labels: Input) -> list[float]:
    """Returns a weight for each class, or none. `given` is the key `class_weights`."""
    classes = int(labels.choices or 0)
    if isinstance(given, str):
        return _balanced(Feed(shards, [labels]), classes)
    if given and len(given) != classes:
        raise UserError(
            f"`class_weights` has {len(given)} numbers, but the model has {classes} classes. Give one for each, in the "
            "order of `classes` in dataset.json, or write `balanced`."
        )
    return list(given)


def _balanced(feed: Feed, classes: int) -> list[float]:
    """scikit-learn's, over the classes that occur. The others get 0."""
    counts = np.zeros(classes, np.int64)
    for indices, _ in cut_micro_batches(len(feed), 1024, None):
        labels = feed.batch(indices)[LABELS]
        counts += np.bincount(labels[labels != IGNORED_LABEL], minlength=classes)
    mean = int(counts.sum()) / np.count_nonzero(counts)
    return [float(mean / count) if count else 0.0 for count in counts]
