"""Runs graph segments as `torch.fx` graphs, on a CPU or a GPU."""

import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor

from ortsweep.errors import first_line
from ortsweep.runtime.protocol import Values, last_readers, tensor_in
from ortsweep.runtime.torch import heap
from ortsweep.runtime.torch.adjacent import join_adjacent
from ortsweep.runtime.torch.constants import Constants
from ortsweep.runtime.torch.operators.registry import KernelOptions
from ortsweep.runtime.torch.translate import Translation, translate

if TYPE_CHECKING:
    from ortsweep.runtime.torch.cuda_graphs import Recordings

logger = logging.getLogger(__name__)


def as_tensor(array: np.ndarray) -> Tensor:
    """Returns an array as a tensor. It is a view, unless the array is read-only, which torch cannot express."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def kernel_options(device: torch.device, deterministic: bool = True, keeps_all: bool = False) -> KernelOptions:
    """Returns the options for this device."""
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return KernelOptions(deterministic, generation, keeps_all, generation >= 8 and triton_works())


@functools.cache
def triton_works() -> bool:
    """Triton comes with torch's CUDA builds, and needs a C compiler and Python's headers."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # it has no kind of its own for that
        logger.warning("Attention does without Triton, which is slower, because that failed: %s", first_line(error))
        return False
    return True


class TorchExecutor:
    """The `Executor` protocol, on torch's operators.

    A segment is translated when it first runs, and unless `shapes_vary`, every later batch must have the same shape.
    """

    def __init__(
        self,
        segments: Sequence[ModelProto],
        buffers: Mapping[str, Tensor],
        device: torch.device,
        results: Collection[str] = (),
        *,
        summed: Collection[str] = (),
        options: KernelOptions | None = None,
        replays: bool = False,
        shapes_vary: bool = False,
    ) -> None:
        """`results` are outputs that the caller takes from the values, which are therefore never dropped.

        `summed` are outputs that the caller changes in place before a later segment reads them.
        `replays` makes CUDA graphs of the segments. They must then always run in order, one micro-batch at a time.
        """
        self._sources, self._buffers, self._device = dict(enumerate(segments)), dict(buffers), device
        self._options, self._constants, self._shapes_vary = (
            options or kernel_options(device),
            Constants(device),
            shapes_vary,
        )
        self._inputs = [[each.name for each in model.graph.input if each.name not in buffers] for model in segments]
        self._spanning = [join_adjacent(model, buffers) for model in segments]
        self._last_reader = last_readers(self._inputs, results)
        self._translations: dict[int, Translation] = {}
        self._functions: dict[int, Callable[..., tuple[Tensor, ...]]] = {}
        self._recordings: Recordings | None = None
        if replays:
            from ortsweep.runtime.torch import cuda_graphs  # fake tensors take long to import

            self._recordings = cuda_graphs.Recordings({*results, *summed}, device)
        if device.type == "cpu":
            heap.keep_freed_memory()

    def fuse(self, context: int) -> None:
        """Has the segments run in fused regions. Their inputs must declare each size that varies."""
        plain, self._shapes_vary = self._options, True
        try:
            from ortsweep.runtime.torch.regions.fusing import fuse_segments

            self._options = plain._replace(fuses=True)
            fused = fuse_segments(
                [*self._sources.values()], self._translated, context, self._device, plain.deterministic
            )
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the graph may fail in any way on fake tensors, or at other sizes
            logger.info("The graph could not be cut into regions:", exc_info=True)
            logger.warning("Training goes on without fused regions, which is slower: %s", first_line(error))
            self._options, self._constants = plain, Constants(self._device)
            return
        for number, (translation, module) in enumerate(fused):
            self._keep(number, translation, module.forward)

    def run(self, number: int, values: Values) -> None:
        for name in self._inputs[number]:
            if isinstance(value := values.get(name), np.ndarray):
                values[name] = as_tensor(value).to(self._device)
        if number in self._sources:
            examples = {name: value for name, value in values.items() if isinstance(value, Tensor)}
            with torch.random.fork_rng(
                [self._device] if self._device.type == "cuda" else []
            ):  # the trial run draws too
                translation = self._translated(number, examples)
            self._keep(number, translation, translation.module.forward)
        translation, function = self._translations[number], self._functions[number]

        def segment(inputs: Sequence[Tensor]) -> dict[str, Tensor]:
            return dict(zip(translation.made, function(*inputs, *translation.bound), strict=True))

        if self._recordings:
            self._recordings.run(number, segment, translation, values)
        else:
            values |= segment([tensor_in(values, name) for name in translation.fed])
        for name in self._inputs[number]:
            if self._last_reader[name] == number:
                values.pop(name, None)

    def _translated(
        self,
        number: int,
        examples: Mapping[str, Tensor],
        trying: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Translation:
        buffers = self._buffers | self._spanning[number]
        return translate(
            self._sources[number], buffers, examples, self._constants, self._options, self._shapes_vary, trying
        )

    def _keep(self, number: int, translation: Translation, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self._translations[number], self._functions[number] = translation, function
        del self._sources[number]
        if not self._sources:
            self._constants = Constants(self._device)  # frees the host's copies

    def release_memory(self) -> None:
        if self._recordings:
            self._recordings.clear()
        heap.return_freed_memory()
