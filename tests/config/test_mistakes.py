import pytest

from ortsweep.config import keys
from ortsweep.config.parse import read_yaml
from ortsweep.errors import UserError
from ortsweep.sweep.expand import plan_sweep

BASE = {
    "model": {"factory": "ortsweep.models.mlp:mlp"},
    "data": {"train": "sklearn:digits"},
    "batch_size": 8,
    "num_updates": 4,
}
LAMB = {"training_optimizer_name": "lamb"}
URL = "https://example.org/a.csv"
TABLE = {"data.train": URL, "data.sha256": "0" * 64}
TEXT = TABLE | {"data.format": "text"}
CAUSAL = TABLE | {"model.factory": None, "model.huggingface": "gpt2", "model.task": "causal_lm"}
CLASSIFIER = CAUSAL | {"model.task": "sequence_classification"}

MISTAKES = [
    ({"batchsize": 3}, "`batchsize: 3` is not a setting. Did you mean 'batch_size'?"),
    ({"lr_params.inital_lr": 1}, "`lr_params.inital_lr: 1` is not a setting. Did you mean 'initial_lr'?"),
    ({"learning_rate": 1}, "Did you mean 'lr_params.initial_lr'?"),
    ({"optimizer.weight_decay": 1}, "Did you mean 'lambda'?"),
    ({"weight_decay": 1}, "Did you mean 'optimizer.lambda'?"),
    ({"lr_params.warmup_steps": 1}, "Did you mean 'lr_params.warmup_updates'?"),
    ({"bf16": True}, "Did you mean 'use_bfloat16'? It needs `use_mixed_precision: true`."),
    ({"per_device_train_batch_size": 1}, "Did you mean 'batch_size'?"),
    ({"lr_params": {"warmup_updates": 1, "warmup_ratio": 0.1}}, "exclude each other"),
    ({"lr_params": {"warmup_updates": 10**6, "warmup_mode": "Linear"}}, "updates of the schedule. Lower it"),
    ({"data": {}, "data.trian": "a.csv"}, "Did you mean 'train'?"),
    ({"batch_size": 0}, "`batch_size: 0` is not valid: it must be greater than or equal to 1."),
    ({"batch_size": True}, "`batch_size: true` is not valid: it must be a number."),
    ({"batch_size": 2.5}, "`batch_size: 2.5` is not valid: it must be a whole number."),
    ({"lr_params.initial_lr": "fast"}, "`lr_params.initial_lr: fast` is not valid: it must be a number"),
    ({"lr_params.initial_lr": float("nan")}, "must be a finite number"),
    ({"lr_params": 0.1}, "`lr_params: 0.1` is not valid: it must be a mapping"),
    ({"shuffle_data": "maybe"}, "it must be true or false"),
    ({"data.label": False}, "unless they are quoted"),
    ({"training_optimizer_name": "Lam"}, "`training_optimizer_name: Lam` is not valid. Did you mean 'Lamb'?"),
    ({"loss": "hinge"}, "Choose from: cross_entropy, bce_with_logits, "),
    ({"batch_size": None}, "`batch_size` is missing"),
    ({"num_updates": None}, "Set `num_updates`, `num_epochs` or `num_train_steps`"),
    (
        {"num_updates": None, "num_train_steps": 7, "gradient_accumulation_steps": 4},
        "`num_train_steps: 7` must be a multiple of `gradient_accumulation_steps: 4`. Try 8.",
    ),
    ({"global_batch_size": 20}, "`global_batch_size: 20` must be a multiple of `batch_size: 8`"),
    ({"global_batch_size": 16, "gradient_accumulation_steps": 4}, "which give 2"),
    ({"num_train_steps": 5}, "`num_train_steps: 5` disagrees with `num_updates: 4`"),
    ({"num_epochs": 2}, "exclude each other"),
    ({"weights_to_train": "a", "weights_not_to_train": ["b"]}, "exclude each other"),
    ({"deepspeed_zero.stage": 1}, "`deepspeed_zero.stage: 1` needs a way to communicate"),
    ({"sharding.learning_rate": 0.1, "lr_params.initial_lr": 0.01}, "disagrees with `lr_params.initial_lr: 0.01`"),
    ({"lr_params.min_lr": 1}, "is above `lr_params.initial_lr: 0.01`"),
    (LAMB | {"optimizer": {"ratio_min": 2, "ratio_max": 1}}, "is above `optimizer.ratio_max: 1.0`"),
    ({"optimizer.alpha": 0.5}, "`optimizer.alpha: 0.5` has no effect with `training_optimizer_name: SGD`. Remove it."),
    (LAMB | {"optimizer.weight_decay_mode": 1}, "has no effect"),
    ({"data.context": 5}, "`data.context: 5` has no effect on digits data"),
    ({"use_bfloat16": True}, "has no effect without `use_mixed_precision: true`"),
    ({"gpu_mem_limit_in_gb": 0}, "`gpu_mem_limit_in_gb: 0.0` is not valid: it must be above 0, or -1 for no limit."),
    ({"gpu_mem_limit_in_gb": -2}, "it must be above 0, or -1"),
    ({"gpu_mem_limit_in_gb": 4, "device": "cpu"}, "`gpu_mem_limit_in_gb: 4.0` has no effect with `device: cpu`"),
    ({"model": {}}, "There is no model"),
    ({"model_path": "m.onnx"}, "keep one"),
    ({"model": {}, "model_path": "m.onnx"}, "`model_path: m.onnx` is not a file"),
    ({"model.factory": "mlp"}, "write module:function"),
    ({"model.factory": "ortsweep.models.rnn:rnn"}, "names no installed or local module"),
    ({"model.huggingface": "gpt2"}, "and `model.huggingface: gpt2`: keep one"),
    ({"model.task": "causal_lm"}, "has no effect without `model.huggingface`"),
    (CAUSAL | {"model.task": None}, "`model.task` is missing"),
    (CAUSAL | {"model.task": "casual-lm"}, "Did you mean 'causal_lm'?"),
    (CAUSAL | {"model.huggingface": "./gpt2"}, "`model.huggingface: ./gpt2` is not a folder"),
    (CAUSAL | {"model.huggingface": "."}, "lacks config.json or its weights"),
    (CAUSAL | {"data.tokenizer": "."}, "The tokenizer '.' has no vocabulary"),
    (CAUSAL | {"loss": "mse"}, "`loss: mse` does not go with `model.task: causal_lm`"),
    (CAUSAL | {"data.messages": "m", "data.prompt": "p"}, "`data.prompt: p` exclude each other"),
    (CAUSAL | {"data.messages": "m", "data.separate_documents": True}, "without `data.pack: true`"),
    (CAUSAL | {"data.chat_template": "chat.jinja"}, "is neither a file nor a Jinja template"),
    (CLASSIFIER | {"model.task": "masked_lm", "data.messages": "m"}, "Set `model.task: causal_lm`"),
    (CAUSAL | {"data.label": "y"}, "has no effect on text for a language model"),
    (CAUSAL | {"data.text": ["a", "b"]}, "Name one column of documents"),
    (CLASSIFIER | {"loss": "model"}, "`loss: model` does not go with"),
    (CLASSIFIER | {"data.text": ["a", "b", "c"]}, "Name one column, or a pair"),
    (CAUSAL | {"data.pack": "all"}, "`data.pack: all` is not valid: it must be true or false"),
    (CLASSIFIER | {"data.pack": True}, "`data.pack: true` does not go with"),
    (CLASSIFIER | {"data.stride": 8}, "has no effect on csv data without `data.pack: true`"),
    (CLASSIFIER | {"data.max_length": 8}, "Did you mean 'context'?"),
    (CLASSIFIER | TEXT, "Give a CSV file"),
    (TABLE | {"data.text": "a"}, "has no effect on csv data without `data.tokenizer`"),
    (TEXT | {"data.pack": True}, "`data.pack: true` has no effect on text data"),
    ({"data.tokenizer": "gpt2"}, "`data.tokenizer: gpt2` has no effect on digits data"),
    ({"data": None}, "There is no data"),
    ({"train_data_dir": "shards"}, "`train_data_dir: shards` and `data` exclude each other"),
    ({"data": None, "train_data_dir": "shards"}, "is not a folder of .pb files"),
    ({"data.train": "none*.csv"}, "`data.train: none*.csv` matches no file"),
    ({"data.train": "a.xls"}, "Set `data.format`"),
    (TABLE | {"data.sheet": "a"}, "`data.sheet: a` has no effect on csv data"),
    (TABLE | {"data.image_size": 8}, "has no effect on csv data"),
    ({"data.train": "*.png", "data.image_size": 100000}, "[100000, 100000]` makes each image larger than 2 GB"),
    ({"data.train": "sklearn:iris"}, "The one bundled source is"),
    ({"data.train": URL}, "needs a checksum. Set `data.sha256`"),
    ({"data.train": URL, "data.sha256": "abc"}, "64 hexadecimal digits"),
    ({"data.test_fraction": 0, "evaluation_period": 2}, "`evaluation_period: 2` needs test data"),
    ({"loss": "mse", "sweep.metric": "accuracy"}, "is not measured with `loss: mse`"),
    ({"scalar_names": ["los"]}, "Did you mean 'loss'?"),
    ({"checkpoint_to_load_path": "old"}, "is not a checkpoint_<update> folder"),
    ({"output_dir": "{a}"}, "braces"),
    ({"sweep.grid.seed": 3}, "`sweep.grid.seed: 3` is not valid: it must be a list"),
    ({"sweep.grid.sead": [1]}, "Did you mean 'seed'?"),
    ({"sweep.grid.batch_size": [8, -1]}, "(In the sweep's point `batch_size: -1`.)"),
    ({"sweep.grid.output_dir": ["a", "b"]}, "cannot be swept"),
    ({"sweep.grid.evaluation_period": [1, 2]}, "train the same weights"),
    ({"sweep.grid.seed": [1], "sweep.trials": [{"seed": 2}]}, "is also in `sweep.trials`"),
]

