"""`ortsweep predict`: a trained model applied to new data, from nothing but the model's folder."""

import math
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from ortsweep.compiler.length_limit import limit_in
from ortsweep.config.data import encoding_named
from ortsweep.config.losses import USUAL_LOSS, is_function, losses
from ortsweep.config.parse import read_yaml
from ortsweep.data.context import limit_key
from ortsweep.data.loader.feed import LABELS, fitted_shape, pair_names
from ortsweep.data.readers.opening import reading_as
from ortsweep.data.readers.source import length_of
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS
from ortsweep.data.readers.unlabelled import NewData, NewSamples
from ortsweep.data.scaling import Scaling
from ortsweep.data.shards.pb import Batch, Feature
from ortsweep.errors import UserError
from ortsweep.evaluation.answering import USUAL_NEW_TOKENS, Answering
from ortsweep.evaluation.output import RowWriter, check_output, open_output
from ortsweep.ir.activation import ends_in_probabilities
from ortsweep.ir.exported import CLASS_AXIS_KEY, LABELS_KEY, read_metadata
from ortsweep.ir.inputs import Input
from ortsweep.ir.reading import read_model
from ortsweep.objectives import objective_named
from ortsweep.objectives.objective import Predicted
from ortsweep.runtime.onnxruntime import sessions
from ortsweep.runtime.onnxruntime.sessions import failing_as
from ortsweep.store import records
from ortsweep.store.description import read_description
from ortsweep.store.paths import DESCRIPTION
from ortsweep.tasks import task_named
from ortsweep.tasks.task import Columns, Prediction, Predictions

_BATCH_SIZE = 32


def predict(
    folder: Path,
    source: Path,
    output: Path | None,
    sheet: str | None = None,
    max_new_tokens: int | None = None,
    encoding: str | None = None,
) -> None:
    """Writes a CSV row for each sample of `source`, in its order. Without `output`, to the standard output.

    A model that learnt from conversations generates answers. Another language model does so if given `max_new_tokens`.
    """
    is_large = (folder / records.HUGGINGFACE).is_dir() and not (folder / records.MODEL).is_file()
    if (folder / records.ADAPTERS).is_file() and not (is_large or (folder / records.MODEL).is_file()):
        raise UserError(f"{folder} holds only adapters. Make its model with `ortsweep export {folder}`.")
    for name in (f"{records.HUGGINGFACE}/config.json" if is_large else "model.onnx", "config.yaml"):
        if not (folder / name).is_file():
            raise UserError(f"{folder} has no {name}. Name results/best, or a finished trial's folder.")
    config = read_yaml(folder / "config.yaml")
    if config.get("data") and not (folder / DESCRIPTION).is_file():
        raise UserError(f"{folder} has no {DESCRIPTION}, which says how to read the data. Copy the whole folder.")
    if output:
        check_output(output, folder, source)
    description = read_description(folder) if config.get("data") else {}
    model, task = _Model(folder / "model.onnx", config), (config.get("model") or {}).get("task")
    # New texts may be longer than any that trained.
    if (limit := description.get(limit_key())) and model.has_free_length:
        description |= {"context": min(limit, model.most_tokens or limit)}
    scores = partial(model.run, positions=None, source=source)
    asked = Prediction(folder, description, source, sheet, max_new_tokens, scores, model.has_free_length)
    try:
        encoding = encoding_named(encoding) if encoding else description.get("encoding")
    except ValueError as error:
        raise UserError(f"--encoding {encoding} is wrong: {error}.") from None
    with reading_as(encoding):
        predictions = description and (model.objective.predict(asked) or (task and task_named(task).predict(asked)))
        predictions = predictions or _usual_predictions(asked, model)
        _write(predictions, source, output)


def _write(predictions: Predictions, source: Path, output: Path | None) -> None:
    with open_output(output) as stream:
        writer = RowWriter(stream)
        for samples, columns, identifiers in predictions:
            writer.write(samples, columns, identifiers)
        if not writer.header:
            raise UserError(f"{source} has no rows, or none that is complete. Add the samples.")


def _usual_predictions(asked: Prediction, model: "_Model") -> Predictions:
    """Those of any model whose task has none of its own."""
    folder, description, source = asked.folder, asked.description, asked.source
    new, scaling = NewData(folder, description, model.labels, model.width), Scaling(description)
    answering = None
    if not new.continues_text:
        asked.refuse_generating()
    elif asked.max_new_tokens is not None or "conversations" in description:
        most = asked.most_new_tokens(USUAL_NEW_TOKENS)
        answering = Answering(folder, description, new, partial(model.next_scores, new, source), most)

    def columns_for(samples: NewSamples) -> Columns:
        if answering:
            return {"answer": answering.answers(samples, source)}
        if limit_key() in description and (samples.prompts or ATTENTION_MASK in samples.batch):
            outputs = _run_by_length(model, samples, description["shapes"][INPUT_IDS][0], source)
        else:
            outputs = model.run(scaling.apply(samples.batch), samples.positions, source)
        in_units = partial(scaling.undo, model.labels)
        return model.objective.columns(
            Predicted(outputs, model.has_activation, description, in_units, new.class_name, new.continues_text)
        )

    for samples in new.read(source, asked.sheet):
        yield samples, columns_for(samples) if samples.batch else {}, new.identifiers
    if answering:
        answering.warn_of_cuts()


