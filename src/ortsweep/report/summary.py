"""`summary.csv` and the folder `best/`."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from ortsweep.config import keys
from ortsweep.errors import UserError
from ortsweep.files import as_text_in_spreadsheets, mirror, revising, write_text
from ortsweep.logs import progress
from ortsweep.machine import in_threads
from ortsweep.report.delivery import deliver
from ortsweep.report.leaderboard import Entry, all_results, read_leaderboard, winner
from ortsweep.report.results import Result, figures_of
from ortsweep.store import records
from ortsweep.store.delivered import COPIED_FROM_THE_WINNER, IN_BEST, delivering, digest_of_own, remove_own
from ortsweep.store.paths import CONFIG, TOKENIZER, digests_in
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

_ALWAYS_SHOWN = ("test_loss", "train_loss", "samples_per_second", "peak_memory_mb")
_LARGE = (records.MODEL, records.HUGGINGFACE, records.MODEL_DATA)


def summarize(plan: Plan) -> None:
    """Writes `summary.csv` and `best/`. It refuses a sweep that has no winner, or in which a trial has no result."""
    with plan.product("summary").making():
        entries = read_leaderboard(plan)
        if all(entry.leader.status == "skipped" for entry in entries):
            raise UserError("No point of the sweep is possible. " * (len(entries) > 1) + str(entries[0].leader.reason))
        for result in (each for each in all_results(entries) if not each.has_ended):
            raise UserError(f"{result.name} has no result, and may be the best: {result.reason}. Run the sweep again.")
        write_summary(entries, plan)
        write_best(entries, plan)
        # The receipt would hash the large files one after the other. It finds these hashes remembered.
        in_threads(partial(digest_of_own, digests_in(plan.output_dir)), [plan.output_dir / "best" / x for x in _LARGE])


def write_summary(entries: Sequence[Entry], plan: Plan) -> None:
    """Writes `summary.csv`, with a row for each trial in the leaderboard's order."""
    results, metric = all_results(entries), plan.metric.name
    found = {name for each in results for name in each.found}
    figures = [name for name in figures_of(results) if name in _ALWAYS_SHOWN or name in found]
    has_seeds = any(len(entry.results) > 1 for entry in entries)
    rows = []
    for entry in entries:
        over_seeds = {f"{metric}_mean": entry.means.get(metric), f"{metric}_std": entry.deviations.get(metric)}
        rows += [
            {
                "trial": result.name,
                "status": result.status,
                **{key: as_text_in_spreadsheets(value) for key, value in result.swept.items()},
                **{name: result.found.get(name) for name in figures},
                **(over_seeds if has_seeds else {}),
                "reason": as_text_in_spreadsheets(result.reason or ""),
                "log": as_text_in_spreadsheets(str(result.log or "")),
            }
            for result in entry.results
        ]
    # As objects, or a column's whole numbers would be written as floats once it has a gap.
    table = pd.DataFrame(rows, dtype=object).rename(columns=as_text_in_spreadsheets)
    write_text(plan.output_dir / "summary.csv", table.to_csv(index=False, lineterminator="\n"))


def write_best(entries: Sequence[Entry], plan: Plan) -> None:
    """Replaces the former winner's files in `best/` by the present one's, all at once. Other files there stay.

    Without a winner it raises UserError, and changes nothing.
    """
    if not (best := winner(entries)):
        leader, has_former = entries[0].leader, (plan.output_dir / "best" / CONFIG).exists()
        reason = (leader.reason or f"it has no {plan.metric.name}").rstrip(".")
        raise UserError(
            f"No trial completed with a score, so there is no winner{', and best/ stays as it was' * has_former}. "
            f"{leader.name} is {leader.status}: {reason}. summary.csv has every trial's reason."
        )
    with revising(plan.output_dir / "best") as folder:
        _copy_winner(best, entries, plan.metric.name, folder)


def _copy_winner(best: Result, entries: Sequence[Entry], metric: str, folder: Path) -> None:
    trial = best.trial
    assert trial
    for name in IN_BEST:
        remove_own(folder / name)
    for name in COPIED_FROM_THE_WINNER:
        if (source := trial.folder / name).is_dir():
            with delivering(folder / name) as new:
                shutil.copytree(source, new, dirs_exist_ok=True)
        elif source.exists():
            mirror(source, folder / name)
    deliver(trial, trial.paths.weights, trial.folder / TOKENIZER, trial.settings.export_dtype, folder)
    _for_the_real_run(trial).write(folder / CONFIG)
    record = {"trial": trial.name, "model_name": trial.settings.model_name, "metric": metric}
    seeds = {"mean_over_seeds": entries[0].means.get(metric), "seeds": entries[0].counts[metric]}
    state = {"checkpoints": str(trial.paths.checkpoints) if trial.paths.checkpoints.is_dir() else None}
    records.write(folder / "best.json", {**record, **seeds, **best.figures, **state})
    progress.info(
        "The best of %d trials is %s, with %s %.4g.", len(all_results(entries)), trial.name, metric, best.score
    )


def _for_the_real_run(trial: Trial) -> Trial:
    if not trial.settings.is_perf_test:
        return trial
    of_speed_tests = ("is_perf_test", "perf_test_updates", "sweep.metric", "sweep.direction")
    return Trial.from_config(keys.overridden(trial.config, dict.fromkeys(of_speed_tests)))
