"""Converts conversations, and reads the samples back."""

from pathlib import Path

from ortsweep.jobs.convert import convert
from support.chats import chat_config
from support.pretrained import everything_in
from support.project import trial_of


def save_empty_model():
    """The conversion needs no model."""
    Path("chatty").mkdir()
    for name in ("config.json", "model.safetensors"):
        Path("chatty", name).write_text('{"model_type": "llama"}')


def converted(**data):
    convert(trial := trial_of(base=chat_config(**data)))
    return trial


def samples_of(trial, part="train"):
    """Each sample's tokens, and for each of them the token if the loss counts it."""
    batch = everything_in(trial.inputs.data.converted / part)
    found = []
    for tokens, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
        length = mask.sum()
        assert mask[:length].all() and (labels[length - 1 :] == -100).all()
        found.append((tokens[:length].tolist(), [-100, *labels[: length - 1].tolist()]))
    return found


def answers_in(trial, tokenizer, part="train"):
    return [tokenizer.decode([x for x in labels if x != -100]) for _, labels in samples_of(trial, part)]
