"""Early stopping, the best weights, stops of a search, and speed tests."""

import math

import pytest

from ortsweep.errors import OutOfMemory
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.train import train
from ortsweep.store import records
from support import project
from support.layouts import layout
from support.project import crash_at, final_weights, metrics, prepare, record, run, same_bits

# Random validation labels, so that learning the training data soon does harm.
OVERFITTING = {"validation_data_dir": "validation", "evaluation_period": 2, "num_updates": 100, "seed": 3}
OVERFITTING |= {"training_optimizer_name": "Adam", "lr_params.initial_lr": 0.02}
STEERED = OVERFITTING | {"early_stopping.patience": 3, "export_best_weights": True}


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data()
    noisy = project.classes(30, seed=2)
    noisy["labels"][::2] = project.classes(30, seed=3)["labels"][::2]
    project.write_shards("validation", **noisy)


def losses_of(trial):
    return {int(row["update"]): row["validation_loss"] for row in records.read_rows(trial.folder / "evaluations.csv")}


@pytest.mark.parametrize("ranks", [{}, layout(dp=2, zero=1), layout(pp=2)], ids=["one", "dp2", "pp2"])
def test_it_stops_after_its_patience_and_exports_the_best(ranks):
    settings = STEERED | ranks | {"global_batch_size": 8, "batch_size": 4}
    losses = losses_of(trial := run(settings))
    best = min(losses, key=losses.get)
    assert 2 < best == max(losses) - 3 * 2 < 90
    outcome, evaluation = record(trial, "training.json"), record(trial, "evaluation.json")
    assert (outcome["status"], outcome["updates"], evaluation["update"]) == ("completed", best + 6, best)
    assert evaluation["validation_loss"] == pytest.approx(losses[best], rel=1e-6)
    assert evaluation["test_loss"] != evaluation["validation_loss"]
    until_then = run(OVERFITTING | ranks | {"global_batch_size": 8, "batch_size": 4, "num_updates": best})
    assert same_bits(final_weights(trial), final_weights(until_then))
    assert [path.name for path in (trial.folder / "best_weights").iterdir()] == [f"{best}.onnx"]


def test_the_last_weights_can_be_the_best():
    assert record(run(STEERED | {"num_updates": 5}), "evaluation.json")["update"] == 5


def test_a_small_gain_is_none():
    assert max(losses_of(run(STEERED | {"early_stopping.min_delta": 10}))) == 8


@pytest.mark.parametrize("before_the_end", [0, 3, 7])
def test_a_resume_keeps_the_patience_and_the_best(before_the_end):
    reference = run(STEERED | {"output_dir": "undisturbed"})
    trial = prepare(STEERED | {"checkpoints_dir": "saved", "checkpoint_period": 5})
    train(crash_at(trial, max(losses_of(reference)) - before_the_end))
    assert (same_bits(final_weights(trial), final_weights(reference)), losses_of(trial)) == (True, losses_of(reference))


@pytest.mark.parametrize("ranks", [{}, layout(dp=2, pp=2, zero=1)], ids=["one", "four"])
def test_stops_leave_no_trace_in_the_result(ranks):
    settings = OVERFITTING | ranks | {"lr_params.warmup_mode": "Cosine", "model.args.dropout": 0.2, "num_updates": 20}
    trial, straight = prepare(settings), run(settings | {"output_dir": "straight"})
    for stop in (0.25, 0.5):
        train(trial, stop=stop)
        assert len(metrics(trial, "loss")) == 20 * stop
    train(trial)
    assert same_bits(final_weights(trial), final_weights(straight))
    assert losses_of(trial) == losses_of(straight)

    # A finished trial must go that far again.
    before = (straight.folder / "metrics.csv").read_bytes()
    for stop in (0.25, 0.5):
        train(straight, stop=stop)
        assert records.read(straight.paths.stop_record(stop)) == records.read(trial.paths.stop_record(stop))
    assert (straight.folder / "metrics.csv").read_bytes() == before
    assert sorted(path.name for path in (straight.folder / "stops").iterdir()) == ["0.25.json", "0.5.json"]


def test_stops_count_from_a_starting_checkpoint(caplog):
    start = run().paths.checkpoints / "checkpoint_6"
    trial = prepare({"checkpoint_to_load_path": str(start), "num_updates": 14, "train_data_dir": "validation"})
    for stop, update in [(0.25, 8), (0.5, 10)]:
        train(trial, stop=stop)
        assert records.read(trial.paths.stop_record(stop))["updates"] == update
    assert "was trained on other data" in caplog.text


def test_a_speed_test_is_the_start_of_the_real_schedule():
    schedule = {"num_updates": 50, "lr_params.warmup_mode": "Linear"}
    assert (
        metrics(run(schedule | {"is_perf_test": True, "perf_test_updates": 5}), "loss")
        == metrics(run(schedule), "loss")[:5]
    )


def test_running_out_of_memory_fails_a_trial_and_skips_a_speed_test():
    huge = {"model": {}, "model.factory": "support.factories:Wasteful", "batch_size": 2**20, "num_updates": 1}
    with pytest.raises(OutOfMemory, match="Lower `batch_size`"):
        run(huge)
    train(trial := prepare(huge | {"is_perf_test": True}))
    evaluate(trial)
    assert record(trial, "evaluation.json")["status"] == "skipped"
    assert record(trial, "evaluation.json")["reason"].startswith("ran out of memory")


def test_the_recorded_trust_ratio_is_the_size_of_the_step():
    trial = run({"training_optimizer_name": "Lamb", "num_updates": 1, "optimizer.epsilon": 1e-12})
    (row,) = records.read_rows(trial.folder / "trust_ratios.csv")
    before, after = project.weights_in(trial.inputs.model), final_weights(trial)
    # Each element of a first direction is 1, -1 or 0.
    for name in before:
        assert math.isclose(row[f"ratio/{name}"], abs(after[name] - before[name]).max() / 0.01, rel_tol=1e-3)
