"""The export rule: turns a trial's PyTorch or Hugging Face model into an ONNX file."""

import logging
import tempfile
from contextlib import nullcontext
from pathlib import Path

import onnx

from ortsweep.capture.exporter import export_model
from ortsweep.capture.fingerprints import is_same_but_for_order
from ortsweep.capture.pytorch import Exported
from ortsweep.compiler.frontend.batch_norm import has_frozen_batch_norm, moving_batch_norms
from ortsweep.config.values import show
from ortsweep.errors import UserError
from ortsweep.ir.edit import copy_of
from ortsweep.ir.exported import VERSION_KEY, fix_sequence_length, read_metadata
from ortsweep.ir.hollow import is_hollow, values_of
from ortsweep.ir.model_file import write_model
from ortsweep.ir.reading import read_model
from ortsweep.jobs.options import export_options, has_compiler
from ortsweep.store import products
from ortsweep.store.delivered import refuse_own_winner
from ortsweep.store.reads import WRITTEN
from ortsweep.store.records import data_of
from ortsweep.store.sharing import SHARED_FROM_BYTES, share
from ortsweep.store.sources import factory_file, shard_files
from ortsweep.store.watcher import Watcher
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)


def export(trial: Trial) -> None:
    """Writes `trial.inputs.model`, with initial weights drawn from the trial's seed, and records what it read."""
    product = products.exported_model(trial)
    is_whole = bool(product.receipt()) and not product.damage()
    with product.making() as also_read:
        options, data, output_dir, watcher = (
            export_options(trial),
            trial.inputs.data,
            trial.inputs.output_dir,
            Watcher(),
        )
        with watcher.watching() if (factory := options.model.factory) else nullcontext():
            exported = export_model(options, data.train, trial.inputs.blueprint)
        if factory:
            found = watcher.found(output_dir, factory_file(factory), options.model.args, shard_files(data.train))
            also_read |= {name: state for name, state in found.items() if state != WRITTEN}
            refuse_own_winner(output_dir, show("model.factory", factory), map(Path, also_read))
        if not (is_whole and _is_stored_already(trial.inputs.model, exported)):
            _write(trial, exported)


def _is_stored_already(path: Path, exported: Exported) -> bool:
    """Code that loops over a set, as Gemma 3's does, gives its nodes in another order each time. That is no change."""
    try:
        earlier = read_model(path)
    except UserError:
        return False
    return is_same_but_for_order(earlier, exported.model) and _has_same_weights(earlier, exported)


def _write(trial: Trial, exported: Exported) -> None:
    """Checkpoints belong to one export. So a file of the first release stays, as long as it is still the same model."""
    model, path = exported.model, trial.inputs.model
    if (earlier := _of_first_release(path)) and _has_same_weights(earlier, exported):
        if has_frozen_batch_norm(earlier, moving_batch_norms(earlier, is_our_export=True)):
            _say_why("That release moved the statistics of a BatchNorm which the module keeps in evaluation mode.")
        elif not _is_same_graph(earlier, model):
            if (fault := _fault_of_stored_export(trial)) is None:
                logger.info("The export of an earlier release is the same model, so it stays, and so do its trials.")
                return
            _say_why(fault)
    write_model(model, path, exported.weights.items())
    if (file := data_of(path) if data_of(path).exists() else path).stat().st_size > SHARED_FROM_BYTES:
        share(file, Path(trial.settings.output_dir))


def _of_first_release(path: Path) -> onnx.ModelProto | None:
    try:
        model = read_model(path)
    except UserError:  # there is none, or it is damaged
        return None
    return None if read_metadata(model, VERSION_KEY) else model


def _has_same_weights(earlier: onnx.ModelProto, exported: Exported) -> bool:
    """If not, the user has changed the model, and no release is to blame."""
    stored = {each.name: each for each in earlier.graph.initializer}
    for each in (each for each in exported.model.graph.initializer if each.name in stored):
        old, new = values_of(stored[each.name]), exported.weights[each.name] if is_hollow(each) else values_of(each)
        if (old.dtype, old.shape, old.tobytes()) != (new.dtype, new.shape, new.tobytes()):
            return False
    return True


def _is_same_graph(earlier: onnx.ModelProto, model: onnx.ModelProto) -> bool:
    """Their weights are known to be equal."""
    old, new = copy_of(earlier), copy_of(model)
    fix_sequence_length(new)
    for each in (*old.graph.initializer, *new.graph.initializer):
        each.CopyFrom(onnx.TensorProto(name=each.name))
    return not new.functions and bool(new.graph == old.graph)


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
