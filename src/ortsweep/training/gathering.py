"""ZeRO stage 3: brings a block's weights together from the replicas' slices, just before they are used."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.data_parallel.overlap import Tasks
from ortsweep.runtime.segments import Segment
from ortsweep.training.flat import ALIGNMENT, FlatBuffer

_CACHE_LINE = 64  # bytes


class _Run(NamedTuple):
    """Neighbours in a buffer, which travel as one message. `tensors` has each one's weight, by its graph's name."""

    buffer: FlatBuffer
    start: int
    stop: int
    tensors: dict[str, str]

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.buffer.own.element_size()

    @property
    def room(self) -> int:
        return self.nbytes + -self.nbytes % _CACHE_LINE


class _Phase(NamedTuple):
    """The messages for one block, each with its place in the window, and the weights as they then lie there."""

    messages: list[tuple[_Run, Tensor]]
    weights: dict[str, Tensor]


class Gatherer:
    """Gathers weights into a window, which holds one block's and, with `prefetches`, the next one's on their way.

    `sources` gives the buffer and the weight behind each input of a graph. All replicas in `group` make each call.

    `idle` is memory that is free until a pass writes its first gradient. An embedding's gradient makes that large, so
    the embedding itself goes there, and the window stays small.
    """

    def __init__(
        self,
        group: Backend,
        sources: Mapping[str, tuple[FlatBuffer, str]],
        prefetches: bool,
        device: torch.device,
        idle: Tensor | None = None,
    ) -> None:
        # The background needs a group of its own, or its messages would mix with the caller's.
        self._group = group.subgroup(range(group.size)) if prefetches else group
        self._sources, self._tasks = sources, Tasks(prefetches, group, device)
        self.window = torch.empty(0, dtype=torch.uint8, device=device)
        self._idle = self.window if idle is None else idle.view(torch.uint8)
        self._plans: dict[tuple[tuple[frozenset[str], ...], int], list[_Phase]] = {}

    def along(self, segments: Sequence[Segment]) -> Iterator[Mapping[str, Tensor]]:
        """Yields the weights for each segment in turn. They last until the next are asked for. Run it to its end.

        The segments come from `cut` with `gathers`. Without any sources, there is nothing to gather.
        """
        if not self._sources:
            yield from itertools.repeat({}, len(segments))
            return
        groups = [list(group) for _, group in itertools.groupby(segments, lambda segment: segment.phase)]
        read = (frozenset(name for segment in group for name in segment.weights) for group in groups)
        before_gradients = itertools.takewhile(lambda group: not any(x.writes_gradients for x in group), groups)
        phases, ahead = self._plan(tuple(read), len(list(before_gradients))), int(self._tasks.in_background)
        for phase in phases[:ahead]:
            self._tasks.start(partial(self._gather, phase))
        for number, (phase, group) in enumerate(zip(phases, groups, strict=True)):
            self._tasks.wait()
            if number + ahead < len(phases):
                self._tasks.start(partial(self._gather, phases[number + ahead]))
            yield from itertools.repeat(phase.weights, len(group))

    def _gather(self, phase: _Phase) -> None:
        for (buffer, start, stop, _), memory in phase.messages:
            own = buffer.place
            if (first := max(start, own.start)) < (last := min(stop, own.stop)):
                memory.narrow(0, first - start, last - first).copy_(
                    buffer.own.narrow(0, first - own.start, last - first)
                )
            self._group.all_gather(memory, buffer.slices.sizes_within(start, stop))

    def _plan(self, read: tuple[frozenset[str], ...], before_gradients: int) -> list[_Phase]:
        if (key := (read, before_gradients)) not in self._plans:
            runs = [self._runs(names) for names in read]
            places = self._places([sum(run.room for run in each) for each in runs], before_gradients)
            self._plans[key] = list(map(self._placed, runs, places))
        return self._plans[key]

    def _places(self, sizes: Sequence[int], before_gradients: int) -> list[Tensor]:
        """Phases take the two ends of the window in turn, so it is as large as the largest pair of neighbours."""
        in_turns, padded = self._tasks.in_background, [0, *sizes, 0]
        # Being larger than its neighbours, such a phase never shares the idle memory with one of them.
        elsewhere = {
            number
            for number, size in enumerate(sizes[:before_gradients])
            if max(padded[number], padded[number + 2]) < size <= len(self._idle)
        }
        here = [0, *(0 if number in elsewhere else size for number, size in enumerate(sizes)), 0]
        if (needed := max(map(sum, itertools.pairwise(here)) if in_turns else here)) > len(self.window):
            self._plans.clear()
            self.window = self.window.new_empty(needed)
        return [
            self._idle
            if number in elsewhere
            else self.window.narrow(0, len(self.window) - size if in_turns and number % 2 else 0, size)
            for number, size in enumerate(sizes)
        ]

    def _runs(self, names: frozenset[str]) -> list[_Run]:
        runs: list[_Run] = []
        for name, (buffer, weight) in self._sources.items():  # in the buffers' order, which all replicas share
            if name not in names:
                continue
            span = buffer.layout.spans[weight]
            if not runs or runs[-1].buffer is not buffer or span.offset - runs[-1].stop >= ALIGNMENT:
                runs.append(_Run(buffer, span.offset, span.offset, {}))
            runs[-1] = runs[-1]._replace(stop=span.offset + span.length, tensors=runs[-1].tensors | {name: weight})
        return runs

    def _placed(self, runs: Sequence[_Run], place: Tensor) -> _Phase:
        phase, position = _Phase([], {}), 0
        for run in runs:
            memory, layout = place.narrow(0, position, run.nbytes).view(run.buffer.own.dtype), run.buffer.layout
            phase.messages.append((run, memory))
            for name, weight in run.tensors.items():
                offset, length, _ = layout.spans[weight]
                phase.weights[name] = memory.narrow(0, offset - run.start, length).view(tuple(layout.shapes[weight]))
            position += run.room
        return phase
