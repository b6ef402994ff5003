"""Whole updates on fake CUDA tensors, which have a device and a shape but no values.

Mixing one with a CPU tensor raises, and so does reading one back. The operators that an update calls are recorded.
"""

import contextlib
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.onnxruntime.sessions import Gpu
from ortsweep.runtime.torch.cuda_graphs import Recordings
from ortsweep.store.programs import load_program
from ortsweep.training.learner import Learner
from support import families, project
from support.families import LAYERS, PRECISIONS
from support.layouts import layout

pytestmark = [
    pytest.mark.usefixtures("workdir"),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch would ask the driver"),
]
MICRO_BATCHES = 2


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.with_host_tensors, self.types = Counter(), Counter(), {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if function.namespace == "aten":
            self.counts[name] += 1
            self.types.setdefault(name, set()).update(each.dtype for each in tensors[:1])
            self.with_host_tensors[name] += any(not each.is_cuda for each in tensors)
        return function(*args, **(kwargs or {}))


@pytest.fixture
def fake_gpu(monkeypatch):
    """Stands in for what needs a driver: streams, pinned memory, CUDA graphs, and the optimizer's compiled kernels."""
    pretence = {
        "Stream": type("Stream", (), {"__init__": lambda self, device: None}),
        "current_stream": mock.Mock(),
        "stream": lambda stream: contextlib.nullcontext(),
        "get_device_capability": lambda device: (9, 0),
        "manual_seed": lambda seed: None,
    }
    for name, function in pretence.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: contextlib.nullcontext())
    seen = SimpleNamespace(reads=0, pinned=0)

    def tolist(tensor):
        seen.reads += 1
        return [1.0] * tensor.numel()

    def pin_memory(tensor):
        seen.pinned += 1
        return tensor

    def run_unrecorded(self, number, segment, fed, values):
        values |= segment([values[name] for name in fed])

    methods = {"tolist": tolist, "pin_memory": pin_memory, "record_stream": lambda *_: None, "data_ptr": lambda _: 0}
    # These two methods ask for CUDA's libraries, and their operators do not.
    methods["copy_"] = lambda *tensors: torch.ops.aten.copy_(*tensors)
    methods["__getitem__"] = lambda tensor, part: torch.ops.aten.slice(tensor, 0, part.start, part.stop)
    for name, function in methods.items():
        monkeypatch.setattr(FakeTensor, name, function, raising=False)
    monkeypatch.setattr(Recordings, "run", run_unrecorded)
    monkeypatch.setattr("ortsweep.runtime.device.choose_gpu", lambda *_: Gpu(0, 1, None))
    monkeypatch.setattr("ortsweep.optim.flat.kernels_for", lambda device: mock.Mock())
    return seen


def second_update(trial, seen, mesh=lambda: None):
    with FakeTensorMode():
        learner = Learner(trial.settings, trial.inputs, load_program(trial.inputs.artifacts), 1, mesh())
        assert learner.machine.executor == "torch"
        learner.compute_gradients(1)
        learner.apply_gradients(1)
        seen.reads = seen.pinned = 0
        with Calls() as calls:
            learner.compute_gradients(2)
            assert seen.reads == 0
            learner.apply_gradients(2)
    assert seen.reads == 1
    # Only the batches come from the host, each through pinned memory.
    assert set(+calls.with_host_tensors) == {"lift_fresh", "_to_copy"}
    assert calls.counts["lift_fresh"] == seen.pinned
    return calls


def attention_kernels(calls):
    return {name.split("_")[4]: count for name, count in calls.counts.items() if name.endswith("attention_backward")}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", families.NAMES)
def test_an_update_stays_on_the_gpu_and_takes_the_fused_kernels(name, precision, fake_gpu):
    calls = second_update(project.prepare(PRECISIONS[precision], families.config(name)), fake_gpu)
    dtype = getattr(torch, precision)
    if name == "resnet":
        assert calls.types["convolution_backward"] == calls.types["native_batch_norm_backward"] == {dtype}
        return
    kernel = "flash" if precision == "bfloat16" and name != "bert" else "efficient"
    assert attention_kernels(calls) == {kernel: LAYERS * MICRO_BATCHES}
    assert "_softmax" not in calls.counts
    assert calls.types["mm"] == {dtype}
    norm = "_fused_rms_norm_backward" if name == "llama" else "native_layer_norm_backward"
    assert calls.counts[norm] == (2 * LAYERS + 1 + (name == "bert")) * MICRO_BATCHES
    assert calls.types[norm] == calls.types["_log_softmax"] == {torch.float32}


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_attention_with_dropout_is_fused_only_if_its_masks_may_vary(name, fake_gpu):
    config = families.config(name, dropout=0.1) | PRECISIONS["bfloat16"]
    assert attention_kernels(second_update(project.prepare({}, config), fake_gpu)) == {}
    fastest = project.trial_of({"deterministic": False}, config)
    assert attention_kernels(second_update(fastest, fake_gpu)) == {"cudnn": LAYERS * MICRO_BATCHES}


class Unheard(Backend):
    """The first of two ranks on GPUs, whose messages go nowhere."""

    device = torch.device("cuda", 0)
    _start_send = _receive = _all_reduce = _reduce_scatter = _all_gather = lambda *_: None

    def _subgroup(self, ranks, name):
        return Unheard(0, len(ranks))


def test_zero_3_and_recomputation_stay_on_the_gpu_and_in_one_thread(fake_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda *_: None, raising=False)
    monkeypatch.setattr(torch.cuda.Stream, "record_event", mock.Mock(), raising=False)
    monkeypatch.setattr(torch.cuda.Stream, "device", Unheard.device, raising=False)
    monkeypatch.setattr("ortsweep.parallel.data_parallel.overlap.ThreadPoolExecutor", None)
    settings = layout(dp=2, zero=3, backend="gloo") | {"recompute_activations": True, "batch_size": 2}
    settings |= PRECISIONS["bfloat16"] | {"weights_not_to_train": ["*layers.0.*"]}
    trial = project.prepare(settings, families.config("llama"))
    calls = second_update(trial, fake_gpu, lambda: Mesh(Unheard(0, 2), data=2))
    assert calls.counts["_scaled_dot_product_flash_attention"] == 2 * LAYERS * MICRO_BATCHES
    assert calls.types["mm"] == {torch.bfloat16}


def test_smoothing_and_the_average_stay_on_the_gpu(fake_gpu):
    project.write_data()
    optimizer = {"momentum": 0.9, "ema_decay": 0.9, "groups": [{"weights": "1.*", "lr_scale": 2}]}
    calls = second_update(project.prepare({"label_smoothing": 0.1, "optimizer": optimizer}), fake_gpu)
    assert calls.counts["lerp_"] == 1


def test_the_fakes_do_notice():
    with FakeTensorMode():
        on_gpu = torch.ones(2, device="cuda")
        with pytest.raises(RuntimeError, match="device"):
            on_gpu + torch.ones(2)
        with pytest.raises(DataDependentOutputException):
            on_gpu.sum().item()
