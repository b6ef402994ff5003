"""Records each segment's kernels once, and replays them with one launch."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ortsweep.runtime.protocol import Values, tensor_in


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]  # where it reads those that come from outside
    results: dict[str, Tensor]


class Recordings:
    """Records each segment as a CUDA graph, and replays it.

    The segments share one pool of memory, in which each finds what the earlier ones left at the same addresses.
    """

    def __init__(self, results: Collection[str]) -> None:
        self._results = results
        self._recordings: dict[int, _Recording] = {}
        self._made: set[str] = set()

    def run(
        self, number: int, segment: Callable[[Sequence[Tensor]], dict[str, Tensor]], fed: Sequence[str], values: Values
    ) -> None:
        if number not in self._recordings:
            self._record(number, segment, fed, values)
        recording = self._recordings[number]
        for name, tensor in recording.inputs.items():
            tensor.copy_(tensor_in(values, name))
        recording.graph.replay()
        values |= recording.results

    def _record(
        self, number: int, segment: Callable[[Sequence[Tensor]], dict[str, Tensor]], fed: Sequence[str], values: Values
    ) -> None:
        inputs = {name: torch.empty_like(tensor_in(values, name)) for name in fed if name not in self._made}
        graph, pool = torch.cuda.CUDAGraph(), next((each.graph.pool() for each in self._recordings.values()), None)
        # Other threads may use CUDA meanwhile, as NCCL's watchdog does.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            made = segment([inputs[name] if name in inputs else tensor_in(values, name) for name in fed])
        values |= made
        self._made.update(made)
        results = {name: tensor for name, tensor in made.items() if name in self._results}
        self._recordings[number] = _Recording(graph, inputs, results)

    def clear(self) -> None:
        """Frees the pool for other work, so that the next run records again. Call it between micro-batches."""
        self._recordings.clear()
        self._made.clear()
