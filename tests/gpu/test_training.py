"""Training on a GPU, against ONNX Runtime on the CPU. Without a GPU, the torch executor on the CPU stands in."""

import signal
import subprocess
import sys
import time
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from ortsweep.errors import OutOfGpuMemory
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.runtime.torch import fp8_products
from ortsweep.store import records
from ortsweep.store.programs import load_program
from ortsweep.training.learner import Learner
from support import families, layouts, project
from support.devices import HAS_GPU, REFERENCE, TESTED
from support.families import PRECISIONS
from support.fusing import ran_fused, watching_regions
from support.layouts import assert_same_training, layout
from support.project import final_weights, metrics, record, same_bits

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 5e-2}
TRAIN = "import sys; from ortsweep.jobs.train import *; train(Trial.load(sys.argv[1]))"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def curve(settings, config):
    trial = layouts.trained(settings, config)
    evaluate(trial)
    assert record(trial, "perf.json").items() >= {key: settings[key] for key in ("device", "executor")}.items()
    return [*metrics(trial, "loss"), record(trial, "evaluation.json")["test_loss"]]


@pytest.mark.parametrize("name", families.NAMES)
def test_the_loss_curve_follows_onnx_runtimes_in_three_precisions(name):
    config = families.config(name, dropout=0.1)
    expected = curve(REFERENCE, config)
    assert expected[-2] < 0.95 * expected[0]
    for precision, settings in PRECISIONS.items():
        found = curve(TESTED | settings, config)
        np.testing.assert_allclose(found, expected, rtol=TOLERANCES[precision], err_msg=precision)


@needs_gpu
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_products_in_fp8_pass_the_guard_and_follow_the_widened_weights(name, monkeypatch):
    if not fp8_products.has_fp8_units(torch.device("cuda")):
        pytest.skip("needs a GPU with FP8 units")
    monkeypatch.setattr(torch, "_scaled_mm", kernel := mock.Mock(wraps=torch._scaled_mm))
    config, settings = families.config(name, dropout=0.1), {"lora": {"rank": 8}, "model.quantization": "fp8"}
    expected, settings = curve(REFERENCE | settings, config), TESTED | PRECISIONS["bfloat16"] | settings
    np.testing.assert_allclose(curve(settings, config), expected, rtol=TOLERANCES["bfloat16"])
    assert kernel.called and expected[-2] < expected[0]
    assert guard(project.prepare(settings, config)).difference is None


@needs_gpu
@pytest.mark.parametrize(
    "settings",
    [{"allow_tf32": True}, PRECISIONS["bfloat16"], PRECISIONS["float16"] | {"fused_regions": False}],
    ids=["tf32", "bfloat16", "unfused"],
)
@pytest.mark.parametrize("name", families.NAMES)
def test_the_fastest_kernels_follow_it_too(name, settings):
    config = families.config(name)
    found = curve(TESTED | settings | {"deterministic": False}, config)
    np.testing.assert_allclose(
        found, curve(REFERENCE, config), rtol=TOLERANCES["bfloat16" if "use_bfloat16" in settings else "float16"]
    )


@needs_gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "dropout", "settings"), [("bert", 0.1, {}), ("llama", 0.0, {"lora": {"rank": 8}})])
def test_uneven_texts_run_unpadded_in_regions_and_graphs(name, dropout, settings, precision, caplog):
    config = families.config(name, dropout, uneven=True) | settings | {"num_updates": 40}
    with watching_regions(with_inductor=True) as regions:
        assert guard(project.prepare(TESTED | PRECISIONS[precision], config)).runs_unpadded
        found = curve(TESTED | PRECISIONS[precision], config)
    assert ran_fused(regions) and "without" not in "".join(
        x.message for x in caplog.records if x.levelname == "WARNING"
    )
    np.testing.assert_allclose(found, curve(REFERENCE, config), rtol=TOLERANCES[precision])


@pytest.mark.parametrize(
    ("name", "dropout", "precision"),
    [
        ("gpt2", 0.1, "bfloat16"),
        *[("llama", 0.0, "bfloat16"), ("bert", 0.0, "float32"), ("resnet", 0.0, "float16")] * HAS_GPU,
    ],
)
def test_a_killed_trial_resumes_to_the_same_bits(name, dropout, precision):
    config = families.config(name, dropout) | TESTED | PRECISIONS[precision] | {"num_updates": 200 if HAS_GPU else 40}
    trial = project.prepare({"checkpoints_dir": "saved", "checkpoint_period": 7, "evaluation_period": 11}, config)
    with subprocess.Popen([sys.executable, "-c", TRAIN, trial.paths.config]) as process:
        while process.poll() is None and len(records.read_rows(trial.folder / records.METRICS)) < 16:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert project.updates_in(trial.paths.periodic_checkpoints)
    train(trial)
    assert same_bits(final_weights(trial), final_weights(layouts.trained({"output_dir": "whole"}, config)))


@needs_gpu
@pytest.mark.parametrize(
    "sizes",
    [{"dp": 2}, {"dp": 2, "zero": 2, "minimum_parameter_group_size": 1}, {"tp": 2, "pp": 2}],
    ids=["dp2", "zero2", "tp2-pp2"],
)
def test_layouts_over_gloo_give_the_weights_of_one_process(sizes):
    project.write_data(project.tokens)
    trial = layouts.trained(TESTED | layout(**sizes, backend="gloo", timeout=200))
    assert_same_training(trial, layouts.trained(TESTED))
    assert_same_training(trial, layouts.trained(REFERENCE))


@needs_gpu
@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_an_update_waits_for_the_gpu_once(name):
    trial = project.prepare(TESTED | PRECISIONS["float16"] | {"loss_scale": 0}, families.config(name, dropout=0.1))
    learner = Learner(trial.settings, trial.inputs, load_program(trial.inputs.artifacts), 1)
    for update in (1, 2, 3):
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            learner.compute_gradients(update)
            learner.apply_gradients(update)
            torch.cuda.set_sync_debug_mode("default")
    assert ["synchronizing" in str(each.message) for each in waits] == [True]


@needs_gpu
def test_the_memory_limit_holds_and_a_full_gpu_is_named():
    config = families.config("gpt2") | TESTED | {"num_updates": 3, "gpu_mem_limit_in_gb": 0.5}
    trial = project.prepare({}, config)
    subprocess.run([sys.executable, "-c", TRAIN, trial.paths.config], check=True)
    assert 0 < record(trial, "perf.json")["peak_gpu_memory_mb"] <= 512
    with pytest.raises(OutOfGpuMemory, match=r"within `gpu_mem_limit_in_gb: 0\.5`. Lower `batch_size`"):
        layouts.trained({"batch_size": 4096, "global_batch_size": 4096}, config)
