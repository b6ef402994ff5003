"""What each of the workflow's jobs makes, and from what. The Snakefile runs a job whose product has a fault."""

import hashlib
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Protocol

from ortsweep.config.data import IMAGE_ENDINGS, PARTS, template_file
from ortsweep.config.identity import digest_of
from ortsweep.config.settings import Settings
from ortsweep.config.values import is_remote
from ortsweep.files import data_of
from ortsweep.store import hashes, records
from ortsweep.store.compiled import LAYOUT_CHECKED, PROGRAM
from ortsweep.store.delivered import IN_BEST, digest_of_own
from ortsweep.store.digests import files_below
from ortsweep.store.hashes import Hashes
from ortsweep.store.paths import CONFIG, DESCRIPTION, KEPT, RECEIPTS, TOKENIZER, Inputs, TrialPaths, digests_in
from ortsweep.store.pretrained import (
    SENTENCE_FILES,
    Pretrained,
    files_matching,
    pretrained_model,
    pretrained_preprocessing,
    pretrained_teacher,
)
from ortsweep.store.receipts import NOT_MADE, Product
from ortsweep.store.sources import data_sources, factory_file, files_of, files_within, has_images, loss_files
from ortsweep.store.tensor_digests import digest_of_weights

# Raised when the same Hugging Face files come to give other results, so that those are made again.
_CONVENTIONS = "2"
_CONVERTING = "3"  # the same for any data
# Raised when some models come to be exported or compiled otherwise. The others keep their hashes, and so their trials.
_EXPORTING = {"way of exporting": "3"}
_COMPILING = {"way of compiling": "3"}
_CHECKS = "4"  # raised when the guard comes to check or record more
# Raised when more of what a metric reads comes to be seen, so that it runs once under the better watch.
_WATCH = {"way of watching your metrics": "2"}


class StoredTrial(Protocol):
    """What the store needs to know of a trial."""

    @property
    def settings(self) -> Settings: ...
    @property
    def paths(self) -> TrialPaths: ...
    @property
    def inputs(self) -> Inputs: ...


def fault_of_download(output_dir: Path, checksum: str) -> str | None:
    """A download needs no receipt, since its name is its hash. A deleted one is fetched only when it is needed."""
    path = output_dir / "downloads" / checksum
    return f"{path} was altered or damaged" if digests_in(output_dir).of_path(path) not in (None, checksum) else None


def hub_copy(output_dir: Path, folder_name: str) -> Product:
    """A model or tokenizer from the Hugging Face Hub."""
    return Product(output_dir, f"pretrained/{folder_name}", dict, lambda: [output_dir / "pretrained" / folder_name])


def fault_of_hub_copy(output_dir: Path, folder_name: str) -> str | None:
    """Only damage counts, since the Hub may by now have another revision."""
    product = hub_copy(output_dir, folder_name)
    fault = product.fault() if all(map(Path.exists, product.outputs())) else None
    return None if fault == NOT_MADE else fault


def shards(trial: StoredTrial) -> Product:
    """The converted data."""
    settings, folder, digests = trial.settings, trial.inputs.data.converted, trial.inputs.data.digests
    assert folder, "ready shards are not converted"

    def files_in(source: str) -> list[Path]:
        if has_images(settings):
            return [path for _, path in files_within(source) if path.suffix.lower() in IMAGE_ENDINGS]
        return files_of(source)

    def sources() -> Hashes:
        local = (source for source, _ in data_sources(settings).values() if not is_remote(source))
        found = {f"data in {source}": digests.of_files(files_in(source)) for source in local}
        if template := template_file(settings.data):
            found[f"chat template in {template}"] = digests.of_content(template)
        for source in pretrained_preprocessing(settings):
            found |= of_pretrained(source)
        return found | {"way of converting": _CONVERTING}

    outputs = [folder / name for name in (DESCRIPTION, *PARTS, TOKENIZER)]
    return Product(Path(settings.output_dir), f"convert/{folder.name}", sources, lambda: outputs)


def exported_model(trial: StoredTrial) -> Product:
    """The ONNX file of a PyTorch or Hugging Face model. The job adds the files that the factory read."""
    settings, model, teacher = trial.settings, trial.inputs.model, trial.inputs.teacher

    def sources() -> Hashes:
        models = of_module(trial) | _place_of_weights(pretrained_model(settings), model)
        models |= of_teacher(trial) | _as_teachers(_place_of_weights(pretrained_teacher(settings), teacher))
        return _EXPORTING | _of_training_data(trial.inputs) | models | of_loss(trial)

    outputs = [model, data_of(model), trial.inputs.blueprint, *[teacher.parent] * bool(settings.teacher)]
    return Product(Path(settings.output_dir), f"export/{model.parent.name}", sources, lambda: outputs)


