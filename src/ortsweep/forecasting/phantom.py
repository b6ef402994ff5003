"""A backend whose other ranks do not exist. It moves nothing, and adds up what its messages would have cost."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ortsweep.forecasting.links import Link, Network
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.backends.collectives import Delivery


@dataclass
class Bill:
    """What all groups of one rank share."""

    network: Network
    ranks_per_node: int
    device: torch.device
    fills_gathered: bool  # where that memory would otherwise hold garbage, whose arithmetic can be slow
    ranks_of_a_stage: int
    collectives: float = 0.0  # seconds
    sends: float = 0.0  # while all stages send
    lone_sends: float = 0.0  # the same messages while only one stage does


class _Delivered:
    def is_completed(self) -> bool:
        return True

    def wait(self) -> None:
        pass


class Phantom(Backend):
    """The group of the ranks with these numbers in the whole layout, as number `rank` among them sees it."""

    def __init__(self, bill: Bill, members: Sequence[int], rank: int) -> None:
        super().__init__(rank, len(members))
        self._bill, self._members, self.device = bill, members, bill.device

    def _link(self, members: Sequence[int]) -> Link:
        nodes = {member // self._bill.ranks_per_node for member in members}
        return self._bill.network.far if len(nodes) > 1 else self._bill.network.near

    @contextmanager
    def _exchange(self, tensor: Tensor, elements_sent: int) -> Iterator[Tensor]:
        link = self._link(self._members)
        self._bill.collectives += link.seconds(self.size - 1, elements_sent * tensor.element_size())
        yield tensor.view(-1)

    def _all_reduce(self, tensor: Tensor) -> None:
        self._bill.collectives += self._link(self._members).seconds(self.size - 1, 0)  # its second round

    def _reduce_scatter(self, tensor: Tensor, sizes: list[int]) -> None:
        pass

    def _all_gather(self, tensor: Tensor, sizes: list[int]) -> None:
        for rank, part in enumerate(tensor.split(sizes)) if self._bill.fills_gathered else ():
            if rank != self.rank:
                part.zero_()

    def _start_send(self, tensor: Tensor, destination: int, tag: int) -> Delivery:
        bill, link = self._bill, self._link([self._members[self.rank], self._members[destination]])
        bill.sends += link.seconds(1, tensor.nbytes)
        bill.lone_sends += link.among(bill.ranks_of_a_stage).seconds(1, tensor.nbytes)
        return _Delivered()

    def _receive(self, tensor: Tensor, source: int, tag: int) -> None:
        tensor.zero_()

    def _subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        return Phantom(self._bill, [self._members[rank] for rank in ranks], ranks.index(self.rank))
