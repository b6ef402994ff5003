"""Joins a job as one of its ranks, whoever started the process."""

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING

from ortsweep.errors import UserError, first_line, suggest
from ortsweep.importing import import_function
from ortsweep.parallel.backends.seat import Seat

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend

BUILT_IN = ("gloo", "nccl", "mpi", "in_memory")


def check_name(name: str) -> None:
    """Without importing anything."""
    if name not in BUILT_IN and ":" not in name:
        raise UserError(f"{_setting(name)} is not a backend. {suggest(name, BUILT_IN)} Your own is `module:factory`.")
    if name == "mpi" and not importlib.util.find_spec("mpi4py"):
        raise UserError(f"{_setting(name)} needs mpi4py. Run `pip install '.[mpi]'` in the checkout, or choose gloo.")


def join(name: str, seat: Seat) -> "Backend":
    """Every rank calls this. `name` is gloo, nccl, mpi, `module:factory` or `file.py:factory`."""
    from ortsweep.parallel.backends.base import Backend

    check_name(name)
    if name == "in_memory":
        raise UserError(f"{_setting(name)} joins the threads of one process. Between processes, choose gloo.")
    backend = _factory(f"ortsweep.parallel.backends.{name}:connect" if name in BUILT_IN else name)(seat)
    if not isinstance(backend, Backend):
        raise UserError(f"{_setting(name)} returned {type(backend).__name__}. Return an ortsweep.parallel.Backend.")
    if (backend.rank, backend.size) != (seat.rank, seat.size):
        raise UserError(
            f"{_setting(name)} returned rank {backend.rank} of {backend.size} "
            f"when asked for rank {seat.rank} of {seat.size}."
        )
    return backend


def _factory(name: str) -> Callable[[Seat], object]:
    try:
        return import_function(name, _setting(name))
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{_setting(name)} could not be imported: {first_line(error)}.") from error


def _setting(name: str) -> str:
    return f"`sharding.communication_backend: {name}`"
