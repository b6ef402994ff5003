"""Fills in what follows from other settings, so that equal trials have equal settings however they were spelt."""

import math
from collections.abc import Iterator
from dataclasses import fields
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ortsweep.config import keys, metrics
from ortsweep.config.augment import check_mixup
from ortsweep.config.checks import check, check_groups, check_update_rule, check_warmup
from ortsweep.config.data import Data, without_effect
from ortsweep.config.data_defaults import resolve_data
from ortsweep.config.losses import is_function, losses
from ortsweep.config.model_defaults import defaults_for
from ortsweep.config.parse import parse
from ortsweep.config.settings import Optimizer, Settings
from ortsweep.config.tasks import TASKS
from ortsweep.config.values import show
from ortsweep.errors import Impossible, UserError
from ortsweep.optim.rules import all_rules

_STAYING = {"checkpoints_dir", "checkpoint_period", "max_num_checkpoints", "log_dir", "scalar_names"}
_STAYING |= {"histogram_names", "histogram_period"}

_OF_USUAL_READERS = ("text", "label", "messages", "completion", "pack", "categorical", "decimal", "standardize_labels")
_OF_TORCH_ON_A_GPU = ("fused_regions", "cuda_graphs")


class Idle(NamedTuple):
    """A setting without effect in one trial. It may still act in another trial of the sweep."""

    key: str
    reason: str
    switched_off: bool = False  # by a key whose documented job that is, which merits a warning and no error


class Resolved(NamedTuple):
    """A trial's complete settings, the given keys that have no effect on it, and those chosen for its model."""

    settings: Settings
    idle: list[Idle]
    chosen: tuple[str, ...]


def resolve(given: Settings, gpus_have_bfloat16: bool = False) -> Resolved:
    """Checks the settings, and fills in those that follow from others."""
    if chosen := defaults_for(given, gpus_have_bfloat16):
        given = parse(keys.overridden(given.model_dump(exclude_unset=True), chosen))
    if (task := given.model.task_rules) and "loss" not in given.model_fields_set:
        given = given.model_copy(update={"loss": task.usual_loss})
    check(given)
    if given.model.quantization and not given.lora:
        raise UserError(
            f"{show('model.quantization', given.model.quantization)} needs `lora`, since such layers cannot train. "
            "Add `lora: {}`, or remove it."
        )
    config = given.model_dump()
    derived = _batch_sizes(given, "global_batch_size" in chosen) | _learning_rate(given) | _optimizer(given)
    check_warmup(given.lr_params, derived["num_updates"])
    derived["model_name"] = given.model_name or _model_name(given)
    if given.ranks > 1:
        default = "nccl" if given.use_nccl else "gloo"
        derived["sharding.communication_backend"] = given.sharding.communication_backend or default
    data = given.data and resolve_data(given.data, given.model.huggingface, given.model.task_rules, given.loss_rules)
    if data:
        check_mixup(data.augment, given.loss, derived["global_batch_size"])
        derived |= {"data": data.model_dump()}
    check_groups(given, data)
    config["loss_args"] |= {name: float(given.loss_args.get(name, x)) for name, x in given.loss_rules.args.items()}
    derived |= _ranking(given)

    idle = [
        setting for setting in _inapplicable(given, data) if keys.get(config, setting.key) != keys.DEFAULTS[setting.key]
    ]
    # Logging and checkpoint settings stay, so that a trial's config.yaml shows them; they are no part of its name.
    cleared = {key: keys.DEFAULTS[key] for key, _, switched_off in idle if not switched_off or key not in _STAYING}
    check_update_rule(settings := parse(keys.overridden(config, derived | cleared)))
    return Resolved(settings, idle, tuple(chosen))


def _ranking(given: Settings) -> dict[str, Any]:
    metric = given.sweep.metric
    if given.is_perf_test and "metric" not in given.sweep.model_fields_set:
        metric = "samples_per_second"
    elif given.has_validation_data and metric in (*metrics.on_test_data(), *given.metric_functions):
        metric = metrics.on_validation_data(metric)
    elif not given.has_test_data and metric == "test_loss":
        metric = "train_loss"
    return {"sweep.metric": metric}


def _model_name(given: Settings) -> str:
    if given.model.huggingface:
        return PurePosixPath(given.model.huggingface.partition("@")[0]).name or given.model.huggingface
    return PurePosixPath(given.model_path).stem if given.model_path else str(given.model.factory).rpartition(":")[2]


