"""The names that `sharding.communication_backend` takes."""

import importlib.util

from ortsweep.errors import UserError, suggest

BUILT_IN_BACKENDS = ("gloo", "nccl", "mpi", "in_memory")


def check_backend_name(name: str) -> None:
    """Raises UserError unless the backend is known and installed. It imports nothing."""
    if name not in BUILT_IN_BACKENDS and ":" not in name:
        raise UserError(
            f"{shown_backend(name)} is not a backend. {suggest(name, BUILT_IN_BACKENDS)} Your own is `module:factory`."
        )
    if name == "mpi" and not importlib.util.find_spec("mpi4py"):
        raise UserError(
            f"{shown_backend(name)} needs mpi4py. Run `pip install '.[mpi]'` in the checkout, or choose gloo."
        )


def shown_backend(name: str) -> str:
    """Formats the setting for a message."""
    return f"`sharding.communication_backend: {name}`"
