"""What both sides of a comparison are given, and what each returns."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from ortsweep.compiler.short_samples import short_samples
from ortsweep.data.loader.feed import Feed
from ortsweep.data.loader.order import members_of
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError
from ortsweep.guard.limits import LARGE_BYTES, MOST_SAMPLES, is_large
from ortsweep.ir import stored_tensors, teacher
from ortsweep.ir.adapters import Adapters
from ortsweep.ir.hollow import reference_of
from ortsweep.ir.model_file import initializers_in, read_weight
from ortsweep.ir.program import INFERENCE_MODEL, Program
from ortsweep.memory.footprint import SHORT_LENGTH
from ortsweep.objectives import objective_of

# The names of a pass's results. Each weight's gradient, and each tensor of state, has that tensor's name.
LOSS, OUTPUT = "ortsweep/loss", "ortsweep/output"
Results = Iterator[tuple[str, np.ndarray]]

_SAMPLES = 4  # the export and the compiler have seen batches of two and of three
_SAMPLES_IF_LARGE = 1
_MOST_DRAWS = 65521  # for one tensor. It is a prime, so that no two of as many rows get the same


@dataclass(frozen=True)
class Case:
    """A batch of real samples, and weights near the initial ones.

    At the initial weights themselves, a layer of zeros, such as an adapter's B, would hide all gradients before it.
    Equal weights would cause ties, which each side may break as it likes. So the trained weights, and the state, are
    moved by the share `jitter`.
    """

    artifacts: Path
    program: Program
    batch: Batch
    seed: int = 0
    jitter: float = 0.01
    rounding: float = 0.0  # a further, tiny share, which shows how much each result owes to rounding
    length: int | None = None  # to which its texts are cut
    is_unpadded: bool = False

    @property
    def counted_labels(self) -> int:
        return objective_of(self.program).count(self.batch)

    @property
    def of_teacher(self) -> "Case":
        """The same batch for the teacher, as a model of its own. Its weights are never moved."""
        frozen = teacher.unprefixed(self.program.teacher)
        sizes = self.program.sizes | {"weights": sum(map(math.prod, frozen.values()))}
        program = replace(self.program, trainable={}, frozen=frozen, state={}, adapters=Adapters(), sizes=sizes)
        return Case(self.artifacts / teacher.FOLDER, program, self.batch)

    def weight(self, name: str) -> np.ndarray:
        """Returns a weight or a tensor of state. It is read from the file, so that no side keeps a second model."""
        values = read_weight(self.artifacts / INFERENCE_MODEL, self.program, name)
        random = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        values = (
            np.require(values, requirements="W") if name in self.program.frozen else self._moved(name, values, random)
        )
        if self.rounding:
            values = values + values * np.float32(self.rounding) * _noise(random, values.shape)
        return np.asarray(values)

    def as_stored(self, name: str) -> stored_tensors.Stored | None:
        """Returns the tensor of a file that a frozen weight is, before any adapter is merged into it."""
        return None if self.rounding else reference_of(initializers_in(self.artifacts / INFERENCE_MODEL)[name])

    def has_as_stored(self, name: str, stored: stored_tensors.Stored | None) -> bool:
        """Whether the user's model has exactly that tensor of a file as this weight."""
        own, adapters = self.as_stored(name), self.program.adapters
        is_adapted = name in adapters.layers or name in adapters.tables
        return bool(own and stored and not is_adapted and own[1:] == stored[1:] and own.file.samefile(stored.file))

    def _moved(self, name: str, values: np.ndarray, random: np.random.Generator) -> np.ndarray:
        noise = _noise(random, values.shape)
        noise *= np.float32(self.jitter)
        if values.any():
            noise *= values
        elif name not in self.program.trainable:
            np.abs(noise, out=noise)
        return np.asarray(np.add(values, noise, out=noise))

    def delivered_weights(self) -> Results:
        """Yields the tensors of the user's model, with any adapters merged into them."""
        yield from ((name, self.delivered_weight(name)) for name in self.program.shapes_when_merged)

    def delivered_weight(self, name: str) -> np.ndarray:
        """Returns one of them. A layer in 16 bits is widened as its adapter is added, which spares a copy."""
        adapters = self.program.adapters
        stored = self.as_stored(name) if name in adapters.layers and name in self.program.frozen else None
        if not stored or stored.kind in stored_tensors.PACKED:
            return adapters.merged(name, self.weight)
        return adapters.merged(name, lambda each: stored.raw() if each == name else self.weight(each))


def _noise(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """A large tensor's draws repeat, since drawing them all would take longer than the pass that reads it."""
    size = math.prod(shape)
    draws = random.standard_normal(min(size, _MOST_DRAWS), np.float32)
    return np.tile(draws, -(-size // _MOST_DRAWS))[:size].reshape(shape)


class Side(Protocol):
    """One way to run the model."""

    def training_pass(self, case: Case) -> Results:
        """Yields the mean loss, the gradient of each trained weight, and the state after the batch."""

    def evaluation_pass(self, case: Case) -> Results:
        """Yields the output in evaluation mode."""


def short_length(program: Program) -> int | None:
    """Returns the length to which texts are shortened to save memory, or None if they cannot be or need not."""
    return SHORT_LENGTH if program.lengths and program.lengths.full > SHORT_LENGTH else None


def sample_batches(feed: Feed, program: Program, count: int, length: int | None = None) -> Iterator[Batch]:
    """Yields batches whose samples are spread over the data, and have labels. With `length`, texts are shortened."""
    full = program.lengths.full if program.lengths else 1
    is_long = program.sizes["activation_bytes"] * (length or full) // full > LARGE_BYTES // 2
    is_costly = (is_long or is_large(program.sizes["weights"])) and not program.state
    size = program.fixed_batch_size or (_SAMPLES_IF_LARGE if is_costly else _SAMPLES)
    return batches_of(feed, program, size, count, length)


def batches_of(feed: Feed, program: Program, size: int, count: int, length: int | None) -> Iterator[Batch]:
    """Yields such batches of a given size, or of the next that the objective's groups fill."""
    size += -size % objective_of(program).together
    if not (length and program.lengths):
        return _batches(feed, program, size, count)
    if (samples := short_samples(feed, program.lengths.full, length, size * count)) is None:
        raise UserError("no shortened text has a label")
    return ({name: x[number::count] for name, x in samples.items()} for number in range(count))


def large_batches(feed: Feed, program: Program) -> Iterator[Batch]:
    """Yields a batch that takes the other way at `if len(x) > 8`, or none if that would take much memory."""
    size = min(MOST_SAMPLES, LARGE_BYTES // max(1, program.sizes["activation_bytes"]))
    if size > 2 * _SAMPLES and not program.fixed_batch_size:
        yield from batches_of(feed, program, size, 1, None)


def _batches(feed: Feed, program: Program, size: int, count: int) -> Iterator[Batch]:
    """Groups stay whole, since two equal samples from different ones might have gradients that cancel."""
    together = program.together
    places = np.linspace(len(feed) - 1, 0, size * count // together, endpoint=False).astype(int).tolist()
    places = [next(feed.labelled_samples(objective_of(program).ignores_labels, first)) for first in places]
    for number in range(count):
        yield feed.batch(members_of(np.array(places[number::count]) // together, together))


class Stored(Mapping[str, np.ndarray]):
    """One side's results, in files, so that they take no memory while the other side runs."""

    def __init__(self, results: Results, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._paths = {}
        for number, (name, values) in enumerate(results):
            self._paths[name] = folder / f"{number}.npy"
            np.save(self._paths[name], values)

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self._paths[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._paths  # Mapping's own would read the file

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
