"""What the compiler has measured of a model, for any batch size, optimizer and ZeRO stage. It is in `program.json`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortsweep.files import read_once
from ortsweep.store import migrate
from ortsweep.store.compiled import PROGRAM, read_program

LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 28}
TIMES_WITH_A_TEACHER = 3  # each of them then takes so many times the memory, and counts so often
SHORT_LENGTH = 48  # of the texts on which a model is tried before it trains

Line = Sequence[int]  # bytes that do not depend on the batch, and bytes for each sample


def bytes_at(lines: Sequence[Line], batch_size: int) -> int:
    """Returns the highest of the lines at this batch size."""
    return max((fixed + each * batch_size for fixed, each in lines), default=0)


@dataclass(frozen=True)
class LiveTensors:
    """The tensors that exist at once while one micro-batch runs through a graph, beside weights and gradients.

    The moment of the peak moves with the batch size, so a peak has a line for each moment that can be the highest.
    """

    peak: Sequence[Line]
    peak_when_accumulating: Sequence[Line]  # a gradient may then exist twice: as it is made, and in the sum
    kept: Line  # from the forward to the backward pass


@dataclass(frozen=True)
class GraphFootprint:
    """One executor's form of a stage."""

    nodes: int
    constant_bytes: int
    one_block: int  # the most bytes of weights that a block reads, which ZeRO stage 3 gathers
    two_blocks: int  # the same for two neighbours
    forward_only: Sequence[Line]  # the peak of a forward pass that keeps nothing, up to the last block
    plain: LiveTensors
    recomputing: LiveTensors
    # torch's chunked loss works in memory of its own. It has this many logits, and at most LOGITS_AT_ONCE at a time.
    logits: Line = (0, 0)


@dataclass(frozen=True)
class StageFootprint:
    """One rank's part of a pipeline stage. Weights are counted in elements."""

    trained: int
    frozen_bytes: int  # with running statistics
    largest: int  # of the trained tensors that are not tied
    tied: int  # trained, and on another stage too
    graphs: Mapping[str, GraphFootprint]  # of the targets that were expected to run when the model was compiled
    unfused_forward: Sequence[Line] = ()  # like `forward_only`, for ONNX Runtime, which evaluates in standard operators
    widened_bytes: int = 0  # of the largest frozen weight that is widened while it is used
    teacher_bytes: int = 0  # the part of `frozen_bytes` that only training needs


@dataclass(frozen=True)
class Footprint:
    """A compiled model's stages. It has none if its layout is impossible."""

    stages: Sequence[StageFootprint]
    weights: int  # of the whole model
    fixed_batch_size: int | None = None
    largest_trained: int = 0  # tensor of the whole model
    largest_frozen: int = 0
    together: int = 1  # samples in a group

    def samples_at(self, batch_size: int | None) -> int:
        """Returns how many samples run at once under that setting."""
        return self.fixed_batch_size or (batch_size or 1) * self.together

    @classmethod
    def of(cls, program: Mapping[str, Any]) -> "Footprint":
        """Takes the fields of a `program.json`. Without any, the model has no weights and no activations."""
        if (stored := migrate.current_program(program).get("footprints")) is None:
            return _NOT_MEASURED
        trained, frozen = (
            max(map(math.prod, program.get(kind, {}).values()), default=0) for kind in ("trainable", "frozen")
        )
        sizes = program["sizes"]["weights"], program["fixed_batch_size"], trained, frozen, program.get("together", 1)
        return cls(list(map(_stage, stored)), *sizes)


_NO_TENSORS = LiveTensors([], [], (0, 0))
_NO_GRAPHS = {"cpu": GraphFootprint(0, 0, 0, 0, [], _NO_TENSORS, _NO_TENSORS)}
_NOT_MEASURED = Footprint([StageFootprint(0, 0, 0, 0, _NO_GRAPHS)], 0)


def read_footprint(artifacts: Path) -> Footprint:
    """Returns the footprint in that folder's `program.json`, or an empty one while there is none."""
    try:
        return read_once(_read, artifacts / PROGRAM)
    except FileNotFoundError:
        return Footprint.of({})


def _read(path: Path) -> Footprint:
    return Footprint.of(read_program(path.parent))


def _stage(record: Mapping[str, Any]) -> StageFootprint:
    def graph(plain: Mapping[str, Any], recomputing: Mapping[str, Any], **sizes: Any) -> GraphFootprint:
        return GraphFootprint(**sizes, plain=LiveTensors(**plain), recomputing=LiveTensors(**recomputing))

    return StageFootprint(**{**record, "graphs": {name: graph(**each) for name, each in record["graphs"].items()}})
