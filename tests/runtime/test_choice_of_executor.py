"""Choosing an executor, and moving between them."""

import numpy as np
import onnx
import pytest

from ortsweep.cli.check import check
from ortsweep.config import keys
from ortsweep.errors import UserError
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.train import train
from ortsweep.memory.capacity import Capacity
from ortsweep.sweep.expand import plan_sweep
from support import layouts, project, user_files
from support.project import metrics, prepare, record, run, trial_of

pytestmark = pytest.mark.usefixtures("workdir")

BFLOAT16 = {"use_mixed_precision": True, "use_bfloat16": True}


def executor_of(trial):
    return record(trial, "perf.json")["executor"]


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_auto_takes_torch_on_a_cpu_only_for_real_bfloat16(has_bfloat16, monkeypatch):
    monkeypatch.setattr("ortsweep.runtime.device.cpu_has_bfloat16", lambda: has_bfloat16)
    project.write_data()
    assert executor_of(run()) == executor_of(run(BFLOAT16 | {"executor": "onnxruntime"})) == "onnxruntime"
    assert executor_of(run(BFLOAT16)) == ("torch" if has_bfloat16 else "onnxruntime")


def test_the_new_keys_rename_a_trial_only_when_they_are_set_and_share_its_artifacts():
    project.write_data()
    defaults = {
        "executor": "auto",
        "torch_compile": False,
        "allow_tf32": False,
        "deterministic": True,
        "fused_regions": True,
        "cuda_graphs": True,
    }
    changes = {
        "executor": "torch",
        "torch_compile": True,
        "allow_tf32": True,
        "deterministic": False,
        "fused_regions": False,
        "cuda_graphs": False,
    }
    trials = [trial_of(defaults), *(trial_of({key: value}) for key, value in changes.items())]
    assert trials[0].name == "sgd-lr0.01-b8-ce6a99958c"  # as it was before those keys
    assert len({each.name for each in trials}) == len(changes) + 1
    assert len({each.inputs.artifacts for each in trials}) == 1


@pytest.mark.parametrize(
    "settings", [{"torch_compile": True, "executor": "onnxruntime"}, {"allow_tf32": True, "device": "cpu"}], ids=str
)
def test_a_key_that_could_not_act_is_refused(settings):
    project.write_data()
    with pytest.raises(UserError, match=f"{next(iter(settings))}.*no effect"):
        trial_of(settings)


@pytest.mark.parametrize(("first", "second"), [("onnxruntime", "torch"), ("torch", "onnxruntime")])
def test_a_checkpoint_moves_between_the_executors(first, second):
    project.write_data(project.tokens)
    whole = layouts.trained({"executor": first, "checkpoints_dir": "saved", "checkpoint_period": 11})
    continued = layouts.trained(
        {"executor": second, "checkpoint_to_load_path": str(whole.paths.periodic_checkpoints / "checkpoint_11")}
    )
    assert (executor_of(continued), len(metrics(continued, "loss"))) == (second, 9)
    layouts.assert_same_training(continued, whole)


def test_tensor_parallel_ranks_draw_the_same_noise():
    """With the same noise as one process, they also have its weights."""
    project.write_data()
    body = "{ a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) r = RandomNormalLike(c) d = Add(c, r) y = MatMul(d, w) }"
    onnx.save(user_files.parsed(body, user_files.random_weights(u=(5, 8), v=(8, 4), w=(4, 3))), user_files.PATH)
    settings = user_files.SETTINGS | {"executor": "torch"}
    split = run(settings | layouts.layout(tp=2, backend="gloo"))
    np.testing.assert_allclose(metrics(split, "loss"), metrics(run(settings), "loss"), rtol=1e-4)
    np.testing.assert_allclose(metrics(split, "loss"), metrics(run(settings | layouts.layout(tp=2)), "loss"), rtol=1e-4)


def test_an_operator_that_torch_lacks_is_refused_when_the_model_is_compiled():
    project.write_data()
    onnx.save(
        user_files.parsed("{ h = Hardmax(x) y = MatMul(h, u) }", user_files.random_weights(u=(5, 3))), user_files.PATH
    )
    refusal = r"cannot run node 'h' \(Hardmax\).*`executor: onnxruntime`"
    with pytest.raises(UserError, match=refusal):
        prepare(user_files.SETTINGS | {"executor": "torch"})
    with pytest.raises(UserError, match=refusal):
        build_artifacts(trial_of(user_files.SETTINGS), for_torch=True)
    with pytest.raises(UserError, match=refusal):
        check(
            plan_sweep(keys.overridden(project.MLP, user_files.SETTINGS | {"sweep.grid.executor": ["auto", "torch"]})),
            1,
            Capacity.of_this_machine(),
        )
    assert executor_of(run(user_files.SETTINGS)) == "onnxruntime"
    with pytest.raises(UserError, match=refusal):  # the artifacts exist by now
        train(trial_of(user_files.SETTINGS | {"executor": "torch"}))
