"""CUDA streams that nobody else in the process has."""

import threading
import weakref

import torch

_STREAMS_OF_TORCH = 32  # on each device, which it hands out in a circle


class _Claim:
    """Lives as long as its stream. Before torch 2.13, a weak reference to the stream itself would dangle."""


_taken: weakref.WeakValueDictionary[int, _Claim] = weakref.WeakValueDictionary()
_lock = threading.Lock()
_of_thread = threading.local()


def own_stream(device: torch.device | None = None) -> torch.cuda.Stream:
    """Returns a stream that is the caller's while it keeps the object.

    cuBLAS has one workspace for each stream. So graphs that were recorded on the same one must not run side by side.
    """
    with _lock:
        for _ in range(_STREAMS_OF_TORCH):
            if (stream := torch.cuda.Stream(device)).cuda_stream not in _taken:
                _taken[stream.cuda_stream] = vars(stream)["claim"] = _Claim()
                break
    return stream


def leave_the_default_stream() -> None:
    """Gives this thread a stream of its own, on the current device, unless it has one."""
    if not torch.cuda.current_stream().cuda_stream:
        torch.cuda.synchronize()
        _of_thread.stream = own_stream()
        torch.cuda.set_stream(_of_thread.stream)
