"""NCCL, through torch.distributed, with a GPU for each rank. A wait orders CUDA streams, and the host goes on.

A kernel of NCCL spins until its peers' kernels run. So communicators that start in different orders on different GPUs
can wait for each other for ever. NCCL_LAUNCH_ORDER_IMPLICIT exists only from NCCL 2.26 on, so the order is kept here.
"""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ortsweep.errors import UserError
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.backends.collectives import Delivery
from ortsweep.parallel.backends.meeting import open_store
from ortsweep.parallel.backends.seat import Seat

Result = TypeVar("Result")


def connect(seat: Seat) -> Backend:
    """Takes this rank's GPU, joins the other ranks over NCCL, and returns the group of all. Every rank calls it."""
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    # A rank may see only its own GPU, and then has local rank 0. So none can count the machine's.
    needed = seat.local_rank + 1
    if gpus < needed:
        raise UserError(
            f"NCCL needs a GPU for each rank, at least {needed} on this machine, and torch {torch.__version__} can use "
            f"{gpus}. Run on more GPUs, or set `use_nccl: false` and `sharding.communication_backend: gloo`."
        )
    if seat.one_machine:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(seat.local_rank)
    device = torch.device("cuda", seat.local_rank)
    return Nccl(open_store(seat), seat.rank, seat.size, device, timedelta(seconds=seat.timeout))


class _Turns:
    """Makes a GPU run the calls of all its communicators in the host's order, whichever streams they come from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: torch.cuda.Event | None = None

    def take(self, call: Callable[[], Result]) -> Result:
        """What `call` starts comes after earlier turns, and what it waits for comes before later ones."""
        if self._device.type != "cuda":
            return call()
        stream = torch.cuda.current_stream(self._device)
        if self._last:
            stream.wait_event(self._last)
        result = call()
        self._last = stream.record_event()
        return result


class _Send(NamedTuple):
    """It holds up later calls only once it has been waited for."""

    work: Delivery
    turns: _Turns

    def is_completed(self) -> bool:
        return self.work.is_completed()

    def wait(self) -> object:
        return self.turns.take(self.work.wait)


class Nccl(Backend):
    """A group of ranks whose tensors stay on their GPUs."""

    needs_one_order = True

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self.device, self._store, self._timeout = device, store, timeout
        self._turns = _Turns(device)
        # A communicator works in order, so two ranks that both send first need one for each direction.
        self._group, self._upward, self._downward = map(self._open, ("collectives", "upward", "downward"))

    def _open(self, purpose: str) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        return dist.ProcessGroupNCCL(dist.PrefixStore(purpose, self._store), self.rank, self.size, options)

    def _run(self, operation: Callable[..., Delivery], *arguments: object) -> None:
        self._turns.take(lambda: operation(*arguments).wait())

    def _start_send(self, tensor: Tensor, destination: int, tag: int) -> Delivery:
        group = self._upward if destination > self.rank else self._downward
        return _Send(self._turns.take(partial(group.send, [tensor], destination, tag)), self._turns)

    def _receive(self, tensor: Tensor, source: int, tag: int) -> None:
        self._run((self._upward if source < self.rank else self._downward).recv, [tensor], source, tag)

    def _subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        store = dist.PrefixStore(name, self._store)
        group = type(self)(store, ranks.index(self.rank), len(ranks), self.device, self._timeout)
        group._turns = self._turns
        return group

    def _all_reduce(self, tensor: Tensor) -> None:
        self._run(self._group.allreduce, [tensor])

    def _reduce_scatter(self, tensor: Tensor, sizes: list[int]) -> None:
        parts = tensor.split(sizes)
        if len(set(sizes)) == 1:
            self._run(self._group._reduce_scatter_base, parts[self.rank], tensor)
            return
        for owner, part in enumerate(parts):
            if len(part):
                self._run(self._group.reduce, part, owner)

    def _all_gather(self, tensor: Tensor, sizes: list[int]) -> None:
        parts = tensor.split(sizes)
        if len(set(sizes)) == 1:
            self._run(self._group._allgather_base, tensor, parts[self.rank])
            return
        for owner, part in enumerate(parts):
            if len(part):
                self._run(self._group.broadcast, part, owner)