REPLICAS = {"data_parallel_size": 2, "sharding.communication_backend": "gloo"}
MANUAL, COMPRESSED = {"sharding.auto_sync_gradients": False}, {"sharding.enable_gradient_compression": True}
MISTAKES += [
    (REPLICAS | {"global_batch_size": 24}, "multiple of `batch_size: 8` times `data_parallel_size: 2`. Try 32."),
    (REPLICAS | {"batch_size": None, "global_batch_size": 7}, "multiple of `data_parallel_size: 2`. Try 8."),
    (REPLICAS | {"sharding.communication_backend": "glo"}, "is not a backend. Did you mean 'gloo'?"),
    (REPLICAS | {"use_nccl": True}, "`use_nccl: true` disagrees with `sharding.communication_backend: gloo`"),
    ({"data_parallel_size": 2, "use_nccl": True, "device": "cpu"}, "NCCL needs GPUs"),
    (REPLICAS | MANUAL | {"deepspeed_zero.stage": 1}, "a replica updates only its slice"),
    (REPLICAS | MANUAL | COMPRESSED, "no gradients are sent"),
    (REPLICAS | COMPRESSED | {"deepspeed_zero.stage": 2, "sharding.compression_method": "PowerSGD"}, "cuts through"),
    ({"pipeline_parallel_size": 3, "pipeline_partition_cut_list": [["a"]]}, "needs 2 lists of tensor names"),
]


