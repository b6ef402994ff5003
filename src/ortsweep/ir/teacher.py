"""How a teacher is known: a second, frozen model whose graph is part of the training graph, and of no other."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

FOLDER = "teacher"  # beside the student's export, and among its artifacts. The weights have their own names there
PREFIX = "ortsweep/teacher/"  # of its tensors in the training graph
TARGETS = "ortsweep/teacher_logits"  # a row for each label, with as many classes as the student has


def prefixed(named: Mapping[str, T]) -> dict[str, T]:
    """Returns the same under the names that the teacher's tensors have in the training graph."""
    return {PREFIX + name: each for name, each in named.items()}


def unprefixed(named: Mapping[str, T]) -> dict[str, T]:
    """Returns only what belongs to the teacher, under its own names."""
    return {name.removeprefix(PREFIX): each for name, each in named.items() if name.startswith(PREFIX)}
