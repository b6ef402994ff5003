import numpy as np
import onnx
import pytest

from ortsweep.compiler.frontend.dropout import make_draws_reproducible
from ortsweep.compiler.infer import infer_facts
from ortsweep.data.loader.randomness import dropout_keys
from ortsweep.ir.program import DROPOUT_KEYS
from ortsweep.runtime.onnxruntime import sessions
from support import project
from support.project import final_weights, relative_error, run

TWO_NODES = """<ir_version: 10, opset_import: ["": 17]>
g (float[batch, 4096] x) => (float[batch, 4096] y, float[batch, 4096] z, bool[batch, 4096] mask) <float r = {0.25}> {
    y = Dropout(x, r)
    z, mask = Dropout(x, r)
}"""


def masks(positions, seed=0, update=1):
    model = onnx.parser.parse_model(TWO_NODES)
    make_draws_reproducible(model, infer_facts(model, [{"x": np.ones((size, 4096), np.float32)} for size in (2, 3)]))
    assert "Dropout" not in {node.op_type for node in model.graph.node}
    values = {"x": np.ones((len(positions), 4096), np.float32), DROPOUT_KEYS: dropout_keys(seed, update, positions)}
    return sessions.run(sessions.open_session(model, 1), values)


def test_kept_values_are_scaled_and_the_mask_output_agrees():
    found = masks(np.arange(256))
    assert set(np.unique(found["y"])) == {0, np.float32(1 / 0.75)}
    assert (found["mask"] == (found["z"] != 0)).all()
    assert found["mask"].mean() == pytest.approx(0.75, abs=0.002)


def test_masks_look_independent():
    kept = masks(np.arange(256))["mask"].astype(float)
    assert kept.mean(0).std() == pytest.approx(np.sqrt(0.75 * 0.25 / 256), rel=0.1)
    assert kept.mean(1).std() == pytest.approx(np.sqrt(0.75 * 0.25 / 4096), rel=0.15)
    for rows in (kept, kept.T[:512]):
        correlations = np.corrcoef(rows)[np.triu_indices(len(rows), 1)] * np.sqrt(rows.shape[1])
        assert correlations.std() == pytest.approx(1, abs=0.05)
        assert np.abs(correlations).max() < 5.5


def test_a_mask_depends_on_the_seed_the_update_the_position_and_the_node():
    first = masks(np.arange(8))
    assert (masks(np.arange(4, 8))["z"] == first["z"][4:]).all()
    for other in (masks(np.arange(8), seed=1)["z"], masks(np.arange(8), update=2)["z"], first["y"]):
        assert (other == first["z"]).mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.02)


def test_the_split_into_micro_batches_does_not_change_the_weights(workdir):
    project.write_data()
    settings = {"model": {}, "model.factory": "support.factories:DropoutEverywhere", "lr_params.initial_lr": 0.3}
    whole, split = (final_weights(run(settings | {"batch_size": size, "global_batch_size": 12})) for size in (12, 1))
    assert max(relative_error(split[name], whole[name]) for name in whole) < 1e-5


def test_dropout_is_on_in_training_and_differs_between_updates(workdir):
    project.write_data()
    still = {"batch_size": 40, "shuffle_data": False, "lr_params.initial_lr": 0}
    assert len(set(project.metrics(run(still), "loss"))) == 1
    assert len(set(project.metrics(run(still | {"model.args.dropout": 0.5}), "loss"))) == 6
