"""The fragments of tensors that one rank holds, and gathering them into whole tensors."""

import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ortsweep.checkpoint.extent import Extent, assemble
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.exchange import all_gather_json

_PIECE = 2**22  # elements that are converted or uploaded at a time


class Fragment(NamedTuple):
    """The elements of one tensor that a rank holds: a flat view of its live memory, and where they belong."""

    extent: Extent
    values: Tensor  # flat

    def load(self, whole: np.ndarray) -> None:
        """Overwrites the values with the matching elements of a whole tensor."""
        for first in range(0, len(taken := self.extent.take(whole)), _PIECE):
            piece = viewed(taken[first : first + _PIECE])
            self.values.narrow(0, first, len(piece)).copy_(piece)

    def array(self) -> np.ndarray:
        """Returns the values as float32 on the host, which holds bfloat16 exactly. It may be a view of live memory."""
        return self.values.cpu().float().numpy()


def viewed(array: np.ndarray) -> Tensor:
    """Returns a tensor on the memory of an array, which may be mapped, and in bfloat16. It must not be written to."""
    with warnings.catch_warnings(action="ignore"):  # that it is read-only
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


def on_disk(tensors: Iterable[tuple[str, Extent, np.ndarray]], folder: Path) -> dict[str, Fragment]:
    """Returns those extents of whole float32 tensors, mapped from a file that is deleted when they are."""
    extents: dict[str, Extent] = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for name, extent, whole in tensors:
            extents[name] = extent
            extent.take(whole).tofile(file)
        file.flush()
        if not extents:
            return {}
        values = torch.from_numpy(np.memmap(file, np.float32, "c")).split([each.length for each in extents.values()])
    return dict(zip(extents, map(Fragment, extents.values(), values), strict=True))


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
