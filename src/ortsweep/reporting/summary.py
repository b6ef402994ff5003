"""`summary.csv` and the folder `best/`."""

import csv
import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ortsweep.config.trial import DESCRIPTION, TOKENIZER
from ortsweep.files import atomically, remove
from ortsweep.job import terminal
from ortsweep.reporting.results import FIGURES, Result, winner
from ortsweep.training import records

logger = logging.getLogger(__name__)


_FORMULA = re.compile(r"[=@\t\r]|[-+](?![\d.]+(e[-+]?\d+)?$)")


def write_summary(results: Sequence[Result], path: Path) -> None:
    with atomically(path) as partial, partial.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(["trial", "status", *results[0].swept, *FIGURES, "reason"])
        for result in results:
            # A leading apostrophe keeps a spreadsheet from running the text as a formula.
            swept = (f"'{text}" if _FORMULA.match(text) else text for text in result.swept.values())
            writer.writerow([result.trial.name, result.status, *swept, *result.figures.values(), result.reason])


def write_best(results: Sequence[Result], record_path: Path) -> None:
    """Copies the winner's files beside `record_path`, which names it. Other files there are left alone."""
    best = winner(results)
    for name in (records.MODEL, results[0].trial.config_file.name, records.EVALUATION, DESCRIPTION):
        parent = best and (best.trial.data_folder if name == DESCRIPTION else best.trial.folder)
        if parent:
            with atomically(record_path.with_name(name)) as partial:
                shutil.copyfile(parent / name, partial)
        else:
            record_path.with_name(name).unlink(missing_ok=True)
    remove(record_path.with_name(TOKENIZER))
    if best and best.trial.data_folder and (tokenizer := best.trial.data_folder / TOKENIZER).is_dir():
        with atomically(record_path.with_name(TOKENIZER)) as partial:
            shutil.copytree(tokenizer, partial)

    metric = results[0].trial.settings.sweep.metric
    if best is None:
        logger.warning("No trial completed, so there is no best model. Try a lower `lr_params.initial_lr`.")
        records.write(record_path, {"trial": None, "metric": metric})
        return
    state = best.trial.state_folder
    record = {"trial": best.trial.name, "model_name": best.trial.settings.model_name, "metric": metric}
    records.write(record_path, record | best.figures | {"checkpoints": str(state) if state.is_dir() else None})
    terminal.info("The best of %d trials is %s, with %s %.4g.", len(results), best.trial.name, metric, best.score)
