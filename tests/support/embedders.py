"""Tiny embedding models as sentence-transformers saves them, and pairs of uneven length for them."""

import contextlib
import json
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from support.pretrained import NO_DROPOUT, WORDS, save_model

EMBEDDING = {
    "model": {"huggingface": "embedder", "task": "embedding"},
    "data": {"train": "train.jsonl", "test": "test.jsonl", "context": 24},
    "global_batch_size": 8,
    "batch_size": 8,
    "num_updates": 20,
    "shuffle_data": False,
    "training_optimizer_name": "Adam",
    "lr_params": {"initial_lr": 0.003},
}


def save_embedder(kind="bert", modes="mean", normalizes=True, prompts=None, **settings):
    """Also leaves the same model without sentence-transformers' files, in plain/."""
    Path("plain").mkdir()
    with contextlib.chdir("plain"):
        save_model(kind, **NO_DROPOUT[kind] | {"max_position_embeddings": 40} | settings)
    modules = [
        Transformer(f"plain/{kind}", processor_kwargs={"pad_token": "<pad>"}),
        Pooling(16, modes),
        *[Normalize()] * normalizes,
    ]
    SentenceTransformer(modules=modules, prompts=prompts, device="cpu").save("embedder", create_model_card=False)


def distinct_texts(count, seed=0):
    random, texts = np.random.default_rng(seed), {}
    while len(texts) < count:
        texts[" ".join(random.choice(WORDS[5:13], random.choice([3, 4, 6, 9, 18])))] = None
    return list(texts)


def write_rows(path, rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return rows


def write_pairs(negatives=0):
    """Returns 40 training rows and 24 held-out ones."""
    names, texts = ["anchor", "positive", *(f"negative_{n + 1}" for n in range(negatives))], iter(distinct_texts(400))
    rows = [{name: next(texts) for name in names} for _ in range(64)]
    return write_rows("train.jsonl", rows[:40]), write_rows("test.jsonl", rows[40:])
