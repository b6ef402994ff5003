"""What the trials of a sweep came to, read from their folders."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ortsweep.config import keys
from ortsweep.config.trial import Trial
from ortsweep.training import records

FIGURES = (*records.EVALUATION_METRICS, "train_loss", "samples_per_second", "peak_memory_mb")
_RESOLVED_INTO = {"sharding.learning_rate": "lr_params.initial_lr"}


@dataclass(frozen=True)
class Result:
    trial: Trial
    status: str
    reason: str | None
    swept: dict[str, str]
    figures: dict[str, float | None]

    @property
    def score(self) -> float | None:
        """The sweep's metric, for a trial that may win."""
        return self.figures[self.trial.settings.sweep.metric] if self.status == "completed" else None


def read_results(trials: Iterable[Trial], swept_keys: Sequence[str]) -> list[Result]:
    """Best first, then those without a score. Equal scores are ranked by test loss."""

    def rank(result: Result) -> tuple[bool, float, float, str]:
        badness = records.badness(result.trial.settings.sweep.metric, result.score or 0.0)
        return result.score is None, badness, result.figures["test_loss"] or 0.0, result.trial.name

    return sorted((_read(trial, swept_keys) for trial in trials), key=rank)


def _read(trial: Trial, swept_keys: Sequence[str]) -> Result:
    found: dict[str, Any] = {}
    for name in (records.TRAINING, records.PERFORMANCE, records.EVALUATION):
        found |= records.read(trial.folder / name)
    swept = {key: _as_text(keys.get(trial.config, _RESOLVED_INTO.get(key, key))) for key in swept_keys}
    return Result(trial, found["status"], found["reason"], swept, {name: found.get(name) for name in FIGURES})


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def winner(results: Sequence[Result]) -> Result | None:
    return results[0] if results[0].score is not None else None


def evaluations_of(trial: Trial) -> list[dict[str, float]]:
    """The periodic evaluations and the final one, in order."""
    rows = {row["update"]: row for row in records.read_rows(trial.folder / records.EVALUATIONS)}
    final = records.read(trial.folder / records.EVALUATION)
    if final.get("test_loss") is not None:
        rows[final["update"]] = {key: final[key] for key in records.EVALUATIONS_COLUMNS if final.get(key) is not None}
    return list(rows.values())