def message_for(overrides):
    with pytest.raises(UserError) as caught:
        plan_sweep(keys.overridden(BASE, overrides))
    return str(caught.value)


@pytest.mark.parametrize(("overrides", "expected"), MISTAKES)
def test_a_mistake_gives_one_line_that_explains_it(workdir, overrides, expected):
    message = message_for(overrides)
    assert expected in message
    assert "\n" not in message


def test_a_mistake_outside_the_sweep_is_not_blamed_on_a_point():
    assert "point" not in message_for({"loss": "hinge", "sweep.grid.seed": [1, 2]})


def test_a_dotted_key_outside_the_sweep_is_explained():
    with pytest.raises(UserError, match=r"elsewhere write `lr_params: \{initial_lr"):
        plan_sweep(BASE | {"lr_params.initial_lr": 0.1})


@pytest.mark.parametrize(
    "overrides",
    [
        {"checkpoint_period": 2},
        {"checkpoints_dir": "c"},
        {"histogram_names": "weights"},
        {"lr_params.warmup_ratio": 0.1},
    ],
)
def test_a_setting_that_another_switches_off_gets_a_warning(overrides):
    (warning,) = plan_sweep(keys.overridden(BASE, overrides)).warnings
    assert warning.startswith(f"`{next(iter(overrides))}: ")
    assert "has no effect" in warning


def test_a_repeated_key_is_refused(tmp_path):
    (tmp_path / "my.yaml").write_text("lr_params:\n  min_lr: 0\n  initial_lr: 1\n  min_lr: 2\n")
    with pytest.raises(UserError, match="`min_lr` is set twice, on lines 2 and 4"):
        read_yaml(tmp_path / "my.yaml")
