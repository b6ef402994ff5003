import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ortsweep.config import keys, reference
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.trial import Trial

ROOT = Path(__file__).parents[2]
BASE = {
    "model": {"factory": "ortsweep.models.mlp:mlp", "args": {"dropout": 0.1}},
    "data": {"train": "sklearn:digits"},
    "batch_size": 8,
    "gradient_accumulation_steps": 2,
    "num_train_steps": 8,
    "training_optimizer_name": "Adam",
    "lr_params": {"initial_lr": 0.001},
}
PRETRAINED = {
    "model": {"factory": None, "huggingface": "gpt2", "task": "causal_lm"},
    "data": {"train": "https://example.org/a.csv", "sha256": "0" * 64},
}


def trial(overrides):
    return Trial.from_config(keys.overridden(BASE, overrides))


def plan(changes, **arguments):
    return plan_sweep(keys.overridden(BASE, changes), **arguments)


def test_each_shared_stage_gets_the_settings_that_it_reads():
    (trial,) = plan({"loss": "mse", "model_path": None, "model.factory": "ortsweep.models.mlp:mlp"}).trials.values()
    for stage in ("models", "artifacts"):
        assert Trial.from_shared_settings(trial.shared_settings(stage)).settings.loss == "mse"


def test_names_stay_the_same_from_release_to_release():
    assert trial({}).name == "adam-lr0.001-b16-da5697e835"


@pytest.mark.parametrize(
    "overrides",
    [
        {"lr_params.initial_lr": "1e-3"},
        {"lr_params": {}, "sharding.learning_rate": 0.001},
        {"model.args.dropout": "1e-1", "batch_size": "8", "shuffle_data": "true"},
        {"training_optimizer_name": "adamoptimizer"},
        {"optimizer": {"alpha": 0.9, "max_norm": 1, "lambda": 0}},
        {"gradient_accumulation_steps": None, "num_train_steps": None, "global_batch_size": 16, "num_updates": 4},
        {"batch_size": None, "global_batch_size": 16},
        {"lr_params.warmup_mode": None, "lr_params.warmup_ratio": 0.5, "lr_params.feed_name": "lr"},
        {"log_dir": "board", "evaluation_period": 2, "retention.keep_last": 1, "output_dir": "elsewhere"},
        {"checkpoints_dir": "saved", "checkpoint_period": 1, "device": "cpu", "model_name": "mine"},
        {"device": "cuda", "gpu_mem_limit_in_gb": 0.5},
        {"sweep.metric": "accuracy"},
    ],
)
def test_spelling_and_bookkeeping_do_not_change_a_name(overrides):
    assert trial(overrides).name == trial({}).name


def test_whatever_affects_the_weights_changes_the_name():
    changes = [
        {},
        {"seed": 1},
        {"loss": "model"},
        {"shuffle_data": False},
        {"batch_size": 16, "gradient_accumulation_steps": 1, "num_train_steps": 4},
        {"num_train_steps": 10},
        {"num_train_steps": None, "num_epochs": 1},
        {"optimizer.max_norm": None},
        {"optimizer.no_decay": []},
        {"lr_params.warmup_mode": "Linear"},
        {"loss_scale": 0},
        {"model.args.dropout": 0.2},
        {"data.split_seed": 1},
        {"weights_to_train": ["1.*"]},
        {"weights_not_to_train": ["1.*"]},
        {"input_name_map.images": "input"},
        {"checkpoint_to_load_path": "checkpoint_2"},
        {"is_perf_test": True},
    ]
    assert len({trial(overrides).name for overrides in changes}) == len(changes)


@pytest.mark.parametrize(
    "overrides", [{}, {"optimizer.max_norm": None}, {"training_optimizer_name": "sgd"}, PRETRAINED]
)
def test_a_frozen_config_is_a_sweep_of_that_one_trial(workdir, overrides):
    original = trial(overrides)
    original.freeze()
    again = plan_sweep(yaml.safe_load(original.paths.config.read_text()))
    assert {name: each.config for name, each in again.trials.items()} == {original.name: original.config}


def test_explicit_trials_are_crossed_with_the_grid():
    sweep = {
        "grid": {"lr_params.initial_lr": ["1e-3", 0.001, 0.01]},
        "trials": [{"seed": 1}, {"data": {"split_seed": 2}}],
    }
    planned = plan({"sweep": sweep})
    found = [
        (t.settings.seed, t.settings.data.split_seed, t.settings.lr_params.initial_lr) for t in planned.trials.values()
    ]
    assert found == [(1, 0, 0.001), (1, 0, 0.01), (0, 2, 0.001), (0, 2, 0.01)]
    assert planned.swept_keys == ["seed", "lr_params.initial_lr", "data.split_seed"]


