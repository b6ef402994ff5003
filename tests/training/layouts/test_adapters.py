"""LoRA in every layout, with dropout on the adapters, and with LAMB, whose norms span the slices."""

import numpy as np
import pytest

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.errors import UserError
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.store.programs import load_program
from support import project, split_models
from support.layouts import TRANSFORMER, assert_same_training, layout, prepared, trained
from support.project import final_weights, metrics, record, same_bits

pytestmark = [pytest.mark.usefixtures("transformer"), pytest.mark.filterwarnings("ignore")]

LORA = {"lora": {"rank": 4, "dropout": 0.1}, "num_updates": 6}
BASE = TRANSFORMER | LORA


def assert_same(trial, reference):
    assert_same_training(trial, reference)
    for each in (trial, reference):
        evaluate(each)
    found, expected = (record(each, "evaluation.json")["test_loss"] for each in (trial, reference))
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        layout(dp=2, zero=1),
        layout(dp=2, zero=2) | {"executor": "torch"},
        layout(tp=2),
        {"recompute_activations": True},
        pytest.param(layout(dp=3, zero=3) | {"recompute_activations": True}, marks=pytest.mark.slow),
        pytest.param(layout(dp=2, tp=2, pp=2, zero=3), marks=pytest.mark.slow),
        pytest.param(layout(tp=2, pp=2) | {"executor": "torch", "recompute_activations": True}, marks=pytest.mark.slow),
    ],
    ids=["zero1", "zero2-torch", "tp", "recomputing", "zero3-recomputing", "all", "tp-pp-torch-recomputing"],
)
def test_the_layout_does_not_change_the_adapters(settings):
    assert_same(trained(settings, BASE), trained({}, BASE))


def test_an_adapter_is_split_with_its_layer():
    splits = load_program(prepared(layout(tp=2), BASE).inputs.artifacts).splits
    of_layers = {name: each for name, each in splits.items() if name.endswith(".weight") and "lora" not in name}
    assert of_layers.keys() == load_program(prepared({}, BASE).inputs.artifacts).adapters.layers.keys()
    # Rows of B for a layer whose outputs are split, and columns of A for one whose inputs are.
    expected = {name.replace("weight", f"lora_{'BA'[x.axis]}.weight"): x for name, x in of_layers.items()}
    assert {name: each for name, each in splits.items() if "lora" in name} == expected


@pytest.mark.slow
def test_fused_layers_of_unequal_parts_are_split_too(workdir):
    split_models.write_text(50, ("input_ids", "attention_mask"))
    base = split_models.config("transformer", name="falcon-7b") | {"lora": LORA["lora"]}
    trial = trained(layout(tp=2), base)
    assert_same(trial, trained({}, base))
    program = load_program(trial.inputs.artifacts)
    assert program.adapters.layers.keys() <= program.splits.keys()


@pytest.mark.parametrize(
    "narrow", [{"loss_scale": 1024}, {"use_bfloat16": True, "executor": "torch"}], ids=["float16", "bfloat16"]
)
def test_mixed_precision(narrow):
    trial = trained({"use_mixed_precision": True, **narrow}, BASE)
    assert guard(trial).difference is None
    np.testing.assert_allclose(metrics(trial, "loss"), metrics(trained({}, BASE), "loss"), rtol=2e-2)


def test_a_checkpoint_holds_only_the_adapters_and_resumes_to_the_same_bits():
    saving = {"checkpoints_dir": "saved", "checkpoint_period": 2, "output_dir": "crashing"}
    trial = project.crash_at(prepared(saving, BASE), 4)
    train(trial)
    assert same_bits(final_weights(trial), final_weights(trained({}, BASE)))
    adapters = load_program(trial.inputs.artifacts).adapters.names
    stored = Checkpoint.at(trial.paths.checkpoints, 6).tensors()
    assert set(stored) == {f"{kind}/{x}" for kind in ("weights", "first_moments", "second_moments") for x in adapters}
    assert list(final_weights(trial)) == adapters


def test_a_checkpoint_moves_between_layouts_but_never_loses_its_adapters():
    first = trained(layout(tp=2) | {"num_updates": 2}, BASE)
    start = {"checkpoint_to_load_path": str(first.paths.checkpoints / "checkpoint_2")}
    assert_same_training(trained(start, BASE), trained({}, BASE))
    with pytest.raises(UserError, match="has adapters that this trial would lose"):
        trained(start)
    with pytest.raises(UserError, match=r"has adapters with the scale 4, .* makes it 1\."):
        trained(start | {"lora.alpha": 4}, BASE)
