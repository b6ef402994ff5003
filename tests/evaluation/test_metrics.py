import numpy as np
import onnxruntime
import pytest
from sklearn import metrics as reference

from ortsweep.evaluation.evaluator import Evaluator
from ortsweep.ir.model_file import read_weights
from ortsweep.objectives import metrics
from ortsweep.runtime.device import choose_machine
from ortsweep.store.programs import load_program
from support import project
from support.targets import targets_of

RANDOM = np.random.default_rng(0)


def summed(measure, outputs, labels):
    sums = np.zeros(measure.size)
    for part in np.array_split(np.arange(len(labels)), 4):
        measure.add(sums, outputs[part], {"labels": labels[part]}, 1.0)
    return sums


def of_classes(true, predicted):
    macro_f1 = reference.f1_score(true, predicted, average="macro", zero_division=0)
    return pytest.approx({"accuracy": np.mean(true == predicted), "macro_f1": macro_f1}, rel=1e-12)


@pytest.mark.parametrize("classes", [5, 100, 101, 50_000])
def test_classes_with_some_absent_and_some_labels_ignored(classes):
    outputs, labels = RANDOM.random((30, 2, classes)), RANDOM.choice([-100, 0, 1, 4], (30, 2))
    outputs[..., :3] += 0.5
    measure, counted = metrics.Classes(classes), labels != -100
    sums, true, predicted = summed(measure, outputs.argmax(-1), labels), labels[counted], outputs.argmax(-1)[counted]
    assert measure.figures(sums) == of_classes(true, predicted)
    if classes > 100:
        assert (measure.confusion(sums), sums.size) == (None, 3 * classes)
    else:
        assert measure.confusion(sums) == reference.confusion_matrix(true, predicted, labels=range(classes)).tolist()


def test_one_logit_is_two_classes():
    outputs, labels = RANDOM.normal(size=(50, 1)), RANDOM.choice([-100.0, 0, 1], 50)
    measure, true, predicted = metrics.TwoClasses(), labels[labels >= 0] > 0, outputs[labels >= 0, 0] > 0
    sums = summed(measure, outputs, labels)
    assert measure.figures(sums) == of_classes(true, predicted)
    assert measure.confusion(sums) == reference.confusion_matrix(true, predicted).tolist()


def test_several_logits_are_tags():
    outputs, labels = RANDOM.normal(size=(50, 3)) - [0, 0, 9], RANDOM.random((50, 3)) < [0.5, 0.2, 0]
    measure = metrics.Tags(3)
    assert measure.figures(summed(measure, outputs, labels.astype("f4"))) == of_classes(labels, outputs > 0)


@pytest.mark.parametrize(("spread", "offset"), [([1, 1], 0), ([1, 0], 0), ([1, 1], 1e8)])
def test_regression_in_original_units(spread, offset):
    labels, units = RANDOM.normal(size=(50, 2)) * spread + offset, [2, 1024]
    outputs = labels + RANDOM.normal(size=(50, 2))
    measure, pair = metrics.Regression(labels[0], units), (labels * units, outputs * units)
    expected = {
        "rmse": reference.root_mean_squared_error(*pair),
        "mae": reference.mean_absolute_error(*pair),
        "r2": reference.r2_score(*pair),
    }
    assert measure.figures(summed(measure, outputs, labels)) == pytest.approx(expected, rel=1e-9)


def test_the_shares_of_ranks_add_up_to_the_models_confusion(workdir, executor):
    inputs, labels = project.write_data()[1].values()
    trial = project.run()
    program = load_program(trial.inputs.artifacts)
    evaluator = Evaluator(
        trial.inputs,
        trial.inputs.data.test,
        trial.settings.batch_size,
        program,
        choose_machine(trial.settings, targets_of(trial).torch_obstacle, 1),
    )
    weights = read_weights(trial.folder / "model.onnx", program)
    totals = sum(evaluator._sum_over(evaluator._batches[part::2], weights) for part in range(2))
    session = onnxruntime.InferenceSession(trial.folder / "model.onnx")
    predicted = session.run(None, {session.get_inputs()[0].name: inputs})[0].argmax(1)
    assert evaluator.confusion(totals) == reference.confusion_matrix(labels, predicted).tolist()
    assert {key: evaluator.figures(totals)[key] for key in ("accuracy", "macro_f1")} == of_classes(labels, predicted)
