"""Takes from a model that fits the data what its program is compiled from, which is the same for any other data."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np
from onnx import ModelProto

from ortsweep.compiler.compilation import Compilation, Fitting
from ortsweep.compiler.infer import infer_facts
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS, Feed, cut_micro_batches
from ortsweep.data.readers.text import ATTENTION_MASK
from ortsweep.errors import first_line
from ortsweep.ir.dims import LENGTH, RANK, Shape, Sizes, bound, is_regular
from ortsweep.ir.edit import blank, copy_of
from ortsweep.ir.exported import LENGTH_KEY, OWN_LOSS_KEY, SEQUENCE, read_metadata, write_metadata
from ortsweep.ir.facts import Fact
from ortsweep.ir.lengths import Lengths

logger = logging.getLogger(__name__)

_SAMPLES_MEASURED = 4096
_LEAST_PADDING = 0.04  # as a share of all positions. Below that, one fixed shape is faster
_NOT_IN_THE_KEY = ("memo", "weights", "sample_batches", "model_facts")


def lengths_of(c: Fitting) -> Lengths | None:
    """Returns None unless the model takes texts of any length.

    Our export has proved that, and a user's file declares it.
    """
    has_labels, batch = c.objective.rules.has_labels, c.sample_batches[0]
    own = [each for each in c.inputs if each.name != LABELS or not has_labels]
    if c.fixed_batch_size:
        return None
    if full := read_metadata(c.forward, LENGTH_KEY):
        axes = {name: value.type.tensor_type.shape.dim[1:2] for name, value in c.of_any_length.items()}
        along = [each.name for each in own if any(axis.dim_param == SEQUENCE for axis in axes.get(each.name, ()))]
    elif free := [each.name for each in own if list(each.shape[:1]) == [None]]:
        full = batch[free[0]].shape[1]
        along = [name for name in free if batch[name].shape[1] == full]
    else:
        return None
    if has_labels and batch[LABELS].shape[1:2] == (full,):
        along.append(LABELS)
    return Lengths(full, along, _signs_of_padding(c, along))


def _signs_of_padding(c: Fitting, along: list[str]) -> dict[str, int]:
    """There are none where another grouping of the samples, or a cut of their labels, would change the result."""
    objective, batch = c.objective, c.sample_batches[0]
    if not c.options.skip_padding or c.statistics or objective.output_is_loss or read_metadata(c.forward, OWN_LOSS_KEY):
        return {}
    signs = {each.name: 0 for each in c.inputs if ATTENTION_MASK in (each.name, each.feature)}
    if LABELS in along:
        if not (objective.has_classes or objective.skips_padding):
            return {}
        signs[LABELS] = IGNORED_LABEL
    return signs if all(name in along and batch[name].ndim == 2 for name in signs) else {}


def has_padding(c: Fitting, lengths: Lengths) -> bool:
    """Whether the training texts have enough of it to be worth skipping."""
    feed = Feed(c.shards, [each for each in c.inputs if each.name in lengths.padding])
    samples = np.unique(np.linspace(0, len(feed) - 1, _SAMPLES_MEASURED).astype(int))
    parts = cut_micro_batches(len(samples), 256, None)
    tokens = sum(lengths.of_texts(feed.batch(samples[places])).sum() for places, _ in parts)
    return bool(tokens < (1 - _LEAST_PADDING) * len(samples) * lengths.full)


def has_gaps(c: Fitting, lengths: Lengths) -> bool:
    """Whether any training text's mask has other values than 1 before its padding, as it has under left padding."""
    feed = Feed(c.shards, [each for each in c.inputs if each.name in lengths.padding])
    for samples, _ in cut_micro_batches(len(feed), 1024, None) if ATTENTION_MASK in lengths.padding else ():
        batch = feed.batch(samples)
        if (np.count_nonzero(batch[ATTENTION_MASK] == 1, axis=1) != lengths.of_texts(batch)).any():
            return True
    return False


def signature_of(c: Fitting, lengths: Lengths | None) -> Compilation:
    """Returns all that the compiler may know. With `lengths`, the length of the texts is a symbol."""
    along, ranked = lengths.inputs if lengths else (), set(c.adapters.matrices)
    known = {each.name: getattr(c, each.name) for each in fields(Compilation)}
    bare = replace(
        Compilation(**known),
        options=c.options.without_the_trial(),
        forward=_for_any_length(c.forward, along),
        inference=_for_any_length(c.inference, along),
        adapters=replace(c.adapters, scale=1.0),
        inputs=[replace(each, shape=[None, *each.shape[1:]]) if each.name in along else each for each in c.inputs],
        sample_batches=[{name: blank(x.shape, x.dtype) for name, x in batch.items()} for batch in c.sample_batches],
        symbols=[LENGTH] * bool(lengths) + [RANK] * bool(ranked),
        texts=list(along),
    )
    if bare.symbols:
        bare.model_facts = infer_facts(bare.forward, [x | c.weights for x in bare.sample_batches], c.memo, bare.symbols)
    return bare


def _for_any_length(model: ModelProto, texts: Sequence[str]) -> ModelProto:
    model = copy_of(model)
    write_metadata(model, LENGTH_KEY, None)
    name_the_length(model, texts)
    for each in model.graph.output if texts else ():
        each.type.tensor_type.ClearField("shape")
    return model


def name_the_length(model: ModelProto, texts: Sequence[str]) -> None:
    """Declares that the second axis of these inputs has any length."""
    for each in (each for each in model.graph.input if each.name in texts):
        each.type.tensor_type.shape.dim[1].dim_param = LENGTH


def for_any_length(c: Fitting, lengths: Lengths) -> Compilation | None:
    """Returns None unless what the compiler learns from short texts is true of the data's long ones too."""
    try:
        bare = signature_of(c, lengths)
        values = {LENGTH: lengths.full, RANK: c.options.lora.rank if c.options.lora else 0}
        for name, fact in bare.model_facts.items():
            if not _holds(fact, c.model_facts[name], values):
                raise ValueError(f"'{name}' does not follow the length as a product does")
    except Exception as error:  # the graph may fail in any way at another length
        logger.info("The model is compiled for texts of %d tokens alone: %s", lengths.full, first_line(error))
        return None
    return bare


def _holds(general: Fact, found: Fact, values: Sizes) -> bool:
    def agree(sizes: Shape, others: Shape) -> bool:
        pairs = zip(sizes, others, strict=True)
        return all(bound(size, values) == other for size, other in pairs if is_regular([size]))

    if not agree(general.shape, found.shape):
        return False
    if general.sizes:
        return agree(general.sizes, found.sizes or (() if found.value is None else tuple(found.value.ravel().tolist())))
    if not general.is_constant or (general.dtype.kind == "f" and len(general.shape) > 1):
        return found.is_constant or not general.is_constant
    return found.value is not None and general.value is not None and general.value.tobytes() == found.value.tobytes()


def key_of(c: Compilation) -> str:
    """Hashes a signature."""
    digest = hashlib.sha256()
    for name, value in vars(c).items():
        if isinstance(value, ModelProto):
            digest.update(value.SerializeToString(deterministic=True))
        elif name not in _NOT_IN_THE_KEY:
            digest.update(repr(sorted(value) if isinstance(value, set) else value).encode())
    for name, x in c.sample_batches[0].items():
        digest.update(repr((name, x.dtype, x.shape[2:] if name in c.texts else x.shape)).encode())
    return digest.hexdigest()
