"""The samples of seq2seq_lm, and its metric."""

import numpy as np
import onnx
import pytest

from ortsweep.errors import UserError
from ortsweep.jobs.convert import convert
from ortsweep.memory.footprint import SHORT_LENGTH
from ortsweep.sweep.trial import Trial
from ortsweep.tasks.seq2seq_lm import ExactMatch
from support.pretrained import everything_in, exported, write_table
from support.project import trial_of
from support.text_tasks import END, PAD, TOKENS, tiny_example

pytestmark = pytest.mark.usefixtures("workdir")


def test_each_side_has_its_own_length_and_a_target_always_ends(caplog):
    write_table(rows=[("a", "b c d e"), ("a b c", "7")], header=["Source", "summary"])
    data = {"train": "a.csv", "test_fraction": 0, "context": 5, "target_context": 3}
    trial = trial_of(base=tiny_example("seq2seq_lm") | {"data": data, "sweep": {}})
    convert(Trial.from_shared_settings(trial.shared_settings("data")))  # as the workflow does
    samples, (a, b, c, seven) = everything_in(trial.inputs.data.train), map(TOKENS.index, "abc7")
    assert samples["input_ids"].tolist() == [[a, END, PAD, PAD, PAD], [a, b, c, END, PAD]]
    assert samples["labels"].tolist() == [[b, c, END], [seven, END, -100]]
    assert samples["decoder_input_ids"].tolist() == [[PAD, b, c], [PAD, seven, PAD]]
    assert "1 of the 2 texts in a.csv were truncated to `data.target_context: 3`" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.label": None}, "Set `data.label` to the one column that holds the target"),
        ({"data.label": "written"}, "must name the one column that holds the target"),
        ({"data.pack": True}, "does not go with `model.task: seq2seq_lm`"),
        ({"model.task": "seq_cls", "sweep": {}}, "has no effect without `model.task: seq2seq_lm`"),
        ({"sweep.metric": "entity_f1"}, "is measured only with `model.task: token_classification`"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        convert(trial_of(changes, tiny_example("seq2seq_lm")))


def test_only_the_sources_length_is_free_whatever_the_targets():
    lengths = {"data.context": 2 * SHORT_LENGTH, "data.target_context": SHORT_LENGTH}
    trial = exported(tiny_example("seq2seq_lm"), lengths)
    graph = onnx.load(trial.inputs.model, load_external_data=False).graph
    axes = {each.name: each.type.tensor_type.shape.dim[1] for each in graph.input}
    assert axes["input_ids"].dim_param
    assert axes["decoder_input_ids"].dim_value == SHORT_LENGTH


def test_a_match_needs_every_token_and_the_end():
    labels = np.array([[7, END, -100], [7, 8, END], [7, 8, END]])
    ExactMatch().add(sums := np.zeros(2), np.array([[7, END, 9], [7, 8, 9], [9, 8, END]]), labels, 1)
    assert ExactMatch().figures(sums) == {"exact_match": 1 / 3}
