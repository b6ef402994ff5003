"""Writing a target text for a source text with an encoder and a decoder, as in translation and summaries."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ortsweep.config.values import show
from ortsweep.data.context import limit_key
from ortsweep.data.convert import Conversion
from ortsweep.data.hub import load_for_generating
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.model_config import most_tokens
from ortsweep.data.readers.names import key_of, select
from ortsweep.data.readers.source import Source, length_of
from ortsweep.data.readers.tables.formats import open_table
from ortsweep.data.readers.tables.schema import text_key
from ortsweep.data.readers.tables.survey import read_tables
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS
from ortsweep.data.readers.tokenized import encoded_rows, filled, fillers_of, padded, require_room_for_text
from ortsweep.data.readers.unlabelled import NewData
from ortsweep.data.shards.pb import Batch
from ortsweep.data.tokenizer import TOKENIZING, end_token
from ortsweep.errors import UserError, list_some
from ortsweep.store import records
from ortsweep.store.pretrained import Pretrained
from ortsweep.tasks.task import Description, Prediction, Predictions, Score, TextTask

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

DECODER_INPUT_IDS = "decoder_input_ids"
_USUAL_COLUMNS = {
    "text": ("source", "text", "input", "prompt", "document", "article"),
    "label": ("target", "label", "output", "completion", "summary"),
}
_TEXTS_AT_ONCE = 8


class SequenceToSequence(TextTask):
    """The decoder reads the target one place late. Only the graph knows the start token that comes before it."""

    auto_class, auto_mapping = "AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"
    peft_type = "SEQ_2_SEQ_LM"
    inputs = (INPUT_IDS, DECODER_INPUT_IDS)
    writes_targets = True

    def read_with(self, tokenizer: Any, conversion: Conversion) -> Source:
        files, data, columns = conversion.files, conversion.data, _columns(conversion)
        require_room_for_text(data, tokenizer)
        length, end = data.target_context or data.context, end_token(tokenizer)
        padding = tokenizer.pad_token_id or 0

        def encode(chunk: Batch) -> tuple[Batch, dict[str, np.ndarray]]:
            batch, lengths = padded({text_key(0): chunk[text_key(0)]}, data.context, tokenizer)
            with TOKENIZING:
                whole = tokenizer(text_target=chunk[text_key(1)].tolist())[INPUT_IDS]
            # Each target ends with the end token, even if the tokenizer adds none or the target is cut.
            whole = [each if each[-1:] == [end] else [*each, end] for each in whole]
            targets = [[*each[:-1][: length - 1], end] for each in whole]
            samples = {name: batch[name] for name in (INPUT_IDS, ATTENTION_MASK)}
            samples[DECODER_INPUT_IDS] = filled([[padding, *each[:-1]] for each in targets], 0, padding)
            samples[LABELS] = filled(targets, 0, IGNORED_LABEL)
            return samples, {"context": lengths, "target_context": np.array([len(each) for each in whole])}

        # With `pack`, the reader looks for no labels, and takes both columns as texts.
        rows = read_tables(files, data.model_copy(update={"text": columns, "pack": True}), conversion.workers)
        facts = {"columns": columns[:1], "label": columns[1:], "target_context": length, "end_token_ids": [end]}
        source = encoded_rows(rows, files, data, encode)
        of_targets = {DECODER_INPUT_IDS: padding, LABELS: IGNORED_LABEL}
        fillers = fillers_of(tokenizer) | of_targets
        return replace(source, facts=source.facts | facts, fillers=fillers, targets=tuple(of_targets))

    def configure(self, config: Any, description: Description) -> None:
        if getattr(config, "decoder_start_token_id", None) is None:
            raise UserError(
                "The model names no token for its decoder to start from. Set `decoder_start_token_id` in its "
                "config.json, for a T5 to its padding token."
            )
        if 0 < (positions := most_tokens(config, "decoder")) < description.get("target_context", 0):
            raise UserError(f"The decoder takes only {positions} tokens. Lower `data.target_context`.")

    def arguments(self, config: Any, inputs: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
        import torch

        given = inputs[DECODER_INPUT_IDS]
        start = torch.full_like(given[:, :1], config.decoder_start_token_id)
        return inputs | {DECODER_INPUT_IDS: torch.cat([start, given[:, 1:]], 1)}

    def check(self, source: Pretrained, module: Any, inputs: Mapping[str, "Tensor"]) -> None:
        model, target = module.pretrained, inputs[DECODER_INPUT_IDS][:1].new_tensor([[4, 5, 6]])
        if (shift := getattr(model, "prepare_decoder_input_ids_from_labels", None)) is None:
            return
        if shift(labels=target).tolist() != [[model.config.decoder_start_token_id, 4, 5]]:
            raise UserError(
                f"{source} starts each target with a token of that target, as mBART does with its language. "
                "That is not supported. Choose a model such as T5 or BART."
            )

    def score(self, description: Description) -> Score:
        return ExactMatch()

    def generate(self, batch: Batch, likeliest: Callable[[Batch], np.ndarray], description: Description) -> np.ndarray:
        """Feeds the decoder its own choices until they stay the same, which only the greedy text does.

        Each run settles at least one more token. Starting from the true target changes only how many runs it takes.
        """
        given = batch[DECODER_INPUT_IDS]
        for _ in range(given.shape[1]):
            chosen = likeliest(batch | {DECODER_INPUT_IDS: given}).reshape(given.shape)
            is_end = np.isin(chosen, description["end_token_ids"])
            is_written = is_end.cumsum(1) - is_end == 0
            given, before = np.hstack([given[:, :1], chosen[:, :-1]]), given
            if (given == before)[is_written].all():
                break
        return np.where(is_written, chosen, IGNORED_LABEL)

    def predict(self, prediction: Prediction) -> Predictions:
        """Generates as transformers does with the model's own settings, but never samples."""
        folder, description = prediction.folder, prediction.description
        if not (folder / records.HUGGINGFACE).is_dir():
            raise UserError(f"{folder} has no model to generate with. Make it with `ortsweep export {folder}`.")
        room = 2 if limit_key("target_context") in description else 1  # the longest target so far is no limit
        most = prediction.most_new_tokens(usual=room * description["target_context"])
        model, cut = load_for_generating(folder / records.HUGGINGFACE, self.auto_class), 0
        most = min(most, most_tokens(model.config, "decoder") or most)
        new = NewData(folder, description, LABELS, None)
        for samples in new.read(prediction.source, prediction.sheet):
            written = list(_written_by(model, samples.batch, most)) if samples.batch else []
            cut += sum(set(tokens[1:]).isdisjoint(description["end_token_ids"]) for tokens in written)
            texts = [new.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in written]
            yield samples, {description["label"][0]: texts} if texts else {}, new.identifiers
        if cut:
            logger.warning("%d of the texts had not ended within --max-new-tokens %d, and are cut off.", cut, most)


