"""The inputs and outputs of ONNX Runtime's own optimizer tests, on every backend and on the reference."""

import json
import math
import os
from pathlib import Path

import pytest
import torch

from ortsweep.optim.kernels import Scalars
from ortsweep.optim.rules import make_rule
from ortsweep.optim.table import TensorTable
from support.reference import ReferenceOptimizer, as_float64


@pytest.fixture(scope="module")
def vectors():
    folder = os.environ.get("ORTSWEEP_TEST_DATA")
    if not folder:
        pytest.skip("ORTSWEEP_TEST_DATA does not name the folder that holds optimizer_vectors.json")
    loaded = json.loads((Path(folder) / "optimizer_vectors.json").read_text())
    assert {vector["optimizer"] for vector in loaded} == {"sgd", "adam", "lamb"}
    return loaded


def rule_fields(vector):
    fields = {key.removesuffix("_clip"): value for key, value in vector["attributes"].items() if key != "lambda"}
    if "do_bias_correction" in fields:
        fields["do_bias_correction"] = bool(fields["do_bias_correction"]) and "step" in vector["inputs"]
    return fields


def assert_matches(vector, results):
    for key, expected in vector["expected"].items():
        assert results[key] == pytest.approx(expected, rel=0, abs=vector["atol"]), (vector["source_test"], key)


def run_kernels(backend, vector):
    inputs, rule, kernels = vector["inputs"], make_rule(vector["optimizer"], **rule_fields(vector)), backend.kernels
    w, g, m, v = (backend.tensor(inputs.get(key, inputs["w"]), torch.float32) for key in "wgmv")
    delta, decays = torch.zeros_like(w), backend.tensor([vector["attributes"].get("lambda", 0)])
    table = TensorTable(weights=w, gradients=g, directions=g, first_moments=m, second_moments=v, deltas=delta)

    # Upstream is given the norm, and clips nothing without it. Its step is the number of the coming update.
    norm = inputs.get("grad_norm", 0.0) if inputs.get("do_update", True) else math.inf
    applied = backend.tensor([inputs.get("step", 1) - 1], torch.int64)
    loss_scale = backend.tensor([inputs["loss_scale"]], torch.float32) if "loss_scale" in inputs else None
    scalars = Scalars(loss_scale, backend.tensor([0]), backend.tensor([1, 1]) if any(rule.corrected_decays) else None)
    kernels.begin_step(rule, backend.tensor([norm**2]), scalars, applied, backend.tensor([0]))
    if rule.name == "Lamb":
        sums = backend.tensor([[0, 0]])
        kernels.lamb_direction(table, rule, scalars, decays, sums)
        kernels.lamb_update(table, rule, scalars, inputs["lr"], sums, backend.tensor([0]))
    elif rule.name == "Adam":
        kernels.adam_update(table, rule, scalars, inputs["lr"], decays)
    else:
        kernels.sgd_update(table, rule, scalars, inputs["lr"])
    return {"w": w.tolist(), "m": m.tolist(), "v": v.tolist(), "delta": delta.tolist(), "step": applied.item() + 1}


def test_kernels_give_upstreams_outputs(backend, vectors):
    for vector in vectors:
        assert_matches(vector, run_kernels(backend, vector))


def test_the_reference_gives_upstreams_outputs(vectors):
    for vector in vectors:
        inputs, attributes = vector["inputs"], vector["attributes"]
        w, g, m, v = (as_float64(inputs.get(key, inputs["w"])) for key in "wgmv")
        decays = {"x": attributes.get("lambda", 0)}
        reference = ReferenceOptimizer(vector["optimizer"], {"x": w}, decays=decays, **rule_fields(vector))
        reference.m, reference.v, reference.t = {"x": m}, {"x": v}, inputs.get("step", 1) - 1
        if inputs.get("do_update", True):
            divisor = max(inputs.get("grad_norm", 0) / attributes.get("max_norm_clip", 1), inputs.get("loss_scale", 1))
            reference.update({"x": g / divisor}, inputs["lr"])
        results = {key: getattr(reference, key)["x"].tolist() for key in "wmv"}
        assert_matches(vector, results | {"delta": (reference.w["x"] - w).tolist(), "step": reference.t + 1})
