"""Every setting, with its type, its default and what it affects. The schema and the reference are made from this."""

import re
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field, create_model

from ortsweep.config.affects import (
    DATA,
    EXPORT,
    GRAPH,
    KERNELS,
    LAYOUT,
    NOTHING,
    PARTITION,
    SCHEDULING,
    SHAPES,
    STEERING,
    WEIGHTS,
    setting,
)
from ortsweep.config.data import Data
from ortsweep.config.losses import USUAL_LOSS, Loss, LossRules, rules_of
from ortsweep.config.metrics import OF_TRAINING, ON_REQUEST, Metric, figures_with, usual_direction
from ortsweep.config.search import Sweep
from ortsweep.config.tasks import SPELLINGS, TASKS, TaskRules
from ortsweep.config.values import (
    AboveZero,
    ClassWeights,
    Count,
    Fraction,
    Functions,
    Location,
    NameOrFolder,
    Names,
    NonNegative,
    Positive,
    Real,
    Section,
    Text,
    Whole,
    flatten,
    one_of,
    tidy_name_or_path,
    typed,
)
from ortsweep.optim.rule import UpdateRule
from ortsweep.optim.rules import all_rules, make_rule

_ALL_LINEAR = "all-linear"
_OF_LENGTH = re.compile("position|seq_len|pad_token_id")

WarmupMode = Annotated[
    Literal["None", "Constant", "Cosine", "CosineAfterWarmup", "Linear", "Poly"],
    one_of("None", "Constant", "Cosine", "CosineAfterWarmup", "Linear", "Poly"),
]
if TYPE_CHECKING:
    Task = str
    OptimizerName = str
else:
    Task = Annotated[Literal[*TASKS], one_of(**SPELLINGS)]
    _RULES = [rule.name for rule in all_rules().values()]
    _SPELLINGS = {f"{name}Optimizer": name for name in _RULES} | {"AdamW": "Adam"}
    OptimizerName = Annotated[Literal[*_RULES], one_of(*_RULES, **_SPELLINGS)]


class Model(Section):
    """A PyTorch or Hugging Face model, which is exported to ONNX."""

    factory: Text | None = setting(
        None, EXPORT, "`file.py:name` or `module:name`: a function or class that builds a `torch.nn.Module`."
    )
    args: Annotated[dict[str, Any], AfterValidator(typed)] = setting(
        {}, EXPORT, "Keyword arguments of the factory, or settings of the Hugging Face model's config."
    )
    huggingface: NameOrFolder | None = setting(
        None, EXPORT, "A Hugging Face model: its name on the Hub, `NAME@REVISION`, or a folder."
    )
    task: Task | None = setting(
        None, EXPORT, "The Hugging Face model's task. The names of transformers' pipelines are other spellings."
    )
    fresh_weights: bool = setting(
        False, EXPORT, "Take only the Hugging Face model's config, and draw its weights from `seed`."
    )
    quantization: Annotated[Literal["nf4", "fp8"], one_of("nf4", "fp8")] | None = setting(
        None, GRAPH, "Holds the frozen linear layers in 4 bits, as QLoRA does, or in 8. It needs `lora`."
    )
    output: Text | None = setting(
        None,
        EXPORT | GRAPH,
        "The output that the loss reads: its name, or its position from 0. Default: `logits`, or else the first.",
    )

    @property
    def task_rules(self) -> TaskRules | None:
        """What goes with the task, if the model is from Hugging Face."""
        return TASKS[self.task] if self.huggingface and self.task else None

    @property
    def length_args(self) -> dict[str, Any]:
        """Those of `args` that may change how many tokens a Hugging Face model takes."""
        return {key: x for key, x in self.args.items() if any(map(_OF_LENGTH.search, flatten({key: x})))}


def _targets(names: list[str]) -> list[str]:
    """PEFT's `all-linear` is the default here."""
    if _ALL_LINEAR in names and len(set(names)) > 1:
        raise ValueError(f"`{_ALL_LINEAR}` stands alone. Remove the other names, or list every layer")
    return [name for name in names if name != _ALL_LINEAR]


