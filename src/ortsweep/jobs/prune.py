"""A trial's pruning rule: applies `retention` to its checkpoints, and records what went."""

import functools
import logging
from collections.abc import Iterable
from typing import Any

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.checkpoint.retention import best_first, own_checkpoints, remove_emptied, take_leading
from ortsweep.logs import terminal
from ortsweep.report.results import evaluations_of
from ortsweep.store import products, records
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)


def prune(trial: Trial) -> None:
    """Removes the checkpoints that are neither among the last nor among the best, and writes `pruning.json`."""
    with products.pruning(trial).making():
        records.write(trial.folder / records.PRUNING, _apply_policy(trial))


def _apply_policy(trial: Trial) -> dict[str, Any]:
    policy = trial.settings.retention
    remove_emptied(*trial.paths.checkpoint_folders)
    checkpoints = checkpoints_of(trial)
    best = best_first(trial.settings.watched_metric, checkpoints, evaluations_of(trial))
    kept = set(checkpoints)
    if policy.keep_last:
        is_whole = functools.cache(lambda checkpoint: checkpoint.damage() is None)
        kept = {*take_leading(checkpoints, policy.keep_last, is_whole), *take_leading(best, policy.keep_best, is_whole)}
    record = {"kept": [str(each.folder) for each in checkpoints if each in kept]}
    removal = remove_checkpoints((each for each in checkpoints if each not in kept), policy.dry_run)
    return record | {"best": str(best[0].folder) if best else None} | removal


def checkpoints_of(trial: Trial) -> list[Checkpoint]:
    """The trial's own checkpoints, both final and periodic."""
    return own_checkpoints(trial.name, *trial.paths.checkpoint_folders)


def remove_checkpoints(checkpoints: Iterable[Checkpoint], is_dry_run: bool) -> dict[str, Any]:
    """Removes them, or in a dry run only lists them. Returns what `pruning.json` says about that."""
    sizes = {each: each.size() for each in checkpoints}
    listed = [{"path": str(each.folder), "bytes": size} for each, size in sizes.items()]
    if is_dry_run:
        for checkpoint, size in sizes.items():
            terminal.info("Would remove %s (%.1f MB)", checkpoint.folder, size / 1e6)
        return {"would_remove": listed, "removed": [], "bytes_freed": 0}
    for checkpoint in sizes:
        checkpoint.remove()
    logger.info("Removed %d checkpoints, which freed %d bytes.", len(sizes), sum(sizes.values()))
    return {"removed": listed, "bytes_freed": sum(sizes.values())}