def of_module(trial: StoredTrial) -> Hashes:
    """Hashes the file of a model's factory, or its Hugging Face files."""
    if factory := trial.settings.model.factory:
        return {f"source of {factory}": trial.inputs.data.digests.of_content(factory_file(factory))}
    return of_pretrained(pretrained_model(trial.settings))


def of_loss(trial: StoredTrial) -> Hashes:
    """Hashes the file of the user's loss, if there is one. The jobs that call it add what it read."""
    digests = trial.inputs.data.digests
    return {f"source of {trial.settings.loss}": digests.of_content(file) for file in loss_files(trial.settings)}


def of_teacher(trial: StoredTrial) -> Hashes:
    """Hashes the teacher's files, if there is one."""
    return _as_teachers(of_pretrained(pretrained_teacher(trial.settings)))


def _as_teachers(found: Hashes) -> Hashes:
    return {f"teacher's {what}": digest for what, digest in found.items()}


def _place_of_weights(source: Pretrained | None, export: Path) -> Hashes:
    if not source or source.kind != "model":
        return {}
    return {"place of the pretrained files": str(source.folder.is_dir() and source.seen_from(export.parent))}


def artifacts(trial: StoredTrial) -> Product:
    """The compiled model. The job adds the model's external data, and what the user's loss read."""
    inputs = trial.inputs

    def sources() -> Hashes:
        own = {"model": inputs.data.digests.of_content(inputs.model)} | _COMPILING | of_loss(trial)
        own |= {"use of the labels": _CONVENTIONS} if trial.settings.model.task == "causal_lm" else {}
        own |= of_module(trial) if trial.settings.model.huggingface else {}  # the export only refers to its weights
        if trial.settings.teacher:
            own |= of_teacher(trial) | {"teacher": _of_paths(output_dir, [inputs.teacher, data_of(inputs.teacher)])}
        return _of_training_data(inputs) | own | ({} if trial.settings.model_path else _of_data(inputs, inputs.model))

    def outputs() -> list[Path]:
        receipt = product.receipt()
        named = [output_dir / name for name in receipt.outputs] if receipt else []  # some may have been deleted
        return [*dict.fromkeys([*_compiled_files(inputs), *named])]

    output_dir = Path(trial.settings.output_dir)
    product = Product(output_dir, f"artifacts/{inputs.artifacts.name}", sources, outputs)
    return product


def verdict(trial: StoredTrial) -> Product:
    """The guard's record."""
    settings, inputs = trial.settings, trial.inputs

    def sources() -> Hashes:
        graphs = [inputs.data.digests.of_path(path) for path in _compiled_files(inputs)]
        return {
            "compiled model": digest_of(graphs),
            "device": settings.device,
            "guard's list of checks": _CHECKS,
            "setting `allow_mismatch`": str(settings.allow_mismatch),
        }

    return Product(Path(settings.output_dir), f"guard/{inputs.verdict.stem}", sources, lambda: [inputs.verdict])


def training(trial: StoredTrial, stop: float | None = None) -> Product:
    """The results of training to the end, or up to a stop of a search."""
    paths, inputs, output_dir = trial.paths, trial.inputs, Path(trial.settings.output_dir)
    if stop:
        key = f"trials/{paths.name}/train.{stop}"
        return Product(output_dir, key, lambda: hashes_at(trial, stop), lambda: _outputs_at(paths, stop), resumes=True)

    def sources() -> Hashes:
        return hashes.of_weights(inputs) | _of_description(inputs)

    outputs = [
        *final_results(paths),
        data_of(paths.weights),
        paths.folder / DESCRIPTION,
        paths.folder / TOKENIZER,
    ]
    return Product(output_dir, f"trials/{paths.name}/train", sources, lambda: outputs, resumes=True)


def hashes_at(trial: StoredTrial, stop: float | None) -> Hashes:
    """What the results of training up to `stop`, or to the end, must have been made from.

    At a stop that the trial has passed, only the score counts. Measuring other metrics there would train it again.
    """
    if not stop:
        return hashes.of_weights(trial.inputs)
    return hashes.of_stop(trial.inputs) | ({} if is_past(trial.paths, stop) else hashes.of_metrics(trial.inputs))


