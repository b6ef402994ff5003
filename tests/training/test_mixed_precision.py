import itertools
import math

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.jobs.train import train
from ortsweep.optim import loss_scale
from support import project, user_files
from support.project import crash_at, final_weights, metrics, prepare, record, run, same_bits, weights_in
from support.targets import training_graph

pytestmark = pytest.mark.usefixtures("workdir")

HALF = {"use_mixed_precision": True}
TYPES = [(HALF, torch.float16), (HALF | {"use_bfloat16": True}, torch.bfloat16)]
GPT = {"model": {}, "model.factory": "ortsweep.models.gpt:gpt", "model.args": {"width": 16, "layers": 1}}
CNN = {"model": {}, "model.factory": "ortsweep.models.cnn:cnn", "model.args": {"channels": [3], "dropout": 0.1}}


@pytest.mark.parametrize(("settings", "dtype"), TYPES)
def test_values_and_gradients_are_rounded_where_autocast_rounds_them(settings, dtype, executor):
    data, _ = project.write_data()
    one_step = {"shuffle_data": False, "num_updates": 1, "lr_params.initial_lr": 1}
    trial = run(
        settings | one_step | {"model": {}, "model.factory": "support.factories:linear", "model.args.outputs": 3}
    )
    initial = weights_in(trial.inputs.model)

    def rounded(values):
        return (values if torch.is_tensor(values) else torch.tensor(values)).to(dtype).float()

    x = rounded(data["x"][:8])
    scores = rounded(x @ rounded(initial["weight"]).T + rounded(initial["bias"])).requires_grad_()
    loss = torch.nn.functional.cross_entropy(scores, torch.tensor(data["labels"][:8]))
    loss.backward()
    assert metrics(trial, "loss") == pytest.approx([loss.item()], rel=1e-6)
    expected = initial["weight"] - rounded(rounded(scores.grad).T @ x).numpy()
    np.testing.assert_allclose(final_weights(trial)["weight"], expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("settings", "narrow"), [(TYPES[0][0], TensorProto.FLOAT16), (TYPES[1][0], TensorProto.BFLOAT16)]
)
def test_the_cuda_graph_has_narrow_products_on_half_copies_and_a_float32_loss(settings, narrow):
    project.write_data(project.tokens)
    model = training_graph(prepare(GPT | settings), "cuda")
    inputs = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
    assert inputs["blocks.0.expand.weight/half"] == inputs["tokens.weight/half"] == narrow
    assert "norm.weight/half" not in inputs
    read = {name for node in model.graph.node for name in node.input}
    assert "blocks.0.expand.weight" not in read

    is_narrow = {name for name, kind in inputs.items() if kind == narrow}
    kinds = {}
    for node in model.graph.node:
        casts_down = node.op_type == "Cast" and node.attribute[0].i == narrow
        keeps = node.op_type not in ("Cast", "Shape", "Size") and is_narrow.intersection(node.input)
        is_narrow.update(node.output if casts_down or keeps else [])
        kinds.setdefault(node.op_type, set()).add(node.output[0] in is_narrow)
    assert kinds["MatMul"] == {True}
    for operator in kinds:
        if any(word in operator for word in ("Softmax", "Normalization", "Reduce")):
            assert kinds[operator] == {False}, operator


@pytest.mark.parametrize("settings", [HALF | {"loss_scale": 128}, HALF | {"use_bfloat16": True}])
@pytest.mark.parametrize(("model", "data"), [(GPT, {"make": project.tokens}), (CNN, {"shape": (1, 4, 4)})])
def test_the_loss_curve_follows_float32_and_resumes_exactly(settings, model, data, executor):
    project.write_data(**data)
    model = model | {"training_optimizer_name": "Lamb", "num_updates": 20}
    mixed, full = run(model | settings), run(model)
    assert metrics(mixed, "loss") == pytest.approx(metrics(full, "loss"), rel=0.02)
    assert metrics(mixed, "loss") != metrics(full, "loss")
    assert {values.dtype for values in final_weights(mixed).values() if values.ndim} == {np.dtype("float32")}

    saving = {"checkpoints_dir": "saved", "checkpoint_period": 4, "output_dir": "resumed"}
    resumed = crash_at(prepare(model | settings | saving), 11)
    train(resumed)
    assert same_bits(final_weights(resumed), final_weights(mixed))


def test_an_overflow_skips_the_update_halves_the_scale_and_survives_a_resume(monkeypatch, executor):
    monkeypatch.setattr(loss_scale, "UPDATES_BEFORE_DOUBLING", 5)
    data = project.classes(40, shape=(1, 4, 4))
    project.write_shards("train", x=data["x"], labels=data["labels"])
    settings = CNN | HALF | {"loss_scale": 0, "training_optimizer_name": "Lamb", "batch_size": 2, "num_updates": 24}
    settings |= {"test_data_dir": None, "checkpoints_dir": "saved", "checkpoint_period": 1, "max_num_checkpoints": 99}
    trial = run(settings)
    assert record(trial, "training.json")["status"] == "completed"

    scales, overflowed = metrics(trial, "loss_scale"), [not math.isfinite(n) for n in metrics(trial, "grad_norm")]
    assert scales[0] == 2**16
    assert any(overflowed[1:-1])
    assert any(after > before for before, after in itertools.pairwise(scales))
    saved = sorted(Checkpoint.all_in(trial.paths.periodic_checkpoints))
    for index in range(1, 23):
        before, after = saved[index - 1], saved[index]
        assert (scales[index + 1] == scales[index] / 2) == overflowed[index]
        assert same_bits(before.tensors(), after.tensors()) == overflowed[index]
        assert after.state()["applied_updates"] - before.state()["applied_updates"] == (not overflowed[index])

    resumed = prepare(settings | {"output_dir": "resumed", "checkpoints_dir": "saved too"})
    for update in (overflowed.index(True) + 2, 13):
        crash_at(resumed, update)
    train(resumed)
    assert metrics(resumed, "loss_scale") == scales
    (last,) = Checkpoint.all_in(resumed.paths.checkpoints)
    assert same_bits(last.tensors(), saved[-1].tensors())
    assert last.state()["loss_scale"] == saved[-1].state()["loss_scale"]


def test_a_mean_over_the_batch_of_a_bfloat16_product(executor):
    project.write_data()
    body = "{ h = MatMul(x, u) m = ReduceMean<axes = [0]>(h) y = Sub(h, m) }"
    onnx.save(user_files.parsed(body, user_files.random_weights(u=(5, 3))), user_files.PATH)
    narrow, wide = (metrics(run(user_files.SETTINGS | each), "loss") for each in (TYPES[1][0], {}))
    assert narrow == pytest.approx(wide, rel=0.02)


def test_a_fixed_scale_that_overflows_diverges_in_float16_only(executor):
    project.write_data()
    statuses = [record(run(settings | {"loss_scale": 2**24}), "training.json")["status"] for settings, _ in TYPES]
    assert statuses == ["diverged", "completed"]


def test_a_dynamic_scale_gives_up_at_its_floor(executor):
    project.write_shards("train", x=np.full((8, 5), 1e6, np.float32), labels=np.arange(8) % 3)
    trial = run(HALF | {"loss_scale": 0, "num_updates": 30, "test_data_dir": None})
    assert metrics(trial, "loss_scale") == [2.0**power for power in range(16, -1, -1)]
    assert record(trial, "training.json")["status"] == "diverged"
