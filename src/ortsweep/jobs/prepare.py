"""The stages before training, without Snakemake, into another output folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ortsweep.config.secrets import originals_of
from ortsweep.config.values import is_remote
from ortsweep.data.download import download
from ortsweep.data.hub import fetch
from ortsweep.errors import UserError
from ortsweep.ir.program import Program
from ortsweep.jobs.convert import convert
from ortsweep.jobs.options import has_compiler
from ortsweep.store.hub_copies import HubCopy
from ortsweep.store.pretrained import pretrained_of
from ortsweep.store.sources import data_files, data_sources
from ortsweep.sweep.trial import Trial


def prepare(trial: Trial, real_output: Path, threads: int, targets: Sequence[str] = ()) -> Program:
    """Converts, exports and compiles a trial outside the workflow, and returns its `Program`.

    What the workflow has downloaded into `real_output` is read from there.
    """
    if not has_compiler():
        raise UserError("Compiling the model needs onnxruntime-training-cpu. Install it in place of this onnxruntime.")
    from ortsweep.jobs.compile import build_artifacts
    from ortsweep.jobs.export import export

    _download(trial, real_output)
    if trial.inputs.data.converted and not trial.inputs.data.converted.exists():
        convert(trial, threads)
    if not trial.settings.model_path and not trial.inputs.model.exists():
        export(trial)
    return build_artifacts(trial, targets=targets)


def _download(trial: Trial, real_output: Path) -> None:
    """What the workflow has downloaded already is read from there."""
    files = data_files(trial.settings)
    for part, (source, checksum) in data_sources(trial.settings).items():
        if is_remote(source) and not _found(
            files[part][0], real_output / files[part][0].relative_to(Path(trial.settings.output_dir))
        ):
            download(source, originals_of(source), str(checksum), files[part][0])
    for pretrained in pretrained_of(trial.settings):
        earlier = HubCopy(replace(pretrained, output_dir=real_output).folder)
        if pretrained.is_local or pretrained.folder.exists():
            continue
        if not (earlier.is_complete and _found(pretrained.folder, earlier.folder)):
            fetch(pretrained, earlier)


def _found(wanted: Path, earlier: Path) -> bool:
    if not wanted.exists() and earlier.exists():
        wanted.parent.mkdir(exist_ok=True)
        wanted.symlink_to(earlier.resolve())
    return wanted.exists()
