"""Tiny mixtures of experts, each with a padded batch."""

import numpy as np
import torch
import transformers

from support.pretrained import CONFIGS, save_tokenizer
from support.project import write_shards

EXPERTS = 13
_OWN = {
    "mixtral": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS, "sliding_window": 3, "head_dim": 8, "swiglu_limit": 1.0},
    "qwen2_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 8},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 8, "norm_topk_prob": True},
}


def saved(kind, **settings):
    """Returns the model, the batch as transformers takes it, and a config for one plain step of SGD on that."""
    torch.manual_seed(0)
    settings = CONFIGS["llama"] | {"num_experts_per_tok": 2} | _OWN.get(kind, {}) | settings
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for name, weight in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(kind)
    mask = (np.arange(8) < np.array([[8], [5], [7], [3]])).astype(np.int64)
    tokens = np.random.default_rng(0).integers(5, 17, mask.shape) * mask
    batch = write_shards("train", input_ids=tokens, attention_mask=mask, labels=np.where(mask, tokens, -100))
    config = {"model": {"huggingface": save_tokenizer(kind), "task": "causal_lm"}, "lr_params": {"initial_lr": 1}}
    config |= {"train_data_dir": "train", "test_data_dir": "train", "shuffle_data": False, "num_updates": 1}
    config |= {"batch_size": 4, "training_optimizer_name": "SGD"}
    return model, {name: torch.tensor(x) for name, x in batch.items()}, config
