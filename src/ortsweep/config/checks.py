"""Checks that span several keys."""

import math

from ortsweep.config import metrics
from ortsweep.config.backends import check_backend_name
from ortsweep.config.data import Data, held_share
from ortsweep.config.losses import USUAL_LOSS
from ortsweep.config.search import MOST_RANKS
from ortsweep.config.settings import LearningRate, Settings
from ortsweep.config.tasks import TASKS, TASKS_OF_FIGURE
from ortsweep.config.values import show
from ortsweep.errors import Impossible, UserError, suggest

METRICS_COLUMNS = ("update", "loss", "learning_rate", "grad_norm", "loss_scale", "seconds")


def check(settings: Settings) -> None:
    """Raises UserError if the settings contradict each other."""
    _check_layout(settings)
    _check_model(settings)
    _check_loss_args(settings)
    _check_teacher(settings)
    _check_data(settings)
    _check_metric_functions(settings)
    _check_evaluation(settings)
    _check_bounds(settings)
    _check_logging(settings)


def check_warmup(schedule: LearningRate, total_updates: int | None) -> None:
    """Raises UserError if warm-up is given twice, or outlasts training. Without `total_updates`, it cannot tell."""
    warmup = show("lr_params.warmup_updates", schedule.warmup_updates)
    if schedule.warmup_updates and schedule.warmup_ratio:
        raise UserError(
            f"{warmup} and {show('lr_params.warmup_ratio', schedule.warmup_ratio)} exclude each other. Keep one."
        )
    if schedule.warmup_mode == "None" or total_updates is None:
        return
    if schedule.warmup_updates > (scheduled := total_updates - schedule.start_update) > 0:
        raise Impossible(f"{warmup} is more than the {scheduled} updates of the schedule. Lower it, or train longer.")


def check_update_rule(settings: Settings) -> None:
    """Raises Impossible if the optimizer refuses its hyperparameters or the layout. The settings must be resolved."""
    optimizer = show("training_optimizer_name", settings.training_optimizer_name)
    try:
        rule = settings.update_rule
    except ValueError as error:
        raise Impossible(f"With {optimizer}, optimizer.{error}") from None
    for key, value, is_splitting in (
        ("deepspeed_zero.stage", settings.deepspeed_zero.stage, settings.deepspeed_zero.stage > 0),
        ("horizontal_parallel_size", settings.horizontal_parallel_size, settings.horizontal_parallel_size > 1),
    ):
        if rule.needs_whole_matrices and is_splitting:
            raise Impossible(f"{optimizer} needs whole matrices, and {show(key, value)} splits them. Change one.")


def _check_layout(settings: Settings) -> None:
    if settings.ranks > MOST_RANKS:
        raise Impossible(
            "`data_parallel_size` times `horizontal_parallel_size` times `pipeline_parallel_size` is more than "
            f"{MOST_RANKS:,} ranks. Lower them."
        )
    stage = settings.deepspeed_zero.stage
    if stage and not (settings.use_nccl or settings.sharding.communication_backend):
        raise UserError(
            f"{show('deepspeed_zero.stage', stage)} needs a way to communicate. "
            "Set `use_nccl: true` or `sharding.communication_backend`, or use stage 0."
        )
    sharding, zero = settings.sharding, show("deepspeed_zero.stage", stage)
    if backend := sharding.communication_backend:
        check_backend_name(backend)
        if settings.use_nccl and backend != "nccl":
            raise UserError(
                f"`use_nccl: true` disagrees with {show('sharding.communication_backend', backend)}. Keep one."
            )
    if settings.device == "cpu" and (settings.use_nccl or backend == "nccl"):
        raise UserError(
            "NCCL needs GPUs, and does not go with `device: cpu`. Set `sharding.communication_backend: gloo`."
        )
    manual = "`sharding.auto_sync_gradients: false`"
    if stage and not sharding.auto_sync_gradients:
        raise Impossible(f"With {zero} a replica updates only its slice, so {manual} cannot work. Drop one.")
    if sharding.enable_gradient_compression and not sharding.auto_sync_gradients:
        raise Impossible(
            f"With {manual} no gradients are sent, so `sharding.enable_gradient_compression` has none. Drop one."
        )
    if settings.optimizer.ema_decay and settings.data_parallel_size > 1 and not sharding.auto_sync_gradients:
        raise Impossible(f"With {manual} the replicas' weights differ, so `optimizer.ema_decay` cannot work. Drop one.")
    if stage and sharding.enable_gradient_compression and sharding.compression_method == "powersgd":
        raise Impossible(
            f"{zero} cuts through the matrices that `sharding.compression_method: powersgd` factors. Use bfloat16."
        )
    cuts, stages = settings.pipeline_partition_cut_list, settings.pipeline_parallel_size
    if cuts and stages > 1 and (len(cuts) != stages - 1 or not all(cuts)):
        raise Impossible(
            f"{show('pipeline_partition_cut_list', cuts)} does not fit {show('pipeline_parallel_size', stages)}, which "
            f"needs {stages - 1} lists of tensor names. Give that many, or none for balanced cuts."
        )


