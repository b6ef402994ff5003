"""The small files in a trial's folder: their names, and reading and writing them."""

import csv
import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortsweep.errors import Damaged
from ortsweep.files import read_record, write_record

FORMAT_VERSION = 1

MODEL = "model.onnx"
MODEL_DATA = "model.onnx.data"  # the weights of a model over 2 GB
ADAPTERS = "adapters.onnx"  # under LoRA, in place of MODEL: only the tensors that training changed
HUGGINGFACE, PEFT_ADAPTER = "huggingface", "adapter"  # folders, for transformers and for PEFT
METRICS = "metrics.csv"
EVALUATIONS = "evaluations.csv"
TRAINING = "training.json"
PERFORMANCE = "perf.json"
EVALUATION = "evaluation.json"
ANSWERS = "answers.json"  # in the output folder
PRUNING = "pruning.json"
PROVENANCE = "provenance.json"
TRUST_RATIOS = "trust_ratios.csv"
LOGS = (METRICS, EVALUATIONS, TRUST_RATIOS)  # a checkpoint carries them, so a resume neither repeats nor misses a row
BEST_WEIGHTS = "best_weights"  # a folder


def write(path: Path, record: Mapping[str, Any]) -> None:
    """Writes a JSON record atomically. JSON has no NaN or infinity, so those become null."""
    plain = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
    write_record(path, FORMAT_VERSION, plain)


def read(path: Path) -> dict[str, Any]:
    """Reads a JSON record, and refuses one of a later format version."""
    return read_record(path, FORMAT_VERSION)


def read_if_whole(path: Path) -> dict[str, Any]:
    """Reads a JSON record. One that is missing or damaged is empty."""
    try:
        return read(path)
    except (FileNotFoundError, Damaged):
        return {}


def final_records(folder: Path) -> dict[str, Any]:
    """Joins the records of a trial that has been trained and evaluated."""
    return read(folder / TRAINING) | read(folder / PERFORMANCE) | read(folder / EVALUATION)


def append_row(path: Path, row: Mapping[str, float]) -> None:
    """Appends a row to a CSV file. A file without a header takes that of its first row."""
    with path.open("a+", newline="", encoding="utf-8") as stream:
        stream.seek(0)
        header = next(csv.reader(stream), None)
        writer = csv.DictWriter(stream, header or list(row), extrasaction="ignore", lineterminator="\n")
        if not header:
            writer.writeheader()
        writer.writerow(row)


def read_rows(path: Path, last: int | None = None) -> list[dict[str, float]]:
    """Reads a CSV file of numbers, or only its `last` rows. A line that is still being written is left out."""
    try:
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        rows = csv.DictReader(lines[:1] + lines[1:][-(last or 0) :])
        return [{key: float(value) for key, value in row.items() if value} for row in rows]
    except (ValueError, TypeError, csv.Error):
        raise Damaged(f"{path} is damaged. Run the sweep again, which repairs it.") from None


def training_loss(folder: Path) -> float | None:
    """Returns the mean loss over the last tenth of the updates in a trial's `metrics.csv`.

    An update without labels has no loss. If the whole tenth has none, the last loss before it stands in.
    """
    losses = [row["loss"] for row in read_rows(folder / METRICS)]
    last_tenth = list(filter(math.isfinite, losses[-math.ceil(len(losses) / 10) :]))
    return statistics.fmean(last_tenth) if last_tenth else next(filter(math.isfinite, reversed(losses)), None)
