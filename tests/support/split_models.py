"""Tiny models for tensor parallelism over the vocabulary, and for evaluation in a layout."""

import numpy as np
import torch
import transformers
from torch import nn

from support import project

LENGTH, WIDTH = 6, 16
_SIZES = {"vocab_size": 50, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {"intermediate_size": 24, "num_key_value_heads": 2, "attention_dropout": 0.1}
_FALCON = {"attention_dropout": 0.1, "hidden_dropout": 0.1}
TRANSFORMERS = {
    "t5": ("t5", {"d_kv": 4, "d_ff": 24, "num_decoder_layers": 1, "decoder_start_token_id": 1, "vocab_size": 1031}),
    "phi3": ("phi3", _DECODER),
    "falcon-7b": ("falcon", _FALCON | {"bias": True}),
    "gemma2": ("gemma2", _DECODER | {"head_dim": 4, "vocab_size": 1031, "final_logit_softcapping": 0.1}),
}


def transformer(name):
    kind, own = TRANSFORMERS[name]
    head = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return head.from_config(transformers.AutoConfig.for_model(kind, **_SIZES | own))


class Words(nn.Module):
    """An embedding, two MLP blocks and an output layer. The options vary what surrounds the blocks."""

    def __init__(self, words, tied=True, bias=False, transposed=False, other_branch=False, draws=False):
        super().__init__()
        self.table, self.drop = nn.Embedding(words, WIDTH), nn.Dropout(0.1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH)) for _ in range(2)
        )
        self.head = None if tied else nn.Parameter(torch.randn((WIDTH, words) if transposed else (words, WIDTH)) / 4)
        self.bias = nn.Parameter(torch.randn(words)) if bias else None
        self.transposed, self.other_branch, self.draws = transposed, other_branch, draws

    def embed(self, input_ids):
        return self.table(input_ids)

    def forward(self, input_ids):
        x = self.drop(self.embed(input_ids))
        for block in self.blocks:
            x = x + block(x)
        if self.other_branch and not self.training:
            # It reads split weights whole, and early ones after the last stage's.
            first = self.blocks[0]
            x = torch.where(x > 0, x, first[1](x).softmax(-1) @ first[3].weight.t()) + self.table.weight.std(0)
        if self.draws:
            x = x * (1 + torch.rand_like(x))
        weight = self.table.weight if self.head is None else self.head
        logits = x / 4 @ (weight if self.transposed else weight.t())
        return logits if self.bias is None else logits + self.bias


class MultiQuery(Words):
    """With attention that picks its one key and value out of a fused layer by index, as Falcon's code once did."""

    def __init__(self, words):
        super().__init__(words)
        self.fused, self.mixed = nn.Linear(WIDTH, 6 * 4, bias=False), nn.Linear(WIDTH, WIDTH)

    def embed(self, input_ids):
        x = self.table(input_ids)
        parts = self.fused(x).view(-1, LENGTH, 6, 4)
        q, k, v = (each.transpose(1, 2) for each in (parts[..., :-2, :], parts[..., [-2], :], parts[..., [-1], :]))
        return x + self.mixed(((q @ k.transpose(2, 3)).softmax(-1) @ v).transpose(1, 2).flatten(2))


def write_text(words, names=("input_ids",)):
    """Tokens from all over the vocabulary, with its first and last. Most labels can be learnt, some are ignored."""
    used = np.linspace(0, words - 1, 12).astype(np.int64)
    for folder, count in (("train", 16), ("test", 7)):
        random = np.random.default_rng(count)
        tokens = random.choice(used, (count, LENGTH))
        labels = np.where(random.random(tokens.shape) < 0.7, tokens, random.choice(used, tokens.shape))
        labels[random.random(tokens.shape) < random.random((count, 1))] = -100
        inputs = {name: np.ones_like(tokens) if name == "attention_mask" else tokens for name in names}
        project.write_shards(folder, **inputs, labels=labels)


def config(factory, **args):
    model = {"factory": f"support.split_models:{factory}", "args": args}
    sizes = {"batch_size": 2, "global_batch_size": 4, "num_updates": 4, "evaluation_period": 2}
    optimizer = {"training_optimizer_name": "Lamb", "lr_params": {"initial_lr": 0.01}}
    return {"model": model, "train_data_dir": "train", "test_data_dir": "test"} | sizes | optimizer
