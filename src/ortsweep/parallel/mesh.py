"""A rank's place among the replicas, tensor slices and pipeline stages, and its group along each."""

import itertools
from collections.abc import Iterable

import torch

from ortsweep.parallel.backends.base import Alone, Backend


class Mesh:
    """A rank's groups along the three axes of a layout: `tensor`, `data` and `pipeline`.

    Ranks are numbered with the tensor-parallel rank changing fastest, then the replica, then the stage.

    Every rank makes its mesh at the same point. `Mesh()` is that of a single process.
    """

    def __init__(self, backend: Backend | None = None, data: int = 1, tensor: int = 1, pipeline: int = 1) -> None:
        self.world = world = backend or Alone()
        if min(data, tensor, pipeline) < 1 or data * tensor * pipeline != world.size:
            raise ValueError(f"A layout of {data} x {tensor} x {pipeline} does not have {world.size} ranks.")
        self._stage_size = data * tensor
        self.stage, self._within_stage = divmod(world.rank, self._stage_size)
        self.replica, self.tensor_rank = divmod(self._within_stage, tensor)
        self._groups = {tuple(range(world.size)): world}
        self.tensor = self._group(world.rank - self.tensor_rank + each for each in range(tensor))
        self.data = self._group(world.rank + tensor * (each - self.replica) for each in range(data))
        self.pipeline = self.across(range(pipeline))
        _connect_pairs(self.pipeline)

    def across(self, stages: Iterable[int]) -> Backend:
        """Returns the group of this rank and its counterparts in `stages`. They all ask in the same order."""
        return self._group(self._within_stage + self._stage_size * stage for stage in sorted(set(stages)))

    def _group(self, ranks: Iterable[int]) -> Backend:
        members = tuple(ranks)
        if members not in self._groups:
            self._groups[members] = self.world.subgroup(members)
        return self._groups[members]


def _connect_pairs(group: Backend) -> None:
    """NCCL connects two ranks at their first message, for which the sender does wait. That could jam a pipeline."""
    token = torch.zeros(1, dtype=torch.uint8)
    for source, destination in itertools.permutations(range(group.size), 2):
        if group.rank == source:
            group.send_in_turn(token, destination)
        elif group.rank == destination:
            group.receive(token, source)
