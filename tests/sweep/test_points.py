import math

import numpy as np
import pytest

from ortsweep.errors import UserError
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.plan import Plan
from support import project
from support.sweeps import RATE, planned

SPACE = {
    RATE: {"log_uniform": ["1e-4", 1]},
    "optimizer.beta": {"uniform": [0.99, 0.999]},
    "num_updates": {"integer": [2, 5]},
    "model.args.hidden": {"choice": [[4], [4, 4]]},
}


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data()


def sampled(count, space=SPACE, **more):
    return planned({"training_optimizer_name": "Adam", "sweep.sample": {"space": space, "count": count, **more}})


@pytest.mark.parametrize(("method", "most_gap"), [("halton", 0.06), ("random", 0.2)])
def test_samples_fill_their_ranges(method, most_gap):
    drawn = [trial.settings for trial in sampled(64, method=method).trials.values()]
    assert len(drawn) == 64
    exponents = [-math.log10(each.lr_params.initial_lr) / 4 for each in drawn]
    for fractions in (exponents, [(each.optimizer.beta - 0.99) / 0.009 for each in drawn]):
        gaps = np.diff([0, *sorted(fractions), 1])
        assert -1e-9 <= gaps.min() <= gaps.max() < most_gap
    assert {each.num_updates for each in drawn} == {2, 3, 4, 5}
    assert {tuple(each.model.args["hidden"]) for each in drawn} == {(4,), (4, 4)}


@pytest.mark.parametrize("method", ["halton", "random"])
def test_samples_stay_when_the_count_rises_or_the_file_is_reordered(method):
    few, many = (list(sampled(count, method=method).trials) for count in (5, 9))
    assert many[:5] == few == list(sampled(5, dict(reversed(SPACE.items())), method=method).trials)
    assert not set(few) & set(sampled(5, method=method, seed=1).trials)


def test_the_order_and_spelling_of_choices_do_not_matter():
    def names(rates, sizes):
        return list(sampled(6, {RATE: {"choice": rates}, "model.args.hidden": {"choice": sizes}}).trials)

    assert names([0.02, "1e-1", 1], [[4], [4, 4]]) == names([1.0, 0.1, "2e-2"], [["4", "4"], [4]])


def test_a_pinned_size_selects_among_the_layouts():
    config = project.MLP | {"global_batch_size": 32, "sweep": {"layouts": [1, 2, 4]}}
    pinned = {"data_parallel_size": "2", "deepspeed_zero": {"stage": "1"}}
    found = {tuple(name.split("-")[3:-1]) for name in plan_sweep(config | pinned, pinned).trials}
    assert found == {("dp2", "zero1"), ("dp2", "tp2", "zero1"), ("dp2", "pp2", "zero1")}
    with pytest.raises(UserError, match="has `data_parallel_size: 8`, which --config gives"):
        plan_sweep(config | {"data_parallel_size": 8}, {"data_parallel_size": 8})


def test_two_lines_of_a_grid_cannot_set_one_key():
    with pytest.raises(UserError, match="is one of two values that"):
        plan_sweep(project.MLP | {"sweep": {"grid": {"lr_params": [{"initial_lr": 0.1}], RATE: [0.3]}}})


def test_seeds_repeat_every_point():
    trials = planned({"sweep": {"grid": {RATE: [0.1, "1e-1", 0.2]}, "seeds": [0, 1, 2]}}).trials.values()
    assert (len(trials), len({trial.identity.point for trial in trials})) == (6, 2)


def test_every_layout_of_some_numbers_of_ranks():
    plan = planned({"global_batch_size": 8, "batch_size": 2, "sweep.layouts": [1, 2, 4, 8]})
    found = {tuple(trial.name.split("-")[3:-1]) for trial in plan.trials.values()}
    # 1 + 3 + 6 + 10 ways to factor them, and three ZeRO stages for the 10 with replicas. DP8 needs 16 samples.
    assert (len(found), len(plan.skipped)) == (20 + 2 * 10 - 3, 3)
    assert {(), ("dp2", "tp2", "pp2", "zero2"), ("pp8",)} <= found
    assert all("`data_parallel_size: 8`" in each.reason for each in plan.skipped)
    assert len({trial.identity.recipe for trial in plan.trials.values()}) == 1


