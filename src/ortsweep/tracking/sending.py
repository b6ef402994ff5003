"""Sends each tracker what it does not have yet.

A trial's `tracking.json` names its run in each tracker, and as `ending` the digest of where the trial stood when the
tracker was last known to have stored all of it.
"""

import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from ortsweep.config import keys
from ortsweep.config.identity import digest_of
from ortsweep.config.secrets import hide_secrets, lacks_its_secret, originals_of, without_secrets
from ortsweep.errors import first_line
from ortsweep.report.results import OUTDATED, evaluations_of, read_result
from ortsweep.store import records
from ortsweep.store.compiled import read_program
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial
from ortsweep.tracking.mlflow import Mlflow
from ortsweep.tracking.tracker import URI_VARIABLE, Curves, Ending, Tracker
from ortsweep.tracking.wandb import Wandb

logger = logging.getLogger(__name__)

_RECORD = "tracking.json"
_SECONDS_TO_REST = 60
_ALL = ""  # in place of a trial's name
_writing = threading.Lock()  # the trackers share a trial's record


class Sender:
    """Serves one tracker. If that fails, or one trial's run does, it warns once and tries again a minute later."""

    def __init__(self, title: str, destination: str, connect: Callable[[], Tracker]) -> None:
        self._title, self._destination, self._tracker = title, destination, cache(connect)
        self._read_at: dict[str, object] = {}  # by trial: the times of its files when it was last sent
        self._failed_at: dict[str, float] = {}

    def send(self, plan: Plan, is_last_chance: bool = False) -> bool:
        """Sends what is new, and returns whether nothing failed.

        With `is_last_chance`, that means that the tracker has stored all that the plan's trials have recorded.
        """
        if is_last_chance:
            self._read_at.clear()  # which also catches a file that changed twice within one tick of the clock
        if is_last_chance or self._is_due(_ALL):
            with self._noting_failure(_ALL):
                self._tracker()
                # Those that have failed may be slow to fail again, and go last.
                for name in sorted(plan.trials, key=self._failed_at.__contains__):
                    if is_last_chance or self._is_due(name):
                        with self._noting_failure(name):
                            self._send_if_changed(plan, plan.trials[name], is_last_chance)
        return self._failed_at.keys().isdisjoint([_ALL, *plan.trials])

    def _is_due(self, name: str) -> bool:
        return time.monotonic() >= self._failed_at.get(name, -math.inf) + _SECONDS_TO_REST

    @contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name != _ALL:
                self._tracker().check()  # if the fault is the tracker's, it would only be met again for each trial
            if name not in self._failed_at:
                whose = f" for {name}" * (name != _ALL)
                remedy = " Install the extra `tracking`." * isinstance(error, ImportError)
                remedy += " Training is not affected, and `ortsweep track` sends what is missing."
                cause = re.sub(r"://\S*@", "://", first_line(error))  # MLflow quotes its URI, with any password
                logger.warning("Tracking in %s failed%s with %s.%s", self._title, whose, cause, remedy)
            self._failed_at[name] = time.monotonic()
        else:
            self._failed_at.pop(name, None)

    def _send_if_changed(self, plan: Plan, trial: Trial, is_last_chance: bool) -> None:
        if self._read_at.get(trial.name) != (times := _times_of(plan, trial)):
            # A second try sends what a queue has dropped, to a new run if the first was deleted meanwhile.
            if not any(self._send_trial(plan, trial, is_last_chance) for _ in range(2)):
                raise ConnectionError("the server has not stored all of the run")
            self._read_at[trial.name] = times

    def _send_trial(self, plan: Plan, trial: Trial, is_last_chance: bool) -> bool:
        """Returns False if the tracker turns out to lack something that it was sent."""
        result, tracker = read_result(plan, trial), self._tracker()
        if not (trial.folder / records.METRICS).exists() or result.reason == OUTDATED or result.is_damaged:
            return True
        figures = {name: value for name, value in result.figures.items() if value is not None}
        # Other data or another model make another run.
        key = digest_of([self._destination, read_program(trial.inputs.artifacts).get("hashes")])
        stored = records.read_if_whole(trial.folder / _RECORD).get(key, {})
        curves = cache(partial(_curves_of, trial))
        reached = digest_of([result.status, figures] if result.found else [rows[-1:] for rows in curves()])
        if stored.get("ending") == reached:
            return True
        if not ((run := stored.get("run")) and tracker.resume(run, trial.name)):
            run = tracker.start(trial.name)
        if stored != {"run": run}:
            _note(trial, key, run=run)
        tracker.log(run, _settings_of(plan, trial), curves())
        if result.found or is_last_chance:
            ending = Ending(result.status, {f"final/{name}": value for name, value in figures.items()})
            if not tracker.settle(run, ending if result.found else None):
                return False
            _note(trial, key, run=run, ending=reached)
        return True


def _note(trial: Trial, key: str, **entry: str) -> None:
    with _writing:
        records.write(trial.folder / _RECORD, records.read_if_whole(trial.folder / _RECORD) | {key: entry})


def _times_of(plan: Plan, trial: Trial) -> list[tuple[int, int] | None]:
    """Logs grow in place. Every other record is renamed into its folder, which changes the folder's time."""
    paths = [trial.folder / name for name in ("", "stops", records.METRICS, records.EVALUATIONS)]
    states = (path.stat() if path.exists() else None for path in [*paths, trial.inputs.artifacts, plan.search_folder])
    return [state and (state.st_mtime_ns, state.st_size) for state in states]


def _curves_of(trial: Trial) -> Curves:
    """The updates are read first, so that no evaluation before the last of them is missing."""
    updates = list(map(_figures_in, records.read_rows(trial.folder / records.METRICS)))
    last = updates[-1]["update"] if updates else math.inf
    return Curves(updates, [_figures_in(row) for row in evaluations_of(trial) if row["update"] <= last])


def _settings_of(plan: Plan, trial: Trial) -> dict[str, Any]:
    values = keys.changed(trial.config) | {key: keys.get(trial.config, key) for key in plan.swept_keys}
    # A config that an earlier release stored may have secrets.
    return hide_secrets({key: value for key, value in values.items() if not key.startswith("tracking.")})


def _figures_in(row: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in row.items() if math.isfinite(value) and not key.endswith("_id")}


def _mlflow(uri: str, project: str) -> Mlflow:
    whole = os.environ.get(URI_VARIABLE, "")
    for original in [whole] if without_secrets(whole) == uri else originals_of(uri):
        return Mlflow(original, project)
    raise lacks_its_secret(uri, f"Put the whole URI in {URI_VARIABLE}.")


def senders_for(plan: Plan) -> list[Sender]:
    """One for each tracker that the config names."""
    settings = next(iter(plan.trials.values())).settings
    given, project = settings.tracking, settings.tracking.project or str(settings.model_name)
    senders = []
    if given.mlflow:
        senders.append(Sender("MLflow", f"{given.mlflow} {project}", partial(_mlflow, given.mlflow, project)))
    if given.wandb:
        connect = partial(Wandb, given.wandb, project, plan.output_dir)
        senders.append(Sender("Weights & Biases", f"wandb {given.wandb} {project}", connect))
    return senders
