"""Restoring the masked tokens of texts, as BERT was pretrained."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ortsweep.config.values import show
from ortsweep.data.convert import Conversion
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.loader.transform import Transform
from ortsweep.data.masking import FreshMasks, Masking, chosen_among
from ortsweep.data.model_config import setting_of
from ortsweep.data.readers.documents import Joints, joined_texts, rows_of_documents
from ortsweep.data.readers.padding import filled_out
from ortsweep.data.readers.source import Source
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS, windows_of
from ortsweep.data.readers.tokenized import padded_rows, require_room_for_text
from ortsweep.data.readers.unlabelled import NewData
from ortsweep.data.shards.pb import Batch
from ortsweep.data.tokenizer import end_token, own_start_tokens
from ortsweep.errors import UserError
from ortsweep.tasks.task import Columns, Description, Prediction, Predictions, TextTask

_BETWEEN_MASKS = " | "  # in a cell of `ortsweep predict`


class MaskedLanguageModelling(TextTask):
    """The shards hold one fixed draw of the masks, which evaluation uses. Training draws others."""

    auto_class, auto_mapping, peft_type = "AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING", None

    def read_with(self, tokenizer: Any, conversion: Conversion) -> Source:
        files, data, workers = conversion.files, conversion.data, conversion.workers
        for token in (each for each in ("mask_token", "pad_token") if getattr(tokenizer, each) is None):
            raise UserError(
                f"{conversion.tokenizer} has no `{token}`. Save it with one, or name another in `data.tokenizer`."
            )
        require_room_for_text(data, tokenizer)
        if data.pack is False:
            rows = padded_rows(rows_of_documents(files, data, workers), files, data, tokenizer)
            source = filled_out(rows, data, workers)  # the masks depend on the padding
        else:
            source = _windows(conversion, tokenizer)
        masking = Masking(tokenizer.mask_token_id, sorted(set(tokenizer.all_special_ids)), len(tokenizer))
        facts = {
            "masking": asdict(masking),
            "most_labels": int(chosen_among(source.facts.get("context", data.context))),
        }
        masked = source.mapped(lambda batch: masking.fixed({name: batch[name] for name in (INPUT_IDS, ATTENTION_MASK)}))
        return replace(masked, facts=source.facts | facts)

    def transform(self, description: Description, seed: int) -> Transform:
        return FreshMasks(Masking(**description["masking"]), seed)

    def configure(self, config: Any, description: Description) -> None:
        own = description.get("vocabulary_size", 0) - description.get("added_tokens", 0)
        if own > (known := config.get_text_config().vocab_size):
            raise UserError(
                f"Masks swap in any of the tokenizer's {own} tokens, but the model knows only {known}. "
                "Use its own tokenizer."
            )
        if setting_of(config, "is_decoder"):
            raise UserError("The model cannot see the text after a mask. Set `model.args.is_decoder: false`.")

    def predict(self, prediction: Prediction) -> Predictions:
        prediction.refuse_generating()
        description = {"columns": ["text"], **prediction.description}  # text files have named none
        new = NewData(prediction.folder, description, LABELS, None)
        for samples in new.read(prediction.source, prediction.sheet):
            yield samples, _filled(samples.batch, new.tokenizer, prediction) if samples.batch else {}, new.identifiers


def _windows(conversion: Conversion, tokenizer: Any) -> Source:
    """Documents are joined by the end token. Each window is framed as a text is, such as by [CLS] and [SEP]."""
    data, start, end = conversion.data, own_start_tokens(tokenizer), end_token(tokenizer)
    texts, facts = joined_texts(conversion.files, data, conversion.workers, tokenizer, Joints([], [], [end]))
    context = facts.get("context", data.context)

    def framed(windows: Batch) -> Batch:
        # A text's last token has no label. It is the end token, or else the first of the part that is held out.
        lengths = len(start) + (windows[LABELS] != IGNORED_LABEL).sum(1, keepdims=True)
        tokens, places = np.pad(windows[INPUT_IDS], [(0, 0), (len(start), 1)]), np.arange(context)
        tokens[:, : len(start)] = start
        tokens = np.select([places < lengths, places == lengths], [tokens, end], tokenizer.pad_token_id)
        return {INPUT_IDS: tokens, ATTENTION_MASK: (places <= lengths).astype(np.int64)}

    if len(texts["train"]) <= context:
        raise UserError(
            f"{show('data.context', context)} is too long for a training text of {len(texts['train'])} tokens. "
            "Lower it, or give more text."
        )
    inner = data.model_copy(update={"context": max(context - len(start) - 1, 1)})
    return Source(windows_of(texts, inner, "tokens", finish=framed), facts, is_split=True)


def _filled(batch: Batch, tokenizer: Any, prediction: Prediction) -> Columns:
    """The likeliest token for each mask, and the texts with those in place."""
    columns: dict[str, list[str]] = {"token": [], "probability_token": [], "filled": []}
    for row, tokens in enumerate(batch[INPUT_IDS].copy()):
        if not len(masks := np.flatnonzero(tokens == tokenizer.mask_token_id)):
            start = tokenizer.decode(tokens, skip_special_tokens=True)[:60]
            raise UserError(
                f"{prediction.source}: the text {start!r} has no {tokenizer.mask_token} within `data.context` tokens. "
                "Write that in place of each word to predict."
            )
        tokens[masks], probabilities = prediction.likeliest({name: x[row] for name, x in batch.items()}, masks)
        columns["token"].append(_BETWEEN_MASKS.join(tokenizer.decode([each]).strip() for each in tokens[masks]))
        columns["probability_token"].append(_BETWEEN_MASKS.join(f"{each:.8g}" for each in probabilities))
        columns["filled"].append(tokenizer.decode(tokens, skip_special_tokens=True))
    return dict(columns)


TASK = MaskedLanguageModelling()
