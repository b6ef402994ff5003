"""MPI, through mpi4py. It moves bytes only: MPI cannot add 16-bit floats, and does not promise all ranks one sum."""

import os
import time
from collections.abc import Sequence
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor

from ortsweep.errors import UserError
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.backends.collectives import Delivery
from ortsweep.parallel.backends.seat import Seat

_EAGER_SECONDS, _NAP_SECONDS = 2e-3, 1e-4


def connect(seat: Seat) -> Backend:
    """Joins the other ranks that mpiexec or srun started, and returns the group of all. Every rank calls it."""
    world = MPI.COMM_WORLD
    if (world.rank, world.size) != (seat.rank, seat.size):
        raise UserError(
            f"This process is rank {seat.rank} of {seat.size}, but MPI calls it rank {world.rank} of {world.size}. "
            "Start it with the mpiexec of the MPI library that mpi4py uses."
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise UserError("This MPI library does not support threads (MPI_THREAD_MULTIPLE). Use another, or gloo.")
    own, joined = world.Idup()  # apart from what the user's code sends
    _Request(joined, seat.timeout).wait()
    return Mpi(own, seat.timeout)


class _Request:
    def __init__(self, request: MPI.Request, timeout: float) -> None:
        self._request, self._timeout = request, timeout

    def is_completed(self) -> bool:
        return self._request.Test()

    def wait(self) -> None:
        """MPI's own wait has no timeout, and spins on a core that the awaited rank may need."""
        start = time.monotonic()
        while not self._request.Test():
            waited = time.monotonic() - start
            if waited > self._timeout:
                raise TimeoutError(f"Another rank did not answer within {self._timeout:g} s.")
            if waited < _EAGER_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_NAP_SECONDS)


class Mpi(Backend):
    """A group of ranks that talk through an MPI communicator of their own."""

    def __init__(self, communicator: MPI.Intracomm, timeout: float) -> None:
        super().__init__(communicator.rank, communicator.size)
        self._communicator, self._timeout = communicator, timeout

    def _start_send(self, tensor: Tensor, destination: int, tag: int) -> Delivery:
        return _Request(self._communicator.Isend(_bytes(tensor), destination, tag), self._timeout)

    def _receive(self, tensor: Tensor, source: int, tag: int) -> None:
        _Request(self._communicator.Irecv(_bytes(tensor), source, tag), self._timeout).wait()

    def _subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        return Mpi(self._communicator.Create_group(self._communicator.group.Incl(ranks)), self._timeout)


def _bytes(tensor: Tensor) -> Any:
    return tensor.view(torch.uint8).numpy()