class Lora(Section):
    """LoRA, which freezes the model and trains two thin matrices beside each of its linear layers."""

    rank: Positive = setting(8, GRAPH, "The adapters' inner size. Any key of `lora`, or `lora: {}`, turns LoRA on.")
    alpha: AboveZero = setting(16.0, GRAPH, "An adapter's result is multiplied by `alpha / rank`.")
    dropout: Fraction = setting(0.0, GRAPH, "Dropout on each adapter's input.")
    targets: Annotated[Names, AfterValidator(_targets)] = setting(
        [],
        GRAPH,
        "Names or globs of the weights or modules to adapt. Default, or `all-linear`: every linear layer but the head.",
    )


class Group(Section):
    """Some weights, with a learning rate or a decay of their own."""

    weights: Annotated[Names, Field(min_length=1)] = setting(..., WEIGHTS, "Names or globs.")
    lr_scale: NonNegative = setting(1.0, WEIGHTS, "Their factor on the learning rate.")
    weight_decay: NonNegative | None = setting(
        None, WEIGHTS, "Their weight decay, in place of `optimizer.lambda` and `optimizer.no_decay`.", alias="lambda"
    )


class Optimizer(Section):
    """The optimizer's hyperparameters, apart from the learning rate."""

    keys_where_null_is_a_value = ("max_norm",)

    alpha: Fraction | None = setting(None, WEIGHTS, "Adam, LAMB: decay of the first moment. Default 0.9.")
    beta: Fraction | None = setting(None, WEIGHTS, "Adam, LAMB: decay of the second moment. Default 0.999.")
    weight_decay: NonNegative | None = setting(None, WEIGHTS, "Adam, LAMB: weight decay. Default 0.", alias="lambda")
    epsilon: AboveZero | None = setting(None, WEIGHTS, "Default 1e-8 for Adam, 1e-6 for LAMB.")
    max_norm: AboveZero | None = setting(
        None, WEIGHTS, "Clips the global gradient norm. `null`: no clipping. Default 1, and `null` for SGD."
    )
    ratio_min: NonNegative | None = setting(None, WEIGHTS, "LAMB: lower bound of the trust ratio.")
    ratio_max: AboveZero | None = setting(None, WEIGHTS, "LAMB: upper bound of the trust ratio.")
    do_bias_correction: bool | None = setting(None, WEIGHTS, "Adam, LAMB. Default true.")
    weight_decay_mode: Annotated[Whole, Field(ge=0, le=1)] | None = setting(
        None, WEIGHTS, "Adam: 0 decays within the step, as PyTorch's AdamW does; 1 after it. Default 0."
    )
    no_decay: Names | None = setting(
        None, WEIGHTS, "Names or globs of weights without decay. Default: those of fewer than two dimensions."
    )
    momentum: Fraction = setting(0.0, WEIGHTS, "SGD: momentum, as in `torch.optim.SGD`.")
    nesterov: bool = setting(False, WEIGHTS, "SGD: Nesterov's form of the momentum.")
    groups: list[Group] = setting(
        [],
        WEIGHTS,
        "Each is `{weights: [globs], lr_scale: 1, lambda: ...}`. A weight takes its factor on the learning rate and "
        "its decay from the first that names it.",
    )
    ema_decay: Fraction = setting(
        0.0, WEIGHTS, "Above 0, an exponential average of the weights is evaluated and exported in their place."
    )

    def rule_of(self, name: str) -> UpdateRule:
        """Returns the optimizer of that name with these hyperparameters. Raises ValueError if it refuses them."""
        given = {each.name: getattr(self, each.name) for each in fields(all_rules()[name.lower()])}
        return make_rule(name, **{key: x for key, x in given.items() if x is not None or key == "max_norm"})


if not TYPE_CHECKING:  # the section also gets the keys that rules declare with `new_key`
    _KINDS = {bool: bool, int: Whole, float: Real, str: Text}
    _NEW_KEYS = {
        each.name: (_KINDS[each.type] | None, setting(None, WEIGHTS, each.metadata["meaning"]))
        for rule in all_rules().values()
        for each in fields(rule)
        if each.metadata
    }
    Optimizer = create_model("Optimizer", __base__=Optimizer, __doc__=Optimizer.__doc__, **_NEW_KEYS)


