"""Rows of preferences in each of TRL's forms, and a tiny model that learns from them."""

import random

from support.chats import save_chat_model, write_rows

_WORDS = ["one", "two", "three", "Hello", "there", "sun", "is", "a", "cat", "blue", "What", "ok"]
BASE = {"loss": "dpo", "batch_size": 3, "num_updates": 20, "shuffle_data": False, "training_optimizer_name": "Adam"}
BASE |= {"lr_params": {"initial_lr": 0.002}, "model": {"huggingface": "chatty", "task": "causal_lm"}}
BASE |= {"optimizer": {"epsilon": 1e-6}}  # a smaller one makes whole steps of the rounding in gradients near 0
BASE |= {"data": {"train": "pairs.jsonl", "test": "held.jsonl", "context": 96}}
REWARD = {"loss": "pairwise", "model.task": "sequence_classification"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


FORMS = {
    "texts": lambda p, a, b: {"prompt": p, "chosen": f" {a}", "rejected": f" {b}"},
    "whole texts": lambda p, a, b: {"chosen": f"{p} {a}", "rejected": f"{p} {b}"},
    "chats": lambda p, a, b: {"prompt": [user(p)], "chosen": [assistant(a)], "rejected": [assistant(b)]},
    "whole chats": lambda p, a, b: {
        name: [user("Hi"), assistant("ok"), user(p), assistant(x)] for name, x in [("chosen", a), ("rejected", b)]
    },
}


def rows_of(form, count, seed=0):
    """The texts have uneven lengths. A chosen answer starts with "sun", and a rejected one with "cat"."""
    chance = random.Random(seed)

    def words(most):
        return " ".join(chance.choices(_WORDS, k=chance.randint(1, most)))

    return [FORMS[form](words(5), f"sun {words(6)}", f"cat {words(6)}") for _ in range(count)]


def set_up(form="chats", **of_the_model):
    """The output layer is large enough to be computed in chunks, and split over ranks."""
    save_chat_model(**{"vocab_size": 4200, "num_hidden_layers": 2, "num_key_value_heads": 2} | of_the_model)
    train, held = rows_of(form, 24), rows_of(form, 7, seed=1)
    write_rows(train, "pairs.jsonl")
    write_rows(held, "held.jsonl")
    return train, held
