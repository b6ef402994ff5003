"""Says what glibc does with freed host memory. Training keeps it in the process between updates.

torch has no caching allocator on a CPU. glibc returns the activations' memory to the system after each backward pass,
and faulting it in again can take a third of an update.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_GLIBC = ctypes.CDLL("libc.so.6")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 * 2**20


def keep_freed_memory() -> None:
    """Makes glibc keep freed blocks of up to 32 MB for reuse, in the whole process."""
    _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
    _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Returns the kept blocks to the system."""
    _GLIBC.malloc_trim(0)


@contextmanager
def returning_tensors_at_once() -> Iterator[None]:
    """Meanwhile, each freed block of 1 MB or more goes back to the system.

    Code that makes many small objects between its tensors, as a trace does, would otherwise leave holes in the heap
    that add up to all of a model's activations.
    """
    _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**20)
    try:
        yield
    finally:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)  # what glibc itself arrives at
