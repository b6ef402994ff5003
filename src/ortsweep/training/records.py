"""The small files in a trial's folder: their names, and reading and writing them."""

import csv
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ortsweep.files import read_record, write_record

FORMAT_VERSION = 1

MODEL = "model.onnx"
METRICS = "metrics.csv"
EVALUATIONS = "evaluations.csv"
TRAINING = "training.json"
PERFORMANCE = "perf.json"
EVALUATION = "evaluation.json"
PRUNING = "pruning.json"

EVALUATION_METRICS = ("test_loss", "accuracy", "perplexity")
EVALUATIONS_COLUMNS = ("update", *EVALUATION_METRICS)
HIGHER_IS_BETTER = ("accuracy", "samples_per_second")


def write(path: Path, record: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so those become null."""
    plain = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
    write_record(path, FORMAT_VERSION, plain)


def read(path: Path) -> dict[str, Any]:
    return read_record(path, FORMAT_VERSION)


def append_row(path: Path, columns: Sequence[str], row: Mapping[str, float]) -> None:
    with path.open("a") as stream:
        stream.write(",".join(str(row.get(column, "")) for column in columns) + "\n")


def start_table(path: Path, columns: Sequence[str]) -> None:
    path.write_text(",".join(columns) + "\n")


def read_rows(path: Path) -> list[dict[str, float]]:
    with path.open(newline="") as stream:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(stream)]


def badness(metric: str, value: float) -> float:
    """Sorts the best value first."""
    return -value if metric in HIGHER_IS_BETTER else value
