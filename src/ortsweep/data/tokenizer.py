"""A Hugging Face tokenizer: loading it, calling it from several threads, and the tokens that it puts around a text."""

import itertools
import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ortsweep.data.hub import import_transformers
from ortsweep.errors import UserError, first_line
from ortsweep.store.paths import TOKENIZER
from ortsweep.store.pretrained import Pretrained

logger = logging.getLogger(__name__)

TOKENIZING = threading.Lock()  # a tokenizer keeps each call's settings, and has threads of its own


def load_tokenizer(source: Pretrained) -> Any:
    """Loads a Hugging Face tokenizer from local files. Raises UserError if it is incomplete or needs its own code."""
    transformers = import_transformers(source)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.folder,
            local_files_only=True,
            trust_remote_code=False,
            padding_side="right",
            mistral_format=False,  # or the tokens would depend on whether mistral-common is installed
        )
    except ImportError as error:
        raise UserError(f"{source} needs another package ({first_line(error)}). Install that with pip.") from None
    except Exception as error:
        logger.info("The tokenizer's traceback:", exc_info=True)
        raise UserError(
            f"{source} could not be loaded ({first_line(error)}). "
            "Set `data.tokenizer` to one that is whole and needs no code of its own."
        ) from None
    # Without a vocabulary file, transformers makes a tokenizer to which every word is unknown.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise source.incomplete()
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.truncation_side = "right"  # every task keeps a text's start, whatever the tokenizer was saved with
    return tokenizer


def load_stored_tokenizer(folder: Path) -> Any:
    """Loads the copy beside a `dataset.json`, which has the chat template that the data went through."""
    stored = Pretrained("tokenizer", str((folder / TOKENIZER).resolve()), folder)
    stored.inputs()
    return load_tokenizer(stored)


def require_offsets(tokenizer: Any, source: Pretrained | None) -> None:
    """Raises UserError unless the tokenizer tells which characters each token is from."""
    if not tokenizer.is_fast:
        raise UserError(
            f"{source} cannot tell which word a token is from. Name one with a tokenizer.json in `data.tokenizer`."
        )


def sizes_of(tokenizer: Any) -> dict[str, int]:
    """Returns how many tokens there are, and how many of those were added, under their keys in dataset.json."""
    return {"vocabulary_size": len(tokenizer), "added_tokens": len(tokenizer) - tokenizer.vocab_size}


def tokens_of(texts: Sequence[str], tokenizer: Any) -> list[list[int]]:
    """Returns the token ids of each text, without special tokens. Several threads may call it."""
    with TOKENIZING:
        return list(tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False)["input_ids"])


def own_start_tokens(tokenizer: Any) -> list[int]:
    """Returns the tokens that the tokenizer itself puts before every text, such as Llama's BOS. GPT-2's puts none."""
    with TOKENIZING:
        encoded = tokenizer("a", return_special_tokens_mask=True)
    marked = zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
    return [token for token, _ in itertools.takewhile(lambda each: each[1], marked)]


def start_tokens(tokenizer: Any) -> list[int]:
    """Returns what comes before each document: the tokenizer's own start, or else the end of the one before it."""
    return own_start_tokens(tokenizer) or [end_token(tokenizer)]


def end_token(tokenizer: Any) -> int:
    """Returns the token that follows each document."""
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end is None:
        raise UserError(
            f"The tokenizer '{tokenizer.name_or_path}' has no end-of-text token to put after each text. "
            "Save it with an `eos_token`, or name another in `data.tokenizer`."
        )
    return int(end)
