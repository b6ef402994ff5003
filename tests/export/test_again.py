"""An export that is repeated keeps its file, and so its trials, unless the model has changed."""

import pytest

from ortsweep.jobs.export import export
from support import modules
from support.project import trial_of

WAYS = {
    "first": lambda h: h.sin() * h.cos(),
    "in another order": lambda h: (lambda cosine: h.sin() * cosine)(h.cos()),
    "detached": lambda h: h.sin() * h.cos().detach(),
    "another function": lambda h: h.sin() * h.tanh(),
}


@pytest.mark.parametrize("way", list(WAYS)[1:])
def test_only_the_order_of_the_nodes_may_differ(workdir, monkeypatch, way):
    modules.write_data()
    trial, files = trial_of({}, modules.config("Plain")), []
    for each in ("first", way):
        monkeypatch.setattr(modules.Plain, "middle", staticmethod(WAYS[each]))
        export(trial)
        files.append(trial.inputs.model.read_bytes())
    assert (files[0] == files[1]) == (way == "in another order")
