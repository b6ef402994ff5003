"""Fits a pretrained model to its data: to added tokens, the end of an answer, and the order of the classes."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from ortsweep.capture.lazy_weights import make_real
from ortsweep.data.model_config import set_setting, setting_of
from ortsweep.data.pretrained_classes import named_classes, pretrained_numbers
from ortsweep.data.readers.names import key_of
from ortsweep.data.tokenizer import load_tokenizer, sizes_of
from ortsweep.errors import UserError, list_some
from ortsweep.store.pretrained import Pretrained

logger = logging.getLogger(__name__)


def tokens_needed(source: Pretrained, config: Any, description: Mapping[str, Any]) -> int:
    """Returns how many rows the embedding must have. It grows for added tokens, but not for another vocabulary."""
    sizes, rows = description, int(config.get_text_config().vocab_size)
    if "tokenizer" not in description:  # the data came tokenized
        try:
            sizes = sizes_of(load_tokenizer(source))
        except UserError:  # and the model need have no tokenizer then
            return rows
    size = int(sizes["vocabulary_size"])
    return max(rows, size) if size - sizes.get("added_tokens", 0) <= rows else rows


def take_added_padding(config: Any, rows: int) -> int | None:
    """Removes and returns a padding token that the embedding has only once it has grown to `rows`."""
    padding = setting_of(config, "pad_token_id")
    if not isinstance(padding, int) or padding < config.get_text_config().vocab_size:
        return None
    if padding >= rows:
        raise UserError(
            f"The padding token is {padding}, but the model knows only {rows} tokens. Use its own tokenizer, or set "
            "`model.args.pad_token_id` to a token that ends no text."
        )
    set_setting(config, "pad_token_id", None)
    return padding


@torch.no_grad()
def grow_embedding(source: Pretrained, model: Any, rows: int) -> None:
    """Adds rows to the embedding, and to a language model's head. Each starts as the mean of the others."""
    if rows <= (known := model.config.get_text_config().vocab_size):
        return
    logger.info("The embedding of %s grows from %d to %d tokens, to fit the tokenizer.", source, known, rows)
    make_real(model, lambda weight: len(weight) == known)
    model.resize_token_embeddings(rows, mean_resizing=False)  # which would add noise, and so depend on the seed
    for layer in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
        for weight in layer.parameters():
            weight[known:] = weight[:known].mean(0)


def stop_after_answers(model: Any, description: Mapping[str, Any]) -> None:
    """Has transformers' `generate` stop at the chat template's end tokens too, which a base model does not know."""
    if ends := description.get("end_token_ids"):
        own = model.generation_config.eos_token_id
        own = [own] if isinstance(own, int) else own or []
        model.generation_config.eos_token_id = list(dict.fromkeys([*own, *ends]))


@torch.no_grad()
def arrange_head(source: Pretrained, model: Any, stored: Mapping[str, Any], description: Mapping[str, Any]) -> None:
    """Reorders a pretrained head's outputs as the data orders their names. `stored` is the pretrained config.

    A table's classes already have that order, unless another tokenizer read it. Columns of labels do not.
    """
    names = description.get("classes") or description.get("label", [])
    if len(names) != model.config.num_labels or len(names) < 2:
        return
    if (numbers := pretrained_numbers(stored, names)) is None:
        if learnt := named_classes(stored):
            logger.warning(
                "%s keeps its head, which learnt the classes %s, but the data's are numbered %s. "
                "To build on that head, give the labels its names.",
                *(source, list_some(learnt), list_some(names)),
            )
        return
    *_, last = (x for x in model.modules() if isinstance(x, torch.nn.Linear) and x.out_features == len(names))
    for weight in last.parameters():
        weight.copy_(weight[numbers])


def warn_of_lost_head(source: Pretrained, stored: Mapping[str, Any], description: Mapping[str, Any]) -> None:
    """For a model that has got a new head, although the data's classes are some of its own."""
    names, learnt = set(map(key_of, description.get("classes", []))), named_classes(stored)
    if names and names < set(map(key_of, learnt)):
        absent = list_some(name for name in learnt if key_of(name) not in names)
        logger.warning("%s gets a new head. To keep its own, add training samples of %s.", source, absent)
