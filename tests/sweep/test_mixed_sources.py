from pathlib import Path

import pytest

from ortsweep.sweep.expand import plan_sweep

BASE = {"model": {"factory": "ortsweep.models.mlp:mlp"}, "batch_size": 8, "num_updates": 1}


@pytest.mark.parametrize(
    ("key", "value", "usual", "other"),
    [("image_size", [8, 8], "pets", "rows.parquet"), ("categorical", ["label"], "rows.csv", "rows.npz")],
)
def test_a_key_is_for_its_usual_source_if_the_sweep_has_one(workdir, key, value, usual, other):
    def trials(*sources, **data):
        config = BASE | {"data": data, "sweep": {"grid": {"data.train": list(sources)}}}
        return list(plan_sweep(config).trials.values())

    for name in (usual, other):
        Path(name).touch() if "." in name else Path(name).mkdir()
    (alone,), (with_usual, beside) = trials(other, **{key: value}), trials(usual, other, **{key: value})
    assert getattr(alone.settings.data, key) == getattr(with_usual.settings.data, key) == value
    assert beside.name == trials(other)[0].name != alone.name
