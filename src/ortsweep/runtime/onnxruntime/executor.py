"""Runs graph segments on torch's memory."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from ortsweep.runtime.onnxruntime.importing import onnxruntime
from ortsweep.runtime.onnxruntime.sessions import Gpu, open_session
from ortsweep.runtime.protocol import Values, last_readers


def _view(tensor: Tensor) -> onnxruntime.OrtValue:
    """Through DLPack, since numpy has neither bfloat16 nor GPU memory."""
    return onnxruntime.OrtValue(onnxruntime.capi._pybind_state.OrtValue.from_dlpack(to_dlpack(tensor)))


class _Bound:
    """A session whose inputs and outputs in `buffers` are bound once."""

    def __init__(
        self, session: onnxruntime.InferenceSession, buffers: Mapping[str, Tensor], device: torch.device
    ) -> None:
        self._session, self._binding, self._device = session, session.io_binding(), device
        inputs = {each.name: each.type for each in session.get_inputs()}
        outputs = [each.name for each in session.get_outputs()]
        self.fed = {name: kind == "tensor(bool)" for name, kind in inputs.items() if name not in buffers}
        self._made = [name for name in outputs if name not in buffers]
        self._nothing = _view(torch.zeros(1, device=device))
        self._release_outputs()  # which binds them first, so that they lead the list that get_outputs returns
        for name in filter(buffers.__contains__, inputs):
            self._binding.bind_ortvalue_input(name, _view(buffers[name]))
        for name in filter(buffers.__contains__, outputs):
            self._binding.bind_ortvalue_output(name, _view(buffers[name]))

    def _release_outputs(self) -> None:
        for name in self._made:
            self._binding.bind_output(name, self._device.type, self._device.index or 0)

    def run(self, values: Values) -> None:
        borrowed = []
        for name, is_bool in self.fed.items():
            value = values[name]
            if isinstance(value, np.ndarray) and self._device.type == "cpu":
                self._binding.bind_cpu_input(name, value)
                continue
            # torch uploads on the stream that the session runs on, which ONNX Runtime's own copy would not.
            values[name] = tensor = torch.tensor(value, device=self._device) if isinstance(value, np.ndarray) else value
            if is_bool:  # versions of ONNX Runtime disagree on how DLPack carries them
                where = self._device.type, self._device.index or 0
                self._binding.bind_input(name, *where, np.bool_, tensor.shape, tensor.data_ptr())
            else:
                self._binding.bind_ortvalue_input(name, _view(tensor))
            borrowed.append(name)
        self._session.run_with_iobinding(self._binding)
        if self._made:
            outputs = self._binding.get_outputs_as_ortvaluevector()
            values |= {name: from_dlpack(outputs[number].to_dlpack()) for number, name in enumerate(self._made)}
            self._release_outputs()
        for name in borrowed:  # the binding would keep them alive until the next run
            self._binding.bind_ortvalue_input(name, self._nothing)


class OnnxRuntimeExecutor:
    """A session for each segment, bound to the buffers: nothing is copied."""

    def __init__(
        self,
        segments: Sequence[ModelProto],
        buffers: Mapping[str, Tensor],
        threads: int,
        gpu: Gpu | None = None,
        results: Collection[str] = (),
    ) -> None:
        """`results` are outputs that the caller takes from the values, which are therefore never dropped."""
        device = torch.device("cuda", gpu.index) if gpu else torch.device("cpu")
        sessions = (open_session(model, threads, gpu=gpu, share_memory=True) for model in segments)
        self._segments = [_Bound(session, buffers, device) for session in sessions]
        self._last_reader = last_readers([segment.fed for segment in self._segments], results)

    def run(self, number: int, values: Values) -> None:
        segment = self._segments[number]
        segment.run(values)
        for name in segment.fed:
            if self._last_reader[name] == number:
                del values[name]

    def release_memory(self) -> None:
        """Does nothing, since all sessions share one arena already."""
