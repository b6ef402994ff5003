"""Every setting, with its type and default. The JSON schema and the reference table are generated from this."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ortsweep.config.data import Data
from ortsweep.config.search import Sweep
from ortsweep.config.values import (
    AboveZero,
    Count,
    Fraction,
    Location,
    NameOrFolder,
    Names,
    NonNegative,
    Positive,
    Real,
    Section,
    Text,
    Whole,
    one_of,
    typed,
)

Loss = Literal["cross_entropy", "mse", "l1", "bce_with_logits", "model"]
OptimizerName = Annotated[
    Literal["SGD", "Adam", "Lamb"],
    one_of("SGD", "Adam", "Lamb", SGDOptimizer="SGD", AdamOptimizer="Adam", LambOptimizer="Lamb"),
]
WarmupMode = Annotated[
    Literal["None", "Constant", "Cosine", "Linear", "Poly"], one_of("None", "Constant", "Cosine", "Linear", "Poly")
]
_TASK_SPELLINGS = {
    "causal_lm": ["causal_lm", "causallm", "clm", "causal_language_modeling", "text_generation"],
    "sequence_classification": ["sequence_classification", "seq_cls", "text_classification", "classification"],
}
Task = Annotated[
    Literal["causal_lm", "sequence_classification"],
    one_of(
        **{
            spelling.replace("_", separator): task
            for task, spellings in _TASK_SPELLINGS.items()
            for spelling in spellings
            for separator in "_- "
        }
    ),
]


class Model(Section):
    factory: Text | None = Field(None, description="`module:function` that returns a `torch.nn.Module`.")
    args: Annotated[dict[str, Any], AfterValidator(typed)] = Field(
        {}, description="Keyword arguments of the factory, or settings of the Hugging Face model's config."
    )
    huggingface: NameOrFolder | None = Field(
        None, description="A Hugging Face model: its name on the Hub, `NAME@REVISION`, or a folder."
    )
    task: Task | None = Field(None, description="That model's head. Also `text-generation`, `text-classification`.")


class Optimizer(Section):
    keys_where_null_is_a_value = ("max_norm",)

    alpha: Fraction | None = Field(None, description="Adam, LAMB: decay of the first moment. Default 0.9.")
    beta: Fraction | None = Field(None, description="Adam, LAMB: decay of the second moment. Default 0.999.")
    weight_decay: NonNegative | None = Field(None, alias="lambda", description="Adam, LAMB: weight decay. Default 0.")
    epsilon: AboveZero | None = Field(None, description="Default 1e-8 for Adam, 1e-6 for LAMB.")
    max_norm: AboveZero | None = Field(
        None, description="Clips the global gradient norm. `null`: no clipping. Default 1, and `null` for SGD."
    )
    ratio_min: NonNegative | None = Field(None, description="LAMB: lower bound of the trust ratio.")
    ratio_max: AboveZero | None = Field(None, description="LAMB: upper bound of the trust ratio.")
    do_bias_correction: bool | None = Field(None, description="Adam, LAMB. Default true.")
    weight_decay_mode: Annotated[Whole, Field(ge=0, le=1)] | None = Field(
        None, description="Adam: 0 decays within the step, as PyTorch's AdamW does; 1 after it. Default 0."
    )
    no_decay: Names | None = Field(
        None, description="Names or globs of weights without decay. Default: those of fewer than two dimensions."
    )


class LearningRate(Section):
    initial_lr: NonNegative = Field(0.01, description="The rate at the end of warm-up.")
    warmup_ratio: Fraction = Field(0.0, description="Share of the updates over which the rate rises from 0.")
    warmup_mode: WarmupMode = Field("None", description="The schedule. `None`: no warm-up and no decay.")
    min_lr: NonNegative = Field(0.0, description="The rate to which Cosine, Linear and Poly decay.")
    start_update: Count = Field(0, description="The schedule covers the updates after this one.")
    feed_name: Text = Field("Learning_Rate", description="A further name for `learning_rate` in `scalar_names`.")


class Zero(Section):
    stage: Annotated[Whole, Field(ge=0, le=2)] = Field(
        0, description="1 splits the moments among the replicas, and 2 the gradients too."
    )


class Sharding(Section):
    communication_backend: Text | None = Field(
        None, description="`gloo`, `nccl`, `mpi`, `in_memory` or `module:factory`. Default: by `use_nccl`, else gloo."
    )
    auto_sync_gradients: bool = Field(True, description="Average the replicas' gradients in every update.")
    sync_period: Positive = Field(1, description="Otherwise, updates between averages of their weights.")
    enable_gradient_compression: bool = Field(False, description="Send compressed gradients.")
    compression_method: Annotated[Literal["bfloat16", "powersgd"], one_of("bfloat16", "powersgd")] = Field(
        "bfloat16", description="Half the bytes, or far fewer by low-rank factors. Both keep the error for later."
    )
    overlap: bool | None = Field(
        None, description="Send gradients during the backward pass. Default: true on a GPU, false on a CPU."
    )
    timeout: AboveZero = Field(1800.0, description="Seconds that a rank waits for another before the trial fails.")
    minimum_parameter_group_size: Positive = Field(1024, description="Elements in a message, at least.")
    learning_rate: NonNegative | None = Field(None, description="Another spelling of `lr_params.initial_lr`.")


class Retention(Section):
    keep_last: Positive | None = Field(
        None, description="Newest checkpoints that pruning keeps, the final one included. Default: all."
    )
    keep_best: Positive = Field(1, description="Best evaluated checkpoints that pruning and rotation keep.")
    keep_trials: Positive | None = Field(
        None, description="Best trials that keep their checkpoints. The rest keep only their model. Default: all."
    )
    dry_run: bool = Field(False, description="List what pruning would remove, and remove nothing.")


class EarlyStopping(Section):
    patience: Count = Field(0, description="Evaluations without improvement on the validation data. 0: never stop.")
    min_delta: NonNegative = Field(0.0, description="A smaller gain is no improvement.")


class Settings(Section):
    """An ortsweep config."""

    model_name: Text | None = Field(None, description="Shown in the report. Default: from the file or model's name.")
    model_path: Location | None = Field(None, description="An ONNX file. Give this or `model`.")
    model: Model = Model()
    loss: Loss = Field("cross_entropy", description="On the first output and `labels`. `model`: that output is it.")
    weights_to_train: Names = Field([], description="Names or globs. Only these are trained.")
    weights_not_to_train: Names = Field([], description="Names or globs. These are frozen.")

    train_data_dir: Location | None = Field(None, description="A folder of ready `.pb` shards. Give this or `data`.")
    test_data_dir: Location | None = Field(None, description="Ready shards to evaluate on.")
    validation_data_dir: Location | None = Field(None, description="Ready shards by which trials are chosen.")
    data: Data | None = None
    input_name_map: dict[Text, Text] = Field({}, description="Tensor name in the shards: input name in the model.")
    shuffle_data: bool = Field(True, description="A new order in each epoch. `false`: file order, wrapping around.")
    seed: Annotated[Count, Field(lt=2**63)] = Field(0, description="Fresh weights, the order, and dropout.")
    output_dir: Location = Field("results", description="Where all results go.")

    batch_size: Positive | None = Field(None, description="Samples in a micro-batch on one replica.")
    num_train_steps: Positive | None = Field(None, description="Micro-batches on each replica; a multiple of the next.")
    gradient_accumulation_steps: Positive = Field(1, description="Micro-batches in an update.")
    global_batch_size: Positive | None = Field(None, description="Samples in an update, over all replicas.")
    num_updates: Positive | None = Field(None, description="Weight updates in all, in place of `num_train_steps`.")
    num_epochs: AboveZero | None = Field(None, description="Passes over the data, rounded up to whole updates.")

    training_optimizer_name: OptimizerName = Field(
        "SGD", description="Also `SGDOptimizer`, `AdamOptimizer`, `LambOptimizer`, in any letter case."
    )
    optimizer: Optimizer = Optimizer()
    lr_params: LearningRate = LearningRate()

    use_mixed_precision: bool = Field(False, description="Compute in float16, with float32 master weights.")
    use_bfloat16: bool = Field(False, description="With `use_mixed_precision`: bfloat16 in place of float16.")
    loss_scale: NonNegative = Field(1.0, description="Factor on the loss in the backward pass. 0: dynamic.")

    data_parallel_size: Positive = Field(1, description="Replicas of the model.")
    horizontal_parallel_size: Positive = Field(1, description="Ranks that share each block (tensor parallelism).")
    pipeline_parallel_size: Positive = Field(1, description="Pipeline stages.")
    pipeline_partition_cut_list: list[Names] = Field(
        [], description="The tensors at each cut between stages. Default: balanced by cost."
    )
    deepspeed_zero: Zero = Zero()
    use_nccl: bool = Field(False, description="Communicate through NCCL.")
    sharding: Sharding = Sharding()
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="`auto` takes a GPU where one is usable; `cuda` without one is an error."
    )
    gpu_mem_limit_in_gb: Real = Field(-1.0, description="Limit of a rank's GPU memory. -1: no limit.")
    executor: Annotated[Literal["auto", "onnxruntime", "torch"], one_of("auto", "onnxruntime", "torch")] = Field(
        "auto", description="What runs the graph. `auto`: torch on a GPU, and for bfloat16 on a CPU that has it."
    )
    torch_compile: bool = Field(False, description="Run the torch executor's graph through `torch.compile`.")
    allow_tf32: bool = Field(False, description="On a GPU, float32 products may round their operands to TF32.")
    deterministic: bool = Field(
        True, description="`false` allows faster GPU kernels, whose sums or dropout masks vary."
    )

    checkpoints_dir: Location | None = Field(None, description="Periodic checkpoints go to `<this>/<trial>/`.")
    checkpoint_period: Count = Field(0, description="Updates between checkpoints. 0: only the final state.")
    max_num_checkpoints: Positive = Field(1, description="Newest periodic checkpoints that rotation keeps.")
    checkpoint_to_load_path: Location | None = Field(
        None, description="A `checkpoint_<update>` folder to continue from: weights, optimizer and update count."
    )
    retention: Retention = Retention()
    evaluation_period: Count = Field(0, description="Updates between evaluations. 0: only at the end.")
    early_stopping: EarlyStopping = EarlyStopping()
    export_best_weights: bool = Field(
        False, description="`model.onnx` gets the weights that did best on the validation data, and not the last."
    )
    log_dir: Location | None = Field(None, description="TensorBoard events go to `<this>/<trial>/`.")
    scalar_names: Names = Field(["loss", "learning_rate"], description="Columns of `metrics.csv` to log there.")
    histogram_names: Names = Field([], description="`weights`, `gradients`, or names or globs of tensors to log there.")
    histogram_period: Positive = Field(100, description="Updates between histograms. The first and last have one too.")
    is_perf_test: bool = Field(
        False, description="Measure speed only: short trials, one at a time, that keep no state."
    )
    perf_test_updates: Annotated[Whole, Field(ge=4)] = Field(20, description="After which a speed test ends.")

    sweep: Sweep = Sweep()
