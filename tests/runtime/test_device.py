"""All of the CUDA path that a machine without a GPU can check."""

from types import SimpleNamespace
from unittest import mock

import onnx
import pytest
import torch
from torch import nn

from ortsweep.errors import UserError
from ortsweep.runtime.device import choose_gpu, choose_machine
from ortsweep.runtime.onnxruntime import sessions
from support import project
from support.targets import not_on_cuda, targets_of

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.fixture
def machine(monkeypatch):
    """Two pretended GPUs. Returns what torch was told."""
    told = {"stream": 0}
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [sessions.CUDA_PROVIDER])
    pretence = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "synchronize": lambda: None,
        "set_device": lambda index: told.update(device=index),
        "Stream": lambda _: type("Stream", (), {"cuda_stream": 77})(),
        "set_stream": lambda stream: told.update(stream=stream.cuda_stream),
        "current_stream": lambda: type("Stream", (), {"cuda_stream": told["stream"]}),
        "get_device_capability": lambda: (8, 0),
        "get_arch_list": lambda: ["sm_75", "sm_90a", "sm_100", "compute_120"],
        "get_device_properties": lambda index: SimpleNamespace(total_memory=6 << 30),
        "set_per_process_memory_fraction": lambda share, index: told.update(share=share),
    }
    monkeypatch.setattr("ortsweep.runtime.device.has_gpu_driver", lambda: True)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda mode: told.update(deterministic=mode))
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    for name, function in pretence.items():
        monkeypatch.setattr(torch.cuda, name, function)
    project.write_data()
    return told


def settings(**overrides):
    return project.trial_of(overrides).settings


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_an_error():
    project.write_data()
    with pytest.raises(UserError, match="`device: cuda` needs a usable GPU"):
        project.run({"device": "cuda"})
    assert project.record(project.run({"device": "auto"}), "perf.json")["device"] == "cpu"


def test_a_rank_gets_its_own_gpu_the_limit_and_torchs_stream(machine):
    assert choose_gpu(settings(gpu_mem_limit_in_gb=1.5), local_rank=1) == sessions.Gpu(1, 77, 3 << 29)
    assert machine == {"device": 1, "stream": 77, "share": 0.25, "deterministic": True}
    assert choose_gpu(settings()).memory_limit is None
    assert choose_gpu(settings(device="cpu")) is None


def test_a_card_that_torch_has_dropped_is_named(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    with pytest.raises(UserError, match="Install its CUDA 12 build"):
        choose_gpu(settings(device="cuda"))


@pytest.mark.parametrize(("card", "is_slow"), [((7, 5), True), ((8, 0), False)])
def test_bfloat16_on_an_older_card_is_pointed_out(machine, monkeypatch, caplog, card, is_slow):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: card)
    choose_gpu(settings(use_mixed_precision=True, use_bfloat16=True))
    assert ("only simulates bfloat16" in caplog.text) == is_slow


def test_tf32_is_off_unless_it_is_allowed(machine):
    for allowed in (True, False):
        assert choose_gpu(settings(allow_tf32=allowed)).allows_tf32 == allowed
        assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == allowed


def test_ranks_share_gpus_that_are_too_few_but_not_in_a_speed_test(machine, caplog):
    assert choose_gpu(settings(), local_rank=3).index == 1
    assert "ranks share them" in caplog.text
    with pytest.raises(UserError, match="this machine has 2"):
        choose_gpu(settings(is_perf_test=True), local_rank=2)


def test_torch_is_the_default_on_a_gpu_and_needs_no_cuda_provider(machine, monkeypatch):
    obstacle = targets_of(project.prepare()).torch_obstacle
    assert choose_machine(settings(executor="onnxruntime"), obstacle, 1).gpu
    monkeypatch.setattr("onnxruntime.get_available_providers", list)
    assert choose_machine(settings(), obstacle, 1) == ("torch", sessions.Gpu(0, 77, None), 1)
    with pytest.raises(UserError, match="no CUDA provider"):
        choose_machine(settings(executor="onnxruntime", device="cuda"), obstacle, 1)
    obstacle = mock.Mock(return_value="The torch executor cannot run node 'h' (Hardmax).")
    assert choose_machine(settings(), obstacle, 1) == ("onnxruntime", None, 1)
    with pytest.raises(UserError, match="Hardmax"):
        choose_machine(settings(device="cuda"), obstacle, 1)


@pytest.mark.parametrize("variable", ["ORTSWEEP_HAS_GPUS", "SLURM_JOB_GPUS"])
def test_a_job_that_was_given_gpus_never_trains_on_the_cpu(machine, variable, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv(variable, "0")
    with pytest.raises(UserError, match=r"This job was given GPUs, but torch \S+ sees no GPU"):
        project.run()
    assert choose_gpu(settings(device="cpu")) is None


def test_auto_says_why_it_passes_over_a_gpu(machine, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_gpu(settings()) is None
    assert "sees no GPU" in caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_session_never_falls_back_to_the_cpu():
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 17]> g (float x) => (float y) { y = Neg(x) }')
    with pytest.raises(UserError, match="cannot use the GPU"):
        sessions.open_session(model, 1, gpu=sessions.Gpu(0, 77, None))


@pytest.mark.parametrize(
    "narrow", [{}, {"use_mixed_precision": True}, {"use_mixed_precision": True, "use_bfloat16": True}]
)
@pytest.mark.parametrize("name", ["cnn", "vit", "gpt"])
def test_cuda_has_a_kernel_for_every_node_of_the_examples(name, narrow):
    project.write_data(**({"make": project.tokens} if name == "gpt" else {"shape": (1, 8, 8)}))
    sizes = {"channels": [3]} if name == "cnn" else {"width": 8, "layers": 1}
    model = {"model": {}, "model.factory": f"ortsweep.models.{name}:{name}", "model.args": sizes | {"dropout": 0.1}}
    assert not_on_cuda(project.prepare(model | narrow)) == []


class WithTangent(nn.Linear):
    def forward(self, x):
        return super().forward(x).tan()


def test_a_node_without_a_cuda_kernel_is_named():
    project.write_data()
    torch.onnx.export(WithTangent(5, 3), (torch.zeros(2, 5),), "model.onnx", dynamo=False)
    trial = project.prepare({"model": {}, "model_path": "model.onnx"})
    (missing,) = not_on_cuda(trial)
    assert "Tan" in missing