def test_a_setting_applies_to_the_trials_that_have_it():
    grid = {"training_optimizer_name": ["SGD", "Lamb"], "optimizer.ratio_max": [2, 3]}
    planned = plan({"sweep.grid": grid})
    assert [each.settings.optimizer.ratio_max for each in planned.trials.values()] == [None, 2, 3]


def test_the_command_line_overrides_the_sweep():
    planned = plan({"seed": 7, "sweep.grid": {"seed": [1, 2], "batch_size": [4, 8]}}, overrides={"seed": 7})
    assert [each.settings.seed for each in planned.trials.values()] == [7, 7]


def test_trials_share_what_they_can():
    def folders(overrides):
        each = trial(overrides)
        return each.inputs.data.converted, each.inputs.model, each.inputs.artifacts

    def shared(one, other):
        return [a == b for a, b in zip(folders(one), folders(other), strict=True)]

    assert shared({}, {"training_optimizer_name": "Lamb", "batch_size": 2}) == [True, True, True]
    assert shared({}, {"weights_to_train": "1.*"}) == [True, True, False]
    assert shared({}, {"seed": 1}) == [True, False, False]
    onnx_file = {"model": {}, "model_path": "m.onnx"}
    assert shared(onnx_file, onnx_file | {"seed": 1}) == [True, True, True]


def test_what_a_pretrained_models_settings_change():
    def changed(overrides):
        one, other = trial(PRETRAINED), trial(PRETRAINED | overrides)
        return [
            one.inputs.data.converted != other.inputs.data.converted,
            one.inputs.model != other.inputs.model,
            one.name != other.name,
        ]

    for spelling in [{"model.task": "Text-Generation"}, {"data.tokenizer": "gpt2"}]:
        assert changed(spelling) == [False, False, False]
    assert changed({"data.pack": True}) == [True, True, False]  # it packs conversations too, if the file holds any
    for of_model in [{"seed": 1}, {"model.args.resid_pdrop": 0}]:
        assert changed(of_model) == [False, True, True]
    for of_limit in [{"model.huggingface": "gpt2-large", "data.tokenizer": "gpt2"}, {"model.args.n_positions": 8}]:
        assert changed(of_limit) == [True, True, True]
        given = [trial(PRETRAINED | each | {"data.context": 8}).identity.id_of("data") for each in ({}, of_limit)]
        assert given[0] == given[1]
    for of_data in [{"model.huggingface": "gpt2@v2"}, {"model.task": "text-classification"}, {"data.text": "body"}]:
        assert changed(of_data) == [True, True, True]


def test_a_shared_job_finds_the_same_folders_from_its_own_settings():
    original = trial({"seed": 3, "loss": "model", "output_dir": "out"})
    stand_in = Trial.from_shared_settings(original.shared_settings("artifacts"))
    assert (stand_in.inputs.data.train, stand_in.inputs.model) == (original.inputs.data.train, original.inputs.model)
    assert stand_in.inputs.artifacts == original.inputs.artifacts


def test_paths_are_tidied(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    settings = trial({"output_dir": "~/my runs/", "log_dir": "./a//b", "checkpoints_dir": ""}).settings
    assert (settings.output_dir, settings.log_dir, settings.checkpoints_dir) == ("/home/user/my runs", "a/b", None)


def test_planning_imports_nothing_heavy():
    program = (
        "import sys; from ortsweep.sweep.expand import plan_sweep; "
        f"plan_sweep({BASE!r}); print(*sorted(sys.modules.keys() & {{'torch', 'numpy', 'onnx', 'onnxruntime'}}))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "\n"


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/**/*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid(path, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    config = yaml.safe_load(path.read_text())
    for key, source in config["data"].items():
        if str(source).startswith("/"):  # of a system package, which this machine may not have
            (stand_in := tmp_path / Path(source).name).touch()
            config["data"][key] = str(stand_in)
    assert plan_sweep(config).warnings == []


def test_the_generated_reference_is_current():
    readme = (ROOT / "config/README.md").read_text()
    assert readme == reference.readme(readme), "run `make reference`"
    assert (ROOT / "config/schema.json").read_text() == reference.schema(), "run `make reference`"
