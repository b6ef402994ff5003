"""The first of an objective's two passes: from a global batch to its loss, and that loss's gradient by each output."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ortsweep.data.loader.updates import Update
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.program import Program
from ortsweep.objectives.two_passes import OUTPUT, OUTPUT_GRADIENT, TwoPasses, output_shape
from ortsweep.optim.table import upload
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.protocol import Values, tensor_in


class FirstPass:
    """All ranks of the mesh make each call, and get the same result."""

    def __init__(
        self, objective: TwoPasses, program: Program, shards: Shards, mesh: Mesh, device: torch.device
    ) -> None:
        self._objective, self._mesh, self._device = objective, mesh, device
        self._feed = objective.feed_of_all(shards, program.inputs)
        self._shape = output_shape(program.inputs)
        self._gradients = torch.empty(0)

    def run(self, update: Update, results: Iterable[tuple[int, Values]]) -> Tensor:
        """Returns the global batch's summed loss. `results` has each micro-batch's number, and its forward pass."""
        outputs = torch.zeros(len(update.samples), *self._shape, device=self._device)
        for number, values in results:
            if OUTPUT in values:
                positions = self._uploaded(update.micro_batches[number].positions)
                outputs.index_copy_(0, positions, tensor_in(values, OUTPUT).reshape(-1, *self._shape))
        # Each row comes from one replica and one stage, and is zero on the others.
        self._mesh.data.all_reduce(outputs)
        self._mesh.pipeline.all_reduce(outputs)
        batch = {name: self._uploaded(each) for name, each in self._feed.batch(update.samples).items()}
        with torch.enable_grad():
            loss = self._objective.of_all(outputs.requires_grad_(), batch)
        (self._gradients,) = torch.autograd.grad(loss, outputs)
        return loss.detach()

    def inputs_for_second(self, positions: np.ndarray) -> Values:
        """Returns what the second pass needs for the samples at these positions of the global batch."""
        return {OUTPUT_GRADIENT: self._gradients.index_select(0, self._uploaded(positions))}

    def _uploaded(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values.copy()), self._device)