def test_layouts_have_stage_3_only_if_it_is_asked_for():
    config = project.MLP | {"global_batch_size": 16, "sweep": {"layouts": [2]}}
    stage_3 = {"deepspeed_zero": {"stage": "3"}}
    plain, asked, pinned = (
        {tuple(name.split("-")[3:-1]) for name in plan.trials}
        for plan in (plan_sweep(config), plan_sweep(config | stage_3), plan_sweep(config | stage_3, stage_3))
    )
    assert plain == {("dp2",), ("dp2", "zero1"), ("dp2", "zero2"), ("tp2",), ("pp2",)}
    assert (asked, pinned) == (plain | {("dp2", "zero3")}, {("dp2", "zero3")})


def test_a_frozen_plan_reads_back():
    plan = planned({"global_batch_size": 8, "sweep": {"grid": {"batch_size": [3, 4, 8]}, "halving": {"stops": [0.5]}}})
    loaded = Plan.latest(plan.output_dir)
    assert (dict(loaded.trials), loaded.skipped, loaded.sharing) == (plan.trials, plan.skipped, plan.sharing)
    assert (loaded.file, loaded.search_folder) == (plan.file, plan.search_folder)


def test_the_validation_data_ranks_where_there_is_any():
    assert planned({"sweep.metric": "accuracy"}).metric.name == "accuracy"
    metric = planned({"validation_data_dir": "test", "sweep.metric": "accuracy"}).metric
    assert (metric.name, metric.direction) == ("validation_accuracy", "max")


def test_evaluation_is_part_of_the_name_only_where_it_steers():
    def names(settings):
        validated = {"validation_data_dir": "test"} | settings
        return {project.trial_of(validated | {"evaluation_period": period}).name for period in (1, 2)}

    assert [len(names(each)) for each in ({}, {"early_stopping.patience": 2}, {"export_best_weights": True})] == [
        1,
        2,
        2,
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"sweep.sample": {"count": 10**5, "space": SPACE}}, "has 100,000 points.*`sweep.max_trials: 5000`"),
        ({"sweep.sample": {"count": 10**9, "space": SPACE}, "sweep.max_trials": "1e18"}, "over 1,000,000 points"),
        ({"sweep.grid": {f"model.args.a{n}": list(range(10)) for n in range(4400)}}, "over 1,000,000 points"),
        ({"sweep.layouts": ["1e18"]}, "`sweep.layouts.0: .* less than or equal to 1000000"),
        ({"data_parallel_size": "1e18"}, "more than 1,000,000 ranks"),
        ({"sweep.grid": {f"model.args.a{n}": [1, 2] for n in range(60)}}, "more than `sweep.max_trials"),
        ({"sweep": {"seeds": [1, 2, 3], "max_trials": 2}}, "has 3 points"),
        ({"sweep.sample": {"count": 2}}, "both a `space` and a `count`"),
        ({"sweep.sample": {"count": 2, "space": {RATE: {"loguniform": [1, 2]}}}}, "Did you mean 'log_uniform'"),
        ({"sweep.sample": {"count": 2, "space": {RATE: {"log_uniform": [0, 2]}}}}, "two numbers above 0"),
        ({"sweep.sample": {"count": 2, "space": {"seed": {"integer": [1.5, 2]}}}}, "two whole numbers"),
        ({"sweep": {"seeds": [1], "grid": {"seed": [2]}}}, "in `sweep.seeds` is also in `sweep.grid`"),
        ({"sweep.sample": {"count": 2, "space": {RATE: {"uniform": [1, 2], "choice": [1]}}}}, "several distributions"),
        ({"sweep.layouts": [2], "global_batch_size": 8, "num_updates": None, "num_train_steps": 4}, "another length"),
        ({"sweep.grid.loss": ["mse", "l1"]}, "losses cannot be compared"),
        ({"sweep.layouts": [2]}, "at one `global_batch_size`"),
        ({"global_batch_size": 8, "sweep.grid": {"batch_size": [3, 5]}}, "No point of the sweep is possible"),
        ({"sweep.halving.keep": 0.5}, "no effect without `sweep.halving.stops`"),
        ({"sweep.halving.stops": [0.5], "is_perf_test": True}, "keeps none"),
        ({"sweep.halving.stops": [100]}, "less than 1"),
        ({"early_stopping.patience": 2, "evaluation_period": 2}, "needs validation data"),
        ({"export_best_weights": True, "validation_data_dir": "test"}, "Set `evaluation_period`"),
        ({"sweep.metric": "rmse"}, "not measured with `loss: cross_entropy`"),
    ],
)
def test_mistakes(settings, expected):
    with pytest.raises(UserError, match=expected):
        planned(settings)
