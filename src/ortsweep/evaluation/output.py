"""Where predictions go, and their rows as CSV."""

import csv
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from ortsweep import files
from ortsweep.config.data import IMAGE_ENDINGS
from ortsweep.data.readers.source import length_of
from ortsweep.data.readers.unlabelled import NewSamples
from ortsweep.errors import UserError
from ortsweep.logs import printable
from ortsweep.store import records
from ortsweep.store.paths import CONFIG, DESCRIPTION, KEPT, TOKENIZER
from ortsweep.store.sources import files_of, files_within
from ortsweep.tasks.task import Columns

# What the workflow puts into a trial's folder or into best/. The user may keep other files there.
_RESULT_FILES = [records.MODEL, records.MODEL_DATA, records.ADAPTERS, CONFIG, DESCRIPTION, "best.json", *records.LOGS]
_RESULT_FILES += [records.TRAINING, records.PERFORMANCE, records.EVALUATION, records.PRUNING, records.PROVENANCE]
_RESULT_FOLDERS = [TOKENIZER, records.BEST_WEIGHTS, KEPT, "checkpoints", "stops", "attempts"]
_RESULT_FOLDERS += [records.HUGGINGFACE, records.PEFT_ADAPTER]


def check_output(output: Path, folder: Path, source: Path) -> None:
    """Raises UserError if `output` is, under any name, a file of `source` or one of the results in `folder`."""
    if not (target := output.resolve()).is_file():
        return
    in_folders = (path for _, path in files_within(str(source)) if path.suffix.lower() in (*IMAGE_ENDINGS, ".pb"))
    results = [folder / name for name in _RESULT_FILES]
    results += [path for name in _RESULT_FOLDERS for path in (folder / name).rglob("*")]
    for role, paths in {"the input": [*files_of(str(source)), *in_folders], "the model's own": results}.items():
        for path in (path for path in paths if path.is_file() and path.samefile(target)):
            raise UserError(f"--output {output} is {role} {path}, which would be lost. Name another file.")


@contextmanager
def open_output(output: Path | None) -> Iterator[IO[str]]:
    """Opens the standard output, or a file that is then written completely or not at all."""
    if output is None:
        try:
            yield sys.stdout
            sys.stdout.flush()
        except BrokenPipeError:  # a reader such as `head` has had enough, and Python must not flush again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    # A pipe or a device must be written to, and not replaced.
    target = nullcontext(output) if output.exists() and not output.is_file() else files.atomically(output.resolve())
    try:
        with target as path, path.open("w", encoding="utf-8", newline="") as stream:
            yield stream
    except OSError as error:
        raise UserError(f"{output} cannot be written: {error.strerror}. Name another file.") from None


class _Lines:
    """Writes rows so that they stay text on a terminal. They come with CR LF, or `csv` would not quote a cell's CR."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._is_terminal = stream, stream.isatty()

    def write(self, row: str) -> None:
        line = row.removesuffix("\r\n") + "\n"
        self._stream.write(printable(line) if self._is_terminal else line)


class RowWriter:
    """Writes a row for each row of the input. One that was dropped stays, without a prediction."""

    def __init__(self, stream: IO[str]) -> None:
        self._writer = csv.writer(_Lines(stream))
        self.header: list[str] = []
        self._identifiers: list[str] = []  # its end
        self._waiting: list[NewSamples] = []  # dropped rows from before the first prediction, which names the columns

    def write(self, samples: NewSamples, columns: Columns, identifiers: Sequence[str]) -> None:
        if not self.header and not columns:
            self._waiting.append(samples)
            return
        if not self.header:
            self._identifiers = [name for name in identifiers if name not in columns]
            self.header = ["file"] * bool(samples.files) + [*columns, *self._identifiers]
            self._writer.writerow(map(_cell, self.header))
            for dropped in self._waiting:
                self._writer.writerows(self._rows(dropped, {}))
        self._writer.writerows(self._rows(samples, columns))

    def _rows(self, samples: NewSamples, columns: Columns) -> Iterator[list[str]]:
        predictions = zip(*([samples.files] if samples.files else []), *columns.values(), strict=True)
        nothing = [""] * (len(self.header) - len(self._identifiers))
        passed_on = [samples.identifiers.get(name) for name in self._identifiers]
        for row, is_kept in enumerate(
            [True] * length_of(samples.batch) if samples.is_kept is None else samples.is_kept
        ):
            cells = [*(next(predictions) if is_kept else nothing), *(each[row] if each else "" for each in passed_on)]
            yield list(map(_cell, cells))


def _cell(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else files.as_text_in_spreadsheets(str(value))