def _check_model(settings: Settings) -> None:
    factory = settings.model.factory
    ways = {
        "model_path": settings.model_path,
        "model.factory": factory,
        "model.huggingface": settings.model.huggingface,
    }
    given = [show(key, value) for key, value in ways.items() if value]
    if len(given) > 1:
        raise UserError(f"{' and '.join(given)}: keep one.")
    if not given:
        raise UserError(
            "There is no model. Set `model_path` to an ONNX file, `model.factory` to module:function, "
            "or `model.huggingface` to a name."
        )
    if settings.model.huggingface:
        _check_task(settings)
    if factory and not all(factory.rpartition(":")):
        raise UserError(f"{show('model.factory', factory)} is not valid: write module:function.")
    if settings.weights_to_train and settings.weights_not_to_train:
        raise UserError(
            f"{show('weights_to_train', settings.weights_to_train)} and "
            f"{show('weights_not_to_train', settings.weights_not_to_train)} exclude each other. Keep one."
        )


def _check_task(settings: Settings) -> None:
    if (task := settings.model.task_rules) is None:
        raise UserError(f"`model.task` is missing. Set it to one of {', '.join(TASKS)}.")
    tasks = settings.loss_rules.tasks
    if task.usual_loss != USUAL_LOSS if tasks is None else task.name not in tasks:
        raise UserError(
            f"{show('loss', settings.loss)} does not go with {show('model.task', task.name)}. Use {task.usual_loss}."
        )


def _check_data(settings: Settings) -> None:
    if settings.data is None and settings.train_data_dir is None:
        raise UserError("There is no data. Set `data.train` to a file, or `train_data_dir` to a folder of .pb shards.")
    for key in ("train_data_dir", "validation_data_dir", "test_data_dir"):
        if settings.data and (folder := getattr(settings, key)):
            raise UserError(f"{show(key, folder)} and `data` exclude each other. Keep one.")
    targets = list(settings.input_name_map.values())
    if len(set(targets)) < len(targets):
        raise UserError(f"{show('input_name_map', settings.input_name_map)} feeds one input twice. Keep one entry.")


def _check_metric_functions(settings: Settings) -> None:
    measured = [*settings.loss_rules.figures, *(task.figures if (task := settings.model.task_rules) else ())]
    for name, function in settings.metric_functions.items():
        setting = show(f"metrics.{name}", function) if name in settings.metrics else show("sweep.metric", name)
        is_built_in = function in metrics.ON_REQUEST
        if name == function and name in metrics.on_test_data():
            raise UserError(f"{setting} is measured without asking, wherever it fits the loss. Remove it.")
        if not is_built_in and not all(function.rpartition(":")):
            raise UserError(
                f"{setting} is not valid: write `name: file.py:function`, or one of {', '.join(metrics.ON_REQUEST)}."
            )
        if not metrics.is_free(name, measured):
            raise UserError(
                f"{setting} cannot have that name. Choose one of letters, digits and _ that the results do not use "
                "yet, and that neither starts with validation_ or test_ nor ends with _id."
            )
        if not settings.loss_rules.has_labels or not metrics.is_measured(function, settings.loss):
            raise UserError(f"{setting} cannot be measured with `loss: {settings.loss}`. Remove it.")
        if name == settings.ranking_function and not is_built_in and not settings.sweep.direction:
            raise UserError(f"{show('sweep.metric', name)} needs `sweep.direction`. Set it to max or min.")