def merged_model(trial: StoredTrial) -> Product:
    """The `model.onnx` of a trial under LoRA, which is made on demand. The summary does not depend on it."""
    paths = trial.paths

    def sources() -> Hashes:
        return _of_weights_file(trial) | hashes.of_weights(trial.inputs)

    outputs = [paths.folder / records.MODEL, paths.folder / records.MODEL_DATA]
    return Product(Path(trial.settings.output_dir), f"merge/{paths.name}", sources, lambda: outputs)


def evaluation(trial: StoredTrial) -> Product:
    """A trial's final figures."""
    folder, data = trial.paths.folder, trial.inputs.data

    def sources() -> Hashes:
        outcome = {f"trial's {records.TRAINING}": data.digests.of_content(folder / records.TRAINING)}
        size = records.read_if_whole(trial.inputs.verdict).get("held_out_batch_size")
        outcome |= {"size of held-out batches": str(size)} if size else {}
        metrics = hashes.of_metrics(trial.inputs) | (_WATCH if trial.inputs.metrics else {})
        return _of_weights_file(trial) | outcome | hashes.of_held_out_data(data) | metrics

    key = f"trials/{trial.paths.name}/evaluate"
    return Product(Path(trial.settings.output_dir), key, sources, lambda: [folder / records.EVALUATION])


def pruning(trial: StoredTrial) -> Product:
    """The record of which of a trial's checkpoints went."""
    output_dir, folder = Path(trial.settings.output_dir), trial.paths.folder

    def sources() -> Hashes:
        policy = trial.settings.model_dump(include={"retention", "sweep", "checkpoints_dir"})
        scores = [folder / records.EVALUATION, *sorted(folder.glob("stops/*.json"))]
        return {"retention policy": digest_of(policy), "trial's score": _of_paths(output_dir, scores)}

    return Product(output_dir, f"trials/{trial.paths.name}/prune", sources, lambda: [folder / records.PRUNING])


def promotion(output_dir: Path, file: Path, stop_records: Collection[Path]) -> Product:
    """The decision at a stop of a search, from its rivals' records there."""

    def sources() -> Hashes:
        return {"score of a trial": _of_paths(output_dir, sorted(stop_records))}

    return Product(output_dir, f"promote/{file.parent.name}.{file.stem}", sources, lambda: [file])


def forecast(output_dir: Path, file: Path, artifacts: Collection[Path]) -> Product:
    """The choice of layouts, from the compiled models in these folders."""

    def sources() -> Hashes:
        return {"compiled model": _of_paths(output_dir, sorted(folder / PROGRAM for folder in artifacts))}

    return Product(output_dir, f"forecast/{file.stem}", sources, lambda: [file])


def of_sweep(rule: str, plan_file: Path, trial_names: Collection[str]) -> Product:
    """What the rule `summary`, `report` or `prune_sweep` makes from all of a plan's trials."""
    output_dir = plan_file.parents[1]

    def sources() -> Hashes:
        folders = (output_dir / RECEIPTS / "trials" / name for name in sorted(trial_names))
        of_trials = (path for folder in folders for path in sorted(folder.glob("[!.]*.json")))
        return {"sweep": plan_file.stem, "result of a trial": _of_paths(output_dir, of_trials)}

    def outputs() -> list[Path]:
        if rule != "summary":
            return [output_dir / {"report": "report.html", "prune_sweep": records.PRUNING}[rule]]
        # Every run that has a job to do writes the plan and the configs anew, so any job mends them.
        frozen = [plan_file, *(output_dir / "trials" / name / CONFIG for name in trial_names)]
        best = [output_dir / "best" / name for name in IN_BEST]
        return [output_dir / "summary.csv", *best, *frozen, plan_file.with_name("latest")]

    return Product(output_dir, rule, sources, outputs, digest_of_own)


def answers(winner: StoredTrial, folder: Path) -> Product:
    """The report's answers to held-out prompts, from the pretrained model and from the winner's `folder`."""
    output_dir, inputs = Path(winner.settings.output_dir), winner.inputs

    def sources() -> Hashes:
        models = {"pretrained model": digest_of([_of_paths(output_dir, [inputs.model]), of_module(winner)])}
        models["winner"] = digest_of([digest_of_own(inputs.data.digests, folder)])
        return models | hashes.of_held_out_data(inputs.data)

    return Product(output_dir, "answers", sources, lambda: [output_dir / records.ANSWERS])


def shared_by(trial: StoredTrial) -> list[Product]:
    """The products that a trial learns from, in the order in which they are made."""
    converted = [shards(trial)] if trial.inputs.data.converted else []
    return [*converted, *([] if trial.settings.model_path else [exported_model(trial)]), artifacts(trial)]


