"""What one rank holds of the model: its stage's share of the weights, their gradients, and their optimizer."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ortsweep.checkpoint.extent import Extent
from ortsweep.checkpoint.fragments import Fragment, gather_tensors
from ortsweep.config.settings import Optimizer, Sharding
from ortsweep.ir import program as names
from ortsweep.ir.globs import matching
from ortsweep.ir.model_file import read_weight
from ortsweep.ir.program import Program
from ortsweep.optim.flat import FlatOptimizer, UpdateRule
from ortsweep.parallel.data_parallel.replicas import ReplicaOptions, Replicas
from ortsweep.parallel.mesh import Mesh
from ortsweep.training.flat import FlatLayout

Kind = Literal["weights", "gradients", "first_moments", "second_moments"]
_MOST_CUTS_FOR_OVERLAP = 4  # each costs a call into ONNX Runtime and a round of messages


class RankState:
    """One rank's weights, gradients and moments, each in a flat buffer, with the optimizer that updates them."""

    def __init__(
        self,
        program: Program,
        artifacts: Path,
        mesh: Mesh,
        device: torch.device,
        optimizer_name: str,
        optimizer: Optimizer,
        options: ReplicaOptions,
    ) -> None:
        self._program, self._mesh, self.device = program, mesh, device
        self.stage = stage = program.stages[mesh.stage]
        self._stages_of = {
            name: [number for number, each in enumerate(program.stages) if name in {*each.trained, *each.untrained}]
            for name in stage.trained + stage.untrained
        }
        self.weight_names = stage.trained + [name for name in stage.untrained if name in program.frozen]
        self._ids = {name: number for number, name in enumerate(program.trainable)}
        layout = FlatLayout({name: self._shape(name) for name in stage.trained}, self._ids, device)
        frozen, state = (
            FlatLayout({name: self._shape(name) for name in stage.untrained if name in group}, device=device)
            for group in (program.frozen, program.state)
        )
        self._weights, self.running_statistics = layout.zeros(), state.zeros()
        self.tensors = layout.views(self._weights) | frozen.views(frozen.zeros()) | state.views(self.running_statistics)
        # The backward pass may still read such state, so its next value waits beside it.
        self._next = {name: torch.zeros_like(self.tensors[name]) for name in program.carried}
        for name, fragment in self.local_weights().items():
            fragment.load(read_weight(artifacts / names.INFERENCE_MODEL, program, name))
        self._half_weights = layout.zeros(getattr(torch, program.narrow_type)) if program.narrow_type else None
        self._halves = {} if self._half_weights is None else layout.views(self._half_weights)
        self.refresh_half_weights()

        self._options = options
        tied = {name: self._stages_of[name] for name in program.trainable if len(self._stages_of.get(name, ())) > 1}
        self.replicas = replicas = Replicas(
            mesh.data,
            self._weights,
            layout.ranges,
            self._options,
            half_weights=self._half_weights,
            tied={self._ids[name]: mesh.across(stages) for name, stages in tied.items()},
            shapes={self._ids[name]: shape for name, shape in layout.shapes.items()},
        )
        self.gradients = {name: replicas.gradient_of[self._ids[name]].view(self._shape(name)) for name in stage.trained}
        self.accumulated = [name for name in stage.trained if self._ids[name] in replicas.accumulated]
        self.optimizer = self._make_optimizer(optimizer_name, optimizer)

    def _shape(self, name: str) -> list[int]:
        split, whole = self._program.splits.get(name), self._program.shapes[name]
        return split.shape(whole, self._mesh.tensor.size) if split else whole

    def _is_copy(self, name: str) -> bool:
        """Whether another rank of this replica has the same elements, and answers for them."""
        is_replicated = self._mesh.tensor_rank > 0 and name not in self._program.splits
        return is_replicated or self._stages_of[name][0] != self._mesh.stage

    def _make_optimizer(self, optimizer_name: str, optimizer: Optimizer) -> FlatOptimizer:
        mesh, optimizer_view = self._mesh, self.replicas.optimizer_view
        given = optimizer.model_dump(exclude={"weight_decay", "no_decay"}, exclude_none=True)
        given.update(name=optimizer_name.lower(), max_norm=optimizer.max_norm)
        if optimizer.no_decay is None:
            exempt = {name for name, shape in self._program.trainable.items() if len(shape) < 2}
        else:
            exempt = matching("optimizer.no_decay", optimizer.no_decay, self._program.shapes)
        # The ranks among which one whole set of gradients is spread.
        sharers = mesh.world
        if not self.replicas.is_sliced:
            ranks, height = range(mesh.world.size), mesh.tensor.size
            sharers = mesh.world.subgroup(rank for rank in ranks if rank // height % mesh.data.size == mesh.replica)
        return FlatOptimizer(
            UpdateRule(**given),
            optimizer_view.weights,
            optimizer_view.gradients,
            optimizer_view.ranges,
            [0.0 if name in exempt else optimizer.weight_decay or 0.0 for name in self._ids],
            half_weights=optimizer_view.half_weights,
            all_reduce=sharers.all_reduce if sharers.size > 1 else None,
            counted_elsewhere=[self._ids[name] for name in self.stage.trained if self._is_copy(name)],
        )

    @property
    def cuts(self) -> dict[str, int]:
        """The weights after whose gradient the backward pass pauses, with the number of buckets that are then ready."""
        buckets, counts = self.replicas.buckets, self.replicas.cuts[:-1]
        if not counts and self._options.overlap and self._mesh.data.size > 1:
            shares = np.linspace(0, len(self._weights), _MOST_CUTS_FOR_OVERLAP + 1)[1:-1]
            reached = np.searchsorted([bucket.stop for bucket in buckets], shares) + 1
            counts = sorted({int(count) for count in reached if count < len(buckets)})
        name_of = list(self._ids)
        return {name_of[buckets[count - 1].tensors[-1]]: count for count in counts}

    def buffers(self) -> dict[str, Tensor]:
        """Returns the tensors that the training graph reads and writes in place, by its names for them."""
        buffers = self.tensors | {names.half_copy(name): half for name, half in self._halves.items()}
        for name, gradient in self.gradients.items():
            buffers[names.gradient_of(name)] = buffers[names.gradient_so_far(name)] = gradient
        following, places = self._program.next_state, self.tensors | self._next
        return buffers | {following[name]: tensor for name, tensor in places.items() if name in following}

    def carry_state(self) -> None:
        """Moves on the state that the module's own code changes. Call it after each micro-batch."""
        for name, following in self._next.items():
            self.tensors[name].copy_(following)

    def refresh_half_weights(self) -> None:
        """Rounds freshly loaded weights into their 16-bit copy. In training the update kernel does that."""
        if self._half_weights is not None:
            self._half_weights.copy_(self._weights)

    def _fragment(self, name: str, first: int, values: Tensor) -> Fragment:
        split, tensor = self._program.splits.get(name), self._mesh.tensor
        turn = (*split, tensor.rank, tensor.size) if split else ()
        return Fragment(Extent(self._program.shapes[name], first, len(values), *turn), values)

    def local_weights(self) -> dict[str, Fragment]:
        return {name: self._fragment(name, 0, tensor.view(-1)) for name, tensor in self.tensors.items()}

    def local(self, kind: Kind) -> dict[str, Fragment]:
        """Returns all fragments of that kind on this rank. Gradients are there between their sum and the step."""
        if kind == "weights":
            return self.local_weights()
        flat = {"gradients": self.replicas.optimizer_view.gradients}
        flat |= zip(("first_moments", "second_moments"), self.optimizer.moments, strict=False)
        name_of, parts = list(self._ids), self.replicas.parts if kind in flat else []
        return {
            name_of[part.tensor]: self._fragment(
                name_of[part.tensor], part.first, flat[kind].narrow(0, part.offset, part.length)
            )
            for part in parts
        }

    def own(self, kind: Kind) -> dict[str, Fragment]:
        """Returns the fragments that this rank answers for. Over all ranks, they hold each element once."""
        if self._mesh.replica > 0 and (kind == "weights" or not self.replicas.is_sliced):
            return {}
        return {name: fragment for name, fragment in self.local(kind).items() if not self._is_copy(name)}

    def whole(self, kind: Kind, wanted: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields whole tensors on rank 0, one at a time. All ranks must run through it. They may be live memory."""
        shapes = self._program.shapes
        empty = {name for name in shapes if not math.prod(shapes[name])}
        return gather_tensors(self._mesh.world, self.own(kind), (name for name in wanted if name not in empty))


def replica_options(sharding: Sharding, zero_stage: int, device: torch.device) -> ReplicaOptions:
    """Returns how the replicas share their gradients, with the defaults that depend on the device filled in."""
    # On a CPU, communication takes its cycles from the backward pass, so there is nothing to hide.
    overlap = device.type == "cuda" if sharding.overlap is None else sharding.overlap
    return ReplicaOptions(
        zero_stage=zero_stage,
        minimum_parameter_group_size=sharding.minimum_parameter_group_size,
        auto_sync_gradients=sharding.auto_sync_gradients,
        sync_period=sharding.sync_period,
        compression=sharding.compression_method if sharding.enable_gradient_compression else None,
        overlap=overlap and sharding.auto_sync_gradients,
    )
