"""Where each trial of a sweep stands, from its files alone."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from ortsweep.jobs.attempts import is_running
from ortsweep.report.results import KILLED, OUTDATED, UNEVALUATED, Result, evaluations_of, read_result
from ortsweep.slurm.commands import was_unfinished_lately
from ortsweep.store import records
from ortsweep.store.attempts import attempts_of
from ortsweep.store.compiled import read_program
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial
from ortsweep.training.length import last_update, scheduled_updates

ENDED = ("completed", "stopped", "diverged", "skipped")
FAILED = ("failed", "damaged")
_RECENT_UPDATES = 50


@dataclass(frozen=True)
class State:
    """A trial at this moment. Beside the summary's statuses, it can be waiting, running, paused and the like."""

    result: Result
    word: str
    remark: str = ""
    update: int = 0
    total: int = 0
    seconds_per_update: float = 0.0
    score: float | None = None  # the latest value of the sweep's metric

    @property
    def name(self) -> str:
        return self.result.name

    @property
    def share_done(self) -> float:
        return self.update / self.total if self.total else 0.0

    @property
    def seconds_left(self) -> float | None:
        is_under_way = self.total and self.word in ("running", "paused", "interrupted")
        return (self.total - self.update) * self.seconds_per_update if is_under_way else None


def state_of(result: Result) -> State:
    """Adds to a trial's result what its logs and attempts say."""
    trial, (word, remark) = result.trial, _word_and_remark(result)
    rows = records.read_rows(trial.folder / records.METRICS, last=_RECENT_UPDATES) if trial else []
    if not trial or not rows or result.reason == OUTDATED:
        return State(result, word, remark)
    seconds = statistics.median(row["seconds"] for row in rows)
    score = result.score if result.found or word in FAILED else _score_so_far(trial, seconds)
    return State(result, word, remark, int(rows[-1]["update"]), _length(trial), seconds, score)


def _score_so_far(trial: Trial, seconds_per_update: float) -> float | None:
    name = trial.settings.metric.name
    if name == "train_loss":
        return records.training_loss(trial.folder)
    if name == "samples_per_second":
        return int(trial.settings.global_batch_size or 0) / seconds_per_update
    return next((row[name] for row in reversed(evaluations_of(trial)) if name in row), None)


def _word_and_remark(result: Result) -> tuple[str, str]:
    """Tells apart what the summary need not, since it is written when nothing runs."""
    reason = (result.reason or "").partition("\n")[0]
    if result.has_ended or not result.trial:
        return result.status, reason
    if result.is_damaged:
        return "damaged", reason
    last = next(reversed(attempts_of(result.trial.paths)), None)
    if last and not last.outcome and last.slurm_job and was_unfinished_lately(last.slurm_job):
        return "running", f"SLURM job {last.slurm_job}"
    if last and not last.slurm_job and is_running(last):
        return "running", ""
    if reason == KILLED:
        return "interrupted", ""
    if result.status == "waiting":
        return "trained" if reason == UNEVALUATED else "waiting", "its data or its model changed" * (reason == OUTDATED)
    is_in_log = result.log and result.log.parent != result.trial.paths.attempts
    return result.status, f"{reason}: see {result.log}" if is_in_log else reason


def _length(trial: Trial) -> int:
    samples = 0
    if trial.settings.num_epochs:
        samples = read_program(trial.inputs.artifacts).get("sizes", {}).get("samples", 0)
    return last_update(trial.settings, scheduled_updates(trial.settings, samples))


class States:
    """Reads the states again and again, but only of trials that may have changed."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[object, State]] = {}

    def of(self, plan: Plan) -> list[State]:
        decisions = _times(plan.search_folder, plan.forecast_file)
        for name, trial in plan.trials.items():
            times = decisions, _times(trial.folder, trial.paths.attempts, trial.inputs.artifacts)
            if name not in self._known or self._known[name][0] != times or self._known[name][1].word not in _AT_REST:
                self._known[name] = times, state_of(read_result(plan, trial))
        return [self._known[name][1] for name in plan.trials]


_AT_REST = (*ENDED, "waiting", "paused")


def _times(*paths: Path) -> list[int]:
    return [path.stat().st_mtime_ns if path.exists() else 0 for path in paths]