def needed_by(trial: StoredTrial, stop: float | None) -> list[Product]:
    """All that a trial's figures rest on, at a stop or at its end, in the order in which they are made."""
    return [*shared_by(trial), training(trial, stop), *[evaluation(trial)] * (not stop)]


def final_results(paths: TrialPaths) -> list[Path]:
    """The files that training to the end leaves, and of which the trial keeps a second copy."""
    names = (records.PERFORMANCE, records.TRAINING, records.PROVENANCE, *records.LOGS)
    return [paths.weights, *(paths.folder / name for name in names)]


def has_finished(paths: TrialPaths) -> bool:
    """Whether the trial has trained to its end. Its results may be outdated or damaged."""
    return (provenance := paths.folder / records.PROVENANCE).exists() or paths.kept(provenance).exists()


def stops_reached(paths: TrialPaths) -> list[float]:
    """The stops of which the trial has a record, in order. They too may be outdated or damaged."""
    found = (each for folder in ("", KEPT) for each in (paths.folder / folder).glob("stops/*.json"))
    return sorted({float(each.stem) for each in found if re.fullmatch(r"0\.\d+|[\d.]+e-\d+", each.stem)})


def is_past(paths: TrialPaths, stop: float) -> bool:
    """Whether the trial has reached a later stop, or its end."""
    return has_finished(paths) or any(each > stop for each in stops_reached(paths))


def _outputs_at(paths: TrialPaths, stop: float) -> list[Path]:
    """Training on lengthens the logs. It replaces the model at the next stop, and removes it at the end."""
    if is_past(paths, stop):
        return [paths.stop_record(stop)]
    metrics = paths.folder / records.METRICS
    size, size_at_stop = (x.stat().st_size if x.exists() else 0 for x in (metrics, paths.kept(metrics)))
    logs = [] if size > size_at_stop else records.LOGS
    model = paths.stopped_weights
    return [paths.stop_record(stop), model, data_of(model), *(paths.folder / name for name in logs)]


def _compiled_files(inputs: Inputs) -> list[Path]:
    others = (path for path in inputs.artifacts.glob("[!.]*") if path.name not in (PROGRAM, LAYOUT_CHECKED))
    return [inputs.artifacts / PROGRAM, *sorted(others)]


def _of_training_data(inputs: Inputs) -> Hashes:
    return hashes.of_training_data(inputs.data) | _of_description(inputs)


def _of_weights_file(trial: StoredTrial) -> Hashes:
    file = trial.paths.weights
    return {f"trial's {file.name}": trial.inputs.data.digests.of_content(file)} | _of_data(trial.inputs, file)


def _of_data(inputs: Inputs, model: Path) -> Hashes:
    digest = inputs.data.digests.of_path(data_of(model))
    return {"model's external data": digest} if digest else {}


def _of_description(inputs: Inputs) -> Hashes:
    if not (folder := inputs.data.converted):
        return {}
    found = [inputs.data.digests.of_path(folder / name) for name in (DESCRIPTION, TOKENIZER)]
    return {"description of the data": digest_of(found)}


def of_pretrained(source: Pretrained | None) -> Hashes:
    """Hashes the files of a Hugging Face model or tokenizer."""
    if not source or not source.folder.is_dir():  # a tokenizer from the Hub may be deleted once it has served
        return {}
    digests = digests_in(source.output_dir)
    if source.is_local and source.kind == "model":  # by their tensors, whose hashes the compiler needs anyway
        of_each = {
            str(x.relative_to(source.folder)): (
                digest_of_weights if x.suffix == ".safetensors" else digests.of_content
            )(x)
            for x in source.inputs()
        }
        return {
            f"folder {source.name}": hashlib.sha256(repr(of_each).encode()).hexdigest(),
            "use of the model": _CONVENTIONS,
        }
    return _of_pretrained_files(source)


def of_pretrained_as_released(source: Pretrained) -> Hashes:
    """Both releases hashed the bytes of a local model too, and knew no files of sentence-transformers."""
    return _of_pretrained_files(source, files_matching(source.folder, SENTENCE_FILES))


def _of_pretrained_files(source: Pretrained, left_out: Collection[Path] = ()) -> Hashes:
    files = source.inputs() if source.is_local else sorted(files_below(source.folder))
    found = digests_in(source.output_dir).of_files([x for x in files if x not in left_out], source.folder)
    return {f"{source.kind} {source.name}": found, f"use of the {source.kind}": _CONVENTIONS}


def _of_paths(output_dir: Path, paths: Iterable[Path]) -> str:
    return digest_of(list(map(digests_in(output_dir).of_path, paths)))