def _batch_sizes(given: Settings, is_default: bool) -> dict[str, Any]:
    micro, whole, accumulation = given.batch_size, given.global_batch_size, given.gradient_accumulation_steps
    replicas = given.data_parallel_size
    is_left_open = micro is None and "gradient_accumulation_steps" not in given.model_fields_set
    if whole is None:
        if micro is None:
            raise UserError("`batch_size` is missing. Set it, or `global_batch_size`.")
        whole = micro * accumulation * replicas
    key, factor = ("gradient_accumulation_steps", accumulation) if micro is None else ("batch_size", micro)
    if whole % (factor * replicas):
        problem = _not_a_multiple("global_batch_size", whole, {key: factor, "data_parallel_size": replicas})
        raise Impossible("The default " * is_default + problem)
    micro = micro or whole // (accumulation * replicas)
    derived = whole // (micro * replicas)
    if "gradient_accumulation_steps" in given.model_fields_set and accumulation != derived:
        raise UserError(
            f"{show('gradient_accumulation_steps', accumulation)} disagrees with {show('global_batch_size', whole)} "
            f"and {show('batch_size', micro)}, which give {derived}. Remove one of them."
        )
    accumulation = derived
    updates = _updates(given, accumulation)
    return {
        "batch_size": micro,
        "fit_memory": is_left_open if given.fit_memory is None else given.fit_memory,
        "global_batch_size": whole,
        "gradient_accumulation_steps": accumulation,
        "num_updates": updates,
        "num_train_steps": updates and updates * accumulation,
    }


def _updates(given: Settings, accumulation: int) -> int | None:
    steps, updates = given.num_train_steps, given.num_updates
    if given.num_epochs is not None:
        if steps or updates:
            other = show("num_updates", updates) if updates else show("num_train_steps", steps)
            raise UserError(f"{show('num_epochs', given.num_epochs)} and {other} exclude each other. Keep one.")
        return None
    if steps is None:
        if updates is None:
            raise UserError("The length of training is missing. Set `num_updates`, `num_epochs` or `num_train_steps`.")
        return updates
    if steps % accumulation:
        raise Impossible(_not_a_multiple("num_train_steps", steps, {"gradient_accumulation_steps": accumulation}))
    if updates is not None and updates * accumulation != steps:
        raise UserError(
            f"{show('num_train_steps', steps)} disagrees with {show('num_updates', updates)}, "
            f"which gives {updates * accumulation}. Remove one of them."
        )
    return steps // accumulation


def _not_a_multiple(key: str, value: int, factors: dict[str, int]) -> str:
    product = math.prod(factors.values())
    named = " times ".join(show(name, factor) for name, factor in factors.items() if factor > 1)
    return f"{show(key, value)} must be a multiple of {named}. Try {max(product, round(value / product) * product)}."


def _learning_rate(given: Settings) -> dict[str, Any]:
    rate, synonym = given.lr_params.initial_lr, given.sharding.learning_rate
    if synonym is not None:
        if "initial_lr" in given.lr_params.model_fields_set and rate != synonym:
            raise UserError(
                f"{show('sharding.learning_rate', synonym)} disagrees with {show('lr_params.initial_lr', rate)}. "
                "They are one setting: keep one."
            )
        rate = synonym
    if given.lr_params.min_lr > rate:
        raise Impossible(
            f"{show('lr_params.min_lr', given.lr_params.min_lr)} is above {show('lr_params.initial_lr', rate)}. "
            "Lower it."
        )
    return {"lr_params.initial_lr": rate, "sharding.learning_rate": None}


def _optimizer_defaults(name: str) -> dict[str, Any]:
    """Also says which keys apply to that optimizer."""
    rule = all_rules()[name.lower()]
    decay = {} if rule.default_decay is None else {"lambda": rule.default_decay, "no_decay": None}
    return {"groups": [], "ema_decay": 0.0} | decay | {each.name: each.default for each in fields(rule)}


def _optimizer(given: Settings) -> dict[str, Any]:
    values = _optimizer_defaults(given.training_optimizer_name) | given.optimizer.model_dump(exclude_unset=True)
    return {f"optimizer.{key}": value for key, value in values.items()}


