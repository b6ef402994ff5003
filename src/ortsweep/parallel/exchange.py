"""Python values and arrays of any size, from every rank."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ortsweep.parallel.backends.base import Backend


def all_gather_json(group: Backend, value: Any) -> list[Any]:
    """Returns every rank's `value`, in rank order, as JSON carries it: tuples become lists. All ranks call this."""
    own = json.dumps(value).encode()
    sizes = torch.zeros(group.size, dtype=torch.int64)
    sizes[group.rank] = len(own)
    group.all_gather(sizes)
    text = torch.zeros(int(sizes.sum()), dtype=torch.uint8)
    parts = text.split(sizes.tolist())
    parts[group.rank].numpy()[:] = np.frombuffer(own, np.uint8)
    group.all_gather(text, sizes.tolist())
    return [json.loads(part.numpy().tobytes()) for part in parts]


def as_the_first(group: Backend) -> tuple[bool, Callable[[Any], Any]]:
    """Returns whether this is the first rank, and a function that gives every rank the first one's value."""
    return group.rank == 0, lambda value: all_gather_json(group, value)[0]


def gather_arrays(group: Backend, own: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns all ranks' arrays on rank 0, in rank order, and none on the others. All ranks call this."""
    forms = all_gather_json(group, [(each.shape, each.dtype.name) for each in own])
    if group.rank:
        for each in own:
            group.send(torch.tensor(each), 0)
            group.flush()  # or copies of them all would wait here
        return []
    arrays = list(own)
    for rank in range(1, group.size):
        for shape, dtype in forms[rank]:
            arrays.append(np.empty(shape, dtype))
            group.receive(torch.from_numpy(arrays[-1]), rank)
    return arrays
