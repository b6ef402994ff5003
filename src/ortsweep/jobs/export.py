"""The export rule: turns a trial's PyTorch or Hugging Face model into an ONNX file. Only tracing imports torch."""

import logging
from dataclasses import replace
from pathlib import Path

from ortsweep.capture import reusing
from ortsweep.capture.from_data import count_outputs, label_feature
from ortsweep.capture.options import ExportOptions
from ortsweep.capture.teacher import check_teacher
from ortsweep.config.values import show
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError, list_some
from ortsweep.files import data_of, remove
from ortsweep.ir.hollow import move_references
from ortsweep.ir.model_file import write_model
from ortsweep.ir.reading import external_files
from ortsweep.jobs.options import export_options, teacher_options
from ortsweep.jobs.succession import replacing_export
from ortsweep.stages import stage
from ortsweep.store import by_content, hashes, products
from ortsweep.store.delivered import refuse_own_winner
from ortsweep.store.paths import TOKENIZER, Inputs
from ortsweep.store.pretrained import Pretrained, pretrained_model
from ortsweep.store.reads import WRITTEN, Reads
from ortsweep.store.sharing import SHARED_FROM_BYTES, share
from ortsweep.store.sources import factory_file, shard_files
from ortsweep.store.watcher import Watcher
from ortsweep.sweep.trial import Trial
from ortsweep.tasks import task_named

logger = logging.getLogger(__name__)


def export(trial: Trial) -> None:
    """Writes `trial.inputs.model`, with initial weights drawn from the trial's seed, and records what it read."""
    with stage("Capturing the model"), products.exported_model(trial).making() as also_read:
        with replacing_export(trial):
            options = export_options(trial, also_read)
            if factory := trial.settings.model.factory:
                also_read |= _export_factory(trial, factory, options)
            else:
                _export_pretrained(options, trial.inputs)
        _share_weights(trial.inputs.model, trial.inputs.output_dir)
        if teacher := teacher_options(trial):
            _export_teacher(trial, teacher)


def _export_factory(trial: Trial, factory: str, options: ExportOptions) -> Reads:
    """Nothing is reused, since only running the factory shows what it reads."""
    from ortsweep.capture.exporter import export_factory

    shards, output_dir = trial.inputs.data.train, trial.inputs.output_dir
    with (watcher := Watcher()).watching():
        exported = export_factory(options, Shards(shards))
    found = watcher.found(output_dir, factory_file(factory), options.model.args, shard_files(shards))
    also_read = {name: state for name, state in found.items() if state != WRITTEN}
    refuse_own_winner(output_dir, show("model.factory", factory), map(Path, also_read))
    write_model(exported.model, trial.inputs.model, exported.weights.items())
    return also_read


def _export_teacher(trial: Trial, options: ExportOptions) -> None:
    settings, inputs, shards = trial.settings, trial.inputs, Shards(trial.inputs.data.train)
    options, reader = _with_outputs(options, shards), pretrained_model(settings)
    if "tokenizer" in options.description and inputs.data.converted:
        reader = Pretrained("tokenizer", str((inputs.data.converted / TOKENIZER).resolve()), inputs.output_dir)
    assert reader
    check_teacher(options, shards, reader, settings.data)
    _export_pretrained(options, replace(inputs, model=inputs.teacher))
    if fresh := reusing.Terms.load(inputs.teacher.parent).fresh:
        classes = f", with {options.outputs} classes" * bool(options.outputs)
        raise UserError(
            f"{options.pretrained} has no trained {list_some(fresh, 3)}. "
            f"Choose a teacher that was trained for {show('model.task', settings.model.task)}{classes}."
        )


def _with_outputs(options: ExportOptions, shards: Shards) -> ExportOptions:
    if options.outputs or not task_named(str(options.model.task)).classifies:
        return options
    return replace(options, outputs=count_outputs(options, shards, label_feature(options, shards)))


def _export_pretrained(options: ExportOptions, inputs: Inputs) -> None:
    options = _with_outputs(options, shards := Shards(inputs.data.train))
    length = reusing.text_length(shards, options.input_name_map)
    key: list[object] = [
        products.of_pretrained(options.pretrained),
        options.model.model_dump(exclude={"quantization"}),
        options.loss,
        options.outputs,
    ]
    key += [options.input_name_map, reusing.outline_of(shards, length)]
    circumstances = {"seed": options.seed, "length": length, "samples": hashes.of_training_data(inputs.data)}
    circumstances |= {f"description.{name}": value for name, value in options.description.items()}

    def trace(folder: Path) -> list[str]:
        from ortsweep.capture.exporter import export_pretrained

        watched = reusing.WatchedDescription(options.description)
        exported, terms = export_pretrained(
            replace(options, description=watched), shards, folder / inputs.blueprint.name
        )
        assert options.pretrained
        source = options.pretrained.folder.absolute()  # `fit_to_data` puts that back, as each project sees it
        move_references(exported.model.graph.initializer, lambda file: file.relative_to(source))
        write_model(exported.model, folder / inputs.model.name, exported.weights.items(), keeps_references=True)
        _share_weights(folder / inputs.model.name, inputs.output_dir)
        terms.save(folder)
        return [*reusing.depends_on(exported.model, terms), *(f"description.{name}" for name in watched.read)]

    if by_content.obtain(inputs.output_dir, "exports", key, inputs.model.parent, trace, circumstances):
        logger.info("This model has been exported before, so nothing is traced.")
    if not external_files(inputs.model):
        remove(data_of(inputs.model))
    reusing.fit_to_data(inputs.model, inputs.blueprint, options, shards)


def _share_weights(model: Path, output_dir: Path) -> None:
    file = data_of(model) if data_of(model).exists() else model
    if file.stat().st_size > SHARED_FROM_BYTES and file.stat().st_nlink == 1:
        share(file, output_dir)
