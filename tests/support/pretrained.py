"""Tiny Hugging Face models with random weights, saved as a user's folder would be, and a way to train them."""

import csv
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from ortsweep.data.hub import fetch
from ortsweep.data.shards.reader import Shards
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.convert import convert
from ortsweep.jobs.export import export
from ortsweep.jobs.train import train
from ortsweep.store.pretrained import pretrained_of
from support.project import PLAIN_SGD, trial_of

WORDS = ["<end>", "<pad>", "<cls>", "<sep>", "<unk>", *["a", "b", "c", "d", "e", "f", "g", "h", "é", ",", ".", '"']]
ROWS = [("a b c", "yes"), ("d", "no"), ("e f g h a", "maybe"), ("b b", "no"), ("c a é d", "yes"), ("h g", "maybe")]
BASE = PLAIN_SGD | {"batch_size": 3, "num_updates": 4, "shuffle_data": False}

_SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_COMMON = _SIZES | {"max_position_embeddings": 12, "initializer_range": 0.2}
CONFIGS = {
    "gpt2": _COMMON | {"bos_token_id": 0, "eos_token_id": 0},
    "llama": _COMMON | {"intermediate_size": 24, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 0},
    "bert": _COMMON | {"intermediate_size": 24, "pad_token_id": 1},
}
_ALTERNATING = {"intermediate_size": 24, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS["gemma3_text"] = CONFIGS["llama"] | _ALTERNATING | {"head_dim": 8, "sliding_window": 6, "pad_token_id": 1}
CONFIGS["modernbert"] = CONFIGS["bert"] | _ALTERNATING | {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3}
CONFIGS["modernbert"] |= {"bos_token_id": 2, "eos_token_id": 3}
NO_DROPOUT = {
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "llama": {},
    "bert": {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0},
}


def save_tokenizer(folder, like_bert=False):
    """One token for each of WORDS. Unless it is like BERT's, it has no padding token, as GPT-2's has none."""
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    options = {"eos_token": "<end>", "padding_side": "left"}
    if like_bert:
        backend.post_processor = processors.BertProcessing(("<sep>", 3), ("<cls>", 2))
        names = ["input_ids", "token_type_ids", "attention_mask"]
        options = {"pad_token": "<pad>", "cls_token": "<cls>", "sep_token": "<sep>", "model_input_names": names}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", **options).save_pretrained(folder)
    return str(folder)


def save_model(kind, head=transformers.AutoModel, **settings):
    torch.manual_seed(0)
    head.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | settings)).save_pretrained(kind)
    return save_tokenizer(kind, like_bert=kind == "bert")


def write_table(path="a.csv", rows=ROWS, header=("text", "label")):
    with Path(path).open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])
    return path


def config_of(model, task, **arguments):
    data = {"train": "a.csv", "context": 8, "test_fraction": 0}
    return BASE | {"model": {"huggingface": model, "task": task, "args": arguments}, "data": data}


def exported(config, overrides=None):
    trial = trial_of(overrides, config)
    for source in pretrained_of(trial.settings):
        if not source.is_local:
            fetch(source)
    if trial.inputs.data.converted:
        convert(trial)
    if not trial.settings.model_path:
        export(trial)
    return trial


def compiled(config, overrides=None):
    """Exports and compiles only what is missing."""
    trial = trial_of(overrides, config)
    if not trial.inputs.model.exists():
        exported(config, overrides)
    if not trial.inputs.artifacts.exists():
        build_artifacts(trial)
    trial.freeze()
    return trial


def trained(config, overrides=None, threads=1):
    trial = exported(config, overrides)
    build_artifacts(trial)
    trial.freeze()
    train(trial, threads)
    return trial


def everything_in(folder):
    shards = Shards(folder)
    return shards.read(np.arange(len(shards)), shards.features)
