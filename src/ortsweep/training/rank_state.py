"""What one rank holds of the model: its stage's share of the weights, their gradients, and their optimizer."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ortsweep.checkpoint.extent import Extent
from ortsweep.checkpoint.fragments import Fragment, gather_tensors, on_disk
from ortsweep.checkpoint.initial_weights import InitialWeights
from ortsweep.config.settings import Optimizer, Sharding
from ortsweep.errors import UserError, list_some
from ortsweep.ir import program as names
from ortsweep.ir.hollow import values_as_stored
from ortsweep.ir.program import Program
from ortsweep.ir.stored_tensors import PACKED
from ortsweep.optim.average import WeightAverage
from ortsweep.optim.flat import FlatOptimizer
from ortsweep.optim.rule import UpdateRule
from ortsweep.parallel.data_parallel.replicas import ReplicaOptions, Replicas
from ortsweep.parallel.mesh import Mesh
from ortsweep.training.flat import FlatBuffer, FlatLayout
from ortsweep.training.gathering import Gatherer
from ortsweep.training.groups import per_weight
from ortsweep.training.resting_weights import RestingWeights

Kind = str  # "weights", "gradients", "averages", or one of the moments that the rule names
_MOST_CUTS_FOR_OVERLAP = 4  # each costs a call into ONNX Runtime and a round of messages


class NeedsFloat32(Exception):
    """Frozen weights that are held as their files have them cannot take other values. Its argument names them."""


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
        streams: bool = False,
        shares: bool = False,
    ) -> None:
        """With `streams`, frozen weights are read from their files at each use. That suits a single pass.

        With `shares`, other trials of a worker have the same ones, and `inherit` must not be called.
        """
        self._program, self._mesh, self.device = program, mesh, device
        self.stage = stage = program.stages[mesh.stage]
        self._stages_of = {
            name: [number for number, each in enumerate(program.stages) if name in {*each.trained, *each.untrained}]
            for name in stage.trained + stage.untrained
        }
        frozen = [name for name in stage.untrained if name not in program.state]
        self.weight_names = stage.trained + frozen
        self._ids = {name: number for number, name in enumerate(program.trainable)}
        self.initial = InitialWeights(artifacts, program, mesh.world)
        self.inherited: set[str] = set()
        """The frozen weights, of any rank, whose values came from a checkpoint and are not the initial ones."""
        self._exact: dict[str, Fragment] = {}

        self.shards_weights = options.zero_stage == 3 and mesh.data.size > 1
        narrow_type = program.narrow_type
        self._weights = self._buffer(stage.trained, torch.float32)
        self._half_weights = self._buffer(stage.trained, getattr(torch, narrow_type)) if narrow_type else None
        state = self._buffer([name for name in stage.untrained if name in program.state], torch.float32, is_state=True)
        self._stores, self.running_statistics = [self._weights, state], state.own
        self._load_initial_weights()
        self.resting = RestingWeights(
            frozen, self.initial.tensor, program, mesh, device, narrow_type, self.shards_weights, streams, shares
        )

        sources = {name: (each, name) for each in self._stores for name in each.layout.shapes}
        if half := self._half_weights:
            sources |= {names.half_copy(name): (half, name) for name in half.layout.shapes}
        self.tensors = {key: each.view(name) for key, (each, name) in sources.items() if not each.is_sliced}
        self.tensors |= self.resting.tensors
        """The weights and the state that need no gathering, by a graph's names for them."""
        # The backward pass may still read such state, so its next value waits beside it.
        self._next = {name: torch.zeros_like(self.tensors[name]) for name in program.carried}

        layout = self._weights.layout
        self._options = options
        tied = {name: self._stages_of[name] for name in program.trainable if len(self._stages_of.get(name, ())) > 1}
        self.replicas = replicas = Replicas(
            mesh.data,
            self._weights.own,
            layout.ranges,
            self._options,
            half_weights=self._half_weights.own if self._half_weights else None,
            tied={self._ids[name]: mesh.across(stages) for name, stages in tied.items()},
            shapes={self._ids[name]: shape for name, shape in layout.shapes.items()},
            elements=layout.size,
        )
        sliced = {key: source for key, source in sources.items() if key not in self.tensors} | self.resting.sliced
        self.gatherer = Gatherer(mesh.data, sliced, self.shards_weights and options.prefetches, device, replicas.idle)
        self.comes_by_blocks, self.along = (
            self.shards_weights or streams,
            (self.resting if streams else self.gatherer).along,
        )
        self.gradients = {name: replicas.gradient_of[self._ids[name]].view(self._shape(name)) for name in stage.trained}
        self.accumulated = [name for name in stage.trained if self._ids[name] in replicas.accumulated]
        self._start_optimizer(optimizer_name, optimizer)

    def restart(self, program: Program, artifacts: Path, optimizer_name: str, optimizer: Optimizer) -> None:
        """Becomes the state of a new trial with the same shapes and frozen weights, in the same memory."""
        self._program, self.initial = program, InitialWeights(artifacts, program, self._mesh.world)
        del self.optimizer, self.moments, self.average
        for tensor in (self.replicas.optimizer_view.gradients, *self._next.values()):
            tensor.zero_()
        self._load_initial_weights()
        self._start_optimizer(optimizer_name, optimizer)

    def _load_initial_weights(self) -> None:
        for name, fragment in self.changing_weights().items():
            fragment.load(values_as_stored(self.initial.tensor(name)))
        self.refresh_half_weights()

    def _start_optimizer(self, name: str, optimizer: Optimizer) -> None:
        self.optimizer = self._make_optimizer(optimizer.rule_of(name), optimizer)
        self.moments = dict(zip(self.optimizer.rule.moments, self.optimizer.moments, strict=True))
        decay = optimizer.ema_decay
        self.average = WeightAverage(self.replicas.optimizer_view.weights, decay) if decay else None

    def _buffer(self, tensors: Sequence[str], dtype: torch.dtype, is_state: bool = False) -> FlatBuffer:
        ids = self._ids if self._ids.keys() >= set(tensors) else None
        layout, data = FlatLayout({name: self._shape(name) for name in tensors}, ids, self.device), self._mesh.data
        return FlatBuffer(layout, dtype, *((data.rank, data.size) if self.shards_weights and not is_state else ()))

    def _shape(self, name: str) -> list[int]:
        split, whole = self._program.splits.get(name), self._program.shapes[name]
        return split.shape(whole, self._mesh.tensor.size) if split else whole

    def _is_copy(self, name: str) -> bool:
        """Whether another rank of this replica has the same elements, and answers for them."""
        is_replicated = self._mesh.tensor_rank > 0 and name not in self._program.splits
        return is_replicated or self._stages_of[name][0] != self._mesh.stage

    def _make_optimizer(self, rule: UpdateRule, optimizer: Optimizer) -> FlatOptimizer:
        mesh, optimizer_view = self._mesh, self.replicas.optimizer_view
        decays, rate_scales = per_weight(optimizer, self._program)
        # The ranks among which one whole set of gradients is spread.
        sharers = mesh.world
        if not self.replicas.is_sliced:
            ranks, height = range(mesh.world.size), mesh.tensor.size
            sharers = mesh.world.subgroup(rank for rank in ranks if rank // height % mesh.data.size == mesh.replica)
        return FlatOptimizer(
            rule,
            optimizer_view.weights,
            optimizer_view.gradients,
            optimizer_view.ranges,
            decays,
            rate_scales=rate_scales,
            shapes=list(self._program.trainable.values()),
            half_weights=optimizer_view.half_weights,
            all_reduce=sharers.all_reduce if sharers.size > 1 else None,
            counted_elsewhere=[self._ids[name] for name in self.stage.trained if self._is_copy(name)],
        )

    @property
    def cuts(self) -> dict[str, int]:
        """The weights after whose gradient the backward pass pauses, with the number of buckets that are then ready."""
        buckets, counts = self.replicas.buckets, self.replicas.cuts[:-1]
        if not counts and self._options.overlap and self._mesh.data.size > 1:
            shares = np.linspace(0, self._weights.layout.size, _MOST_CUTS_FOR_OVERLAP + 1)[1:-1]
            reached = np.searchsorted([bucket.stop for bucket in buckets], shares) + 1
            counts = sorted({int(count) for count in reached if count < len(buckets)})
        name_of = list(self._ids)
        return {name_of[buckets[count - 1].tensors[-1]]: count for count in counts}

    def buffers(self) -> dict[str, Tensor]:
        """Returns the tensors that the training graph reads and writes in place, by its names for them."""
        buffers = dict(self.tensors)
        for name, gradient in self.gradients.items():
            for form in (names.gradient_of, names.gradient_so_far, names.first_term_of_gradient):
                buffers[form(name)] = gradient
        following, places = self._program.next_state, self.tensors | self._next
        return buffers | {following[name]: tensor for name, tensor in places.items() if name in following}

    def carry_state(self) -> None:
        """Moves on the state that the module's own code changes. Call it after each micro-batch."""
        for name, following in self._next.items():
            self.tensors[name].copy_(following)

    def refresh_half_weights(self) -> None:
        """Rounds freshly loaded weights into their 16-bit copy. In training the update kernel does that."""
        if self._half_weights:
            self._half_weights.own.copy_(self._weights.own)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Meanwhile the float32 weights hold their average, if one is kept. All ranks call this, between updates."""
        self._swap_with_average()
        yield
        self._swap_with_average()

    def _swap_with_average(self) -> None:
        if self.average:
            self.average.swap()
            self.replicas.share_slices()

    def _fragment(self, name: str, first: int, values: Tensor) -> Fragment:
        split, tensor = self._program.splits.get(name), self._mesh.tensor
        turn = (*split, tensor.rank, tensor.size) if split else ()
        return Fragment(Extent(self._program.shapes[name], first, len(values), *turn), values)

    def local_weights(self) -> dict[str, Fragment]:
        """Returns this rank's fragments of the weights, trained and frozen, and of the state. None is quantized."""
        frozen = {name: each for name, each in self.resting.fragments.items() if name in self._program.frozen}
        return self.changing_weights() | frozen

    def changing_weights(self) -> dict[str, Fragment]:
        """The same without the frozen ones."""
        return {name: self._fragment(name, *part) for each in self._stores for name, part in each.parts.items()}

    @property
    def changed(self) -> list[str]:
        """The tensors of the whole model that may differ from their initial values."""
        return [name for name in self._program.shapes if name not in self._program.frozen or name in self.inherited]

    def inherit(self, frozen: Collection[str], read: Callable[[str], np.ndarray], scratch: Path) -> None:
        """Gives frozen weights other values than their initial ones. All ranks name the same.

        Those that are held in 16 bits keep their exact values on disk, in a file without a name in `scratch`.
        """
        forms = {name: self._program.narrow_forms[name] for name in frozen if name in self._program.narrow_forms}
        if packed := sorted(name for name, form in forms.items() if form in PACKED):
            raise UserError(
                f"The checkpoint has other values for {list_some(packed, 3)}, "
                f"which this trial holds in {forms[packed[0]]}. Use "
                "the `model` of the trial that wrote it, or name that trial's exported model in `model.huggingface`."
            )
        assert not self.resting.is_shared, "only a starting checkpoint has other frozen weights"
        if forms:
            raise NeedsFloat32(forms)
        self.inherited |= set(frozen)
        own = self.own("weights")
        rounded = {name: own[name] for name in frozen if name in own and self.resting.forms[name] != "float32"}
        for name, fragment in self.local_weights().items():
            if name in frozen:
                fragment.load(read(name))
        self._exact |= on_disk(
            ((name, rounded[name].extent, read(name)) for name in frozen if name in rounded), scratch
        )

    @property
    def saved_kinds(self) -> list[Kind]:
        """What a checkpoint holds beside the weights."""
        return [*self.moments, "averages"]

    def local(self, kind: Kind) -> dict[str, Fragment]:
        """Returns all fragments of that kind on this rank. Gradients are there between their sum and the step."""
        if kind == "weights":
            return self.local_weights()
        flat: dict[Kind, Tensor] = {"gradients": self.replicas.optimizer_view.gradients, **self.moments}
        if self.average:
            flat["averages"] = self.average.values
        name_of, parts = list(self._ids), self.replicas.parts if kind in flat else []
        return {
            name_of[part.tensor]: self._fragment(
                name_of[part.tensor], part.first, flat[kind].narrow(0, part.offset, part.length)
            )
            for part in parts
        }

    def own(self, kind: Kind) -> dict[str, Fragment]:
        """Returns the fragments that this rank answers for. Over all ranks, they hold each element once.

        Of the weights, that is only those that are `changed`.
        """
        local, is_sliced = self.local(kind), self.replicas.is_sliced
        if kind == "weights":
            local = {name: self._exact.get(name, local[name]) for name in self.changed if name in local}
            is_sliced = self.shards_weights
        if self._mesh.replica > 0:
            local = {name: each for name, each in local.items() if is_sliced and name not in self._program.state}
        return {name: fragment for name, fragment in local.items() if not self._is_copy(name)}

    def whole(self, kind: Kind, wanted: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields whole tensors on rank 0, one at a time. All ranks must run through it. They may be live memory."""
        shapes = self._program.shapes
        empty = {name for name in shapes if not math.prod(shapes[name])}
        wanted, changed = [name for name in wanted if name not in empty], set(self.changed)
        yield from gather_tensors(self._mesh.world, self.own(kind), (name for name in wanted if name in changed))
        if self._mesh.world.rank == 0:
            yield from ((name, self.initial.read(name)) for name in wanted if name not in changed)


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
        prefetches=sharding.overlap is not False,
    )
