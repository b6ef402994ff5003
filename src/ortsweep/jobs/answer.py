"""The answer rule: a few held-out prompts, as the pretrained model and the winner answer them."""

import itertools
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortsweep.config.settings import Settings
from ortsweep.data.hub import load_for_generating
from ortsweep.data.shards.reader import Shards
from ortsweep.data.stored_turns import runs_of
from ortsweep.data.tokenizer import load_stored_tokenizer
from ortsweep.errors import UserError, first_line
from ortsweep.evaluation.generation import Answer, Tokens, Writing, generate_with_transformers
from ortsweep.machine import require_memory
from ortsweep.report.answers import (
    MOST_WEIGHTS_ON_A_CPU,
    REMEDY,
    delivered_winner,
    lacks_answers,
    product_of,
    weights_of,
)
from ortsweep.store import records
from ortsweep.store.description import read_description
from ortsweep.store.pretrained import pretrained_model
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

_PROMPTS, _SAMPLES_TRIED = 4, 64
_MOST_PROMPT_TOKENS, _MOST_NEW_TOKENS = 512, 64
_MOST_SECONDS = 60  # for each of the two models


def answer(plan: Plan, threads: int) -> None:
    """Writes `answers.json` for the model in `best/`, unless it has none or they are stored.

    No failure to generate them is an error: the file then holds the reason, for the report.
    """
    if not (lacks_answers(plan) and (winner := delivered_winner(plan))):
        return
    product, file = product_of(winner), plan.output_dir / records.ANSWERS
    try:
        with product.making():
            records.write(file, {"answers": _rows(winner, threads)})
    except Exception as error:
        logger.info("The traceback of generating answers:", exc_info=True)
        obstacle = str(error) if isinstance(error, UserError) else f"{first_line(error)}. {REMEDY}"
        logger.warning("The report shows no answers. %s", obstacle)
        records.write(file, {"obstacle": obstacle})


def _rows(winner: Trial, threads: int) -> list[dict[str, str]]:
    import torch  # stored answers need none

    data = winner.inputs.data
    held_out = data.test or data.validation
    assert data.converted and held_out
    device, dtype = _device_for(winner.settings)
    if device.type == "cpu":
        if weights_of(winner) > MOST_WEIGHTS_ON_A_CPU:
            raise UserError(f"The model is too large to generate on a CPU while the sweep waits. {REMEDY}")
        # With room to spare, since a killed job would fail the run.
        require_memory(3 * dtype.itemsize * weights_of(winner) // 2, "Generating", REMEDY)
    description, tokenizer = read_description(data.converted), load_stored_tokenizer(data.converted)
    prompts, expected = _first_turns(Shards(held_out), description.get("together", 1))
    writing, threads_before = Writing.of(description, tokenizer), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng([]):  # loading draws the weights that the pretrained files lack
            before, after = _before_and_after(winner, writing, prompts, device, dtype)
    finally:
        torch.set_num_threads(threads_before)
    in_the_data = [writing.answer(each[:_MOST_NEW_TOKENS]) for each in expected]
    columns = {"expected": in_the_data, "before": before, "after": after}
    return [
        {"prompt": tokenizer.decode(prompt)}
        | {name: each[row].text + " …" * (not each[row].has_ended) for name, each in columns.items()}
        for row, prompt in enumerate(prompts)
    ]


def _device_for(settings: Settings) -> tuple["torch.device", "torch.dtype"]:
    import torch

    from ortsweep.runtime.device import choose_gpu

    # A small model answers on a cluster's login node, which need not have the GPU that its trial demands.
    lenient = {"executor": "auto", "device": "cpu" if settings.device == "cpu" else "auto"}
    if gpu := choose_gpu(settings.model_copy(update=lenient)):
        return torch.device("cuda", gpu.index), torch.bfloat16 if settings.use_bfloat16 else torch.float32
    return torch.device("cpu"), torch.float32


def _before_and_after(
    winner: Trial, writing: Writing, prompts: list[Tokens], device: "torch.device", dtype: "torch.dtype"
) -> tuple[list[Answer], list[Answer]]:
    from ortsweep.capture import huggingface
    from ortsweep.delivery.on_device import add_adapters, placed

    def answers_of(model: Any) -> list[Answer]:
        return generate_with_transformers(model, writing, prompts, _MOST_NEW_TOKENS, _MOST_SECONDS)

    settings, source = winner.settings, pretrained_model(winner.settings)
    assert source
    pretrained = huggingface.load(source, settings.model, None, read_description(winner.inputs.data.converted))
    with placed(pretrained.pretrained, device, dtype) as model:
        before = answers_of(model)
        if settings.lora and not settings.model.quantization:  # which has rounded the weights below the adapters
            add_adapters(model, winner.inputs, winner.paths.weights)
            return before, answers_of(model)
    with placed(load_for_generating(Path(settings.output_dir, "best", records.HUGGINGFACE)), device, dtype) as model:
        return before, answers_of(model)


def _first_turns(shards: Shards, together: int) -> tuple[list[Tokens], list[Tokens]]:
    """Returns the tokens up to a sample's first answer, and those of the answer, for samples from all over the data."""
    count = min(rows := len(shards) // together, _SAMPLES_TRIED)
    places = sorted(range(count), key=lambda each: each % max(count // _PROMPTS, 1))
    turns = (runs_of(shards, place * rows // count * together) for place in places)
    short = (
        (prompt.tokens, answer.tokens) for prompt, answer, *_ in turns if len(prompt.tokens) <= _MOST_PROMPT_TOKENS
    )
    if not (chosen := list(itertools.islice(short, _PROMPTS))):
        raise UserError(f"The held-out prompts are too long to answer while the sweep waits. {REMEDY}")
    return [prompt for prompt, _ in chosen], [answer for _, answer in chosen]
