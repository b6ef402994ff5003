"""Which checkpoints may go. Rotation during training and the pruning rule after it both ask here."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.store import records
from ortsweep.sweep.trial import Trial


def own_checkpoints(trial: Trial, *parents: Path | None) -> list[Checkpoint]:
    """Those that this trial wrote, newest first. A link to one is the user's."""
    found = (each for each in Checkpoint.all_in(*parents) if not each.folder.is_symlink())
    return [each for each in found if (each.index() or {}).get("trial") == trial.name]


def best_first(trial: Trial, checkpoints: list[Checkpoint], evaluations: list[dict[str, float]]) -> list[Checkpoint]:
    """The checkpoints at whose update there was an evaluation. Of equal scores, the later is better."""
    metric = trial.watched_metric
    scores = {row["update"]: row[metric.name] for row in evaluations if math.isfinite(row.get(metric.name, math.nan))}
    scored = [each for each in checkpoints if each.update in scores]
    return sorted(scored, key=lambda each: (metric.badness(scores[each.update]), -each.update))


def leading(ranked: Iterable[Checkpoint], count: int, is_whole: Callable[[Checkpoint], bool]) -> Iterator[Checkpoint]:
    """The checkpoints of the first `count` updates. A damaged one is kept too, but does not count."""
    counted: set[int] = set()
    for checkpoint in ranked:
        if len(counted) == count and checkpoint.update not in counted:
            return
        if is_whole(checkpoint):
            counted.add(checkpoint.update)
        yield checkpoint


def rotate(trial: Trial, parent: Path, keep_last: int) -> None:
    """For just after a save, when the newest checkpoint is known to be whole."""
    checkpoints = own_checkpoints(trial, parent)
    best = best_first(trial, checkpoints, records.read_rows(trial.folder / records.EVALUATIONS))
    for checkpoint in checkpoints[keep_last:]:
        if checkpoint not in best[: trial.settings.retention.keep_best]:
            checkpoint.remove()
