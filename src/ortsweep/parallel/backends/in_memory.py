"""Ranks that are threads of one process."""

import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from concurrent.futures import Future

from torch import Tensor

from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.backends.collectives import Delivery


class Mailboxes:
    """The queues through which the threads of one launch send each other tensors."""

    def __init__(self) -> None:
        self._letters: dict[Hashable, deque[tuple[Tensor, Future[None]]]] = defaultdict(deque)
        self._changed = threading.Condition()
        self._closed = False

    def post(self, address: Hashable, tensor: Tensor) -> Future[None]:
        taken: Future[None] = Future()
        with self._changed:
            self._check_open()
            self._letters[address].append((tensor, taken))
            self._changed.notify_all()
        return taken

    def take(self, address: Hashable, into: Tensor) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._letters[address])
            self._check_open()
            tensor, taken = self._letters[address][0]
            if (tensor.dtype, len(tensor)) != (into.dtype, len(into)):
                raise ValueError(
                    f"{len(tensor)} of {tensor.dtype} were sent, and {len(into)} of {into.dtype} expected."
                )
            self._letters[address].popleft()
        into.copy_(tensor)
        taken.set_result(None)

    def close(self) -> None:
        """Makes every rank that waits for a message, now or later, raise an error."""
        with self._changed:
            self._closed = True
            for letters in self._letters.values():
                while letters:
                    letters.pop()[1].cancel()
            self._changed.notify_all()

    def _check_open(self) -> None:
        if self._closed:
            raise ConnectionError("The job has ended.")


class _Letter:
    def __init__(self, taken: Future[None]) -> None:
        self._taken = taken

    def is_completed(self) -> bool:
        return self._taken.done()

    def wait(self) -> None:
        self._taken.result()


class InMemory(Backend):
    """A group of threads that hand each other tensors through shared mailboxes."""

    def __init__(self, mailboxes: Mailboxes, rank: int, size: int, name: str = "") -> None:
        super().__init__(rank, size)
        self._mailboxes, self._name = mailboxes, name

    def _start_send(self, tensor: Tensor, destination: int, tag: int) -> Delivery:
        return _Letter(self._mailboxes.post((self._name, self.rank, destination, tag), tensor))

    def _receive(self, tensor: Tensor, source: int, tag: int) -> None:
        self._mailboxes.take((self._name, source, self.rank, tag), tensor)

    def _subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        return InMemory(self._mailboxes, ranks.index(self.rank), len(ranks), f"{self._name}/{name}")
