"""The vocabulary, and the rarer kinds of attention, under tensor parallelism. Each is evaluated in its layout too."""

import logging
from collections import Counter

import numpy as np
import pytest

from ortsweep.ir.program import LOSS_SUM
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.runtime.torch.executor import TorchExecutor
from ortsweep.store.programs import load_program
from ortsweep.training.rank_state import RankState
from support import project, split_models
from support.layouts import assert_same_training, layout, prepared, trained
from support.project import metrics, record, table
from support.split_models import config, write_text

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

EXECUTORS = ("onnxruntime", "torch")


def assert_same_figures(trial, reference, tolerance=1e-5, keys=("test_loss", "accuracy", "macro_f1")):
    """Those during training, and the final ones, which one process takes from the whole model's graph."""
    found, expected = (
        [[float(row[key]) for key in keys] for row in table(each.folder / "evaluations.csv")]
        for each in (trial, reference)
    )
    np.testing.assert_allclose(found, expected, rtol=tolerance)
    for each in (trial, reference):
        evaluate(each)
    found, expected = (record(each, "evaluation.json") for each in (trial, reference))
    for key in ("samples", *keys):
        assert found[key] == pytest.approx(expected[key], rel=tolerance), key


def compare(base, settings, executors=EXECUTORS):
    """Returns the program of the layout."""
    reference = trained({}, base)
    for executor in executors:
        trial = trained(settings | {"executor": executor}, base)
        assert_same_training(trial, reference)
        assert_same_figures(trial, reference)
    return load_program(trial.inputs.artifacts)


def test_a_tied_odd_vocabulary_in_chunks_and_stages():
    write_text(50_257)
    base = config("Words", words=50_257, bias=True)
    program = compare(base, layout(tp=2, pp=2))
    assert program.splits["table.weight"].shape([50_257, 16], 2) == [25_136, 16]
    assert "bias" in program.splits
    assert all("table.weight" in stage.trained for stage in program.stages)
    assert record(trained({}, base), "evaluation.json")["accuracy"] > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "frozen", "settings"),
    [
        ({"words": 1031, "tied": False, "transposed": True}, [], layout(dp=2, tp=3, zero=3)),
        ({"words": 1024, "tied": False, "bias": True}, ["table.weight", "head"], layout(tp=4)),
        ({"words": 1031}, ["blocks.*"], layout(tp=2) | {"recompute_activations": True}),
        ({"words": 1031, "tied": False}, ["table.weight", "blocks.*"], layout(tp=2)),
    ],
    ids=["transposed-zero3", "frozen", "tied-alone", "head-alone"],
)
def test_other_vocabularies(args, frozen, settings):
    write_text(args["words"])
    program = compare(config("Words", **args) | {"weights_not_to_train": frozen}, settings)
    assert program.splits.keys() >= program.shapes.keys() & {"table.weight", "head", "bias"}


@pytest.mark.slow
def test_a_checkpoint_with_padding_moves_between_layouts():
    write_text(1031)
    base = config("Words", words=1031, tied=False, transposed=True, bias=True)
    first = trained(layout(dp=2, tp=2, zero=1) | {"num_updates": 2}, base)
    start = {"checkpoint_to_load_path": str(first.paths.checkpoints / "checkpoint_2")}
    for settings in (layout(tp=3), {}):
        assert_same_training(trained(settings | start, base), trained({}, base))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("narrow", "frozen"),
    [({"loss_scale": 1024}, []), ({"use_bfloat16": True}, ["table.weight"])],
    ids=["float16", "bfloat16"],
)
def test_a_split_vocabulary_in_mixed_precision(narrow, frozen):
    write_text(4999)
    base = config("Words", words=4999, bias=True) | {"weights_not_to_train": frozen}
    for executor in EXECUTORS:
        trial = trained(layout(tp=2) | narrow | {"use_mixed_precision": True, "executor": executor}, base)
        for column in ("loss", "grad_norm"):
            np.testing.assert_allclose(metrics(trial, column), metrics(trained({}, base), column), rtol=0.01)
        assert_same_figures(trial, trained({}, base), tolerance=0.01, keys=["test_loss"])


