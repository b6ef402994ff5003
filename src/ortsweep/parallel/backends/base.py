"""The interface through which ranks talk. It checks and counts; a subclass only moves tensors."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ortsweep.parallel.backends import collectives
from ortsweep.parallel.backends.collectives import Delivery
from ortsweep.parallel.backends.traffic import Traffic


def equal_sizes(total: int, parts: int) -> list[int]:
    """Divides `total` into sizes that differ by at most one, the larger ones first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


class Backend(ABC):
    """A group of `size` ranks, of which this is number `rank`.

    Collectives work in place on contiguous tensors. All members call them in the same order, from one thread at a time.
    """

    device = torch.device("cpu")
    """Where a subclass is handed its tensors. Those that lie elsewhere are copied there and back."""
    needs_one_order = False
    """Whether messages and collectives are safe only one at a time, in an order that all ranks have in common."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.traffic = Traffic()
        self._undelivered: dict[int, deque[tuple[Delivery, Tensor]]] = defaultdict(deque)
        self._subgroups: list[Backend] = []
        self._times_grouped: Counter[tuple[int, ...]] = Counter()

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums the tensor over the ranks, in place. All ranks call this, and end with the same bits."""
        if self.size > 1:
            own = equal_sizes(tensor.numel(), self.size)[self.rank]
            with self._exchange(tensor, elements_sent=tensor.numel() + own * (self.size - 2)) as flat:
                self._all_reduce(flat)

    def reduce_scatter(self, tensor: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Sums over the ranks, and leaves rank r only the r-th slice of the sum, which it returns. All ranks call this.

        `sizes` gives the consecutive slices. The rest of `tensor` is undefined afterwards.
        """
        sizes = self._checked_sizes(tensor, sizes)
        if self.size > 1:
            with self._exchange(tensor, elements_sent=tensor.numel() - sizes[self.rank]) as flat:
                self._reduce_scatter(flat, sizes)
        return tensor.view(-1).narrow(0, sum(sizes[: self.rank]), sizes[self.rank])

    def all_gather(self, tensor: Tensor, sizes: Sequence[int] | None = None) -> None:
        """Fills the r-th slice of every rank's tensor from rank r. `sizes` gives the slices. All ranks call this."""
        sizes = self._checked_sizes(tensor, sizes)
        if self.size > 1:
            with self._exchange(tensor, elements_sent=sizes[self.rank] * (self.size - 1)) as flat:
                self._all_gather(flat, sizes)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self._check_ranks([source])
        if self.size > 1:
            with self._exchange(tensor, elements_sent=(self.rank == source) * tensor.numel() * (self.size - 1)) as flat:
                self._broadcast(flat, source)

    def barrier(self) -> None:
        token = torch.zeros(self.size, dtype=torch.uint8, device=self.device)
        self.all_gather(token)
        with self.traffic.waiting():
            token.cpu()  # a GPU's collectives are only queued

    def send(self, tensor: Tensor, destination: int) -> None:
        """Sends a copy, and does not wait for the receiver. Between two ranks, tensors arrive in order."""
        self._check_peer(destination)
        copy = tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format).view(-1)
        self.traffic.count(copy.nbytes)
        with self.traffic.waiting():
            if copy.numel():
                self._undelivered[destination].append((self._start_send(copy, destination, 0), copy))
            self._release_delivered()

    def send_in_turn(self, tensor: Tensor, destination: int) -> None:
        """Sends to a rank that receives without waiting for anything that this one does later."""
        self.send(tensor, destination)
        if self.needs_one_order:
            self.flush()

    def receive(self, tensor: Tensor, source: int) -> None:
        """Waits for the next tensor from `source`, and writes it into `tensor`, which must have its type and size."""
        self._check_peer(source)
        with self.traffic.waiting(), self._on_device(tensor) as flat:
            if flat.numel():
                self._receive(flat, source, 0)
            self._release_delivered()

    def flush(self) -> None:
        """Waits until all that was sent, here and in subgroups, is delivered. A rank must do so before it exits."""
        with self.traffic.waiting():
            for sends in self._undelivered.values():
                while sends:
                    sends[0][0].wait()
                    sends.popleft()
        for group in self._subgroups:
            group.flush()

    def subgroup(self, ranks: Iterable[int]) -> "Backend":
        """A new group, numbered in the order given. Its members call this, and no other rank does."""
        members = tuple(ranks)
        self._check_ranks(members)
        if self.rank not in members or len(set(members)) < len(members):
            raise ValueError(f"A subgroup lists its caller, rank {self.rank}, and no rank twice. {members} does not.")
        self._times_grouped[members] += 1
        name = f"{'-'.join(map(str, members))}.{self._times_grouped[members]}"
        with self.traffic.waiting():
            group = self._subgroup(members, name) if len(members) > 1 else Alone()
        group.traffic = self.traffic
        self._subgroups.append(group)
        return group

    # What a subclass provides. Its tensors are flat and contiguous.

    @abstractmethod
    def _start_send(self, tensor: Tensor, destination: int, tag: int) -> Delivery:
        """Returns at once. `tensor` stays alive and unchanged until the delivery is complete."""

    @abstractmethod
    def _receive(self, tensor: Tensor, source: int, tag: int) -> None:
        """Waits for the oldest message from `source` that has this tag."""

    @abstractmethod
    def _subgroup(self, ranks: Sequence[int], name: str) -> "Backend":
        """`name` is the same for all members, and is used once within this group."""

    def _all_reduce(self, tensor: Tensor) -> None:
        collectives.all_reduce(self, tensor, equal_sizes(len(tensor), self.size))

    def _reduce_scatter(self, tensor: Tensor, sizes: list[int]) -> None:
        collectives.reduce_scatter(self, tensor, sizes)

    def _all_gather(self, tensor: Tensor, sizes: list[int]) -> None:
        collectives.all_gather(self, tensor, sizes)

    def _broadcast(self, tensor: Tensor, source: int) -> None:
        self._all_gather(tensor, [len(tensor) * (rank == source) for rank in range(self.size)])

    @contextmanager
    def _exchange(self, tensor: Tensor, elements_sent: int) -> Iterator[Tensor]:
        self.traffic.count(elements_sent * tensor.element_size())
        with self.traffic.waiting(), self._on_device(tensor) as flat:
            yield flat

    @contextmanager
    def _on_device(self, tensor: Tensor) -> Iterator[Tensor]:
        if not tensor.is_contiguous():
            raise ValueError("A tensor that is filled in place must be contiguous.")
        flat = tensor.detach().view(-1)
        moved = flat.to(self.device)
        yield moved
        if moved is not flat:
            flat.copy_(moved)

    def _release_delivered(self) -> None:
        for sends in self._undelivered.values():
            while sends and sends[0][0].is_completed():
                sends.popleft()[0].wait()  # raises if it failed

    def _checked_sizes(self, tensor: Tensor, sizes: Sequence[int] | None) -> list[int]:
        sizes = equal_sizes(tensor.numel(), self.size) if sizes is None else list(sizes)
        if len(sizes) != self.size or sum(sizes) != tensor.numel() or min(sizes) < 0:
            raise ValueError(f"The sizes {sizes} do not split {tensor.numel()} elements among {self.size} ranks.")
        return sizes

    def _check_ranks(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if not 0 <= rank < self.size:
                raise ValueError(f"A group of {self.size} has no rank {rank}.")

    def _check_peer(self, rank: int) -> None:
        self._check_ranks([rank])
        if rank == self.rank:
            raise ValueError(f"Rank {rank} cannot exchange messages with itself.")


class Alone(Backend):
    """A group of one. Its collectives do nothing."""

    def __init__(self) -> None:
        super().__init__(0, 1)

    def _start_send(self, tensor: Tensor, destination: int, tag: int) -> Delivery:
        raise ValueError("A group of one has no other rank.")

    def _receive(self, tensor: Tensor, source: int, tag: int) -> None:
        raise ValueError("A group of one has no other rank.")

    def _subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        return Alone()