def _check_evaluation(settings: Settings) -> None:
    metric, setting = settings.sweep.metric, show("sweep.metric", settings.sweep.metric)
    if metric not in settings.figures:
        raise UserError(f"{setting} is not valid. {suggest(metric, [*settings.figures, *metrics.ON_REQUEST], 24)}")
    if not metrics.is_measured(settings.meant_metric, settings.loss):
        raise UserError(f"{setting} is not measured with `loss: {settings.loss}`. Use test_loss.")
    if (tasks := TASKS_OF_FIGURE.get(settings.meant_metric.removeprefix("validation_"))) and (
        settings.model.task not in tasks or not settings.data
    ):
        named = " or ".join(show("model.task", task) for task in tasks)
        raise UserError(f"{setting} is measured only with {named}, and on `data`. Use test_loss.")
    choosing = {"early_stopping.patience": settings.early_stopping.patience}
    choosing["export_best_weights"] = settings.export_best_weights
    chosen = [show(key, value) for key, value in choosing.items() if value]
    if chosen and not settings.evaluation_period:
        raise UserError(f"{chosen[0]} needs evaluations during training. Set `evaluation_period`.")
    if settings.has_validation_data:
        return
    for needing in chosen + [setting] * metric.startswith("validation_"):
        raise UserError(f"{needing} needs validation data. Set `data.validation_fraction` or `validation_data_dir`.")
    if settings.has_test_data:
        return
    remedy = "needs test data. Set `test_data_dir`, `data.test` or `data.test_fraction`, or remove the key."
    if settings.evaluation_period:
        raise UserError(f"{show('evaluation_period', settings.evaluation_period)} {remedy}")
    if "metric" in settings.sweep.model_fields_set and metric not in metrics.OF_TRAINING:
        raise UserError(f"{setting} {remedy}")


def _check_bounds(settings: Settings) -> None:
    low, high = settings.optimizer.ratio_min, settings.optimizer.ratio_max
    if low is not None and high is not None and low > high:
        raise Impossible(f"{show('optimizer.ratio_min', low)} is above {show('optimizer.ratio_max', high)}. Lower it.")
    if (start := settings.lr_params.start_update) and not settings.checkpoint_to_load_path:
        raise UserError(f"{show('lr_params.start_update', start)} needs `checkpoint_to_load_path`. Set it, or neither.")
    if (limit := settings.gpu_mem_limit_in_gb) <= 0 and limit != -1:
        raise UserError(f"{show('gpu_mem_limit_in_gb', limit)} is not valid: it must be above 0, or -1 for no limit.")


def _check_logging(settings: Settings) -> None:
    known = [*METRICS_COLUMNS[1:], settings.lr_params.feed_name]
    for name in settings.scalar_names:
        if name not in known:
            raise UserError(f"{show('scalar_names', name)} is not a scalar that is recorded. {suggest(name, known)}")
    if {"{", "}"} & set(settings.output_dir):
        raise UserError(
            f"{show('output_dir', settings.output_dir)}: Snakemake takes braces for wildcards. Remove them."
        )


def _check_loss_args(settings: Settings) -> None:
    """Only importing a function tells what it takes. Under a loss that takes none, `resolve` finds the key idle."""
    known = (rules := settings.loss_rules).declared_args
    for name, value in settings.loss_args.items() if known else ():
        setting = show(f"loss_args.{name}", value)
        if name not in known:
            raise UserError(f"{setting} is no argument of {show('loss', settings.loss)}. {suggest(name, known)}")
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if name in rules.shares and not (is_number and 0 <= value <= 1):
            raise UserError(f"{setting} is not valid: it must be a number from 0 to 1.")
        if name in rules.args and name not in rules.shares and not (is_number and 0 < value < math.inf):
            raise UserError(f"{setting} is not valid: it must be a number above 0.")


def _check_teacher(settings: Settings) -> None:
    if not settings.loss_rules.takes_teacher:
        return
    if not settings.model.huggingface:
        raise UserError(f"{show('loss', settings.loss)} needs a student in `model.huggingface`. Name one there.")
    if not settings.teacher:
        raise UserError(
            f"{show('loss', settings.loss)} needs `loss_args.teacher`. Set it to a Hugging Face model's name or folder."
        )
    if (given := settings.loss_args.get("teacher_quantization")) not in (None, "nf4", "fp8"):
        raise UserError(f"{show('loss_args.teacher_quantization', given)} is not valid: it must be nf4 or fp8.")


def check_groups(settings: Settings, data: Data | None) -> None:
    """Refuses what would part the samples that the loss keeps together, if the reader knows of no groups."""
    if (rules := settings.loss_rules).together == 1 or rules.reads_data or not data:
        return
    if (task := settings.model.task_rules) and task.usual_loss == settings.loss:
        return
    keeps = f"{show('loss', settings.loss)} keeps groups of {rules.together} samples together"
    for part in (part for part in ("validation", "test") if held_share(data, part)):
        raise UserError(f"{keeps}, which `data.{part}_fraction` would part. Set it to 0, or give `data.{part}`.")
    if data.missing == "drop":
        raise UserError(f"{keeps}, which `data.missing: drop` would part. Remove the incomplete groups instead.")