@pytest.mark.slow
@pytest.mark.parametrize("name", split_models.TRANSFORMERS)
def test_transformers(name, caplog):
    caplog.set_level(logging.INFO, "ortsweep")
    words = split_models.TRANSFORMERS[name][1].get("vocab_size", 50)
    write_text(words, ("input_ids", "attention_mask", *["decoder_input_ids"] * (name == "t5")))
    # SGD, since Falcon's key bias has no name by which to leave it out.
    base = config("transformer", name=name) | {"training_optimizer_name": "SGD" if name == "falcon-7b" else "Lamb"}
    program = compare(base, settings := layout(tp=2, pp=2))
    assert {key for key, shape in program.shapes.items() if len(shape) == 2 and shape[0] != 50} <= program.splits.keys()
    assert "cannot be split" not in caplog.text
    verdict = guard(prepared(settings, base))  # against autograd
    assert not verdict.difference and not verdict.unchecked


def test_evaluation_may_take_another_branch_and_no_rank_gathers_the_model(monkeypatch):
    write_text(1031)
    base, gathered = config("Words", words=1031, other_branch=True), []
    reference, whole = trained({}, base), RankState.whole
    monkeypatch.setattr(RankState, "whole", lambda *arguments: gathered.append(1) or whole(*arguments))
    for executor in EXECUTORS:
        assert_same_figures(trained(layout(dp=2, tp=2, pp=2, zero=3) | {"executor": executor}, base), reference)
    assert len(gathered) == 2 * 8  # once on each rank, to write model.onnx


def test_replicas_that_share_their_weights_evaluate_together():
    """Three replicas have four batches, of which the last is short."""
    write_text(50)
    compare(config("Words", words=50) | {"global_batch_size": 6}, layout(dp=3, zero=3))


@pytest.mark.slow
def test_ranks_agree_on_what_a_model_draws_in_evaluation(monkeypatch):
    write_text(50)
    trial, losses = trained(layout(tp=2) | {"executor": "torch"}, config("Words", words=50, draws=True)), []
    run = TorchExecutor.run

    def watched(executor, number, values):
        run(executor, number, values)
        losses.extend([values[LOSS_SUM].item()] if LOSS_SUM in values else [])

    monkeypatch.setattr(TorchExecutor, "run", watched)
    evaluate(trial)
    assert sorted(Counter(losses).values()) == [2] * 4  # two ranks, and four batches


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "keys"), [("cross_entropy", ["test_loss", "accuracy"]), ("mse", ["test_loss", "r2"])])
def test_running_statistics_and_other_losses_in_stages(loss, keys):
    for folder, count in (("train", 16), ("test", 7)):
        data = project.classes(count, (1, 8, 8), seed=count)
        project.write_shards(folder, **data | ({"labels": data["x"][:, 0, 0, :2]} if loss == "mse" else {}))
    base = project.MLP | {"model": {"factory": "ortsweep.models.cnn:cnn", "args": {"channels": [3, 4]}}}
    base |= {"loss": loss, "batch_size": 4, "num_updates": 2, "evaluation_period": 1}
    assert_same_figures(trained(layout(pp=3), base), trained({}, base), keys=keys)


def test_multi_query_attention_is_split_or_stays_whole_with_a_warning(caplog):
    write_text(50)
    base = config("MultiQuery", words=50)
    assert compare(base, layout(tp=4), ["onnxruntime"]).splits["fused.weight"] == (0, [4, 1, 1])
    assert "fused.weight" not in load_program(prepared(layout(tp=3), base).inputs.artifacts).splits
    assert "does not divide the attention block of fused.weight" in caplog.text
