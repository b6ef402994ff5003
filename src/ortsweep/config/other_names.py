"""What transformers, PEFT and PyTorch call our settings, for those who type these names out of habit."""

# By the whole dotted key: its name here, in the same section.
_IN_PLACE = {"optimizer.weight_decay": "lambda", "data.max_length": "context", "data.block_size": "context"}
_IN_PLACE |= {"lora.r": "rank", "lora.target_modules": "targets", "lora.modules_to_save": "weights_to_train"}

# In any section. Most are those of TrainingArguments.
_ANYWHERE = {
    "lr_params.initial_lr": ("learning_rate", "lr"),
    "lr_params.warmup_updates": ("warmup_steps", "num_warmup_steps"),
    "lr_params.warmup_mode": ("lr_scheduler_type", "lr_scheduler", "scheduler"),
    "lr_params.min_lr": ("lr_scheduler_kwargs", "eta_min"),
    "optimizer.lambda": ("weight_decay",),
    "optimizer.alpha": ("adam_beta1", "beta1", "betas"),
    "optimizer.beta": ("adam_beta2", "beta2"),
    "optimizer.epsilon": ("adam_epsilon", "eps"),
    "optimizer.max_norm": ("max_grad_norm",),
    "optimizer.groups": ("param_groups",),
    "optimizer.ema_decay": ("ema", "use_ema", "model_ema"),
    "training_optimizer_name": ("optim",),
    "batch_size": ("per_device_train_batch_size", "per_device_eval_batch_size", "train_batch_size", "eval_batch_size"),
    "num_epochs": ("num_train_epochs", "epochs"),
    "num_updates": ("max_steps",),
    "use_bfloat16": ("bf16", "bf16_full_eval"),
    "use_mixed_precision": ("fp16", "fp16_full_eval"),
    "allow_tf32": ("tf32",),
    "device": ("use_cpu", "no_cuda"),
    "deterministic": ("full_determinism",),
    "recompute_activations": ("gradient_checkpointing",),
    "skip_padding": ("group_by_length",),
    "label_smoothing": ("label_smoothing_factor",),
    "class_weights": ("class_weight",),
    "evaluation_period": ("eval_steps", "eval_strategy", "evaluation_strategy"),
    "checkpoint_period": ("save_steps", "save_strategy"),
    "max_num_checkpoints": ("save_total_limit",),
    "checkpoint_to_load_path": ("resume_from_checkpoint",),
    "export_best_weights": ("load_best_model_at_end",),
    "early_stopping.patience": ("early_stopping_patience",),
    "metrics": ("compute_metrics",),
    "sweep.metric": ("metric_for_best_model",),
    "sweep.direction": ("greater_is_better",),
    "log_dir": ("logging_dir", "report_to"),
    "model_name": ("run_name",),
    "model.huggingface": ("model_name_or_path",),
    "model.quantization": ("load_in_4bit", "load_in_8bit", "quantization_config", "bnb_4bit_quant_type"),
    "fit_memory": ("auto_find_batch_size",),
    "seed": ("data_seed",),
    "data.context": ("max_length", "max_seq_length", "block_size"),
    "data.pack": ("packing",),
    "lora.alpha": ("lora_alpha",),
    "lora.dropout": ("lora_dropout",),
    "deepspeed_zero.stage": ("deepspeed", "fsdp"),
    "sharding.communication_backend": ("ddp_backend",),
    "sharding.timeout": ("ddp_timeout",),
}
_OURS = {name: key for key, names in _ANYWHERE.items() for name in names}
# Where the key alone would not do what its other name does.
_NOTES = {
    "lr_params.warmup_updates": "It needs a `lr_params.warmup_mode`, such as Linear or CosineAfterWarmup.",
    "lr_params.warmup_mode": "transformers' cosine is CosineAfterWarmup.",
    "model.quantization": "Its value is nf4 or fp8.",
    "use_bfloat16": "It needs `use_mixed_precision: true`.",
    "use_mixed_precision": "Set `loss_scale: 0` too, for a dynamic scale.",
    "checkpoint_period": "It counts updates, and needs `checkpoints_dir`.",
    "evaluation_period": "It counts updates.",
    "checkpoint_to_load_path": "A trial resumes from its own checkpoints without it.",
}


def hint_for(key: str) -> str | None:
    """Names our setting for a dotted key that is one elsewhere. Returns None for any other."""
    ours = _IN_PLACE.get(key) or _OURS.get(key.rpartition(".")[2])
    return ours and f"Did you mean '{ours}'? {_NOTES.get(ours, '')}".strip()
