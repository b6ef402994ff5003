"""After a LoRA chat run, no edit of the data, the seed, the rank or the batch size exports or compiles again."""

from pathlib import Path

import pytest
import yaml

from ortsweep.config import keys
from support import chats, project
from support.forked import run

pytestmark = pytest.mark.slow

SHARED = ("exports", "programs", "targets", "verdicts")
EDITS = [{}, {"data.context": 112}, {"seed": 3}, {"lora.rank": 3}, {"batch_size": 1}]


def entries():
    """An entry that was made again would have another time."""
    return {path: path.stat().st_mtime_ns for kind in SHARED for path in Path("results", kind).glob("*/entry.json")}


def test_no_edit_makes_a_graph(workdir):
    chats.save_chat_model()
    chats.write_chats(rows := [chats.turns("Say yes. " * count, "yes " * count) for count in (1, 2, 3, 4, 5)])
    config = keys.overridden(chats.chat_config(), {"lora": {"rank": 2}, "data.context": 96, "batch_size": 2})
    Path("my.yaml").write_text(yaml.safe_dump(config))
    run(workdir)
    before = entries()
    assert {path.parts[1] for path in before} == set(SHARED)
    chats.write_chats([*rows, chats.turns("Hello", "Hi")])
    for edit in EDITS:
        Path("my.yaml").write_text(yaml.safe_dump(config := keys.overridden(config, edit)))
        assert run(workdir).trained == {project.trial_of(base=config).name}, edit
        assert entries() == before, edit

    # What was bound into the shared graphs gives the result of graphs that were compiled for it.
    Path("my.yaml").write_text(yaml.safe_dump(fresh := config | {"output_dir": "fresh"}))
    run(workdir)
    assert project.same_bits(*(project.final_weights(project.trial_of(base=each)) for each in (config, fresh)))
