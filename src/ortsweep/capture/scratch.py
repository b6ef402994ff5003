"""Finds the buffers that carry nothing from one call to the next, such as the frequencies of LongRoPE."""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ortsweep.capture.module_state import buffers_restored
from ortsweep.capture.source import Source
from ortsweep.capture.watching import writes_in_place

_PROPERTIES = (Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]


def scratch_buffers(source: Source, written: Collection[str]) -> list[str]:
    """Returns those that are not saved, and that each mode fills with `copy_` before it does anything else to them."""
    saved = source.module.state_dict()
    names = [name for name in written if name not in saved]
    for training in (False, True) if names else ():
        with buffers_restored(source.module):
            buffers = {name: source.module.get_buffer(name) for name in names}
            with _Uses(buffers.values()) as uses:
                source.run(source.inputs, training)
        names = [name for name in names if uses.is_scratch.get(buffers[name])]
    return names


class _Uses(TorchFunctionMode):
    def __init__(self, buffers: Collection[Tensor]) -> None:
        super().__init__()
        self._buffers = set(buffers)
        self.is_scratch: dict[Tensor, bool] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for place, each in enumerate(tree_leaves((args, kwargs))):
            if isinstance(each, Tensor) and each in self._buffers and func not in _PROPERTIES:
                is_filled = place == 0 and func is Tensor.copy_
                self.is_scratch.setdefault(each, is_filled)
                if place == 0 and not is_filled and writes_in_place(getattr(func, "__name__", "")):
                    self.is_scratch[each] = False
        return func(*args, **(kwargs or {}))
