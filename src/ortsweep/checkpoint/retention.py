"""Which checkpoints may go. Rotation during training and the pruning rule after it both ask here."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.config.metrics import Metric
from ortsweep.store import records
from ortsweep.store.paths import TrialPaths


def own_checkpoints(trial_name: str, *parents: Path) -> list[Checkpoint]:
    """Lists the checkpoints in `parents` that the trial wrote, newest first. A link to one is the user's."""
    found = (each for each in Checkpoint.all_in(*parents) if not each.folder.is_symlink())
    return [each for each in found if (each.index() or {}).get("trial") == trial_name]


def remove_emptied(*parents: Path) -> None:
    """Ends the removals that were cut short after their last file."""
    for each in Checkpoint.all_in(*parents):
        if not each.folder.is_symlink() and not any(each.folder.iterdir()):
            each.folder.rmdir()


def best_first(metric: Metric, checkpoints: list[Checkpoint], evaluations: list[dict[str, float]]) -> list[Checkpoint]:
    """Sorts the checkpoints at whose update there was an evaluation. Of equal scores, the later is better."""
    scores = {row["update"]: row[metric.name] for row in evaluations if math.isfinite(row.get(metric.name, math.nan))}
    scored = [each for each in checkpoints if each.update in scores]
    return sorted(scored, key=lambda each: (metric.badness(scores[each.update]), -each.update))


def take_leading(
    ranked: Iterable[Checkpoint], count: int, is_whole: Callable[[Checkpoint], bool]
) -> Iterator[Checkpoint]:
    """Yields the checkpoints of the first `count` updates in `ranked`. Damaged ones come too, but do not count."""
    counted: set[int] = set()
    for checkpoint in ranked:
        if len(counted) == count and checkpoint.update not in counted:
            return
        if is_whole(checkpoint):
            counted.add(checkpoint.update)
        yield checkpoint


def rotate(paths: TrialPaths, parent: Path, keep_last: int, keep_best: int, metric: Metric) -> None:
    """Removes the checkpoints in `parent` that are neither among the newest nor among the best.

    Call it just after a save, when the newest is known to be whole.
    """
    checkpoints = own_checkpoints(paths.name, parent)
    best = best_first(metric, checkpoints, records.read_rows(paths.folder / records.EVALUATIONS))
    for checkpoint in checkpoints[keep_last:]:
        if checkpoint not in best[:keep_best]:
            checkpoint.remove()
