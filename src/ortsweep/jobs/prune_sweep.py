"""The sweep's pruning rule: applies `retention.keep_trials`, and records what went."""

from typing import Any

from ortsweep.files import remove
from ortsweep.jobs.prune import checkpoints_of, remove_checkpoints
from ortsweep.report.leaderboard import all_results, read_leaderboard
from ortsweep.store import records
from ortsweep.sweep.extensions import starting_checkpoints
from ortsweep.sweep.plan import Plan


def prune_sweep(plan: Plan) -> None:
    """Removes the checkpoints of all but the best trials.

    It spares trials that failed, which may yet resume, and checkpoints from which any trial starts.
    """
    with plan.product("prune_sweep").making():
        records.write(plan.output_dir / records.PRUNING, _apply_policy(plan))


def _apply_policy(plan: Plan) -> dict[str, Any]:
    results = all_results(read_leaderboard(plan))
    policy = next(iter(plan.trials.values())).settings.retention
    ended = [each.trial for each in results if each.trial and each.status in ("completed", "stopped", "diverged")]
    kept, others = ended[: policy.keep_trials], ended[policy.keep_trials or len(ended) :]
    # Of all trials on disk: an extension is in no sweep, and cannot be reproduced without its start.
    starts = {start.resolve() for start in starting_checkpoints(plan.output_dir).values()}
    with_model = [trial for trial in others if trial.paths.weights.exists() or trial.paths.stopped_weights.exists()]
    checkpoints = (each for trial in with_model for each in checkpoints_of(trial))
    removal = remove_checkpoints((each for each in checkpoints if each.folder.resolve() not in starts), policy.dry_run)
    for trial in () if policy.dry_run else with_model:
        if not checkpoints_of(trial):
            remove(trial.folder / records.BEST_WEIGHTS)
    return {"kept_trials": [each.name for each in kept]} | removal