def _run_by_length(model: "_Model", samples: NewSamples, trained: int, source: Path) -> np.ndarray:
    """A text that is longer than those of training must not make all the others as long."""
    batch, positions = samples.batch, samples.positions
    if batch[INPUT_IDS].shape[1] <= trained:
        return model.run(batch, positions, source)
    widths = np.maximum(batch[ATTENTION_MASK].sum(1) if positions is None else positions + 1, trained)
    outputs = []
    for width in np.unique(widths):
        rows = widths == width
        texts = {name: x[rows, :width] for name, x in batch.items() if name != model.labels}
        outputs.append(model.run(texts, None if positions is None else positions[rows], source))
    return np.concatenate(outputs)[widths.argsort(kind="stable").argsort()]


class _Model:
    def __init__(self, path: Path, config: Mapping[str, Any]) -> None:
        model = read_model(path) if path.is_file() else ModelProto()  # transformers generates without it
        if is_function(loss := config.get("loss", USUAL_LOSS)):
            loss = read_metadata(model, LABELS_KEY, USUAL_LOSS)
        if loss not in list(losses()):
            raise UserError(f"{path} has the unknown `loss: {loss}`. Use the version of ortsweep that trained it.")
        self.objective = objective_named(loss)
        if self.objective.output_is_loss:
            raise UserError(f"With `loss: {loss}`, {path} returns its loss and no prediction. Run it with onnxruntime.")
        self._inputs = {each.name: each.type.tensor_type for each in model.graph.input}
        self._name_map = dict(config.get("input_name_map") or {})
        self.labels = next((key for key, name in self._name_map.items() if name == LABELS), LABELS)  # their tensor
        self._fixed_size = max(
            (size.dim_value for each in self._inputs.values() for size in each.shape.dim[:1]), default=0
        )
        sizes = [math.prod(size.dim_value for size in each.shape.dim[1:]) for each in self._inputs.values()]
        self.width = (
            sum(sizes) if sizes and all(sizes) else None
        )  # how many values a sample has, unless any number will do
        self.has_free_length = self.width is None
        self.has_activation = bool(sizes) and ends_in_probabilities(model, self.objective.activation)
        self._class_axis = read_metadata(model, CLASS_AXIS_KEY, -1)
        self.most_tokens = limit_in(model)
        self._path = path

    @cached_property
    def _session(self) -> Any:
        with failing_as(f"{self._path} does not load", "Copy it again"):
            return sessions.open_session(self._path, threads=0)

    def _feeds(self, batch: Batch, source: Path) -> Batch:
        features = {name: Feature(values.dtype, values.shape[1:]) for name, values in batch.items()}
        name_map = {key: name for key, name in self._name_map.items() if key in features and name != LABELS}
        feeds = {}
        for name, feature in pair_names(list(self._inputs), features, name_map).items():
            tensor, values = self._inputs[name], batch[feature]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            wanted = Input(name, feature, dtype.name, [size.dim_value or None for size in tensor.shape.dim[1:]])
            shape = fitted_shape(wanted, features[feature])
            if shape is None or (dtype.kind != "f" and (values.astype(dtype) != values).any()):
                raise UserError(
                    f"{source} gives {features[feature]} for each sample, but the model needs {dtype} "
                    f"{wanted.shape} as '{name}'. Give data like that which it was trained on."
                )
            feeds[name] = values.astype(dtype, copy=False).reshape(len(values), *shape)
        return feeds

    def run(self, batch: Batch, positions: np.ndarray | None, source: Path) -> np.ndarray:
        """The first output, as [samples, places, values]. Of a language model, only each sample's one position."""
        if not self._path.is_file():
            raise UserError(
                f"{self._path.parent} has no model.onnx, without which a model can only generate. "
                "Make one with `ortsweep export --onnx` and the trial's folder."
            )
        feeds, count, size = self._feeds(batch, source), length_of(batch), self._fixed_size or _BATCH_SIZE
        if positions is not None and not self._fixed_size:
            size = 1  # a vocabulary's scores at every position are large
        results, session = [], self._session
        for first in range(0, count, size):
            # A model with a fixed batch size gets the last sample several times.
            rows = np.arange(first, first + size).clip(max=count - 1)[: self._fixed_size or count - first]
            with failing_as(f"The model does not run on {source}", "Give data like that which it was trained on"):
                scores = next(iter(sessions.run(session, {name: each[rows] for name, each in feeds.items()}).values()))
            scores = np.moveaxis(scores, self._class_axis, -1)
            scores = scores.reshape(len(rows), -1, scores.shape[-1] if scores.ndim > 1 else 1)
            if positions is not None:
                scores = scores[np.arange(len(rows)), positions[rows], np.newaxis]
            results.append(scores[: count - first])
        return np.concatenate(results).astype(np.float64)

    def next_scores(self, new: NewData, source: Path, tokens: list[int]) -> np.ndarray:
        """A language model's scores for the token after these. They are padded only if it takes no other length."""
        samples = new.as_inputs([tokens], is_padded=not self.has_free_length)
        return np.asarray(self.run(samples.batch, samples.positions, source)[0, 0])
