"""A GPT, a BERT, a Llama and a ResNet that are small, but whose sizes the GPU's fused kernels take."""

import numpy as np
import transformers

from ortsweep.capture.huggingface import Logits
from support import project, zoo

NAMES = ["gpt2", "bert", "llama", "resnet"]
LENGTH, VOCABULARY, LAYERS = 64, 131, 2
PRECISIONS = {
    "float32": {},
    "float16": {"use_mixed_precision": True, "loss_scale": 1024},
    "bfloat16": {"use_mixed_precision": True, "use_bfloat16": True},
}


def make(name, dropout):
    if name == "resnet":
        return zoo.ResNet()
    settings = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
    settings |= {"max_position_embeddings": LENGTH, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    settings |= {
        "gpt2": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout),
        "bert": {"intermediate_size": 96, "attention_probs_dropout_prob": dropout, "hidden_dropout_prob": dropout},
        "llama": {"intermediate_size": 96, "num_key_value_heads": 2, "attention_dropout": dropout},
    }[name]
    head = transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    return Logits(
        head.from_config(transformers.AutoConfig.for_model(name, **settings), attn_implementation="eager"), set()
    )


def samples(name, count, seed, uneven=False):
    """Labels that can be learnt. Texts are padded for BERT, or if they are `uneven`."""
    if name == "resnet":
        return project.classes(count, (3, 8, 8), seed)
    random = np.random.default_rng(seed)
    tokens = random.integers(1, 20, (count, LENGTH))
    if name != "bert" and not uneven:
        return {"input_ids": tokens, "labels": tokens + 100}
    mask = np.arange(LENGTH) < random.integers(8, LENGTH + 1, (count, 1))
    return {"input_ids": tokens, "attention_mask": mask.astype(np.int64), "labels": np.where(mask, tokens + 100, -100)}


def config(name, dropout=0.0, uneven=False):
    """Writes its data, too."""
    project.write_shards("train", **samples(name, 64, 0, uneven))
    project.write_shards("test", **samples(name, 11, 1, uneven))
    model = {"factory": "support.families:make", "args": {"name": name, "dropout": dropout}}
    sizes = {"batch_size": 4, "global_batch_size": 8, "num_updates": 12}
    optimizer = {"training_optimizer_name": "Lamb", "lr_params": {"initial_lr": 0.01}}
    return {"model": model, "train_data_dir": "train", "test_data_dir": "test"} | sizes | optimizer
