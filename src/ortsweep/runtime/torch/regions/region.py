"""A function of tensors that is compiled when it first runs, and runs as it is wherever that fails."""

import functools
import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ortsweep.errors import first_line
from ortsweep.runtime.torch.operators.registry import is_traced
from ortsweep.runtime.torch.regions import inductor
from ortsweep.runtime.torch.regions.signature import Signature, outline

logger = logging.getLogger(__name__)

TRACING = threading.RLock()  # ranks may be threads, and torch's tracers share their state
_SHAPES_KEPT = 1024

_Fit = tuple[list[int], dict[int, list[int]]]  # the symbols' values, and the strides of inputs that must be copied


class Region:
    """Get one from `region_for`."""

    has_failed = False
    """Whether compiling has failed in this process. That is said once."""

    def __init__(self, function: Callable[..., Any], signature: Signature, device: torch.device, deterministic: bool):
        self.function, self._signature, self._target = function, signature, (device, deterministic)
        self._kernels: inductor.Kernels | None = None
        self._is_new, self._fits = True, dict[Hashable, _Fit | None]()
        self.unfused_runs = 0

    def run(self, *inputs: Any) -> Sequence[Tensor]:
        if not self._is_new:
            return self._run(inputs)
        with TRACING:
            try:
                self._kernels = self._kernels or inductor.compile_region(self.function, self._signature, *self._target)
                if self._fit(inputs) is None:  # a later run may be in a CUDA graph, where no kernel can be tuned
                    self._run(self._signature.zeros(self._target[0]))
                results = self._run(inputs)  # a GPU loads and tunes the kernels now
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # a missing compiler, a full disk and a fault in Inductor each have their kinds
                self._kernels, self._fits = None, {}
                results = self._run(inputs)  # which raises again if the inputs are to blame
                _report(error)
            self._is_new = False
        return results

    def _run(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        if (shapes := tuple(map(outline, inputs))) not in (fits := self._fits):
            fits = self._fits = {**(fits if len(fits) < _SHAPES_KEPT else {}), shapes: self._fit(inputs)}
        if (fit := fits[shapes]) is None or self._kernels is None:
            self.unfused_runs += 1
            return tuple(self.function(*inputs))
        values, strides = fit
        tensors = (
            x.new_empty_strided(x.shape, strides[place]).copy_(x) if place in strides else x
            for place, x in enumerate(inputs)
            if isinstance(x, Tensor)
        )
        return self._kernels.run(*values, *tensors)

    def _fit(self, inputs: Sequence[Any]) -> _Fit | None:
        values = self._signature.values_for(inputs)
        if self._kernels is None or values is None or not self._kernels.take(values):
            return None
        strides = self._signature.other_strides(inputs, values)
        return None if any(0 in each for each in strides.values()) else (values, strides)


def _report(error: Exception) -> None:
    logger.info("A region did not compile:", exc_info=error)
    if not Region.has_failed:
        logger.warning(
            "Training goes on without some fused kernels, which is slower. Compiling them failed: %s", first_line(error)
        )
    Region.has_failed = True


REGIONS: dict[Hashable, Region] = {}
"""All of this process, so that its layers, segments and trials compile each only once."""


def region_for(
    key: Hashable, function: Callable[..., Any], signature: Signature, device: torch.device, deterministic: bool
) -> Region:
    """Returns the region for the function, which `key` tells from all others."""
    with TRACING:
        if (whole := (key, signature, device, deterministic)) not in REGIONS:
            REGIONS[whole] = Region(function, signature, device, deterministic)
        return REGIONS[whole]


def fuse_rows(function: Callable[..., Any], *tensors: Tensor, deterministic: bool, **settings: Hashable) -> Any:
    """Calls a function as a region of its own. The tensors are matrices, with any number of rows."""
    bound = functools.partial(function, **settings)
    if is_traced():
        return bound(*tensors)
    signature = Signature.of_rows(tensors)
    return region_for((function, *settings.items()), bound, signature, tensors[0].device, deterministic).run(*tensors)
