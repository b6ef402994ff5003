"""Lets the jobs in a worker's threads share its device, and gives one of them the device to itself for a moment.

Recording a CUDA graph needs that, since another thread's wait for the device would void it. So does drawing from
torch's generator, of which a device has one. Outside such a job, these calls do nothing.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_sharing: set[int] = set()  # by the ids of their threads
_queue: list[int] = []  # of those who want it alone. The first has it once nobody shares it


@contextmanager
def sharing_the_device() -> Iterator[None]:
    """Wraps a job."""
    _join()
    try:
        yield
    finally:
        _leave()


def give_way() -> None:
    """Waits while another job wants the device alone. Call it between two pieces of work."""
    if _queue and threading.get_ident() in _sharing:
        _leave()
        _join()


@contextmanager
def alone_on_the_device() -> Iterator[None]:
    """Meanwhile, each other job waits where it has given way."""
    if (me := threading.get_ident()) not in _sharing:
        yield
        return
    with _changed:
        _queue.append(me)
        _leave()
        _changed.wait_for(lambda: _queue[0] == me and not _sharing)
    try:
        yield
    finally:
        with _changed:
            _queue.remove(me)
            _changed.notify_all()
            _join()


def _join() -> None:
    """It waits only for those who are in the queue now, so that jobs which always want the device starve no other."""
    with _changed:
        _queue.append(me := threading.get_ident())
        _changed.wait_for(lambda: _queue[0] == me)
        _sharing.add(_queue.pop(0))
        _changed.notify_all()


def _leave() -> None:
    with _changed:
        _sharing.remove(threading.get_ident())
        _changed.notify_all()
