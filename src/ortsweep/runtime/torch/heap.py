"""Keeps freed host memory in the process between updates.

torch has no caching allocator on a CPU. glibc returns the activations' memory to the system after each backward pass,
and faulting it in again can take a third of an update.
"""

import ctypes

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
