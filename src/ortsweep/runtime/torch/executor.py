"""Runs graph segments as `torch.fx` graphs, on a CPU or a GPU."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor

from ortsweep.runtime.protocol import Values, last_readers, tensor_in
from ortsweep.runtime.torch import heap
from ortsweep.runtime.torch.constants import Constants
from ortsweep.runtime.torch.cuda_graphs import Recordings
from ortsweep.runtime.torch.operators.registry import KernelOptions
from ortsweep.runtime.torch.translate import Translation, translate


def as_tensor(array: np.ndarray) -> Tensor:
    """Returns an array as a tensor. It is a view, unless the array is read-only, which torch cannot express."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())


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
        deterministic: bool = True,
        compiles: bool = False,
        replays: bool = False,
        shapes_vary: bool = False,
        keeps_all: bool = False,
    ) -> None:
        """`results` are outputs that the caller takes from the values, which are therefore never dropped.

        `summed` are outputs that the caller changes in place before a later segment reads them.
        `replays` makes CUDA graphs of the segments. They must then always run in order, one micro-batch at a time.
        """
        self._sources, self._buffers, self._device = dict(enumerate(segments)), buffers, device
        generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
        self._options, self._compiles = KernelOptions(deterministic, generation, keeps_all), compiles
        self._constants, self._shapes_vary = Constants(device), shapes_vary
        self._inputs = [[each.name for each in model.graph.input if each.name not in buffers] for model in segments]
        self._last_reader = last_readers(self._inputs, results)
        self._translations: dict[int, Translation] = {}
        self._functions: dict[int, Callable[..., tuple[Tensor, ...]]] = {}
        self._recordings = Recordings({*results, *summed}) if replays and device.type == "cuda" else None
        if device.type == "cpu":
            heap.keep_freed_memory()

    def run(self, number: int, values: Values) -> None:
        for name in self._inputs[number]:
            if isinstance(value := values.get(name), np.ndarray):
                values[name] = as_tensor(value).to(self._device)
        is_first_run = number not in self._translations
        if is_first_run:
            self._translate(number, values)
        translation, function = self._translations[number], self._functions[number]

        def segment(inputs: Sequence[Tensor]) -> dict[str, Tensor]:
            return dict(zip(translation.made, function(*inputs, *translation.bound), strict=True))

        # The first run lets the libraries set themselves up, which a recording does not allow.
        if self._recordings and not is_first_run:
            self._recordings.run(number, segment, translation.fed, values)
        else:
            values |= segment([tensor_in(values, name) for name in translation.fed])
        for name in self._inputs[number]:
            if self._last_reader[name] == number:
                values.pop(name, None)

    def _translate(self, number: int, values: Values) -> None:
        examples = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):  # the trial run draws too
            self._translations[number] = translation = translate(
                self._sources.pop(number),
                self._buffers,
                examples,
                self._constants,
                self._options,
                not self._compiles,
                self._shapes_vary,
            )
        self._functions[number] = translation.module.forward
        if self._compiles:
            # Inductor otherwise picks among orders of summation by timing them.
            settings: dict[str, Any] = {"deterministic": self._options.deterministic}
            self._functions[number] = torch.compile(translation.module, fullgraph=True, dynamic=False, options=settings)
        if not self._sources:
            self._constants = Constants(self._device)  # frees the host's copies

    def release_memory(self) -> None:
        if self._recordings:
            self._recordings.clear()
        heap.return_freed_memory()
