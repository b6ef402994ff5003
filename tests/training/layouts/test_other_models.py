"""Blocks and cuts are found by structure, in what other people export."""

import numpy as np
import onnx
import pytest
import torch

from ortsweep.errors import UserError
from ortsweep.store.programs import load_program
from support import project, zoo
from support.layouts import TRANSFORMER, layout, trained
from support.project import final_weights, metrics, relative_error, weights_in

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

# SGD, since the key bias has no name here by which to leave it out.
EXPORTED = {"model_path": "model.onnx", "train_data_dir": "train", "batch_size": 2, "global_batch_size": 4}
EXPORTED |= {"num_updates": 3, "lr_params": {"initial_lr": 0.5}, "optimizer": {"max_norm": 1}}


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize(("name", "matrices"), [("bert", 12), ("gpt2", 8), ("vit", 12), ("llama", 14)])
def test_tensor_and_pipeline_parallelism(name, matrices, dynamo, caplog):
    module, inputs = zoo.build(name, 8)
    example = tuple(torch.tensor(values[:2]) for values in inputs.values())
    torch.onnx.export(module.eval(), example, "model.onnx", input_names=list(inputs), verbose=False, dynamo=dynamo)
    shape = module(*map(torch.tensor, inputs.values())).shape
    project.write_shards("train", **inputs, labels=np.random.default_rng(0).integers(0, shape[-1], shape[:-1]))

    reference = trained({}, EXPORTED)
    for executor in ("onnxruntime", "torch"):
        trial = trained(layout(tp=2, pp=2) | {"executor": executor}, EXPORTED)
        program = load_program(trial.inputs.artifacts)
        assert sum(len(program.shapes[key]) == 2 for key in program.splits) >= matrices
        assert caplog.text.count("Split over 2 ranks, attention block") == 2
        np.testing.assert_allclose(metrics(trial, "loss"), metrics(reference, "loss"), rtol=1e-5)
        initial = weights_in(trial.inputs.artifacts / "inference_model.onnx")
        found, expected = final_weights(trial), final_weights(reference)
        for key in program.trainable:
            changes = found[key] - initial[key], expected[key] - initial[key]
            np.testing.assert_allclose(*changes, 1e-3, 2e-7, err_msg=f"{executor}, {key}")


CNN = {"model": {"factory": "ortsweep.models.cnn:cnn", "args": {"channels": [3, 4]}}, "train_data_dir": "train"}
CNN |= {"batch_size": 4, "num_updates": 1}


def test_batch_norm_in_a_pipeline(executor):
    project.write_data(shape=(1, 8, 8))
    longer = {"num_updates": 5, "gradient_accumulation_steps": 3}
    found, expected = (final_weights(trained(each | longer, CNN)) for each in (layout(pp=3), {}))
    assert max(relative_error(found[name], expected[name]) for name in expected if expected[name].any()) < 1e-5


def test_replicas_average_their_running_statistics(executor):
    project.write_data(shape=(1, 8, 8))
    found, whole = (final_weights(trained(each, CNN)) for each in (layout(dp=2), {"batch_size": 8}))
    assert relative_error(found["1.running_mean"], whole["1.running_mean"]) < 1e-5


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (layout(tp=3), r"`horizontal_parallel_size: 3` does not divide the attention block.*heads allow 2, 4"),
        (layout(pp=40), "cannot be cut into that many stages"),
        (layout(pp=2) | {"pipeline_partition_cut_list": [["/blocks.0/Add_output"]]}, "Did you mean '/blocks.0/Add_"),
        (
            layout(pp=3) | {"pipeline_partition_cut_list": [["/blocks.1/Add_output_0"], ["/blocks.0/Add_output_0"]]},
            "leaves stage 1 without weights",
        ),
    ],
)
def test_an_impossible_layout_is_refused_before_training(settings, expected):
    project.write_data(project.tokens)
    with pytest.raises(UserError, match=expected):
        trained(settings, TRANSFORMER)


def test_a_model_without_blocks_is_refused():
    project.write_data(shape=(1, 8, 8))
    with pytest.raises(UserError, match="no MLP or attention block"):
        trained(layout(tp=2), CNN)


def test_a_graph_whose_nodes_have_no_names_is_cut_into_stages():
    project.write_data()
    model = onnx.load(project.prepare({"output_dir": "export"}).inputs.artifacts / "inference_model.onnx")
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, "model.onnx")
    whole, cut = (final_weights(trained(each, EXPORTED)) for each in ({}, {"pipeline_parallel_size": 2}))
    assert max(relative_error(cut[name], whole[name]) for name in whole) < 1e-5
