"""Collectives made of sends and receives, for every backend that brings none of its own.

Each element is added up by one rank, in rank order. So a sum is the same however tensors are cut into messages.
"""

from typing import Protocol

import torch
from torch import Tensor

_TAG = 1  # apart from the caller's own messages
_PIECE_BYTES = 2**21  # bounds the scratch memory
_SMALL_BYTES = 2**18  # up to here, a round trip costs more than adding everything up on both ranks


class Delivery(Protocol):
    """A send that has been started."""

    def is_completed(self) -> bool: ...

    def wait(self) -> object: ...


class Peers(Protocol):
    """The part of a `Backend` that moves tensors."""

    rank: int
    size: int

    def _start_send(self, tensor: Tensor, destination: int, tag: int) -> Delivery: ...

    def _receive(self, tensor: Tensor, source: int, tag: int) -> None: ...

    def _reduce_scatter(self, tensor: Tensor, sizes: list[int]) -> None: ...

    def _all_gather(self, tensor: Tensor, sizes: list[int]) -> None: ...


def all_reduce(group: Peers, tensor: Tensor, sizes: list[int]) -> None:
    """Leaves every rank with the sum of all ranks' tensors. `sizes` gives the slice that each rank adds up."""
    if group.size == 2 and 0 < tensor.nbytes <= _SMALL_BYTES:
        theirs = torch.empty_like(tensor)
        delivery = group._start_send(tensor, 1 - group.rank, _TAG)
        group._receive(theirs, 1 - group.rank, _TAG)
        delivery.wait()
        tensor.add_(theirs)
    else:
        group._reduce_scatter(tensor, sizes)
        group._all_gather(tensor, sizes)


def reduce_scatter(group: Peers, tensor: Tensor, sizes: list[int]) -> None:
    """Leaves each rank with the sum over all ranks in its own slice of the tensor. `sizes` gives the slices."""
    parts = [_pieces(part) for part in tensor.split(sizes)]
    deliveries = [group._start_send(piece, peer, _TAG) for peer in _peers(group) for piece in parts[peer]]
    for piece in parts[group.rank]:
        _add_up(group, piece)
    for delivery in deliveries:
        delivery.wait()


def all_gather(group: Peers, tensor: Tensor, sizes: list[int]) -> None:
    """Copies each rank's own slice of the tensor to all the others. `sizes` gives the slices."""
    parts = [_pieces(part, most_bytes=2**30) for part in tensor.split(sizes)]  # MPI counts in 32 bits
    deliveries = [group._start_send(piece, peer, _TAG) for peer in _peers(group) for piece in parts[group.rank]]
    for peer in _peers(group):
        for piece in parts[peer]:
            group._receive(piece, peer, _TAG)
    for delivery in deliveries:
        delivery.wait()


def _add_up(group: Peers, own: Tensor) -> None:
    theirs = torch.empty_like(own)
    if group.size == 2:
        group._receive(theirs, 1 - group.rank, _TAG)
        own.add_(theirs)
        return
    # 16-bit numbers are rounded once, and not after each term.
    total = torch.zeros_like(own, dtype=torch.float32 if own.dtype in (torch.float16, torch.bfloat16) else None)
    for rank in range(group.size):
        if rank != group.rank:
            group._receive(theirs, rank, _TAG)
        total.add_(own if rank == group.rank else theirs)
    own.copy_(total)


def _peers(group: Peers) -> list[int]:
    """From the next rank on, so that not all turn to the same one first."""
    return [(group.rank + step) % group.size for step in range(1, group.size)]


def _pieces(part: Tensor, most_bytes: int = _PIECE_BYTES) -> tuple[Tensor, ...]:
    if part.nbytes > most_bytes:
        return part.split(most_bytes // part.element_size())
    return (part,) if part.nbytes else ()
