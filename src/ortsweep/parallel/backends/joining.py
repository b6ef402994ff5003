"""Connects a process to the other ranks, whoever started it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ortsweep.config.backends import check_backend_name, shown_backend
from ortsweep.errors import UserError, first_line
from ortsweep.importing import import_function
from ortsweep.parallel.backends.seat import Seat

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend


def join(name: str, seat: Seat) -> "Backend":
    """Connects this process to the other ranks, and returns the group of them all. Every rank calls this.

    `name` is gloo, nccl, mpi, `module:factory` or `file.py:factory`.
    """
    from ortsweep.parallel.backends.base import Backend

    check_backend_name(name)
    if name == "in_memory":
        raise UserError(f"{shown_backend(name)} joins the threads of one process. Between processes, choose gloo.")
    backend = _factory(name)(seat)
    if not isinstance(backend, Backend):
        raise UserError(
            f"{shown_backend(name)} returned {type(backend).__name__}. Return an ortsweep.parallel.Backend."
        )
    if (backend.rank, backend.size) != (seat.rank, seat.size):
        raise UserError(
            f"{shown_backend(name)} returned rank {backend.rank} of {backend.size} "
            f"when asked for rank {seat.rank} of {seat.size}."
        )
    return backend


def _factory(name: str) -> Callable[[Seat], object]:
    try:
        match name:
            case "gloo":
                from ortsweep.parallel.backends.gloo import connect
            case "nccl":
                from ortsweep.parallel.backends.nccl import connect
            case "mpi":
                from ortsweep.parallel.backends.mpi import connect
            case _:
                return import_function(name, shown_backend(name))
        return connect
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{shown_backend(name)} could not be imported: {first_line(error)}.") from error
