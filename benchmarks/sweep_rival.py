"""A sweep as Optuna's users write it: one process, in which each trial loads the model, trains and evaluates.

It takes a file with the settings and the tokenized samples, and leaves the winner in `best/`. A language model has
TRL's SFTTrainer or DPOTrainer with PEFT, and a classifier transformers' Trainer. All pad a batch to its longest text.
"""

import json
import pickle
import sys
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import torch
import transformers

given = pickle.loads(Path(sys.argv[1]).read_bytes())
config, folder, samples = given["config"], given["model"], given["samples"]
on_gpu, grid = config["device"] == "cuda", config["sweep"]["grid"]
# Without recomputation and without bfloat16 on a CPU, both of which TRL has by default, and which would slow it.
OPTIONS = {"use_cpu": not on_gpu, "bf16": on_gpu, "gradient_checkpointing": False, "max_steps": config["num_updates"]}
OPTIONS |= dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], config["global_batch_size"])
OPTIONS |= {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant", "prediction_loss_only": True}
OPTIONS |= {"weight_decay": config["optimizer"]["lambda"], "logging_strategy": "no", "save_strategy": "no"}
OPTIONS |= {"disable_tqdm": True, "report_to": "none"}


def padding_tokenizer() -> Any:
    """The samples are tokenized already, and a random model has no tokenizer."""
    import tokenizers

    one_word = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=one_word, pad_token="<pad>", eos_token="<pad>")


def as_pairs(texts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = []
    for chosen, rejected in zip(texts[::2], texts[1::2], strict=True):
        start = next(place for place, label in enumerate(chosen["labels"]) if label >= 0)
        answers = {"chosen_ids": chosen["input_ids"][start:], "rejected_ids": rejected["input_ids"][start:]}
        rows.append({"prompt_ids": chosen["input_ids"][:start], **answers})
    return rows


def with_lora(rate: float, beta: float | None = None) -> Any:
    import datasets
    import peft
    import trl

    datasets.disable_progress_bars()
    loading = {"dtype": "bfloat16" if on_gpu else "float32", "device_map": config["device"], "use_kernels": False}
    lora = {"r": config["lora"]["rank"], "lora_alpha": config["lora"]["alpha"], "target_modules": "all-linear"}
    options = {"learning_rate": rate, "max_length": None, "use_liger_kernel": on_gpu}
    trainer, arguments, rows = trl.SFTTrainer, trl.SFTConfig, list
    if beta:
        trainer, arguments, rows = trl.DPOTrainer, partial(trl.DPOConfig, beta=beta), as_pairs
        trainer._prepare_dataset = lambda self, dataset, *_: dataset  # it takes no tokenized rows otherwise
    return trainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder, **loading),
        args=arguments("trainer", **options, **OPTIONS),
        train_dataset=datasets.Dataset.from_list(rows(samples["train"])),
        eval_dataset=datasets.Dataset.from_list(rows(samples["test"])),
        processing_class=padding_tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **lora),
    )


def classifier(rate: float) -> Any:
    has_texts = config["model"]["task"] == "sequence_classification"
    kind = (
        transformers.AutoModelForSequenceClassification if has_texts else transformers.AutoModelForImageClassification
    )
    return transformers.Trainer(
        kind.from_pretrained(folder, dtype=torch.float32, use_kernels=False),
        transformers.TrainingArguments("trainer", learning_rate=rate, **OPTIONS),
        transformers.DataCollatorWithPadding(padding_tokenizer()) if has_texts else None,
        train_dataset=samples["train"],
        eval_dataset=samples["test"],
    )


losses: dict[tuple[float, ...], float] = {}
leader: list[Any] = []


def objective(trial: optuna.Trial) -> float:
    point = tuple(trial.suggest_categorical(key, grid[key]) for key in sorted(grid, reverse=True))  # the rate first
    (trainer := (with_lora if "lora" in config else classifier)(*point)).train()
    losses[point] = loss = trainer.evaluate()["eval_loss"]
    if loss == min(losses.values()):
        leader[:] = [trainer.model]
    return loss


optuna.create_study(sampler=optuna.samplers.GridSampler(grid)).optimize(objective)
(leader[0].merge_and_unload() if "lora" in config else leader[0]).save_pretrained("best")
Path("losses.json").write_text(json.dumps([losses[point] for point in sorted(losses)]))
