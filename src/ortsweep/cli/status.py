"""`ortsweep status`: where each trial of the latest sweep stands, from its files alone."""

import statistics
from collections import Counter
from datetime import timedelta
from pathlib import Path

from ortsweep.jobs.attempts import is_running
from ortsweep.logs import terminal
from ortsweep.report.leaderboard import all_results, read_leaderboard
from ortsweep.report.results import OUTDATED, Result
from ortsweep.store import records
from ortsweep.store.attempts import attempts_of
from ortsweep.store.compiled import read_program
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial
from ortsweep.training.length import last_update, scheduled_updates

_RECENT_UPDATES = 50


def status(output_dir: Path) -> None:
    """Prints a line for each trial of the latest sweep in `output_dir`, the running ones first."""
    plan = Plan.latest(output_dir)
    rows = [_row(result) for result in all_results(read_leaderboard(plan))]
    rows.sort(key=lambda row: row[1] != "running")
    table = [("trial", "state", "updates", "loss", "time left", ""), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        terminal.info("%s", "  ".join(map(str.ljust, row, widths)).rstrip())
    terminal.info("%s", ", ".join(f"{count} {state}" for state, count in Counter(row[1] for row in rows).items()))


def _row(result: Result) -> tuple[str, ...]:
    trial = result.trial
    rows = records.read_rows(trial.folder / records.METRICS, last=_RECENT_UPDATES) if trial else []
    state, reason = _state(result)
    if not trial or not rows or result.reason == OUTDATED:
        return result.name, state, "", "", "", reason
    update, total = int(rows[-1]["update"]), _length(trial)
    seconds = (total - update) * statistics.median(row["seconds"] for row in rows)
    left = str(timedelta(seconds=round(seconds))) if state in ("running", "paused", "interrupted") else ""
    return result.name, state, f"{update}/{total}", f"{rows[-1]['loss']:.4g}", left, reason


def _state(result: Result) -> tuple[str, str]:
    """The summary calls every trial without a result failed. While a sweep runs, most of those are not."""
    reason = (result.reason or "").partition("\n")[0]
    if not result.trial or result.status != "failed":
        return result.status, reason
    if result.is_damaged:
        return "damaged", reason
    if result.reason == OUTDATED:
        return "waiting", "its data or its model changed"
    attempts, is_trained = attempts_of(result.trial.paths), (result.trial.folder / records.TRAINING).exists()
    if is_trained or not attempts or not read_program(result.trial.inputs.artifacts):
        if result.log and " ERROR " in result.log.read_text(errors="replace"):
            return "failed", f"{reason}: see {result.log}"
        return "trained" if is_trained and not (result.trial.folder / records.EVALUATION).exists() else "waiting", ""
    if is_running(last := attempts[-1]):
        return "running", f"SLURM job {last.slurm_job}" if last.slurm_job else ""
    if last.outcome == "finished":
        return "paused", "at a stop of the search"
    return ("interrupted", "") if last.outcome in (None, "stopped") else ("failed", reason)


def _length(trial: Trial) -> int:
    samples = 0
    if trial.settings.num_epochs:
        samples = read_program(trial.inputs.artifacts).get("sizes", {}).get("samples", 0)
    return last_update(trial.settings, scheduled_updates(trial.settings, samples))
