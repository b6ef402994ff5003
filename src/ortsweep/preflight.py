"""`ortsweep check`: every stage before training, run in a temporary output folder."""

import math
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ortsweep.config.pretrained import pretrained_of
from ortsweep.config.sources import data_files, data_sources
from ortsweep.config.trial import Trial
from ortsweep.config.values import is_remote
from ortsweep.data.convert import convert, read_description
from ortsweep.data.download import download
from ortsweep.data.feed import Feed
from ortsweep.data.hub import fetch
from ortsweep.data.pb import listing
from ortsweep.data.shards import Shards
from ortsweep.errors import UserError, list_some
from ortsweep.files import remove
from ortsweep.graph.artifacts import build_artifacts
from ortsweep.graph.export import export
from ortsweep.graph.program import Program
from ortsweep.job import terminal


def check_trials(trials: Iterable[Trial], threads: int) -> None:
    sharing: dict[Path, list[Trial]] = {}
    for trial in trials:
        sharing.setdefault(trial.artifacts_folder, []).append(trial)
    with tempfile.TemporaryDirectory(prefix="ortsweep-check-") as scratch:
        for group in sharing.values():
            try:
                _check_group(group, Path(scratch), threads)
            except UserError as error:
                # The temporary folder is gone by the time the message is read.
                message = str(error).replace(scratch, group[0].settings.output_dir)
                raise UserError(f"{message} (In the trial {group[0].name}.)" if len(sharing) > 1 else message) from None


def _check_group(group: list[Trial], scratch: Path, threads: int) -> None:
    """The trials share their artifacts, but those need not say which test shards each trial has."""
    moved = [Trial(trial.settings.model_copy(update={"output_dir": str(scratch)})) for trial in group]
    first = moved[0]
    _download(first, group[0].output_dir)
    if first.data_folder and not first.data_folder.exists():
        convert(first)
    if not first.settings.model_path and not first.model_file.exists():
        export(first)
    program = build_artifacts(first, threads)
    tests = {folder: Shards(folder) for trial in moved if (folder := trial.test_folder)}
    for shards in tests.values():
        Feed(shards, program.inputs).check_whole_numbers()
    remove(first.artifacts_folder)
    terminal.info("\n".join(_describe(first, program, tests.values(), [trial.name for trial in group])))


def _download(trial: Trial, real_output: Path) -> None:
    """What the workflow has downloaded already is read from there."""
    files = data_files(trial)
    for part, (source, checksum) in data_sources(trial).items():
        if is_remote(source) and not _found(files[part][0], real_output / files[part][0].relative_to(trial.output_dir)):
            download(source, str(checksum), files[part][0])
    for pretrained in pretrained_of(trial):
        if not pretrained.is_local and not _found(
            pretrained.folder, replace(pretrained, output_dir=real_output).folder
        ):
            fetch(pretrained)


def _found(wanted: Path, earlier: Path) -> bool:
    if not wanted.exists() and earlier.exists():
        wanted.parent.mkdir(exist_ok=True)
        wanted.symlink_to(earlier.resolve())
    return wanted.exists()


def _describe(trial: Trial, program: Program, tests: Iterable[Shards], names: list[str]) -> list[str]:
    def weights(shapes: dict[str, list[int]]) -> str:
        return f"{sum(map(math.prod, shapes.values())):,} weights in {len(shapes)} tensors: {list_some(shapes, 4)}"

    train = Shards(trial.train_folder)
    rows = [
        ("Model", f"{trial.settings.model_name}, with the loss {trial.settings.loss}"),
        ("Trained", weights(program.trainable)),
        ("Frozen", program.frozen and weights(program.frozen)),
        ("Train", f"{len(train):,} samples of {listing(train.features)}"),
        ("Test", ", ".join(f"{len(shards):,} samples" for shards in tests) or "none"),
        ("Classes", list_some(read_description(trial).get("classes", []))),
        ("Trials", list_some(names)),
    ]
    return [f"{title:<8} {text}" for title, text in rows if text] + [""]
