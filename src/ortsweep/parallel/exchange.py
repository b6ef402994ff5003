"""Small Python values, from every rank to every rank."""

import json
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
