import pytest
from pydantic import Field

from ortsweep.config import keys
from ortsweep.config.affects import Affects, affected_by
from ortsweep.config.parse import parse
from ortsweep.config.resolve import resolve
from ortsweep.config.tasks import TASKS
from ortsweep.config.values import Section
from support.project import trial_of

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize(("key", "field"), list(keys.declared()), ids=list(keys.DEFAULTS))
def test_every_setting_declares_what_it_affects(key, field):
    assert sum(isinstance(each, Affects) for each in field.metadata) == 1


def test_a_setting_that_does_not_is_refused():
    class Forgetful(Section):
        momentum: float = Field(0.9, description="Of SGD.")

    ((_, field),) = keys.declared(Forgetful)
    with pytest.raises(TypeError, match=r"Declare what this setting affects.*Of SGD"):
        affected_by(field)


@pytest.mark.parametrize(
    ("affects", "changed"),
    [
        (Affects.NOTHING, set()),
        (Affects.STEERING, set()),
        (Affects.SHARDS, {"data"}),
        (Affects.EXPORT, {"models", "artifacts"}),
        (Affects.GRAPH, {"artifacts"}),
        (Affects.WEIGHTS, {"name", "recipe"}),
        (Affects.LAYOUT, {"name", "layout"}),
        (Affects.SCHEDULING, {"name"}),
    ],
)
def test_the_declaration_alone_decides_which_ids_change(affects, changed, monkeypatch, workdir):
    def ids(settings):
        identity = trial_of(settings).identity
        shared = {kind: identity.id_of(kind) for kind in ("data", "models", "artifacts")}
        return shared | {"name": identity.name, "recipe": identity.recipe, "layout": identity.layout}

    for part in ("train", "test"):
        (workdir / part).mkdir()
        (workdir / part / "0.pb").touch()
    monkeypatch.setitem(keys.AFFECTS, "retention.keep_best", affects)
    before, after = ids({}), ids({"retention.keep_best": 2})
    assert {kind for kind in before if before[kind] != after[kind]} == changed


@pytest.mark.parametrize("task", TASKS)
def test_every_task_takes_ready_shards(task):
    config = {
        "model": {"huggingface": "a/b", "task": task},
        "train_data_dir": "train",
        "batch_size": 2,
        "num_updates": 1,
    }
    settings, idle, _ = resolve(parse(config))
    assert settings.data is None and not idle
