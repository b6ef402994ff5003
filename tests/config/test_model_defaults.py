"""What a Hugging Face model gets for the keys that its config leaves out."""

import os
from pathlib import Path

import pytest

from ortsweep import machine
from ortsweep.cli.plan import candidates_for
from ortsweep.config import keys
from ortsweep.errors import UserError
from ortsweep.memory.capacity import Capacity
from ortsweep.slurm.site import Site
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.trial import Trial

BARE = {"model": {"huggingface": "a/b", "task": "causal_lm"}, "data": {"train": "a.jsonl"}}
RATE = "lr_params.initial_lr"
AMPERE = Capacity(2**34, 2**34, has_gpus=True, gpus_have_bfloat16=True)


@pytest.fixture(autouse=True)
def data(workdir):
    Path("a.jsonl").touch()


def planned(changes=None, capacity=None):
    return list(plan_sweep(keys.overridden(BARE, changes or {}), capacity=capacity).trials.values())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"training_optimizer_name": "Adam", RATE: 2e-5, "num_epochs": 1, "use_mixed_precision": False}),
        ({}, {"global_batch_size": 8, "batch_size": 8, "fit_memory": True}),
        ({}, {"data.context": "auto"}),
        ({"data.context": 64}, {"data.context": 64}),
        ({"data.format": "npz"}, {"data.context": 64}),
        ({"lora": {}}, {RATE: 2e-4, "lora.rank": 8}),
        ({"training_optimizer_name": "SGD", RATE: 0.01}, {"training_optimizer_name": "SGD", RATE: 0.01}),
        ({"training_optimizer_name": None, RATE: "null"}, {"training_optimizer_name": "Adam", RATE: 2e-5}),
        ({"sharding.learning_rate": 0.1}, {RATE: 0.1}),
        ({"optimizer.max_norm": None}, {"optimizer.max_norm": None, "optimizer.beta": 0.999}),
        ({"batch_size": 3}, {"global_batch_size": 3, "fit_memory": False}),
        ({"data_parallel_size": 2, "gradient_accumulation_steps": 2}, {"global_batch_size": 8, "batch_size": 2}),
        ({"num_updates": 5}, {"num_epochs": None}),
        ({"num_train_steps": 5}, {"num_epochs": None, "num_updates": 5}),
    ],
)
def test_only_what_is_left_out_is_filled_in(given, expected):
    (trial,) = planned(given)
    assert {key: keys.get(trial.config, key) for key in expected} == expected


def test_a_factory_keeps_the_defaults_of_training_runner():
    factory = {"model": None, "model.factory": "ortsweep.models.mlp:mlp"}
    (trial,) = planned(factory | {"batch_size": 4, "num_updates": 1}, AMPERE)
    assert trial.name.startswith("sgd-lr0.01-b4-") and not trial.settings.use_mixed_precision and not trial.chosen
    with pytest.raises(UserError, match="`batch_size` is missing"):
        planned(factory)
    with pytest.raises(UserError, match="context: auto` needs `model"):
        planned(factory | {"batch_size": 4, "num_updates": 1, "data.context": "Auto"})
    with pytest.raises(UserError, match="context: 0` is not valid"):
        planned({"data.context": 0})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (True, True)),
        ({"device": "cpu"}, (False, False)),
        ({"use_mixed_precision": False}, (False, False)),
        ({"use_bfloat16": False}, (False, False)),
        ({"allow_tf32": True}, (False, False)),
        ({"use_mixed_precision": True}, (True, False)),
    ],
)
def test_bfloat16_is_taken_on_a_gpu_unless_the_precision_is_given(given, expected):
    (trial,) = planned(given, AMPERE)
    assert (trial.settings.use_mixed_precision, trial.settings.use_bfloat16) == expected


@pytest.mark.parametrize(("here", "there"), [(AMPERE, None), (None, AMPERE)])
def test_a_frozen_config_is_the_same_trial_on_any_machine(here, there):
    (trial,) = planned({"lora": {}}, here)
    trial.freeze()
    (again,) = plan_sweep(trial.config, capacity=there).trials.values()
    assert Trial.load(trial.paths.config) == trial == again and not again.chosen
    for kind in ("data", "models", "artifacts", "guards"):
        stand_in = Trial.from_shared_settings(trial.shared_settings(kind))
        assert stand_in.identity.id_of(kind) == trial.identity.id_of(kind)


def test_layouts_are_compared_at_the_usual_global_batch():
    assert {each.settings.global_batch_size for each in planned({"sweep.layouts": [1, 2]})} == {8}
    with pytest.raises(UserError, match="at one `global_batch_size`"):
        planned({"sweep.layouts": [1, 2], "batch_size": 2})


def test_the_planner_keeps_values_that_equal_the_fields_defaults():
    (recipe,) = planned({"training_optimizer_name": "SGD", RATE: 0.01, "data.context": 64, "lora": {}})
    assert {each.identity.recipe for each in candidates_for(recipe, 2, None)} == {recipe.identity.recipe}


def test_other_spellings_name_the_same_trial():
    assert planned({"training_optimizer_name": "adamw", "lora.targets": "all-linear"}) == planned({"lora": {}})
    with pytest.raises(UserError, match="`all-linear` stands alone"):
        planned({"lora.targets": ["all-linear", "lm_head"]})


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        ({}, True),
        ({"gpu_type": "a100", "partition": "volta"}, True),
        ({"gpu_type": "rtx_a4000"}, True),
        ({"partition": "batch-t48"}, True),
        ({"gpu_type": "Tesla_V100S-32GB"}, False),
        ({"gpu_type": "rtx2080ti"}, False),
        ({"constraint": "ib&t4"}, False),
        ({"gpus_per_node": 0}, False),
    ],
)
def test_a_sites_cards_have_bfloat16_unless_they_are_named_as_older(site, expected):
    assert Site(**{"gpus_per_node": 4} | site).capacity.gpus_have_bfloat16 == expected


@pytest.mark.parametrize(
    ("generations", "torch", "expected"),
    [(["9.0"], "2.13.0", True), (["8.6", "7.5"], "2.13.0", False), (["9.0"], "2.13.0+cpu", False), ([], "2.13", False)],
)
def test_this_machine_has_bfloat16_if_torch_can_use_it_on_every_gpu(generations, torch, expected, monkeypatch):
    rows = "".join(f"{number}, GPU-{number}, card {number}, {each}\\n" for number, each in enumerate(generations))
    Path("nvidia-smi").write_text(f"#!/bin/sh\nprintf '{rows}'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "has_gpu_driver", lambda: True)
    monkeypatch.setattr("importlib.metadata.version", lambda _: torch)
    assert machine.gpus_have_bfloat16.__wrapped__() == expected
