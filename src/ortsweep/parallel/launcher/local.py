"""Runs one function on several ranks of this machine. Only ranks that are threads make it import torch."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ortsweep.config.backends import check_backend_name
from ortsweep.machine import FEWER_RANKS, require_local_ranks, require_memory
from ortsweep.parallel.backends.seat import DEFAULT_TIMEOUT
from ortsweep.parallel.launcher.signals import stop_requests

Result = TypeVar("Result")

_BYTES_OF_A_PROCESS = 20 << 20  # what a forked rank takes to train the smallest model


def launch(
    function: Callable[..., Result],
    *args: Any,
    ranks: int,
    backend: str = "gloo",
    timeout: float = DEFAULT_TIMEOUT,
    preload: Sequence[str] = (),
) -> list[Result]:
    """Calls `function(backend, *args)` on every rank, and returns the results in rank order.

    The first failure ends all ranks, and is raised: a UserError as it is, anything else as a RankError. A rank that
    keeps another waiting for `timeout` seconds counts as a failure.

    `preload` names modules to import once, as torch is, before the ranks are forked. Importing them must not use a GPU.
    """
    if ranks < 1 or not timeout > 0:
        raise ValueError(f"ranks and timeout must be positive, and are {ranks} and {timeout}.")
    check_backend_name(backend)
    require_local_ranks(ranks)
    with stop_requests() as signals:
        if backend == "in_memory":
            from ortsweep.parallel.launcher.threads import run_threads

            return run_threads(function, args, ranks, timeout, signals)
        from ortsweep.parallel.launcher.call import Call
        from ortsweep.parallel.launcher.processes import run_processes

        require_memory(ranks * _BYTES_OF_A_PROCESS, f"Starting {ranks:,} ranks", FEWER_RANKS)
        return run_processes(Call.of(function, args, ranks, backend, timeout, preload), signals)
