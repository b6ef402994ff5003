"""Records each segment's kernels once for each shape of a micro-batch, and replays them with one launch."""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ortsweep.errors import UserError, first_line
from ortsweep.runtime.protocol import Values, tensor_in
from ortsweep.runtime.streams import own_stream
from ortsweep.runtime.torch.rehearsal import upload_ahead
from ortsweep.runtime.torch.translate import Translation
from ortsweep.runtime.turns import alone_on_the_device

logger = logging.getLogger(__name__)

Segment = Callable[[Sequence[Tensor]], dict[str, Tensor]]
_MOST_SHAPES = 512  # more than rounding usually leaves. The driver keeps some megabytes for each


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]  # where it reads those from outside that no earlier segment has read
    results: dict[str, Tensor]
    uploads: list[Any]  # which it reads too


def capture(
    work: Callable[[], dict[str, Tensor]], pool: Any, stream: torch.cuda.Stream | None
) -> tuple[torch.cuda.CUDAGraph, dict[str, Tensor]]:
    """Records the kernels that `work` launches, and runs none. Returns the tensors that they will fill.

    If CUDA calls the recording void, torch's allocator is left in doubt. That raises UserError.
    """
    graph, failure = torch.cuda.CUDAGraph(), None
    try:
        # Other threads may use CUDA meanwhile, as NCCL's watchdog does.
        with alone_on_the_device(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            try:
                made = work()
            except RuntimeError as error:
                failure = error
    except RuntimeError as error:
        cause = first_line(failure or error)
        raise UserError(f"A CUDA graph could not be recorded: {cause} Set `cuda_graphs: false`.") from error
    if failure:
        raise failure
    return graph, made


class Recordings:
    """Records each segment as a CUDA graph, and replays it. Segments must run in order, one micro-batch at a time.

    All graphs share one pool of memory, in which each finds what the earlier segments left at the same addresses.
    """

    def __init__(self, results: Collection[str], device: torch.device) -> None:
        self._results = results
        # Freeing a graph frees the workspace that cuBLAS has for its stream. So those of a stream all go together.
        self._stream = own_stream(device) if device.type == "cuda" else None
        self._by_shapes: dict[tuple[Any, ...], list[_Recording]] = {}
        self._current: list[_Recording] | None = None
        self._made: set[str] = set()
        self._originals: Values = {}  # of the inputs that were recorded last
        self._largest, self._may_record, self._has_failed = 0, False, False

    def run(self, number: int, segment: Segment, translation: Translation, values: Values) -> None:
        """Adds the segment's results to `values`."""
        if number == 0:
            self._begin({name: x.shape for name, x in values.items() if isinstance(x, Tensor)})
        if self._current is not None and number == len(self._current):
            self._record(self._current, segment, translation, values)
        if self._current is None:
            values |= segment([tensor_in(values, name) for name in translation.fed])
            return
        recording = self._current[number]
        if recording.inputs:
            torch._foreach_copy_([*recording.inputs.values()], [tensor_in(values, name) for name in recording.inputs])
        recording.graph.replay()
        values |= recording.results

    def _begin(self, shapes: dict[str, torch.Size]) -> None:
        if not self._may_record:  # the first run lets the libraries set themselves up, which a recording does not allow
            self._may_record = not self._has_failed
            return
        # Smaller tensors fit into the blocks of larger ones. The other way round, the pool would grow with each graph.
        size, key = sum(shape.numel() for shape in shapes.values()), tuple(sorted(shapes.items()))
        if size > self._largest or (key not in self._by_shapes and len(self._by_shapes) == _MOST_SHAPES):
            self.clear()
        self._largest, self._current = max(size, self._largest), self._by_shapes.setdefault(key, [])

    def _record(self, earlier: list[_Recording], segment: Segment, translation: Translation, values: Values) -> None:
        # The caller may have replaced an input since an earlier segment read it.
        copies = {name: x for each in earlier for name, x in each.inputs.items()}
        known = {name: x for name, x in copies.items() if values.get(name) is self._originals.get(name)}
        outside = (name for name in translation.fed if name not in self._made and name not in known)
        inputs = {name: tensor_in(values, name).clone() for name in outside}
        self._originals |= {name: values[name] for name in inputs}
        at_hand = values | known | inputs
        fed = [tensor_in(at_hand, name) for name in translation.fed]
        pool = next((each[0].graph.pool() for each in self._by_shapes.values() if each), None)
        uploads = upload_ahead(translation, fed)
        try:
            graph, made = capture(lambda: segment(fed), pool, self._stream)
        except RuntimeError as error:  # a lack of memory too, of which running without graphs needs less
            logger.warning(
                "Training goes on without CUDA graphs, which is slower. Recording failed: %s", first_line(error)
            )
            self.clear()
            self._may_record, self._has_failed = False, True
            return
        values |= made
        self._made.update(made)
        earlier.append(
            _Recording(graph, inputs, {name: x for name, x in made.items() if name in self._results}, uploads)
        )

    def clear(self) -> None:
        """Frees the pool for other work, so that the next run records again. Call it between micro-batches."""
        if self._stream and self._by_shapes:  # their inputs may return to the pool of another trial's stream
            torch.cuda.current_stream().synchronize()
        self._by_shapes.clear()
        self._current, self._largest = None, 0
