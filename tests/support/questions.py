"""Made-up questions about trips, with contexts of uneven length."""

import json
import random
from pathlib import Path

_NAMES = ["Ada", "Okafor", "Lena", "Tomas", "Mei", "Ravi", "Sofia"]
_PLACES = ["Oslo", "Cape Town", "Lima", "New Delhi", "the Hague"]


def made_up(count):
    """Rows in the Hub's form. Some have no answer, and the others have two."""
    chance, rows = random.Random(0), []
    for number in range(count):
        name, *others = chance.sample(_NAMES, chance.randint(2, 7))
        sentences, place = [f"{each} is in {chance.randint(10, 999)}." for each in others], chance.choice(_PLACES)
        if number % 5 < 4:
            sentences.insert(chance.randint(0, len(others)), f"{name} flies to {place}.")
        if number % 7 == 3:
            sentences.append(f"{others[0]} is in Cape Horn.")
        question, start = f"Where is {name}?", (context := " ".join(sentences)).find(f"to {place}")
        answers = {"text": [place, f"to {place}"], "answer_start": [start + 3, start]}
        answers = answers if start >= 0 else {"text": [], "answer_start": []}
        rows.append({"id": number, "question": question, "context": context, "answers": answers})
    return rows


def write_lines(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def tiny_config(model):
    """For 20 updates of what `save_tiny_model` has saved."""
    config = {"model": {"huggingface": model, "task": "question_answering"}, "batch_size": 8, "num_updates": 20}
    # A softmax over the tokens is blind to what they share. The usual epsilon would amplify the rounding noise there.
    config |= {"training_optimizer_name": "Adam", "optimizer": {"epsilon": 1e-4}, "lr_params": {"initial_lr": 0.02}}
    return config | {"shuffle_data": False}
