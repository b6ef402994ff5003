"""The pruning rule: applies `retention` to a trial's checkpoints, and records what went."""

import functools
import logging

from ortsweep.config.trial import Trial
from ortsweep.reporting.results import evaluations_of
from ortsweep.training import records
from ortsweep.training.retention import best_first, leading, own_checkpoints

logger = logging.getLogger(__name__)


def prune(trial: Trial) -> None:
    policy = trial.settings.retention
    checkpoints = own_checkpoints(trial, trial.state_folder, trial.periodic_folder)
    best = best_first(trial, checkpoints, evaluations_of(trial))
    kept = set(checkpoints)
    if policy.keep_last:
        is_whole = functools.cache(lambda checkpoint: checkpoint.damage() is None)
        kept = {*leading(checkpoints, policy.keep_last, is_whole), *leading(best, policy.keep_best, is_whole)}

    removed = {str(each.folder): each.remove() for each in checkpoints if each not in kept}
    logger.info("Removed %d checkpoints, which freed %d bytes.", len(removed), sum(removed.values()))
    record = {
        "kept": [str(each.folder) for each in checkpoints if each in kept],
        "best": str(best[0].folder) if best else None,
        "removed": [{"path": path, "bytes": size} for path, size in removed.items()],
        "bytes_freed": sum(removed.values()),
    }
    records.write(trial.folder / records.PRUNING, record)
