"""`executor: onnxruntime` on CUDA against the CPU. onnxruntime-gpu cannot compile: ORTSWEEP_COMPILER_PYTHON does."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

onnxruntime = pytest.importorskip("onnxruntime")
ROOT = Path(__file__).parents[2]
HAS_GPU = torch.cuda.is_available() and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
# Without a GPU the CPU stands in, which keeps this file itself in working order.
DEVICE = "cuda" if HAS_GPU else "cpu"
COMPILE = """
import sys
from ortsweep.sweep.trial import Trial
from ortsweep.jobs.convert import convert
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.export import export
for stage in convert, export, build_artifacts:
    stage(Trial.load(sys.argv[1]))
"""
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU and onnxruntime-gpu")


def trained(**settings):
    from ortsweep.jobs.evaluate import evaluate
    from ortsweep.jobs.train import train
    from ortsweep.store import records
    from ortsweep.sweep.trial import Trial

    demo = yaml.safe_load((ROOT / "config/config.yaml").read_text())
    short = {"num_updates": 30, "training_optimizer_name": "Lamb", "global_batch_size": 64, "batch_size": 32}
    short["executor"] = "onnxruntime"
    trial = Trial.from_config({key: demo[key] for key in ("model", "data", "optimizer")} | short | settings)
    trial.freeze()
    if not trial.inputs.artifacts.exists():
        compiler = os.environ.get("ORTSWEEP_COMPILER_PYTHON", sys.executable)
        subprocess.run([compiler, "-c", COMPILE, trial.paths.config], check=True)
    train(trial)
    evaluate(trial)
    assert records.read(trial.folder / records.PERFORMANCE)["device"] == settings["device"]
    losses = [row["loss"] for row in records.read_rows(trial.folder / records.METRICS)]
    for path in trial.folder.rglob("*.safetensors"):  # the device is no part of the name, and the next run would resume
        path.unlink()
    return [*losses, records.read(trial.folder / records.EVALUATION)["test_loss"]]


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-3),
        pytest.param({"use_mixed_precision": True, "loss_scale": 1024}, 2e-2, marks=needs_gpu),
        pytest.param({"use_mixed_precision": True, "use_bfloat16": True}, 5e-2, marks=needs_gpu),
    ],
    ids=["float32", "float16", "bfloat16"],
)
def test_the_loss_curve_follows_the_cpus(workdir, settings, tolerance):
    found = trained(device=DEVICE, **settings)
    assert found[-1] < 0.9 * found[0]
    np.testing.assert_allclose(found, trained(device="cpu", **settings), rtol=tolerance)


@pytest.mark.skipif(not HAS_GPU or torch.cuda.device_count() < 2, reason="needs two GPUs and onnxruntime-gpu")
@pytest.mark.parametrize("key", ["data_parallel_size", "horizontal_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_over_nccl(workdir, key):
    np.testing.assert_allclose(trained(device="cuda", use_nccl=True, **{key: 2}), trained(device="cpu"), rtol=1e-3)
