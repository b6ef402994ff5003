"""What the trials of a sweep came to, read from their folders. Each trial's pruning job imports this: no pandas."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ortsweep.config import keys
from ortsweep.config.metrics import figures_with
from ortsweep.errors import Damaged, UserError
from ortsweep.files import read_once
from ortsweep.store import hashes, products, records
from ortsweep.store.attempts import attempts_of
from ortsweep.store.compiled import read_program
from ortsweep.store.receipts import Faults, Product
from ortsweep.store.sources import shard_files
from ortsweep.sweep.extensions import extensions_of
from ortsweep.sweep.halving import stopped_at
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

_RESOLVED_INTO = {"sharding.learning_rate": "lr_params.initial_lr"}
STATUSES = ("completed", "stopped", "diverged", "paused", "waiting", "failed", "skipped")  # best first
OUTDATED = "its data or its model changed, and it has not run again"
KILLED = "it was killed, or is still running"
UNEVALUATED = "it was trained, but not evaluated"

_Unfinished = tuple[str, str, Path | None]  # a status, its reason, and the log of a failure


@dataclass(frozen=True)
class Result:
    """How one trial ended, or why a point of the sweep was skipped."""

    name: str
    trial: Trial | None  # None where the plan skips it
    swept: dict[str, str]  # its value of each swept key, as text
    status: str  # one of STATUSES
    reason: str | None
    found: dict[str, Any] = field(default_factory=dict)  # its records, joined
    log: Path | None = None  # of a failure
    is_damaged: bool = False

    @property
    def has_ended(self) -> bool:
        """Whether the sweep is done with it. That holds of a failed trial only if a search went on without it."""
        return bool(self.found) or self.status == "skipped"

    @property
    def figures(self) -> dict[str, float | None]:
        return {name: self.found.get(name) for name in figures_of([self])}

    @property
    def score(self) -> float | None:
        """The sweep's metric. That of a stopped trial is from where it stopped."""
        return (
            self.found.get(self.trial.settings.metric.name)
            if self.trial and self.status in ("completed", "stopped")
            else None
        )


def figures_of(results: Iterable[Result]) -> tuple[str, ...]:
    """The names of the figures that these results may have, in the order of the summary's columns."""
    functions = (name for each in results if each.trial for name in each.trial.settings.metric_functions)
    return figures_with(dict.fromkeys(functions))


def read_results(plan: Plan, due: Mapping[str, str] = {}) -> list[Result]:
    """A result for each of the plan's trials and skipped points, in the plan's order.

    `due` is as from `due_trials`. Those trials have no figures, whatever their folders hold.
    """
    results = []
    for trial in plan.trials.values():
        result = read_result(plan, trial)
        if trial.name in due and result.found and result.status != "failed":
            result = Result(trial.name, trial, result.swept, *_outdated(trial))
        elif trial.name in due and result.reason == KILLED and due[trial.name] == "paused":
            result = Result(trial.name, trial, result.swept, "paused", "the run was interrupted")
        results.append(result)
    for each in {each.name: each for each in plan.skipped}.values():
        swept = {key: _as_text(each.point.get(key)) for key in plan.swept_keys}
        results.append(Result(each.name, None, swept, "skipped", each.reason))
    return results


def read_result(plan: Plan, trial: Trial) -> Result:
    """Reads one trial's folder."""
    swept = {key: _as_text(keys.get(trial.config, _RESOLVED_INTO.get(key, key))) for key in plan.swept_keys}
    try:
        return Result(trial.name, trial, swept, *_outcome(plan, trial))
    except Damaged as error:
        return Result(trial.name, trial, swept, "failed", str(error), is_damaged=True)


def extension_results(plan: Plan, checks_sources: bool = False) -> list[tuple[str, Result]]:
    """The parent's name and the result of each trial that continues one of the plan's, or another such trial.

    A run does not train those again. With `checks_sources`, one has no figures if the user's files have changed.
    """
    without_search, faults, found = replace(plan, stops=[], best_layouts=0), Faults(), []
    for each in extensions_of(plan):
        result, is_current = read_result(without_search, each.trial), not checks_sources
        with suppress(UserError):  # its metric's file may be gone
            is_current = is_current or not (result.found and faults.first_of(products.needed_by(each.trial, None)))
        found.append(
            (each.parent, result if is_current else replace(result, status="waiting", reason=OUTDATED, found={}))
        )
    return found


def due_trials(plan: Plan, was_interrupted: bool) -> dict[str, str]:
    """Names the trials for which a job is still due after a run that ended early. It checks the user's files too.

    Each has the status for a job that did not say how it ended: an interrupted run does not wait for a cluster's.
    """
    faults = Faults()

    def made_for(trial: Trial) -> list[Product]:
        stop = None
        with suppress(Damaged):
            stop = stopped_at(plan, trial)
        return products.needed_by(trial, stop)

    status = "paused" if was_interrupted else "failed"
    return {name: status for name, trial in plan.trials.items() if faults.first_of(made_for(trial))}


