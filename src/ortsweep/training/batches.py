"""One rank's micro-batches, as the inputs of its graph. For a GPU they are uploaded while it works on earlier ones."""

import numpy as np
import torch

from ortsweep.data.loader.ahead import UpdatesAhead
from ortsweep.data.loader.updates import Update, Updates
from ortsweep.data.shards.pb import Batch
from ortsweep.ir.program import DROPOUT_KEYS, UPDATE_KEY
from ortsweep.optim.table import upload
from ortsweep.runtime.protocol import Values
from ortsweep.runtime.streams import own_stream
from ortsweep.training.shaping import SIZES
from ortsweep.training.stage_runner import StageRunner

_ALIGNMENT = 16  # bytes, as the fused kernels read them


class Batches:
    """Hands a rank its micro-batches on its device, and reads the next ones ahead."""

    def __init__(self, updates: Updates | UpdatesAhead, runner: StageRunner, device: torch.device) -> None:
        self._updates, self._device = updates, device
        self._shaping, self._has_dropout = runner.shaping, runner.has_dropout
        self._uploads = own_stream(device) if device.type == "cuda" else None
        self._ahead: dict[tuple[int, int], tuple[Batch, Values]] = {}
        self.last: Batch = {}
        """The samples that were taken last, on the host and with all of their padding."""

    def of(self, update: int) -> Update:
        return self._updates[update]

    def read_ahead(self, update: int) -> None:
        """Uploads the start of an update's data. Call it while the GPU is busy with the update before."""
        if self._uploads:
            self._ahead = {(update, 0): self._read(self._updates[update], 0)}

    def take(self, update: int, number: int) -> Values:
        key = update, number
        self.last, values = self._ahead.pop(key) if key in self._ahead else self._read(self._updates[update], number)
        if self._uploads:
            computing = torch.cuda.current_stream(self._device)
            computing.wait_stream(self._uploads)
            for tensor in (each for each in values.values() if isinstance(each, torch.Tensor)):
                tensor.record_stream(computing)
        return values

    def _read(self, update: Update, number: int) -> tuple[Batch, Values]:
        batch, (positions, _, length) = self._updates.micro_batch(update, number), update.micro_batches[number]
        arrays = self._shaping.inputs_for(batch, length)
        if self._has_dropout:
            arrays = arrays | {DROPOUT_KEYS: update.dropout_keys[positions], UPDATE_KEY: update.dropout_keys[:1]}
        if not self._uploads:
            return batch, dict(arrays)
        with torch.cuda.stream(self._uploads):
            return batch, {SIZES: arrays.pop(SIZES), **_uploaded_together(arrays, self._device)}


def _uploaded_together(arrays: Batch, device: torch.device) -> dict[str, torch.Tensor]:
    ends = np.cumsum([x.nbytes + -x.nbytes % _ALIGNMENT for x in arrays.values()]).tolist()
    packed, starts = np.zeros(ends[-1], np.uint8), dict(zip(arrays, [0, *ends], strict=False))
    for name, x in arrays.items():
        packed[starts[name] : starts[name] + x.nbytes].view(x.dtype)[:] = x.ravel()
    whole = upload(torch.from_numpy(packed), device)
    return {
        name: whole.narrow(0, starts[name], x.nbytes).view(getattr(torch, x.dtype.name)).view(x.shape)
        for name, x in arrays.items()
    }
