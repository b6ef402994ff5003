"""Checks that a teacher reads the data as its student does, and means the same by each of its outputs."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortsweep.capture.options import ExportOptions
from ortsweep.config.data import Data
from ortsweep.data.image_processor import ImageProcessor, load_processor
from ortsweep.data.pretrained_classes import named_classes, pretrained_numbers
from ortsweep.data.readers.text import TOKEN_TYPE_IDS
from ortsweep.data.shards.reader import Shards
from ortsweep.data.tokenizer import load_tokenizer
from ortsweep.errors import UserError, list_some
from ortsweep.store.pretrained import CONFIG, Pretrained, has_vocabulary

logger = logging.getLogger(__name__)


def check_teacher(options: ExportOptions, shards: Shards, reader: Pretrained, data: Data | None) -> None:
    """`options` are the teacher's own. `reader` has the tokenizer that made the data."""
    teacher, description = options.pretrained, options.description
    assert teacher
    if options.outputs:
        _check_classes(teacher, description, options.outputs)
    if data and "processor" in description:
        _check_pixels(teacher, description, data)
    else:
        _check_vocabulary(teacher, reader)
    if options.outputs and TOKEN_TYPE_IDS not in shards.features:
        _check_pairs(teacher, description)


def _check_vocabulary(teacher: Pretrained, reader: Pretrained) -> None:
    """The teacher's may have further tokens."""
    if lacking := next((each for each in (teacher, reader) if not has_vocabulary(each.folder)), None):
        logger.warning("%s has no tokenizer, so nothing shows that both models have one vocabulary.", lacking)
        return
    own, teachers = load_tokenizer(reader), load_tokenizer(teacher).get_vocab()
    differing = sorted((number, token) for token, number in own.get_vocab().items() if teachers.get(token) != number)
    if plain := [repr(token) for number, token in differing if number not in own.added_tokens_decoder]:
        raise UserError(
            f"{teacher} has another vocabulary than the student: it lacks {list_some(plain, 3)}, or gives them "
            "other numbers. Choose a teacher with the same tokenizer."
        )
    if differing:
        added = list_some(repr(token) for _, token in differing)
        logger.warning("%s does not know the added tokens %s, so only the labels can teach them.", teacher, added)


def _check_classes(teacher: Pretrained, description: Mapping[str, Any], count: int) -> None:
    """The export puts a head's outputs into the data's order by their names. Numbers are taken as the teacher's."""
    names, config = description.get("classes", []), _config_of(teacher)
    are_numbers = [*map(str, names)] in ([], [*map(str, range(count))])
    if not are_numbers and pretrained_numbers(config, names) is None:
        learnt = named_classes(config)
        raise UserError(
            f"{teacher} {f'has the classes {list_some(learnt)}' if learnt else 'does not name its classes'}, and the "
            f"data has {list_some(names)}. Choose a teacher that was trained on those, and name them in `id2label` in "
            f"its {CONFIG}."
        )


def _check_pairs(teacher: Pretrained, description: Mapping[str, Any]) -> None:
    """For data without TOKEN_TYPE_IDS. BERT tells the texts of a pair apart by them, and DistilBERT has none."""
    if len(description.get("columns", [])) == 2 and _config_of(teacher).get("type_vocab_size", 0) > 1:
        raise UserError(
            f"{teacher} tells the texts of a pair apart by '{TOKEN_TYPE_IDS}', which the student's tokenizer does not "
            "make. Set `data.tokenizer` to the teacher."
        )


def _check_pixels(teacher: Pretrained, description: Mapping[str, Any], data: Data) -> None:
    """Both models get the same tensor."""
    processor, shape = load_processor(teacher, data, needs_own=True)
    own, teachers = ImageProcessor(description["processor"], shape[0]).scaling, processor.scaling
    if not all(np.allclose(own[key], teachers[key], atol=1e-3) for key in own):
        raise UserError(
            f"{teacher} normalizes images with another mean or deviation than the student. Choose a teacher whose "
            "image processor has the same."
        )


def _config_of(teacher: Pretrained) -> dict[str, Any]:
    try:
        return dict(json.loads((teacher.folder / CONFIG).read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{teacher} has a damaged {CONFIG}. Copy or download it again.") from None
