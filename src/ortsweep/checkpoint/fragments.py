"""The fragments of tensors that one rank holds, and gathering them into whole tensors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ortsweep.checkpoint.extent import Extent, assemble
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.exchange import all_gather_json


class Fragment(NamedTuple):
    """The elements of one tensor that a rank holds: a flat view of its live memory, and where they belong."""

    extent: Extent
    values: Tensor  # flat

    def load(self, whole: np.ndarray) -> None:
        """Overwrites the values with the matching elements of a whole tensor."""
        if self.values.is_cuda or self.values.dtype == torch.bfloat16:
            self.values.copy_(torch.tensor(self.extent.take(whole)))
        else:
            self.values.numpy()[:] = self.extent.take(whole)

    def array(self) -> np.ndarray:
        """Returns the values as float32 on the host, which holds bfloat16 exactly. It may be a view of live memory."""
        return self.values.cpu().float().numpy()


def gather_tensors(
    group: Backend, own: Mapping[str, Fragment], names: Iterable[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the named tensors whole on rank 0, one at a time, and nothing on the others.

    All ranks must run through it. Over all ranks, `own` must hold each element once.
    """
    extents = all_gather_json(group, {name: fragment.extent for name, fragment in own.items()})
    for name in names:
        if group.rank:
            if name in own:
                group.send(own[name].values, 0)
                group.flush()  # or copies of all the tensors would wait here
            continue
        parts = [(own[name].extent, own[name].array())] if name in own else []
        for rank in (rank for rank in range(1, group.size) if name in extents[rank]):
            extent = Extent(*extents[rank][name])
            group.receive(values := torch.empty(extent.length), rank)
            parts.append((extent, values.numpy()))
        yield name, assemble(parts)
