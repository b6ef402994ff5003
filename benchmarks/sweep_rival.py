"""A sweep as Optuna's users write it: one process, in which each trial loads the model, trains and evaluates.

It takes a file with the settings and the tokenized samples, and leaves the winner in `best/`. A language model has
TRL's SFTTrainer with PEFT, and a classifier transformers' Trainer. Both pad a batch to its longest text.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import Any

import optuna
import torch
import transformers

given = pickle.loads(Path(sys.argv[1]).read_bytes())
config, folder, samples = given["config"], given["model"], given["samples"]
on_gpu, rates = config["device"] == "cuda", config["sweep"]["grid"]["lr_params.initial_lr"]
# Without recomputation and without bfloat16 on a CPU, both of which TRL has by default, and which would slow it.
OPTIONS = {"use_cpu": not on_gpu, "bf16": on_gpu, "gradient_checkpointing": False, "max_steps": config["num_updates"]}
OPTIONS |= dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], config["batch_size"])
OPTIONS |= {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant", "prediction_loss_only": True}
OPTIONS |= {"weight_decay": config["optimizer"]["lambda"], "logging_strategy": "no", "save_strategy": "no"}
OPTIONS |= {"disable_tqdm": True, "report_to": "none"}


def padding_tokenizer() -> Any:
    """The samples are tokenized already, and a random model has no tokenizer."""
    import tokenizers

    one_word = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=one_word, pad_token="<pad>", eos_token="<pad>")


def with_lora(rate: float) -> Any:
    import datasets
    import peft
    import trl

    datasets.disable_progress_bars()
    loading = {"dtype": "bfloat16" if on_gpu else "float32", "device_map": config["device"], "use_kernels": False}
    lora = {"r": config["lora"]["rank"], "lora_alpha": config["lora"]["alpha"], "target_modules": "all-linear"}
    options = {"learning_rate": rate, "max_length": None, "use_liger_kernel": on_gpu}
    return trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder, **loading),
        trl.SFTConfig("trainer", **options, **OPTIONS),
        train_dataset=datasets.Dataset.from_list(samples["train"]),
        eval_dataset=datasets.Dataset.from_list(samples["test"]),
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


losses: dict[float, float] = {}
leader: list[Any] = []


def objective(trial: optuna.Trial) -> float:
    rate = trial.suggest_categorical("rate", rates)
    (trainer := (with_lora if "lora" in config else classifier)(rate)).train()
    losses[rate] = loss = trainer.evaluate()["eval_loss"]
    if loss == min(losses.values()):
        leader[:] = [trainer.model]
    return loss


optuna.create_study(sampler=optuna.samplers.GridSampler({"rate": rates})).optimize(objective)
(leader[0].merge_and_unload() if "lora" in config else leader[0]).save_pretrained("best")
Path("losses.json").write_text(json.dumps([losses[rate] for rate in rates]))
