"""Tells a full GPU from a full host. The remedies differ: a cluster job can ask for more of only one."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ortsweep.errors import OutOfGpuMemory, OutOfMemory, first_line

logger = logging.getLogger(__name__)

LESS_MEMORY = "Lower `batch_size`, or split the model over more ranks."
# ONNX Runtime and torch raise no MemoryError.
_ON_HOST = re.compile(r"bad_alloc|can't allocate memory")
_ON_GPU = re.compile(r"CUDA.*out of memory|(CUBLAS|CUDNN)_STATUS_\w*ALLOC\w*_FAILED|Available memory of")
_ON_EITHER = re.compile(r"Failed to allocate memory|out of memory")  # ONNX Runtime's arena does not say


@contextmanager
def explaining_lack_of_memory(trial_name: str, gpu_mem_limit_in_gb: float) -> Iterator[None]:
    """Turns any library's failure to allocate into OutOfMemory or OutOfGpuMemory, with the remedy."""
    try:
        yield
    except Exception as error:
        is_on_host = isinstance(error, MemoryError) or _ON_HOST.search(str(error))
        if not (is_on_host or _ON_GPU.search(str(error)) or _ON_EITHER.search(str(error))):
            raise
        logger.info("The allocation failed with %s.", first_line(error))
        if is_on_host or not (_ON_GPU.search(str(error)) or _uses_gpu()):
            raise OutOfMemory(f"{trial_name} ran out of memory. {LESS_MEMORY}") from None
        within = f" within `gpu_mem_limit_in_gb: {gpu_mem_limit_in_gb:g}`" if gpu_mem_limit_in_gb > 0 else ""
        raise OutOfGpuMemory(
            f"{trial_name} ran out of GPU memory{within}. {LESS_MEMORY} "
            "With `global_batch_size` set, a lower `batch_size` gives the same weights, "
            "unless the model's samples affect each other."
        ) from None


def _uses_gpu() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