class ExactMatch:
    """The `Score` `exact_match`: the share of targets that greedy generation writes token for token.

    It does so exactly if each token is the likeliest after the true ones before it, so nothing need be generated.
    """

    size = 2

    def add(self, sums: np.ndarray, predicted: np.ndarray, labels: np.ndarray, share: float) -> None:
        is_right = (predicted.reshape(labels.shape) == labels) | (labels == IGNORED_LABEL)
        sums += share * np.array([is_right.all(1).sum(), len(labels)])

    def figures(self, sums: np.ndarray) -> dict[str, float]:
        return {"exact_match": float(sums[0] / sums[1])}


def _written_by(model: Any, sources: Batch, most: int) -> Iterator[list[int]]:
    """Yields the tokens for each source, from the decoder's start token on."""
    import torch

    for first in range(0, length_of(sources), _TEXTS_AT_ONCE):
        rows = slice(first, first + _TEXTS_AT_ONCE)
        longest = sources[ATTENTION_MASK][rows].sum(1).max()
        inputs = {name: torch.tensor(sources[name][rows, :longest]) for name in (INPUT_IDS, ATTENTION_MASK)}
        yield from model.generate(**inputs, do_sample=False, max_new_tokens=most).tolist()


def _columns(conversion: Conversion) -> list[str]:
    """Those of the sources and of the targets."""
    data, path, chosen = conversion.data, conversion.files["train"][0], []
    expected = [name for key, usual in _USUAL_COLUMNS.items() for name in getattr(data, key) or usual]
    names = open_table(path, data.format, expected, data.sheet).names
    for key, usual in _USUAL_COLUMNS.items():
        found = select(names, given := getattr(data, key), f"data.{key}", path)
        found = found or [name for each in usual for name in names if key_of(name) == each][:1]
        if len(found) != 1 or found[0] in chosen:
            problem = f"{show(f'data.{key}', given)} must name" if given else f"Set `data.{key}` to"
            raise UserError(f"{path}: {problem} the one column that holds the {usual[0]}. It has {list_some(names)}.")
        chosen += found
    return chosen


TASK = SequenceToSequence()
