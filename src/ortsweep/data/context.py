"""`data.context: auto`: the model's limit, and the length that the data gets within it."""

import importlib.util
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ortsweep.config.data import Data
from ortsweep.data.hub import import_transformers
from ortsweep.data.model_config import most_tokens, setting_of
from ortsweep.store.pretrained import Pretrained

logger = logging.getLogger(__name__)

NO_LIMIT = 1 << 20  # stands for that of a model with relative positions
USUAL_LONGEST = 1024  # of samples that are filled from a stream of tokens, where a longer one would save no token
_SHORTEST = 8  # the export needs shorter texts beside the longest, to prove that the graph takes any length
_SHORTEST_PACKED, _FEWEST_PACKED = 64, 32
_OUTLYING = 4  # times the length that nearly all samples keep to


def limit_key(key: str = "context") -> str:
    """Returns the key of dataset.json that has the most tokens for new texts. Usually a given length has none."""
    return f"{key}_limit"


def warn_of_truncation(source: Path, count: int, description: Mapping[str, Any]) -> None:
    """Reports how many new texts were too long for a trained model, if any were."""
    if count:
        limit = "the most that the model takes" if limit_key() in description else "`data.context`, as in training"
        logger.warning("%s: %d texts were truncated to %s.", source, count, limit)


def within_model(data: Data, model: Pretrained, arguments: dict[str, Any], most: int | None) -> Data:
    """Returns the section with the model's limits in place of `auto`. `most` is the task's own bound."""
    try:
        config = import_transformers(model).AutoConfig.from_pretrained(
            model.folder, local_files_only=True, trust_remote_code=False, **arguments
        )
    except Exception:  # the export refuses such a model, and says why
        logger.info("The model's config does not load:", exc_info=True)
        config = None
    limits = {"context": min(_limit(config, "encoder"), most or NO_LIMIT)}
    if getattr(config, "is_encoder_decoder", False) and not data.target_context:
        limits["target_context"] = _limit(config, "decoder")
    return data.within(limits)


def _limit(config: Any, side: Literal["encoder", "decoder"]) -> int:
    """Only the positions count. A tokenizer's own maximum is often a habit, or no number at all."""
    if config is None or not (positions := most_tokens(config, side)):
        return NO_LIMIT
    return positions - ((setting_of(config, "pad_token_id") or 0) + 1 if _counts_from_padding(config) else 0)


def _counts_from_padding(config: Any) -> bool:
    """RoBERTa and its kin number their positions from after the padding token. No config says so, only their code."""
    spec = importlib.util.find_spec(type(config).__module__)
    code = Path(spec.origin).parent.glob("modeling_*.py") if spec and spec.origin else ()
    return any(b"create_position_ids_from_input_ids" in each.read_bytes() for each in code)


def length_to_hold(lengths: np.ndarray, data: Data, key: str = "context") -> int:
    """Returns the length of samples that hold texts of these lengths. Warns if a few make it far longer."""
    longest = int(lengths.max(initial=0))
    if longest > USUAL_LONGEST and longest > _OUTLYING * (usual := int(np.percentile(lengths, 99, method="lower"))):
        logger.warning(
            "`data.%s` becomes %d, to hold the longest text in %s, although 99%% have at most %d tokens. "
            "If memory is short, set it lower, which truncates the longer ones.",
            *(key, longest, data.train, usual),
        )
    return min(max(longest, _SHORTEST), int(getattr(data, key)))


def length_to_fill(tokens: int, data: Data, wanted: int = USUAL_LONGEST) -> int:
    """Returns the length of the samples that so many tokens are to fill. Few tokens still fill several."""
    length = max(min(wanted, USUAL_LONGEST, tokens // _FEWEST_PACKED), _SHORTEST_PACKED, data.stride or 0)
    return min(length, max(tokens - 1, _SHORTEST), data.context)