class LearningRate(Section):
    """The learning rate and its schedule."""

    initial_lr: NonNegative = setting(
        0.01,
        WEIGHTS,
        "The learning rate. With a schedule, the value to which warm-up rises. "
        "A Hugging Face model gets 2e-5, or 2e-4 under LoRA.",
    )
    warmup_ratio: Fraction = setting(0.0, WEIGHTS, "Share of the updates over which the rate rises from 0.")
    warmup_updates: Count = setting(0, WEIGHTS, "The same as a number of updates, in place of `warmup_ratio`.")
    warmup_mode: WarmupMode = setting(
        "None", WEIGHTS, "The schedule. `None`: no warm-up and no decay. `CosineAfterWarmup` is transformers' cosine."
    )
    min_lr: NonNegative = setting(0.0, WEIGHTS, "The rate to which the schedule decays.")
    start_update: Count = setting(0, WEIGHTS, "The schedule covers the updates after this one.")
    feed_name: Text = setting("Learning_Rate", NOTHING, "A further name for `learning_rate` in `scalar_names`.")


class Zero(Section):
    """ZeRO, which divides the optimizer's state among the data-parallel replicas."""

    stage: Annotated[Whole, Field(ge=0, le=3)] = setting(
        0, LAYOUT, "1 splits the moments among the replicas, 2 the gradients too, and 3 also the weights."
    )


class Sharding(Section):
    """How the ranks communicate."""

    communication_backend: Text | None = setting(
        None, SCHEDULING, "`gloo`, `nccl`, `mpi`, `in_memory` or `module:factory`. Default: by `use_nccl`, else gloo."
    )
    auto_sync_gradients: bool = setting(True, LAYOUT, "Average the replicas' gradients in every update.")
    sync_period: Positive = setting(
        1, LAYOUT, "With `auto_sync_gradients: false`: updates between averagings of the replicas' weights."
    )
    enable_gradient_compression: bool = setting(False, LAYOUT, "Send compressed gradients.")
    compression_method: Annotated[Literal["bfloat16", "powersgd"], one_of("bfloat16", "powersgd")] = setting(
        "bfloat16",
        LAYOUT,
        "`bfloat16` halves the bytes sent; `powersgd` sends low-rank factors. What is lost goes into the next update.",
    )
    overlap: bool | None = setting(
        None,
        SCHEDULING,
        "Send gradients during the backward pass. Default: true on a GPU, false on a CPU. "
        "`false` also stops ZeRO stage 3 from gathering weights ahead.",
    )
    timeout: AboveZero = setting(1800.0, NOTHING, "Seconds that a rank waits for another before the trial fails.")
    minimum_parameter_group_size: Positive = setting(1024, LAYOUT, "Elements in a message, at least.")
    learning_rate: NonNegative | None = setting(None, NOTHING, "Another spelling of `lr_params.initial_lr`.")


class Retention(Section):
    """Which checkpoints pruning keeps."""

    keep_last: Positive | None = setting(
        None, NOTHING, "Newest checkpoints that pruning keeps, the final one included. Default: all."
    )
    keep_best: Positive = setting(
        1, NOTHING, "How many of the best-scoring checkpoints also stay, during and after training."
    )
    keep_trials: Positive | None = setting(
        None, NOTHING, "Best trials that keep their checkpoints. The rest keep only their model. Default: all."
    )
    dry_run: bool = setting(False, NOTHING, "List what pruning would remove, and remove nothing.")


class Tracking(Section):
    """Experiment trackers, which get a copy of each trial's settings, curves and figures."""

    mlflow: Text | None = setting(
        None, NOTHING, "MLflow's tracking URI, such as `sqlite:///mlflow.db` or a server's URL."
    )
    wandb: Annotated[Literal["online", "offline"], one_of("online", "offline")] | None = setting(
        None, NOTHING, "Track in Weights & Biases, in this mode."
    )
    project: Text | None = setting(None, NOTHING, "The experiment or project there. Default: `model_name`.")

    @property
    def is_on(self) -> bool:
        return bool(self.mlflow or self.wandb)


