"""Every layout against one process, at the same global batch, with dropout and unevenly spread ignored labels."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ortsweep.optim.flat import FlatOptimizer
from ortsweep.store.programs import load_program
from support import project
from support.layouts import assert_same_training, layout, prepared, trained
from support.project import final_weights, metrics, record, table

pytestmark = pytest.mark.usefixtures("transformer", "executor")

EVERYTHING = layout(dp=2, tp=2, pp=2, zero=1)
LAYOUTS = {
    "dp2": layout(dp=2),
    "dp2-overlap": layout(dp=2, overlap=True, minimum_parameter_group_size=100),
    "dp3-zero1": layout(dp=3, zero=1),
    "dp2-zero2": layout(dp=2, zero=2),
    "dp3-zero2-overlap": layout(dp=3, zero=2, overlap=True, minimum_parameter_group_size=1),
    "dp4-zero3": layout(dp=4, zero=3) | {"batch_size": 1},
    "dp3-zero3-no-overlap": layout(dp=3, zero=3, overlap=False),
    "tp2": layout(tp=2),
    "tp4": layout(tp=4),
    "pp2": layout(pp=2),
    "pp3": layout(pp=3),
    "dp2-pp3-zero2": layout(dp=2, pp=3, zero=2, minimum_parameter_group_size=1),
    "dp2-tp2-zero2": layout(dp=2, tp=2, zero=2),
    "dp2-tp2-pp2-zero1": EVERYTHING,
    "dp2-tp2-pp2-zero3": layout(dp=2, tp=2, pp=2, zero=3, overlap=True),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_lamb(name):
    assert_same_training(trained(LAYOUTS[name]), trained({}))


@pytest.mark.parametrize("name", ["dp2-zero2", "tp2", "pp3", "dp2-tp2-pp2-zero1"])
@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
@pytest.mark.slow
def test_other_optimizers(name, optimizer):
    settings = {"training_optimizer_name": optimizer, "lr_params.initial_lr": 1e-3 if optimizer == "Adam" else 0.1}
    assert_same_training(trained(LAYOUTS[name] | settings), trained(settings))


@pytest.mark.parametrize(
    ("backend", "sizes"),
    [("gloo", {"tp": 2, "zero": 1}), ("gloo", {"zero": 3}), ("mpi", {"zero": 2})],
    indirect=["backend"],
)
@pytest.mark.slow
def test_ranks_that_are_processes(backend, sizes):
    assert_same_training(trained(layout(dp=2, pp=2, backend=backend, **sizes)), trained({}))


@pytest.mark.parametrize("name", ["dp3-zero1", "tp2"])
def test_a_trust_ratio_for_each_slice_would_be_noticed(name, monkeypatch):
    whole = FlatOptimizer._add_up_over_ranks
    reference = trained({})
    monkeypatch.setattr(FlatOptimizer, "_add_up_over_ranks", lambda self, sums: sums.ndim == 1 and whole(self, sums))
    trial = trained(LAYOUTS[name] | {"output_dir": "sabotaged"})
    with pytest.raises(AssertionError):
        assert_same_training(trial, reference, tolerance=1e-2)


@pytest.mark.parametrize("settings", [layout(dp=2, zero=2), layout(dp=2, tp=2, pp=2)], ids=["zero2", "3d"])
def test_one_micro_batch(settings):
    assert_same_training(trained(settings | {"batch_size": 6}), trained({}))


@pytest.mark.slow
def test_frozen_weights_that_fill_a_whole_stage():
    frozen = {"weights_to_train": ["gpt.blocks.2.*", "gpt.norm.*"], "weights_not_to_train": []}
    trial = trained(layout(dp=2, tp=2, pp=3, zero=2) | frozen)
    assert load_program(trial.inputs.artifacts).stages[0].trained == []
    assert_same_training(trial, trained(frozen))


def test_each_rank_has_only_its_share():
    program = load_program(prepared(layout(tp=2, pp=2)).inputs.artifacts)
    first, second = ({*stage.trained} for stage in program.stages)
    assert first & second == {"gpt.tokens.weight"}
    assert first | second == program.trainable.keys()
    per_block = ["attention.qkv.weight", "attention.qkv.bias", "attention.output.weight"]
    per_block += ["expand.weight", "expand.bias", "contract.weight"]
    assert program.splits.keys() == {f"gpt.blocks.{number}.{name}" for number in range(3) for name in per_block}


def test_the_users_cuts():
    cuts = [["/blocks.0/Add_output_0"], ["/blocks.0/Add_1_output_0"]]
    trial = trained(layout(pp=3) | {"pipeline_partition_cut_list": cuts})
    middle = load_program(trial.inputs.artifacts).stages[1].trained
    assert {name.rsplit(".", 1)[0] for name in middle} == {
        f"gpt.blocks.0.{x}" for x in ("mlp_norm", "expand", "contract")
    }
    assert_same_training(trial, trained({}))


@pytest.mark.parametrize("narrow", [{"loss_scale": 0}, {"use_bfloat16": True}], ids=["float16", "bfloat16"])
@pytest.mark.slow
def test_mixed_precision_follows_the_same_curve(narrow):
    settings = {"use_mixed_precision": True} | narrow
    trial, reference = trained(EVERYTHING | settings), trained(settings)
    np.testing.assert_allclose(metrics(trial, "loss"), metrics(reference, "loss"), rtol=0.01)
    assert metrics(trial, "loss") != metrics(trained(EVERYTHING), "loss")
    assert metrics(trial, "loss_scale") == metrics(reference, "loss_scale")


@pytest.mark.parametrize("rank", [0, 7])
def test_an_overflow_on_one_rank_skips_the_update_on_all(rank, monkeypatch):
    from ortsweep.training.learner import Learner

    compute = Learner.compute_gradients

    def overflowing(learner, update):
        compute(learner, update)
        if learner.mesh.world.rank == rank:
            next(iter(learner.state.local("gradients").values())).values[0] = np.inf

    monkeypatch.setattr(Learner, "compute_gradients", overflowing)
    trial = trained(EVERYTHING | {"loss_scale": 0, "num_updates": 2, "optimizer.lambda": rank / 100})
    assert metrics(trial, "loss_scale") == [2**16, 2**15]
    assert record(trial, "training.json")["status"] == "completed"
    assert project.same_bits(final_weights(trial), project.weights_in(trial.inputs.artifacts / "inference_model.onnx"))


@pytest.mark.parametrize("settings", [layout(dp=3), EVERYTHING, layout(dp=2, pp=2, zero=3)], ids=["dp3", "3d", "zero3"])
def test_evaluations_and_histograms_are_of_the_whole_model(settings):
    logged = {"evaluation_period": 2, "num_updates": 4, "log_dir": "board", "histogram_names": ["weights", "gradients"]}
    trial, reference = trained(settings | logged), trained(logged)
    actual, expected = (
        [list(map(float, row.values())) for row in table(each.folder / "evaluations.csv")]
        for each in (trial, reference)
    )
    assert len(expected) == 2
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    actual, expected = (
        EventAccumulator(f"board/{each.name}", {"histograms": 0}).Reload() for each in (trial, reference)
    )
    assert len(expected.Tags()["histograms"]) > 2 * len(load_program(trial.inputs.artifacts).trainable) - 1
    for tag in expected.Tags()["histograms"]:
        one, other = (board.Histograms(tag)[-1].histogram_value for board in (actual, expected))
        assert (one.num, one.sum_squares) == pytest.approx((other.num, other.sum_squares), rel=1e-3), tag
