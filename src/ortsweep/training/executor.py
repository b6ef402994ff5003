"""Runs a list of graph segments on torch's memory."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnx import ModelProto
from onnxruntime import InferenceSession, OrtValue
from onnxruntime.capi._pybind_state import OrtValue as NativeValue
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ortsweep.graph.runtime import open_session


def _view(tensor: Tensor) -> OrtValue:
    """Through DLPack, since numpy has no bfloat16."""
    return OrtValue(NativeValue.from_dlpack(to_dlpack(tensor), False))


class _Segment:
    def __init__(self, session: InferenceSession, buffers: Mapping[str, Tensor], read_later: set[str]) -> None:
        self.session = session
        self.binding = session.io_binding()
        inputs = [each.name for each in session.get_inputs()]
        outputs = [each.name for each in session.get_outputs()]
        self.fed = [name for name in inputs if name not in buffers]
        self.passed_on = [name for name in outputs if name not in buffers and name in read_later]
        # Bound first, so that they lead the list that get_outputs returns.
        self.unbind_passed_on()
        for name in filter(buffers.__contains__, inputs):
            self.binding.bind_ortvalue_input(name, _view(buffers[name]))
        for name in filter(buffers.__contains__, outputs):
            self.binding.bind_ortvalue_output(name, _view(buffers[name]))

    def unbind_passed_on(self) -> None:
        """Lets ONNX Runtime allocate them afresh, in whatever shape the next run gives."""
        for name in self.passed_on:
            self.binding.bind_output(name)


class Executor:
    """Graph inputs and outputs that are named in `buffers` are those tensors' memory: nothing is copied.

    Any other input comes from the values given to `run`, or from an earlier segment.
    """

    def __init__(self, segments: Sequence[ModelProto], buffers: Mapping[str, Tensor], threads: int) -> None:
        self._buffers = dict(buffers)  # ONNX Runtime holds only their addresses
        sessions = [open_session(model, threads) for model in segments]
        read = {each.name for session in sessions for each in session.get_inputs()}
        self._segments = [_Segment(session, buffers, read) for session in sessions]

    def run(self, values: Mapping[str, np.ndarray], after_segment: Callable[[int], None] | None = None) -> None:
        """`after_segment` may change the buffers, as a collective between two segments does."""
        crossing: dict[str, OrtValue] = {}
        for number, segment in enumerate(self._segments):
            for name in segment.fed:
                if name in crossing:
                    segment.binding.bind_ortvalue_input(name, crossing[name])
                else:
                    segment.binding.bind_cpu_input(name, values[name])
            segment.unbind_passed_on()
            segment.session.run_with_iobinding(segment.binding)
            if segment.passed_on:
                crossing.update(zip(segment.passed_on, segment.binding.get_outputs(), strict=False))
            if after_segment:
                after_segment(number)