def _outcome(plan: Plan, trial: Trial) -> tuple[str, str | None, dict[str, Any], Path | None]:
    if obstacle := plan.obstacle_of(trial):
        return "skipped", obstacle, {}, None
    stop = stopped_at(plan, trial)
    ending = records.read_if_whole(trial.paths.stop_record(stop) if stop else trial.folder / records.TRAINING)
    if ending.get("status") == "failed":  # for good, and a search went on without it
        log = next((each.file(trial.paths, ".log") for each in attempts_of(trial.paths)[-1:]), None)
        return "failed", ending["reason"], ending, log if log and log.exists() else None
    if _is_outdated(trial, stop):
        return _outdated(trial)
    if stop:
        found: dict[str, Any] = records.read(trial.paths.stop_record(stop)) | {"stop": stop}
        if found["status"] == "diverged":
            return "diverged", found["reason"], found, None
        return "stopped", f"it was not among the best after update {found['updates']}", found, None
    with suppress(FileNotFoundError):
        found = records.final_records(trial.folder)
        return found["status"], found["reason"], found, None
    status, reason, log = _failed_preparation(trial) or _unfinished(plan, trial)
    return status, reason, {}, log if log and log.exists() else None


def _outdated(trial: Trial) -> tuple[str, str, dict[str, Any], Path | None]:
    status, reason, log = _failed_preparation(trial) or ("waiting", OUTDATED, None)
    return status, reason, {}, log


def _is_outdated(trial: Trial, stop: float | None) -> bool:
    """Whether its weights or its figures are from other shards or another model than those that are there now."""
    data, at_stop = trial.inputs.data, [trial.paths.stop_record(stop)] * 2 if stop else None
    origin, figures = at_stop or (trial.folder / records.PROVENANCE, trial.folder / records.EVALUATION)
    learnt_from = read_program(trial.inputs.artifacts).get("hashes", {})
    if origin.exists() and not hashes.agree(learnt_from, records.read(origin)):
        return True
    measured_on = records.read(figures).get("hashes") if figures.exists() else None
    if not (measured_on and data.watched and shard_files(data.watched)):
        return False
    return bool(hashes.changes((hashes.of_watched_data if stop else hashes.of_held_out_data)(data), measured_on))


def _failed_preparation(trial: Trial) -> _Unfinished | None:
    inputs = trial.inputs
    ids = {"convert": inputs.data.converted, "export": inputs.model.parent, "artifacts": inputs.artifacts}
    jobs = [*(f"{rule}/{folder.name}" for rule, folder in ids.items() if folder), f"guard/{inputs.verdict.stem}"]
    log = next(filter(None, (_log_of_failure(trial, job) for job in jobs)), None)
    return ("failed", "its data or its model could not be prepared", log) if log else None


def _log_of_failure(trial: Trial, job: str) -> Path | None:
    log = trial.inputs.output_dir / "logs" / f"{job}.log"
    with suppress(FileNotFoundError):
        return log if read_once(_has_an_error, log) else None
    return None


def _has_an_error(log: Path) -> bool:
    return " ERROR " in log.read_text(errors="replace")


def _unfinished(plan: Plan, trial: Trial) -> _Unfinished:
    if (trial.folder / records.TRAINING).exists():
        log = _log_of_failure(trial, f"evaluate/{trial.name}")
        return "failed" if log else "waiting", UNEVALUATED, log
    if not (attempts := attempts_of(trial.paths)) or not read_program(trial.inputs.artifacts):
        return "waiting", "its training has not started", None
    last = attempts[-1]
    if last.outcome == "finished" and any(trial.paths.stop_record(stop).exists() for stop in plan.stops):
        return "paused", "at a stop of the search", None
    if last.outcome == "finished":
        return "waiting", "its job has yet to run again", None
    if last.outcome == "stopped" and not last.ran_out_of_memory():
        return "paused", str(last.reason).removeprefix(f"{trial.name} ").partition(". ")[0], None
    unrecorded = "it ran out of memory" if last.ran_out_of_memory() else KILLED
    return "failed", last.reason or unrecorded, last.file(trial.paths, ".log")


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def evaluations_of(trial: Trial) -> list[dict[str, float]]:
    """The periodic evaluations, those at a search's stops and the final one, in order. None is on older data."""
    periodic = records.read_rows(trial.folder / records.EVALUATIONS)
    # The first release left the labels' scale out of the id.
    data_ids = [hashes.watched_data_id(trial.inputs.data, with_scale) for with_scale in (True, False)]
    ids, names = hashes.metric_ids(trial.inputs), trial.settings.figures
    rows = {row["update"]: hashes.without_outdated_figures(row, ids) for row in periodic if row["data_id"] in data_ids}
    final = trial.folder / records.EVALUATION
    for path in [*trial.folder.glob("stops/*.json"), *([final] if final.exists() else [])]:
        record = hashes.without_outdated_figures(records.read_if_whole(path), ids)
        figures = {key: record[key] for key in names if key != "train_loss" and record.get(key) is not None}
        if figures and hashes.agree(hashes.of_watched_data(trial.inputs.data), record):
            update = record["update" if path == final else "exported_update"]
            rows[update] = {"update": update, **figures}
    return [rows[update] for update in sorted(rows)]
