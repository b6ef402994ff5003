"""What it costs ranks to talk, as a few all-reduces measure it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend

_SMALL, _FIRST_LARGE, _LARGEST = 2**8, 2**18, 2**24  # elements
_SECONDS_OF_A_LARGE_ONE = 0.02


@dataclass(frozen=True)
class Link:
    """The connection among some ranks."""

    latency: float  # seconds that a round of messages takes for each other rank, however small
    bandwidth: float  # bytes that a rank sends in a second, while all of them send
    lone_bandwidth: float  # the same while no other does

    def seconds(self, peers: int, bytes_sent: float) -> float:
        return peers * self.latency + bytes_sent / self.bandwidth

    def among(self, senders: int) -> "Link":
        """The link while only so many ranks send."""
        return replace(self, bandwidth=max(self.bandwidth, self.lone_bandwidth / senders))

    def __str__(self) -> str:
        return f"{8e-9 * self.bandwidth:.3g} Gbit/s and {1e6 * self.latency:.0f} µs"


@dataclass(frozen=True)
class Network:
    """The links within a node and between nodes. Consecutive ranks share a node."""

    near: Link
    far: Link


def measure_link(backend: "Backend", on_gpu: bool = False) -> Link:
    """Times all-reduces and single messages for about a second. All ranks call this, and get the same answer."""
    import torch

    def there_and_back(tensor: torch.Tensor) -> None:
        if backend.rank == 0:
            backend.send_in_turn(tensor, 1)
            backend.receive(tensor, 1)
        elif backend.rank == 1:
            backend.receive(tensor, 0)
            backend.send_in_turn(tensor, 0)

    def timed(exchange: Callable[[torch.Tensor], None], elements: int, repeats: int) -> float:
        tensor, times = torch.zeros(elements, device="cuda" if on_gpu else "cpu"), []
        for _ in range(1 + repeats):
            start = time.perf_counter()
            exchange(tensor)
            tensor[0].item()  # which waits for a GPU
            times.append(time.perf_counter() - start)
        backend.broadcast(of_first_rank := torch.tensor([statistics.median(times[1:])]))
        return of_first_rank.item()

    small, elements = timed(backend.all_reduce, _SMALL, 50), _FIRST_LARGE
    while (large := timed(backend.all_reduce, elements, 5)) < _SECONDS_OF_A_LARGE_ONE and elements < _LARGEST:
        elements *= 4
    peers = backend.size - 1
    bandwidth = 8 * elements * peers / backend.size / max(large - small, large / 2)
    return Link(small / (2 * peers), bandwidth, 8 * elements / timed(there_and_back, elements, 5))
