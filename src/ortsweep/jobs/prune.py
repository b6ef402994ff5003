"""The pruning rules: apply `retention` to a trial's checkpoints and to the whole sweep's, and record what went."""

import functools
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.checkpoint.retention import best_first, own_checkpoints, take_leading
from ortsweep.config.parse import read_yaml
from ortsweep.files import remove
from ortsweep.logs import terminal
from ortsweep.report.results import all_results, evaluations_of, read_points
from ortsweep.store import records
from ortsweep.store.paths import CONFIG
from ortsweep.store.reuse import keep_final_results
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)


def prune(trial: Trial) -> None:
    policy = trial.settings.retention
    checkpoints = _checkpoints(trial)
    best = best_first(trial.settings.watched_metric, checkpoints, evaluations_of(trial))
    kept = set(checkpoints)
    if policy.keep_last:
        is_whole = functools.cache(lambda checkpoint: checkpoint.damage() is None)
        kept = {*take_leading(checkpoints, policy.keep_last, is_whole), *take_leading(best, policy.keep_best, is_whole)}
    record = {"kept": [str(each.folder) for each in checkpoints if each in kept]}
    removal = _remove((each for each in checkpoints if each not in kept), policy.dry_run)
    records.write(trial.folder / records.PRUNING, record | {"best": str(best[0].folder) if best else None} | removal)


def prune_sweep(plan: Plan) -> None:
    """Spares trials that failed, which may yet resume, and checkpoints from which any trial starts."""
    results = all_results(read_points(plan))
    policy = next(iter(plan.trials.values())).settings.retention
    ended = [each.trial for each in results if each.trial and each.status in ("completed", "stopped", "diverged")]
    kept, others = ended[: policy.keep_trials], ended[policy.keep_trials or len(ended) :]
    starts = _starting_checkpoints(plan.output_dir)
    models = (records.MODEL, records.STOPPED_MODEL)
    with_model = [trial for trial in others if any((trial.folder / name).exists() for name in models)]
    for trial in () if policy.dry_run else with_model:
        keep_final_results(trial.paths)
    checkpoints = (each for trial in with_model for each in _checkpoints(trial))
    removal = _remove((each for each in checkpoints if each.folder.resolve() not in starts), policy.dry_run)
    for trial in () if policy.dry_run else with_model:
        if not _checkpoints(trial):
            remove(trial.folder / records.BEST_WEIGHTS)
    records.write(plan.output_dir / records.PRUNING, {"kept_trials": [each.name for each in kept]} | removal)


def _starting_checkpoints(output_dir: Path) -> set[Path]:
    """Of all trials on disk: an extension is in no sweep, and cannot be reproduced without its start."""
    key = "checkpoint_to_load_path"
    # Parsing every config would take minutes in a large sweep.
    configs = (
        path
        for path in output_dir.glob(f"trials/*/{CONFIG}")
        if re.search(f"{key}: (?!null\\n)", path.read_text("utf-8"))
    )
    return {Path(start).resolve() for path in configs if (start := read_yaml(path).get(key))}


def _checkpoints(trial: Trial) -> list[Checkpoint]:
    return own_checkpoints(trial.name, *trial.paths.checkpoint_folders)


def _remove(checkpoints: Iterable[Checkpoint], is_dry_run: bool) -> dict[str, Any]:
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
