"""Fills in the keys of the section `data` that follow from the files and from the model's task."""

import math

from ortsweep.config.data import MOST_SAMPLE_BYTES, OF_TEXT, TABLES, Data, format_for, held_share
from ortsweep.config.losses import LossRules
from ortsweep.config.tasks import TaskRules
from ortsweep.config.values import show
from ortsweep.errors import UserError


def resolve_data(data: Data, huggingface: str | None, task: TaskRules | None, loss: LossRules) -> Data:
    """Returns the section with its format, tokenizer and other defaults filled in from the files and the model."""
    data_format = format_for(data)
    if task and data_format == "text":
        data_format = task.text_files_are
    if data_format == "conll" and not task:
        raise UserError(f"{show('data.train', data.train)} is a CoNLL file. Set `model.task: token_classification`.")
    if held_share(data, "test") + held_share(data, "validation") >= 1:
        raise UserError(
            f"{show('data.validation_fraction', data.validation_fraction)} and "
            f"{show('data.test_fraction', data.test_fraction)} leave nothing to train on. Lower one."
        )
    if data_format == "npz" and len(data.label) > 1:
        raise UserError(f"{show('data.label', data.label)} names several arrays. Save the targets as one.")
    if data.has_automatic_context and not huggingface:
        raise UserError("`data.context: auto` needs `model.huggingface`, whose limit it keeps to. Give a number.")
    own_tokenizer = huggingface if task and task.reads_text else None
    tokenizer = (data.tokenizer or own_tokenizer) if data_format in OF_TEXT else None
    is_text_table = bool(tokenizer) and data_format in TABLES
    if has_usual_reader := is_text_table and not loss.reads_data:
        data = _with_columns_of_conversations(data, task)
    pack = _packing(data, task, data_format) if has_usual_reader else None
    is_for_language_model = pack is not None

    if task and data_format not in task.formats:
        raise UserError(
            f"{show('model.task', task.name)} cannot learn from {show('data.train', data.train)}. "
            f"Give {task.wanted_data}."
        )
    if task and is_for_language_model and not task.reads_documents:
        raise UserError(f"{show('data.pack', data.pack)} does not go with {show('model.task', task.name)}. Remove it.")
    most_texts = task.most_texts if task else 1 if is_for_language_model else 2
    if is_text_table and len(data.text) > most_texts:
        most = "one column, or a pair" if most_texts > 1 else "one column" + " of documents" * is_for_language_model
        raise UserError(f"{show('data.text', data.text)} names too many columns. Name {most}.")
    if is_text_table and data.missing in ("mean", "zero"):
        raise UserError(f"{show('data.missing', data.missing)} cannot fill in a text. Use `data.missing: drop`.")
    if data.image_size and 4 * (data.image_channels or 1) * math.prod(data.image_size) >= MOST_SAMPLE_BYTES:
        raise UserError(
            f"{show('data.image_size', data.image_size)} makes each image larger than 2 GB, which is the limit for a "
            "sample. Lower it."
        )
    stride = None if data.stride == data.context and not (task and task.has_windows) else data.stride
    return data.model_copy(update={"format": data_format, "tokenizer": tokenizer, "stride": stride, "pack": pack})


def _with_columns_of_conversations(data: Data, task: TaskRules | None) -> Data:
    """Refuses columns that exclude each other. If only one of `prompt` and `completion` is named, names the other."""
    of_pairs = "prompt" if data.prompt else "completion"
    given = [show(f"data.{key}", value) for key in ("messages", of_pairs, "text") if (value := getattr(data, key))]
    if len(given) > 1:
        raise UserError(f"{given[0]} and {given[1]} exclude each other. Keep one.")
    if given and not data.text and task and not task.reads_conversations:
        raise UserError(f"{given[0]} does not go with {show('model.task', task.name)}. Set `model.task: causal_lm`.")
    if not getattr(data, of_pairs):
        return data
    return data.model_copy(update={"prompt": data.prompt or "prompt", "completion": data.completion or "completion"})


def _packing(data: Data, task: TaskRules | None, data_format: str) -> bool | str | None:
    """Resolves `pack` for a table of text. It is None unless a language model is meant.

    Only the conversion sees whether a table holds conversations, unless their columns are named.
    """
    if (data.messages or data.prompt) and (not task or task.predicts_next_token):
        return data.pack is True
    if not data.pack and not (task and task.reads_documents):
        return None
    if data.pack is False:
        return False
    # A factory's packed CSV file has always shared its folder of shards with those that `causal_lm` packs unasked.
    may_hold_conversations = not data.text and (task.predicts_next_token if task else data_format != "csv")
    return (data.pack is True and may_hold_conversations) or "texts"
