import pytest

from ortsweep.config import keys
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.trial import Trial

BASE = {"model": {"factory": "ortsweep.models.mlp:mlp"}, "data": {"train": "sklearn:digits"}}
FIXED = {"global_batch_size": 24, "batch_size": 2, "num_updates": 5}


def plan(settings):
    return plan_sweep(keys.overridden(BASE, settings))


def only(settings):
    (trial,) = plan(settings).trials.values()
    return trial


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (FIXED, (2, 4, 24, 20, 5)),
        ({"global_batch_size": 24, "num_updates": 5}, (8, 1, 24, 5, 5)),
        ({"batch_size": 2, "gradient_accumulation_steps": 4, "num_train_steps": 20}, (2, 4, 24, 20, 5)),
    ],
)
def test_the_global_batch_is_spread_over_the_replicas(given, expected):
    trial = only(given | {"data_parallel_size": 3, "horizontal_parallel_size": 2})
    names = ("batch_size", "gradient_accumulation_steps", "global_batch_size", "num_train_steps", "num_updates")
    assert tuple(trial.config[name] for name in names) == expected
    assert Trial.from_config(trial.config).name == trial.name


def test_the_name_shows_the_layout_and_only_a_partition_needs_artifacts_of_its_own():
    sizes = {"data_parallel_size": 3, "horizontal_parallel_size": 2, "pipeline_parallel_size": 4}
    trial = only(FIXED | sizes | {"deepspeed_zero.stage": 1, "use_nccl": True})
    assert trial.name.startswith("sgd-lr0.01-b24-dp3-tp2-pp4-zero1-")
    assert trial.settings.sharding.communication_backend == "nccl"
    folders = [only(FIXED | {key: 2}).inputs.artifacts for key in sizes]
    assert folders[0] == only(FIXED).inputs.artifacts
    assert len(set(folders)) == 3


def test_the_default_backend_and_the_timeout_do_not_change_the_name():
    replicas = FIXED | {"data_parallel_size": 2}
    assert (
        only(replicas).name == only(replicas | {"sharding.communication_backend": "gloo", "sharding.timeout": 5}).name
    )


def test_settings_for_replicas_fall_away_where_there_is_one():
    grid = {"sweep.grid": {"data_parallel_size": [1, 2], "deepspeed_zero.stage": [0, 1, 2]}}
    swept = plan(FIXED | grid | {"sharding.communication_backend": "gloo"})
    assert (len(swept.trials), swept.warnings) == (4, [])
    assert only(FIXED).name in swept.trials
    alone = plan(FIXED | {"sharding.enable_gradient_compression": True})
    assert alone.warnings == [
        "`sharding.enable_gradient_compression: true` has no effect with `data_parallel_size: 1`."
    ]
