"""The tensors that a kernel works on, as one table of addresses, so that one launch covers them all."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

# These three mirror csrc/table.h and csrc/numbers.h.
CHUNK = 16384
COLUMNS = ("weights", "gradients", "first_moments", "second_moments", "directions", "deltas", "half_weights")
TYPES = (None, torch.float32, torch.float64, torch.float16, torch.bfloat16)

_FIELDS = 3 + len(COLUMNS)  # of a row: its first chunk, its tensor id, its length and its addresses
_GRADIENT_FIELDS = [3 + COLUMNS.index(name) for name in ("gradients", "directions")]
_NARROW = (torch.float16, torch.bfloat16)
_FURTHER_MOMENTS = "moments_"


def moment_columns(count: int) -> list[str]:
    """The columns for a rule's moments. Native kernels see only the first two."""
    return ["first_moments", "second_moments", *(f"{_FURTHER_MOMENTS}{n + 1}" for n in range(2, count))][:count]


class TensorTable:
    """The tensors of one kernel launch: a row for each tensor or slice of one, and a column for each of `COLUMNS`.

    A column is a list of contiguous tensors of one type, or a single tensor for a table of one row. `directions` may be
    the gradients themselves. Rows with the same entry in `tensor_ids` share their sums, decay and trust ratio. The
    table keeps its tensors alive; their storage must not be replaced while it is in use.
    """

    def __init__(
        self,
        *,
        tensor_ids: Sequence[int] | None = None,
        tensor_count: int | None = None,
        **columns: Tensor | Sequence[Tensor],
    ) -> None:
        self.columns = {name: [given] if isinstance(given, Tensor) else list(given) for name, given in columns.items()}
        if not self.columns.get("weights"):
            raise ValueError("A table needs at least one tensor of weights.")
        weights = self.columns["weights"]
        self.device, self.dtype = weights[0].device, weights[0].dtype
        lengths = [tensor.numel() for tensor in weights]
        for name, tensors in self.columns.items():
            self._check_column(name, tensors, lengths)

        self.tensor_ids = list(range(len(weights)) if tensor_ids is None else tensor_ids)
        self.tensor_count = len(weights) if tensor_count is None else tensor_count
        if len(self.tensor_ids) != len(weights) or not all(0 <= id_ < self.tensor_count for id_ in self.tensor_ids):
            raise ValueError(f"Each row needs one tensor id from 0 to {self.tensor_count - 1}.")

        types = [TYPES.index(self.columns[name][0].dtype if name in self.columns else None) for name in COLUMNS]
        self.layout = [self.tensor_count, sum(lengths), *types]
        self._order = sorted(range(len(lengths)), key=self.tensor_ids.__getitem__)
        self._host_rows, chunk_count = self._make_rows(lengths)
        self.rows = self._upload_rows()
        self.chunk_sums = torch.empty(chunk_count, 2, dtype=torch.float64, device=self.device)

    def release_tensors(self) -> None:
        """Keeps only their addresses, which serve the native kernels. The caller then answers for that memory."""
        self.columns = {}

    def move_gradients(self, addresses: Sequence[int]) -> None:
        """Gives each row another address for its gradients, which are also its directions."""
        column = array("q", [*map(addresses.__getitem__, self._order), 0])
        for field in _GRADIENT_FIELDS:
            self._host_rows[field::_FIELDS] = column
        self.rows = self._upload_rows()

    def _upload_rows(self) -> Tensor:
        return upload(torch.frombuffer(self._host_rows, dtype=torch.int64).view(-1, _FIELDS), self.device)

    def _check_column(self, name: str, tensors: list[Tensor], lengths: list[int]) -> None:
        if name not in COLUMNS and not name.startswith(_FURTHER_MOMENTS):
            raise ValueError(f"A table has no column '{name}'. Choose from: {', '.join(COLUMNS)}.")
        if [tensor.numel() for tensor in tensors] != lengths:
            raise ValueError(f"{name} must match the weights in number and size.")
        dtype = tensors[0].dtype
        if dtype not in (allowed := self._allowed_types(name)):
            beside = "" if name == "weights" else f" beside {self.dtype} weights"
            raise ValueError(f"{name} cannot be {dtype}{beside}. Possible: {', '.join(map(str, allowed)) or 'none'}.")
        if not all(tensor.dtype is dtype and tensor.device == self.device for tensor in tensors):
            raise ValueError(f"All {name} must be {dtype} and on {self.device}.")
        if not all(tensor.layout is torch.strided and tensor.is_contiguous() for tensor in tensors):
            raise ValueError(f"All {name} must be dense and contiguous.")

    def _allowed_types(self, column: str) -> tuple[torch.dtype, ...]:
        if column == "weights":
            return torch.float32, torch.float64
        narrow = _NARROW if self.dtype is torch.float32 else ()
        return narrow if column == "half_weights" else (self.dtype, *narrow)

    def _make_rows(self, lengths: list[int]) -> tuple[array, int]:
        order = self._order
        first_chunks = list(accumulate(((lengths[row] + CHUNK - 1) // CHUNK for row in order), initial=0))
        fields = [first_chunks, [self.tensor_ids[row] for row in order] + [0], [lengths[row] for row in order] + [0]]
        for name in COLUMNS:
            tensors = self.columns.get(name)
            fields.append([tensors[row].data_ptr() for row in order] + [0] if tensors else [0] * len(first_chunks))
        return array("q", chain.from_iterable(zip(*fields, strict=True))), first_chunks[-1]


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a CPU tensor to the device without waiting for the work that is queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