class EarlyStopping(Section):
    """Ends a trial whose validation figure no longer improves."""

    patience: Count = setting(0, WEIGHTS, "Evaluations without improvement on the validation data. 0: never stop.")
    min_delta: NonNegative = setting(0.0, WEIGHTS, "A smaller gain is no improvement.")


class Settings(Section):
    """An ortsweep config."""

    model_name: Text | None = setting(None, NOTHING, "Shown in the report. Default: from the file or model's name.")
    model_path: Location | None = setting(None, GRAPH, "An ONNX file. Give this or `model`.")
    model: Model = Model()
    loss: Loss = setting(
        USUAL_LOSS,
        EXPORT | GRAPH,
        "Compares the model's output with `labels`. With `model`, the output is itself the loss. "
        "[Your own](../docs/losses.md#your-own-loss) is `file.py:function`.",
    )
    loss_args: Annotated[dict[str, Any], AfterValidator(typed)] = setting(
        {}, WEIGHTS, "What the loss takes, such as `beta` for `dpo`."
    )
    class_axis: Whole | None = setting(
        None, GRAPH, "The output's axis of classes: 1 as in PyTorch, or -1. Default: the one that fits the labels."
    )
    label_smoothing: Fraction = setting(
        0.0, GRAPH, "In training, this share of each label is spread over all classes, as in PyTorch's cross-entropy."
    )
    class_weights: ClassWeights = setting(
        [], GRAPH, "In training, a weight for each class. `balanced` gives all classes the same weight in total."
    )
    allow_mismatch: bool = setting(
        False, NOTHING, "Train even if the compiled model differs from the original. The report then says so."
    )
    weights_to_train: Names = setting(
        [], GRAPH, "Names or globs. Only these are trained. With `lora`, they train beside the adapters."
    )
    weights_not_to_train: Names = setting([], GRAPH, "Names or globs. These are frozen.")
    lora: Lora | None = None

    train_data_dir: Location | None = setting(None, DATA, "A folder of ready `.pb` shards. Give this or `data`.")
    test_data_dir: Location | None = setting(None, NOTHING, "Ready shards to evaluate on.")
    validation_data_dir: Location | None = setting(None, STEERING, "Ready shards by which trials are chosen.")
    data: Data | None = None
    input_name_map: dict[Text, Text] = setting(
        {}, EXPORT | GRAPH, "Tensor name in the shards: input name in the model."
    )
    shuffle_data: bool = setting(True, WEIGHTS, "A new order in each epoch. `false`: file order, wrapping around.")
    seed: Annotated[Count, Field(lt=2**63)] = setting(
        0, EXPORT, "Seeds new weights, the order of the samples, and dropout."
    )
    output_dir: Location = setting("results", NOTHING, "Where all results go.")

    batch_size: Positive | None = setting(None, SCHEDULING, "Samples in a micro-batch on one replica.")
    fit_memory: bool | None = setting(
        None,
        NOTHING,
        "If the trial is predicted not to fit, take smaller micro-batches, and then recompute. Default: true if "
        "neither `batch_size` nor `gradient_accumulation_steps` is given.",
    )
    num_train_steps: Positive | None = setting(
        None,
        NOTHING,
        "Length of training, in micro-batches on each replica. A multiple of `gradient_accumulation_steps`.",
    )
    gradient_accumulation_steps: Positive = setting(1, NOTHING, "Micro-batches in an update.")
    global_batch_size: Positive | None = setting(
        None, WEIGHTS, "Samples in an update, over all replicas. Without `batch_size`, a Hugging Face model gets 8."
    )
    num_updates: Positive | None = setting(None, WEIGHTS, "Weight updates in all, in place of `num_train_steps`.")
    num_epochs: AboveZero | None = setting(
        None,
        WEIGHTS,
        "Passes over the data, rounded up to whole updates. A Hugging Face model's default length is 1.",
    )

    training_optimizer_name: OptimizerName = setting(
        "SGD",
        WEIGHTS,
        "Also `AdamW`, `SGDOptimizer`, `AdamOptimizer`, `LambOptimizer`, in any letter case. "
        "A Hugging Face model gets Adam.",
    )
    optimizer: Optimizer = Optimizer()
    lr_params: LearningRate = LearningRate()

    use_mixed_precision: bool = setting(
        False,
        GRAPH,
        "Compute in float16, with float32 master weights. A Hugging Face model gets bfloat16 on a GPU that has it.",
    )
    use_bfloat16: bool = setting(False, GRAPH, "With `use_mixed_precision`: bfloat16 in place of float16.")
    loss_scale: NonNegative = setting(1.0, WEIGHTS, "Factor on the loss in the backward pass. 0: dynamic.")
    recompute_activations: bool = setting(
        False, SCHEDULING, "Keep only each block's input, and run the block again in the backward pass, to save memory."
    )
    skip_padding: bool = setting(
        True, SHAPES, "Run texts without the padding at their end, if the guard finds that this changes nothing."
    )

    data_parallel_size: Positive = setting(1, LAYOUT, "Replicas of the model.")
    horizontal_parallel_size: Positive = setting(1, PARTITION, "Ranks that share each block (tensor parallelism).")
    pipeline_parallel_size: Positive = setting(1, PARTITION, "Pipeline stages.")
    pipeline_partition_cut_list: list[Names] = setting(
        [], PARTITION, "The tensors at each cut between stages. Default: balanced by cost."
    )
    deepspeed_zero: Zero = Zero()
    use_nccl: bool = setting(False, NOTHING, "Communicate through NCCL.")
    sharding: Sharding = Sharding()
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", NOTHING, "`auto` takes a GPU where one is usable; `cuda` without one is an error."
    )
    gpu_mem_limit_in_gb: Real = setting(-1.0, NOTHING, "Limit of a rank's GPU memory. -1: no limit.")
    executor: Annotated[Literal["auto", "onnxruntime", "torch"], one_of("auto", "onnxruntime", "torch")] = setting(
        "auto", KERNELS, "What runs the graph. `auto`: torch on a GPU, and for bfloat16 on a CPU that has it."
    )
    fused_regions: bool = setting(True, KERNELS, "On a GPU, compile what lies between the products into few kernels.")
    cuda_graphs: bool = setting(True, KERNELS, "On a GPU, record the kernels of a micro-batch, and launch them as one.")
    torch_compile: bool = setting(False, KERNELS, "Take the torch executor, with fused regions also on a CPU.")
    allow_tf32: bool = setting(False, KERNELS, "On a GPU, float32 products may round their operands to TF32.")
    deterministic: bool = setting(True, KERNELS, "`false` allows faster GPU kernels, whose sums or dropout masks vary.")

    checkpoints_dir: Location | None = setting(None, NOTHING, "Periodic checkpoints go to `<this>/<trial>/`.")
    checkpoint_period: Count = setting(
        0, NOTHING, "Updates between periodic checkpoints. Needs `checkpoints_dir`. 0: none."
    )
    max_num_checkpoints: Positive = setting(
        1, NOTHING, "How many of the newest periodic checkpoints stay during training."
    )
    checkpoint_to_load_path: Location | None = setting(
        None, WEIGHTS, "A `checkpoint_<update>` folder to continue from: weights, optimizer and update count."
    )
    retention: Retention = Retention()
    metrics: Functions = setting(
        {},
        NOTHING,  # the store hashes them, with their code
        "Further figures. Name: `file.py:function` of outputs and labels, or `roc_auc` or `top5_accuracy`.",
    )
    evaluation_period: Count = setting(0, STEERING, "Updates between evaluations. 0: only at the end.")
    early_stopping: EarlyStopping = EarlyStopping()
    export_best_weights: bool = setting(
        False, WEIGHTS, "`model.onnx` gets the weights that did best on the validation data, and not the last."
    )
    export_dtype: Annotated[Literal["float32", "source"], one_of("float32", "source")] | None = setting(
        None,
        NOTHING,
        "Of the weights in `best/huggingface/`. `source` is the type of the pretrained model. Default: `float32`, or "
        "`source` for a model of over 8 GB in float32.",
    )
    log_dir: Location | None = setting(None, NOTHING, "TensorBoard events go to `<this>/<trial>/`.")
    scalar_names: Names = setting(["loss", "learning_rate"], NOTHING, "Columns of `metrics.csv` to log there.")
    histogram_names: Names = setting([], NOTHING, "`weights`, `gradients`, or names or globs of tensors to log there.")
    histogram_period: Positive = setting(100, NOTHING, "Updates between histograms. The first and last have one too.")
    tracking: Tracking = Tracking()
    # A speed test keeps no state, so it must not pass for the real run, nor replace it.
    is_perf_test: bool = setting(False, WEIGHTS, "Measure speed only: short trials, one at a time, that keep no state.")
    perf_test_updates: Annotated[Whole, Field(ge=4)] = setting(
        20, WEIGHTS, "The number of updates in each trial of a speed test."
    )

    sweep: Sweep = Sweep()

    @property
    def ranks(self) -> int:
        return self.data_parallel_size * self.horizontal_parallel_size * self.pipeline_parallel_size

    @property
    def spreads_the_model(self) -> bool:
        """Whether no rank holds all the weights, so that evaluation needs all ranks too."""
        return self.ranks > (1 if self.deepspeed_zero.stage == 3 else self.data_parallel_size)

    @property
    def backend(self) -> str:
        """The name of the communication backend. The settings of a single rank name none."""
        return self.sharding.communication_backend or "gloo"

    @property
    def is_partitioned(self) -> bool:
        """Whether the model is split over ranks. Only the compiler can tell whether such a layout is possible."""
        return self.ranks > self.data_parallel_size

    @property
    def is_bound_to_torch(self) -> bool:
        """Whether the torch executor runs, whatever the machine."""
        return self.executor == "torch" or self.torch_compile

    def fuses_on(self, device_type: str) -> bool:
        """Whether the torch executor compiles regions there."""
        return self.torch_compile or (self.fused_regions and device_type == "cuda")

    @property
    def has_test_data(self) -> bool:
        if self.data is None:
            return self.test_data_dir is not None
        return self.data.test is not None or self.data.test_fraction > 0

    @property
    def update_rule(self) -> UpdateRule:
        return self.optimizer.rule_of(self.training_optimizer_name)

    @property
    def has_validation_data(self) -> bool:
        if self.data is None:
            return self.validation_data_dir is not None
        return self.data.validation is not None or self.data.validation_fraction > 0

    @property
    def is_steered_by_validation(self) -> bool:
        """Whether the evaluations during training decide which weights the trial ends with."""
        return bool(self.early_stopping.patience or self.export_best_weights)

    @property
    def loss_rules(self) -> LossRules:
        return rules_of(self.loss)

    @property
    def teacher(self) -> str | None:
        """The name or folder in `loss_args.teacher`, if the loss takes one."""
        name = self.loss_args.get("teacher") if self.loss_rules.takes_teacher else None
        return tidy_name_or_path(name) if isinstance(name, str) and name.strip() else None

    @property
    def has_own_metrics(self) -> bool:
        """Whether a trial runs the user's code."""
        return any(function not in ON_REQUEST for function in self.metric_functions.values())

    @property
    def metric_functions(self) -> dict[str, str]:
        """`metrics`, and a built-in one that only `sweep.metric` asks for."""
        name = self.sweep.metric.removeprefix("validation_")
        return ({name: name} if name in ON_REQUEST else {}) | self.metrics

    @property
    def figures(self) -> tuple[str, ...]:
        """The names of the figures that a trial may have."""
        return figures_with(self.metric_functions)

    @property
    def ranking_function(self) -> str | None:
        """The name in `metric_functions` that ranks the trials, if one does."""
        name = self.sweep.metric.removeprefix("validation_")
        return name if name in self.metric_functions else None

    @property
    def meant_metric(self) -> str:
        """`sweep.metric`, or the function that has this name under `metrics`."""
        return self.metric_functions[name] if (name := self.ranking_function) else self.sweep.metric

    @property
    def metric(self) -> Metric:
        """The figure that ranks the trials."""
        return Metric(self.sweep.metric, self.sweep.direction or usual_direction(self.meant_metric))

    @property
    def watched_metric(self) -> Metric:
        """The figure that ranks one trial's evaluations during training."""
        if self.metric.name not in OF_TRAINING:
            return self.metric
        return Metric("validation_loss" if self.has_validation_data else "test_loss", "min")
