"""Follows a graph's nodes in the order in which they run, and adds up the tensors that exist at each."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ortsweep.compiler.footprint.tensor_sizes import Size
from ortsweep.memory.footprint import Line

_BATCH_SIZES = np.unique(np.round(2 ** np.arange(0, 20, 0.5)).astype(np.int64))  # at which the peak is looked for


class NodeUse(NamedTuple):
    """One node, as far as memory goes."""

    reads: Sequence[str]
    writes: Sequence[str]
    is_view: bool  # its results lie in the memory of what it reads first
    workspace: Line = (0, 0)  # that it needs only while it runs


def live_bytes(
    steps: Sequence[NodeUse],
    sizes: Mapping[str, Size],
    elsewhere: Collection[str],
    held: Collection[str],
    handover: int | None,
) -> np.ndarray:
    """Returns a row for each step: the live bytes that do not depend on the batch, and those for each sample.

    A tensor lives from the step that writes it, or from the start, to the last that reads it or a view of it. Those
    in `held` live to the end, as do all that outlive the step `handover`. Those in `elsewhere`, such as weights and
    gradients, are not counted.
    """
    owner: dict[str, str] = {}
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for number, step in enumerate(steps):
        for name in step.reads:
            last[owner.get(name, name)] = number
        for name in step.writes:
            if step.is_view and name not in elsewhere and name not in held:
                owner[name] = owner.get(step.reads[0], step.reads[0])
            else:
                first[name] = last[name] = number
    last |= {name: len(steps) - 1 for name in held if name in last}
    if handover is not None:
        last |= {name: len(steps) - 1 for name, end in last.items() if first.get(name, 0) <= handover < end}

    counted = [name for name in last if name not in elsewhere and name in sizes]
    line_of = {size: size.line() for size in set(sizes.values())}
    lines = np.array([line_of[sizes[name]] for name in counted], np.int64).reshape(-1, 2)
    changes = np.zeros((len(steps) + 1, 2), np.int64)
    np.add.at(changes, [first.get(name, 0) for name in counted], lines)
    np.subtract.at(changes, [last[name] + 1 for name in counted], lines)
    return np.asarray(changes.cumsum(0)[:-1] + np.array([step.workspace for step in steps], np.int64))


def highest_lines(live: np.ndarray) -> list[Line]:
    """Returns the few rows of `live_bytes` that are the highest at some batch size."""
    highest = (live[:, :1] + live[:, 1:] * _BATCH_SIZES.astype(float)).argmax(0)
    return list(live[np.unique(highest)].tolist())
