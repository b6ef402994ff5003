"""Has the initial weights score the training samples, for an objective that compares with them.

The trial's own ranks do that before the first update, with the kernels and the precision that will train. So no second
model is loaded, the work is spread over all replicas, and the first margins are 0.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch

from ortsweep.data.loader.feed import Feed
from ortsweep.data.loader.order import members_of
from ortsweep.data.loader.randomness import dropout_keys
from ortsweep.ir.lengths import Lengths
from ortsweep.ir.program import DROPOUT_KEYS, UPDATE_KEY
from ortsweep.objectives.two_passes import OUTPUT
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.protocol import Values, tensor_in
from ortsweep.runtime.turns import give_way
from ortsweep.training.stage_runner import StageRunner


class InitialPass:
    """All ranks of the mesh make each call, and get the result. `open_runner` returns one that only runs forward."""

    def __init__(
        self,
        open_runner: Callable[[], StageRunner],
        feed: Feed,
        lengths: Lengths | None,
        mesh: Mesh,
        batch_size: int,
        together: int,
    ) -> None:
        self._runner, self._feed, self._lengths = functools.cache(open_runner), feed, lengths
        self._mesh, self._batch_size, self._together = mesh, batch_size, together

    def outputs(self, samples: np.ndarray) -> np.ndarray:
        """Returns the objective's OUTPUT for these samples, which are whole groups."""
        mesh, runner, groups = self._mesh, self._runner(), np.arange(len(samples) // self._together)
        if self._lengths:
            needed = np.concatenate(
                [self._lengths.needed_by(self._feed.batch(x)) for x in samples.reshape(len(groups), -1)]
            )
            groups = np.argsort(-needed.reshape(len(groups), -1).max(1), kind="stable")
        # Every replica runs as often, and at the size for which the graph was bound. So the shortest group repeats.
        filled = np.pad(groups, (0, -len(groups) % (mesh.data.size * self._batch_size)), "edge")
        outputs = torch.zeros(len(filled) * self._together)
        for places in np.arange(len(filled)).reshape(-1, mesh.data.size, self._batch_size)[:, mesh.replica]:
            give_way()
            if runner.shaping.takes_any_batch_size:
                places = places[: max(1, len(groups) - places[0])]
            values = self._inputs(runner, samples[members_of(filled[places], self._together)])
            runner.forward(values)
            mesh.pipeline.flush()
            if OUTPUT in values:
                outputs[members_of(places, self._together)] = tensor_in(values, OUTPUT).cpu()
        # Each comes from one replica and one stage, and is zero on the others.
        mesh.data.all_reduce(outputs)
        mesh.pipeline.all_reduce(outputs)
        return outputs.numpy()[members_of(np.argsort(groups), self._together)]

    def _inputs(self, runner: StageRunner, samples: np.ndarray) -> Values:
        batch, lengths = self._feed.batch(samples), self._lengths
        length = lengths.if_short(lengths.needed_by(batch).max()) if lengths else None
        keys = dropout_keys(0, 0, samples)
        draws = {DROPOUT_KEYS: keys, UPDATE_KEY: keys[:1]} if runner.has_dropout else {}
        return {**runner.shaping.inputs_for(batch, length), **draws}
