"""A few held-out prompts, as the pretrained model and the winner answer them."""

import gc
import itertools
import logging
from pathlib import Path
from typing import Any

from ortsweep.data.hub import load_for_generating
from ortsweep.data.shards.reader import Shards
from ortsweep.data.stored_turns import runs_of
from ortsweep.data.tokenizer import load_stored_tokenizer
from ortsweep.errors import UserError, first_line
from ortsweep.evaluation.generation import Answer, Tokens, Writing, generate_with_transformers
from ortsweep.machine import require_memory
from ortsweep.report.delivery import LARGE_MODEL_BYTES
from ortsweep.store import products, records
from ortsweep.store.compiled import read_program
from ortsweep.store.description import read_description
from ortsweep.store.pretrained import pretrained_model
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)

_PROMPTS, _SAMPLES_TRIED = 4, 64
_MOST_PROMPT_TOKENS, _MOST_NEW_TOKENS = 512, 64
_MOST_SECONDS = 60  # for each of the two models
_REMEDY = "`ortsweep predict` generates them."


def held_out_answers(winner: Trial) -> dict[str, Any]:
    """Returns the `answers` or else an `obstacle`, if `best/` has a Hugging Face model that learnt from conversations.

    They are generated once for each winner. No failure to do so is an error.
    """
    output_dir, data = Path(winner.settings.output_dir), winner.inputs.data
    folder, shards = output_dir / "best" / records.HUGGINGFACE, data.test or data.validation
    if not shards or not folder.is_dir() or "conversations" not in read_description(data.converted):
        return {}
    product = products.answers(winner, folder)
    try:
        if product.fault():
            with product.making():
                records.write(output_dir / records.ANSWERS, {"answers": _generate(winner, folder, Shards(shards))})
        return records.read(output_dir / records.ANSWERS)
    except Exception as error:
        logger.info("The traceback of generating answers:", exc_info=True)
        obstacle = str(error) if isinstance(error, UserError) else f"{first_line(error)}. {_REMEDY}"
        logger.warning("The report shows no answers. %s", obstacle)
        return {"obstacle": obstacle}


def _generate(winner: Trial, folder: Path, shards: Shards) -> list[dict[str, str]]:
    from ortsweep.capture import huggingface  # other reports need no torch
    from ortsweep.capture.lazy_weights import make_real

    converted, source = winner.inputs.data.converted, pretrained_model(winner.settings)
    assert converted and source
    size = 4 * read_program(winner.inputs.artifacts)["sizes"]["weights"]
    if size > LARGE_MODEL_BYTES:  # the report is made on a CPU, and often on a login node
        raise UserError(f"The model is too large to generate while the report is made. {_REMEDY}")
    require_memory(2 * size, "Generating", _REMEDY)  # with room to spare, since a killed job would fail the sweep
    description, tokenizer = read_description(converted), load_stored_tokenizer(converted)
    writing, (prompts, expected) = Writing.of(description, tokenizer), _first_turns(shards)

    def answers_of(model: Any) -> list[Answer]:
        return generate_with_transformers(model, writing, prompts, _MOST_NEW_TOKENS, _MOST_SECONDS)

    make_real(pretrained := huggingface.load(source, winner.settings.model, None, description).pretrained)
    before = answers_of(pretrained)
    del pretrained
    gc.collect()  # so that only one model is in memory
    after = answers_of(load_for_generating(folder))
    columns = {
        "expected": [writing.answer(each[:_MOST_NEW_TOKENS]) for each in expected],
        "before": before,
        "after": after,
    }
    return [
        {"prompt": tokenizer.decode(prompt)}
        | {name: each[row].text + " …" * (not each[row].has_ended) for name, each in columns.items()}
        for row, prompt in enumerate(prompts)
    ]


def _first_turns(shards: Shards) -> tuple[list[Tokens], list[Tokens]]:
    """Returns the tokens up to a sample's first answer, and those of the answer, for samples from all over the data."""
    count = min(len(shards), _SAMPLES_TRIED)
    places = sorted(range(count), key=lambda each: each % max(count // _PROMPTS, 1))
    turns = (runs_of(shards, place * len(shards) // count) for place in places)
    short = (
        (prompt.tokens, answer.tokens) for prompt, answer, *_ in turns if len(prompt.tokens) <= _MOST_PROMPT_TOKENS
    )
    if not (chosen := list(itertools.islice(short, _PROMPTS))):
        raise UserError(f"The held-out prompts are too long to answer while the report is made. {_REMEDY}")
    return [prompt for prompt, _ in chosen], [answer for _, answer in chosen]