def _inapplicable(given: Settings, data: Data | None) -> Iterator[Idle]:
    optimizer = given.training_optimizer_name
    applying = _optimizer_defaults(optimizer)
    for key in Optimizer.known_keys():
        if key not in applying:
            instead = ", whose decay is set in `optimizer.groups`" * (key == "lambda")
            yield Idle(f"optimizer.{key}", f"with {show('training_optimizer_name', optimizer)}{instead}")
    if not _optimizer(given).get("optimizer.momentum"):
        yield Idle("optimizer.nesterov", "without `optimizer.momentum`")
    if given.model_path:
        yield Idle("model.args", "without `model.factory` or `model.huggingface`")
    if not given.model.huggingface:
        of_huggingface = ("model.task", "model.fresh_weights", "export_dtype")
        yield from (Idle(key, "without `model.huggingface`") for key in of_huggingface)
    else:
        yield Idle("model.output", "with `model.huggingface`, whose only output is its logits")
    if task := given.model.task_rules:
        present = (key for key in task.idle_keys if data or not key.startswith("data."))
        yield from (Idle(key, f"with {show('model.task', task.name)}") for key in present)
    for other in (each for each in TASKS.values() if each is not task):
        yield from (Idle(key, f"without {show('model.task', other.name)}") for key in other.own_keys if data)
    for loss, rules in losses().items():
        of_others = (key for key in rules.own_keys if key not in given.loss_rules.own_keys)
        yield from (Idle(key, f"without `loss: {loss}`") for key in of_others)
    if not given.loss_rules.has_dropout and given.lora:
        yield Idle("lora.dropout", f"with {show('loss', given.loss)}, which trains without dropout")
    if given.loss_rules.reads_data and data:
        yield from (Idle(f"data.{key}", f"with {show('loss', given.loss)}") for key in _OF_USUAL_READERS)
    if not (given.loss_rules.declared_args or is_function(given.loss)):
        yield Idle("loss_args", f"with {show('loss', given.loss)}")
    if not given.has_test_data and not given.has_validation_data:
        yield Idle("metrics", "without test or validation data")
    if not given.use_mixed_precision:
        yield Idle("use_bfloat16", "without `use_mixed_precision: true`")
    if given.retention.keep_last is None and given.retention.keep_trials is None:
        yield Idle("retention.dry_run", "without `retention.keep_last` or `retention.keep_trials`")
    if not given.tracking.is_on:
        yield Idle("tracking.project", "without `tracking.mlflow` or `tracking.wandb`")
    if given.device == "cpu":
        yield from (
            Idle(key, "with `device: cpu`") for key in ("gpu_mem_limit_in_gb", "allow_tf32", *_OF_TORCH_ON_A_GPU)
        )
    if given.executor == "onnxruntime":
        yield from (Idle(key, "with `executor: onnxruntime`") for key in ("torch_compile", *_OF_TORCH_ON_A_GPU))
    elif given.torch_compile:
        yield Idle("fused_regions", "with `torch_compile: true`")
    if data:
        yield from (Idle(*each) for each in without_effect(data, bool(task and task.has_windows)))
    yield from _switched_off(given)


def _switched_off(given: Settings) -> Iterator[Idle]:
    mode, sharding = given.lr_params.warmup_mode, given.sharding
    scheduling = ["lr_params.warmup_ratio", "lr_params.warmup_updates", "lr_params.start_update"]
    syncing = ["sharding.minimum_parameter_group_size", "sharding.overlap"]
    compressing = ["sharding.enable_gradient_compression", "sharding.compression_method"]
    replicating = [
        "deepspeed_zero.stage",
        "sharding.auto_sync_gradients",
        "sharding.sync_period",
        *syncing,
        *compressing,
    ]
    switches = [
        (given.ranks == 1, "with one rank", ["use_nccl", "sharding.communication_backend", "sharding.timeout"]),
        (given.data_parallel_size == 1, "with `data_parallel_size: 1`", replicating),
        (given.pipeline_parallel_size == 1, "with `pipeline_parallel_size: 1`", ["pipeline_partition_cut_list"]),
        (sharding.auto_sync_gradients, "with `sharding.auto_sync_gradients: true`", ["sharding.sync_period"]),
        (not sharding.auto_sync_gradients, "with `sharding.auto_sync_gradients: false`", syncing),
        (not sharding.enable_gradient_compression, f"without `{compressing[0]}`", compressing[1:]),
        (mode == "None", "with `lr_params.warmup_mode: None`", scheduling),
        (mode in ("None", "Constant"), f"with `lr_params.warmup_mode: {mode}`", ["lr_params.min_lr"]),
        (given.is_perf_test, "with `is_perf_test: true`", ["checkpoints_dir", "log_dir"]),
        (not given.is_perf_test, "without `is_perf_test`", ["perf_test_updates"]),
        (not given.early_stopping.patience, "without `early_stopping.patience`", ["early_stopping.min_delta"]),
        (not given.checkpoints_dir, "without `checkpoints_dir`", ["checkpoint_period", "max_num_checkpoints"]),
        (not given.checkpoint_period, "without `checkpoint_period`", ["checkpoints_dir"]),
        (not given.log_dir, "without `log_dir`", ["scalar_names", "histogram_names"]),
        (not given.histogram_names, "without `histogram_names`", ["histogram_period"]),
    ]
    for applies, reason, affected in switches:
        if applies:
            yield from (Idle(key, reason, switched_off=True) for key in affected)
