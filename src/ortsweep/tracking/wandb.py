"""Tracking in Weights & Biases.

Its client only queues rows, and drops the queue without an exception if the server refuses one. So a row's step is a
function of its update. A run's last step then says which rows it has.
"""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortsweep.tracking.tracker import IMPORTING, SECONDS_FOR_AN_ANSWER, Curves, Ending

_SECONDS_TO_UPLOAD, _SECONDS_TO_CONFIRM = 60, 10


class Wandb:
    """A project in Weights & Biases. Its own files go into `folder`/wandb."""

    def __init__(self, mode: str, project: str, folder: Path) -> None:
        os.environ.setdefault("WANDB_SILENT", "true")
        with IMPORTING:
            import wandb

        # This process is not the one that trains, so its load and its output would mislead.
        quiet: dict[str, Any] = {"console": "off", "x_disable_stats": True, "x_disable_meta": True}
        settings = wandb.Settings(
            **quiet, init_timeout=SECONDS_FOR_AN_ANSWER, finish_timeout=_SECONDS_TO_UPLOAD, finish_timeout_raises=True
        )
        self._options: dict[str, Any] = {"mode": mode, "project": project, "dir": folder, "settings": settings}
        self._library, self._is_online, self._open = wandb, mode == "online", dict[str, Any]()
        self._last_steps: dict[str, int] = {}  # of the open runs, queued rows included

    def check(self) -> None:
        if self._is_online:
            self._ask()

    def _ask(self) -> Any:
        """A new client has the server verify the key, and remembers no earlier answers."""
        return self._library.Api(timeout=SECONDS_FOR_AN_ANSWER)

    def start(self, name: str) -> str:
        return str(self._begin(name=name).id)

    def resume(self, run: str, name: str) -> bool:
        if run in self._open:
            return True
        # An offline run cannot be continued. It is written again from its start, so that the newest folder has it all.
        try:
            self._begin(id=run, **{"resume": "must"} if self._is_online else {"name": name})
        except self._library.errors.UsageError:
            return False
        return True

    def _begin(self, **options: Any) -> Any:
        run = self._library.init(**self._options, **options, reinit="create_new")
        run.define_metric("*", step_metric="update")
        self._open[run.id] = run
        return run

    def log(self, run: str, settings: Mapping[str, Any], curves: Curves) -> None:
        own = self._open[run]
        if new := {key: value for key, value in settings.items() if key not in own.config}:
            own.config.update(new)
        if run not in self._last_steps:
            self._last_steps[run] = self._ask().run(own.path).lastHistoryStep if own.resumed else -1
        rows = {len(curves) * int(row["update"]) + kind: row for kind, each in enumerate(curves) for row in each}
        for step in sorted(step for step in rows if step > self._last_steps[run]):
            own.log(dict(rows[step]), step=step, commit=True)
            self._last_steps[run] = step

    def settle(self, run: str, ending: Ending | None) -> bool:
        own, last_step = self._open.pop(run), self._last_steps.pop(run)
        summary = {"status": ending.status, **ending.figures} if ending else {}
        own.summary.update(summary)
        path = own.path
        own.finish(exit_code=int(bool(ending and ending.status not in ("completed", "stopped"))))
        deadline = time.monotonic() + _SECONDS_TO_CONFIRM
        while self._is_online and not self._has(path, last_step, summary):
            if time.monotonic() > deadline:
                return False
            time.sleep(_SECONDS_TO_CONFIRM / 10)
        return True

    def _has(self, path: str, last_step: int, summary: Mapping[str, Any]) -> bool:
        try:
            stored = self._ask().run(path)
        except self._library.errors.CommError:  # it may have been deleted
            return False
        return stored.lastHistoryStep >= last_step and all(stored.summary.get(x) == summary[x] for x in summary)
