"""What a rule's script calls. It imports next to nothing, since that is the cost that the server saves."""

import json
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

SOCKET_VARIABLE = "ORTSWEEP_FORK_SOCKET"
PREPARING_VARIABLE = "ORTSWEEP_PREPARING_SOCKET"  # of a second server, which has imported transformers too


def run_on_trial(function: str, log: str, config: str, *args: Any) -> None:
    """Calls `module:function(trial, *args)` as a rule's job: in a fork if there is a server, and otherwise here."""
    _run(SOCKET_VARIABLE, ["load", function, log, config, *args])


def run_on_shared(function: str, log: str, settings: str, *args: Any) -> None:
    """The same for a job that makes a shared result, from those `settings`."""
    has_factory = "model.factory" in json.loads(settings)  # whose imports are watched, and so must be its own
    _run("" if has_factory else PREPARING_VARIABLE, ["from_shared_settings", function, log, settings, *args])


def _run(variable: str, call: list[Any]) -> None:
    if (status := _in_a_fork(variable, call)) is None:
        run_here(*call)
    elif status:
        sys.exit(status)


def run_here(loader: str, function: str, log: str, config: str, *args: Any) -> None:
    """Loads the trial with that method of `Trial` and calls the function, with the job's log. A failure exits."""
    import pkgutil

    from ortsweep.logs import job

    with job(log):
        from ortsweep.sweep.trial import Trial

        pkgutil.resolve_name(function)(getattr(Trial, loader)(config), *args)


def _in_a_fork(variable: str, call: list[Any]) -> int | str | None:
    """Returns the job's exit status or a message, or None if no fork has taken the job."""
    request = {"call": call, "directory": os.getcwd(), "environment": dict(os.environ), "path": sys.path}  # noqa: PTH109
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as answers:
        try:
            server.connect(os.environ[variable])
            socket.send_fds(server, [b"\n"], [1, 2])
            server.sendall(json.dumps(request).encode() + b"\n")
            fork = int(answers.readline())
        except (KeyError, OSError, ValueError):
            return None

        def pass_on(number: int, _: object) -> None:
            with suppress(ProcessLookupError):
                os.kill(fork, number)

        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the fork is in the same process group, and counts interrupts
        signal.signal(signal.SIGTERM, pass_on)
        signal.signal(signal.SIGUSR1, pass_on)
        with suppress(OSError, ValueError):
            return int(answers.readline())
    return f"ortsweep: the job's process died. The usual cause is a lack of memory. Its log is {call[2]}."
