"""The export rule: turns a trial's PyTorch or Hugging Face model into an ONNX file."""

import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from ortsweep.compiler.frontend.batch_norm import has_frozen_batch_norm, moving_batch_norms
from ortsweep.errors import UserError
from ortsweep.export.exporter import export_model
from ortsweep.export.reads import files_read
from ortsweep.files import atomically
from ortsweep.ir.edit import copy_of
from ortsweep.ir.exported import VERSION_KEY, fix_sequence_length, read_metadata
from ortsweep.ir.reading import read_model
from ortsweep.jobs.options import export_options, has_compiler
from ortsweep.store import products
from ortsweep.store.sources import shard_files
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)


def export(trial: Trial) -> None:
    """Writes `trial.inputs.model`, with initial weights drawn from the trial's seed, and records what it read."""
    with (product := products.exported_model(trial)).making() as also_read:
        options = export_options(trial)
        with files_read() as read:
            model = export_model(options, trial.inputs.data.train)
        if options.model.factory:
            shards = {path.absolute() for path in shard_files(trial.inputs.data.train)}
            # A native library may have read a file among the arguments unseen.
            also_read |= product.hash_files({*read, *_files_named_in(options.model.args)} - shards)
            also_read |= dict.fromkeys(product.hash_files(path for path, has_changed in read.items() if has_changed))
        _write(trial, model)


def _files_named_in(value: object) -> Iterator[Path]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _files_named_in(each)
    elif isinstance(value, str) and os.path.isfile(value):  # noqa: PTH113 (Path raises if a text is too long)
        yield Path(value).absolute()


def _write(trial: Trial, model: onnx.ModelProto) -> None:
    """Checkpoints belong to one export. So a file of the first release stays, as long as it is still the same model."""
    if (earlier := _of_first_release(trial.inputs.model)) and _has_same_weights(earlier, model):
        if has_frozen_batch_norm(earlier, moving_batch_norms(earlier, is_our_export=True)):
            _say_why("That release moved the statistics of a BatchNorm which the module keeps in evaluation mode.")
        elif not _is_same_graph(earlier, model):
            if (fault := _fault_of_stored_export(trial)) is None:
                logger.info("The export of an earlier release is the same model, so it stays, and so do its trials.")
                return
            _say_why(fault)
    with atomically(trial.inputs.model) as partial:
        partial.write_bytes(model.SerializeToString())


def _of_first_release(path: Path) -> onnx.ModelProto | None:
    try:
        model = read_model(path)
    except UserError:  # there is none, or it is damaged
        return None
    return None if read_metadata(model, VERSION_KEY) else model


def _has_same_weights(earlier: onnx.ModelProto, model: onnx.ModelProto) -> bool:
    """If not, the user has changed the model, and no release is to blame."""
    stored = {each.name: each for each in earlier.graph.initializer}
    return all(stored.get(each.name, each) == each for each in model.graph.initializer)


def _is_same_graph(earlier: onnx.ModelProto, model: onnx.ModelProto) -> bool:
    fix_sequence_length(fixed := copy_of(model))
    return not fixed.functions and bool(fixed.graph == earlier.graph)


def _fault_of_stored_export(trial: Trial) -> str | None:
    """Compiles it aside, and has the guard judge it. Where that cannot be done, the guard's own rule will."""
    if not has_compiler():
        return None
    from ortsweep.jobs.compile import build_artifacts
    from ortsweep.jobs.guard import judge

    on_cpu = Trial(trial.settings.model_copy(update={"device": "cpu"}))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            build_artifacts(on_cpu, folder=Path(scratch))
            return judge(on_cpu, Path(scratch), threads=1).difference
        except UserError as error:
            return str(error)


def _say_why(fault: str) -> None:
    logger.warning("An earlier release got this model wrong, so it is exported anew and its trials restart. %s", fault)
