"""`summary.csv` and the folder `best/`."""

import csv
import logging
from collections.abc import Sequence

from ortsweep.config import keys
from ortsweep.config.metrics import FIGURES
from ortsweep.errors import UserError
from ortsweep.files import as_text_in_spreadsheets, atomically, mirror, remove
from ortsweep.logs import terminal
from ortsweep.report.results import Point, all_results, read_points, winner
from ortsweep.store import records
from ortsweep.store.paths import CONFIG, DESCRIPTION, TOKENIZER
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)

_ALWAYS_SHOWN = ("test_loss", "train_loss", "samples_per_second", "peak_memory_mb")


def summarize(plan: Plan) -> None:
    points = read_points(plan)
    if all(point.leader.status == "skipped" for point in points):
        raise UserError("No point of the sweep is possible. " * (len(points) > 1) + str(points[0].leader.reason))
    write_summary(points, plan)
    write_best(points, plan)


def write_summary(points: Sequence[Point], plan: Plan) -> None:
    results, metric = all_results(points), plan.metric.name
    figures = [name for name in FIGURES if name in _ALWAYS_SHOWN or any(name in each.found for each in results)]
    has_seeds = any(len(point.results) > 1 for point in points)
    over_seeds = [f"{metric}_mean", f"{metric}_std"] * has_seeds
    with (
        atomically(plan.output_dir / "summary.csv") as partial,
        partial.open("w", newline="", encoding="utf-8") as stream,
    ):
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(
            map(as_text_in_spreadsheets, ["trial", "status", *plan.swept_keys, *figures, *over_seeds, "reason", "log"])
        )
        for point, result in ((each, result) for each in points for result in each.results):
            numbers = [*map(result.found.get, figures), *[point.mean(metric), point.spread(metric)] * has_seeds]
            notes = (as_text_in_spreadsheets(str(note or "")) for note in (result.reason, result.log))
            swept = map(as_text_in_spreadsheets, result.swept.values())
            writer.writerow([result.name, result.status, *swept, *numbers, *notes])


def write_best(points: Sequence[Point], plan: Plan) -> None:
    """Other files in the folder are left alone."""
    folder, best, metric = plan.output_dir / "best", winner(points), plan.metric.name
    trial = best and best.trial
    for name in (records.MODEL, records.EVALUATION, records.PROVENANCE, DESCRIPTION, TOKENIZER):
        mirror(trial.folder / name if trial else None, folder / name)
    if not best or not trial:
        remove(folder / CONFIG)
        logger.warning("No trial completed, so there is no best model. summary.csv says why.")
        records.write(folder / "best.json", {"trial": None, "metric": metric})
        return
    _for_the_real_run(trial).write(folder / CONFIG)
    record = {"trial": trial.name, "model_name": trial.settings.model_name, "metric": metric}
    seeds = {"mean_over_seeds": points[0].mean(metric), "seeds": len(points[0].values(metric))}
    state = {"checkpoints": str(trial.paths.checkpoints) if trial.paths.checkpoints.is_dir() else None}
    records.write(folder / "best.json", {**record, **seeds, **best.figures, **state})
    terminal.info(
        "The best of %d trials is %s, with %s %.4g.", len(all_results(points)), trial.name, metric, best.score
    )


def _for_the_real_run(trial: Trial) -> Trial:
    if not trial.settings.is_perf_test:
        return trial
    of_speed_tests = ("is_perf_test", "perf_test_updates", "sweep.metric", "sweep.direction")
    return Trial.from_config(keys.overridden(trial.config, dict.fromkeys(of_speed_tests)))
